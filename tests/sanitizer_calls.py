"""Small calls that between them take every kernel through its branches, for compute-sanitizer to watch.

python -m tests.sanitizer_calls forward cuda

Arguments are made on the CPU and copied over, each into an allocation of exactly its size, and results are copied back.
So the GPU runs few kernels but ours, and initcheck sees any byte of a result that was never written.
"""

import sys
from unittest import mock

import torch

import torch_attn_ops as attn
from torch_attn_ops.backends import cuda
from torch_attn_ops.backends.cuda import attention, quantize, schedule
from torch_attn_ops.backends.cuda.division import Cuts, Division
from torch_attn_ops.jit import nvrtc

from .cache_cases import EVERY_FEATURE, FP8, LONG, case, rotary_tables
from .cache_oracle import E4M3
from .cases import attend_with_lse, every_option, random_packed, random_qkv, uniform
from .gradient_cases import pose, solve
from .ops_helpers import bounds

backward = sys.modules["torch_attn_ops.backends.cuda.backward"]  # the package's function of this name hides the module
SIZES = 2, 4, 2, 75, 203  # B, H, Hkv, Sq, Sk


def on(device, *values):
    def moved(x):
        if isinstance(x, dict):
            return {name: moved(each) for name, each in x.items()}
        return on(device, *x) if isinstance(x, list) else x.to(device) if isinstance(x, torch.Tensor) else x

    return [moved(x) for x in values]


def problems():
    """(inputs, options, precisions). No length fills its last tile, and some sequences are empty."""
    plain = random_qkv("cpu", 203, 333, 128, heads=2, kv_heads=1)
    for options in {}, {"is_causal": True, "deterministic": True}, {"window_size": (70, 9)}:
        yield plain, options, ("exact", "int8", "int8_fp8", "fp8")
    yield random_qkv("cpu", 333, 70, 64, dtype=torch.float16), {"is_causal": True}, ("exact", "int8_fp8")
    yield random_qkv("cpu", 70, 203, 136, value_dim=200), {}, ("exact", "fp8")
    used = {"seqused_q": torch.tensor([75, 3, 0]).int(), "seqused_k": torch.tensor([0, 130, 7]).int()}
    yield random_qkv("cpu", 75, 333, 128, batch=3), used, ("exact", "fp8")
    yield *random_packed("cpu", [0, 1, 203, 17], [4, 0, 131, 260], trailing=5), ("exact", "fp8")
    for form in "dense", "packed":
        yield *every_option("cpu", form, SIZES), ("exact", "fp8")

    # Rows of 200, 202 and 203 entries are copied 16 bytes at a time, 4 at a time, and not at all.
    for rows, keys in (75, 200), (75, 202), (75, 203), (1, 200), (1, 203):
        bias = uniform("cpu", rows, keys).bfloat16()
        bias[:, 20:150] = -torch.inf
        yield random_qkv("cpu", 75, keys, 128), {"attn_mask": bias}, ("exact",)
    shown = torch.arange(333) % 200 < 60
    yield plain, {"attn_mask": shown[None]}, ("int8_fp8",)


def forward(device, backend):
    for inputs, options, precisions in problems():
        inputs, options = on(device, inputs, options)
        for precision in precisions:
            yield attend_with_lse(*inputs, precision=precision, backend=backend, **options)
    codes = [x.to(E4M3) for x in random_qkv("cpu", 75, 203, 72)]
    *codes, descale = on(device, *codes, uniform("cpu", 1, 1))
    yield attn.fp8_with_lse(*codes, q_descale=descale, v_descale=descale, backend=backend)
    # Scores that leap send a warp back for its products, and more tiles than blocks are dealt from a counter.
    q, k, v = random_qkv("cpu", 70, 700, 128)
    k[:, :, :200] *= 60
    yield attn.flash_with_lse(*on(device, q, k, v), backend=backend)
    yield attn.flash_with_lse(*on(device, *random_qkv("cpu", 3, 5, 128, heads=140)), is_causal=True, backend=backend)
    attention._plan.cache_clear()
    with mock.patch.object(schedule, "divide", return_value=Division(2, Cuts(2, 5, 2))):
        for precision in "exact", "int8_fp8":
            yield attend_with_lse(*on(device, *random_qkv("cpu", 203, 1300, 128)), precision=precision, backend=backend)


def staging(device, backend):
    q, k, v = on(device, *random_qkv("cpu", 75, 333, 72, batch=2, heads=2, kv_heads=1))
    cos, sin, weight, used = on(
        device, *rotary_tables("cpu", 333, 32), uniform("cpu", 72), torch.tensor([130, 0]).int()
    )
    turning = {"norm_eps": 1e-6, "norm_weight": weight, "backend": backend}
    queries = attn.quantize_q(q, cos=cos[:75], sin=sin[:75], **turning)
    keys = attn.quantize_k(k, cos=cos, sin=sin, seqused_k=used, **turning)
    values = attn.quantize_v(v, seqused_k=used, backend=backend)
    yield from (queries, keys, values, attn.quantize_k(k, mean=keys[2], backend=backend))
    yield attn.sage_staged(queries, keys, values, seqused_k=used, backend=backend)
    yield attn.sage_staged_out(q, keys, v, q, seqused_k=used, backend=backend)
    # More tiles than a block keeps, in a cluster and in two launches.
    k, v = on(device, *random_qkv("cpu", 1, 1100, 72)[1:])
    for way in (2, attn.probe(device).arch == 90), (2, False):
        quantize._plan.cache_clear()
        with mock.patch.object(quantize, "_division", return_value=way):
            yield from (attn.quantize_k(k, backend=backend), attn.quantize_v(v, backend=backend))


def gradients(device, backend):
    def solved(inputs, options, precision, **how):
        problem = pose(inputs, **options, **how)
        return list(solve(problem._make(on(device, *problem)), backend, precision).values())

    for inputs, options, precisions in problems():
        for precision in sorted({"exact", "fp8"} & {*precisions}):
            yield solved(inputs, options, precision)
    inputs = random_qkv("cpu", 75, 203, 128, heads=4, kv_heads=1)
    backward._plan.cache_clear()
    with mock.patch.object(backward, "backward_bundles", return_value=2):
        yield solved(inputs, {"is_causal": True}, "exact")
    if backend == "triton":
        yield solved(inputs, {"attn_mask": uniform("cpu", 75, 203).bfloat16()}, "exact", wanted=("attn_mask",))


def cache(device, backend):
    features = [
        {},
        {"cached": (1100, 0, 37), "page_size": 16, "num_splits": 5},
        EVERY_FEATURE | {"queries": [3, 0, LONG], "new": [3, 0, LONG]},
        {"queries": LONG, "new": LONG, "dim": 128, "is_causal": True},
        FP8 | {"queries": 20, "new": 1, "dim": 80, "num_splits": 1},
        {"qv": True, "value_dim": 512, "heads": 16, "kv_heads": 1},
    ]
    for feature in features:
        (arguments,) = on(device, case("cpu", **feature))
        yield attn.kvcache_with_lse(**arguments, backend=backend)
    x, tables = random_packed("cpu", [5, 0, 9], [0], 72, heads=3, trailing=2)[0][0], rotary_tables("cpu", 12, 32)
    x, cos, sin, edges = on(device, x, *tables, bounds([5, 0, 9], "cpu"))
    yield [attn.rotary(x, cos, sin, cu_seqlens=edges, backend=backend)]


FAMILIES = {family.__name__: family for family in (forward, staging, gradients, cache)}


def name_lines_in_reports():
    flags = nvrtc.Program.flags.fget
    nvrtc.Program.flags = property(lambda program: [*flags(program), "-lineinfo"])


def write_before_the_copy_engine():
    """initcheck cannot follow a tensor map, and takes an `out` that was stored through one to be unwritten."""

    def forward(call, device, tensors, out, *rest):
        if device.arch == 90 and out.data_ptr() != tensors.q.data_ptr():
            out.copy_(torch.full(out.shape, torch.nan, dtype=out.dtype))
        attention.forward(call, device, tensors, out, *rest)

    cuda.forward = forward


def main(family, backend):
    name_lines_in_reports()
    write_before_the_copy_engine()
    for number, results in enumerate(FAMILIES[family]("cuda", backend), 1):
        assert not any(x.cpu().float().isnan().any() for x in results), f"call {number} gives NaN"
        print(f"call {number} is done", flush=True)
    print("all calls are done")


if __name__ == "__main__":
    main(*sys.argv[1:])
