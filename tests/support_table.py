"""Makes docs/support.md from the back ends' own refusals. `python -m tests.support_table` rewrites the page."""

import dataclasses
import functools
import itertools
import os
from pathlib import Path
from unittest import mock

import torch

from torch_attn_ops import flash, fp8, kvcache, quantize_k, quantize_q, quantize_v, rotary, sage, sage_staged
from torch_attn_ops.backends.limits import MAX_LENGTH
from torch_attn_ops.backends.triton import availability
from torch_attn_ops.dispatch.choice import backend_named
from torch_attn_ops.meta.backward import BackwardCall, backward_of
from torch_attn_ops.meta.cache import CacheCall
from torch_attn_ops.meta.call import BACKENDS, Call
from torch_attn_ops.meta.device import SHARED_MEMORY, Capabilities
from torch_attn_ops.meta.rotary import Rotary
from torch_attn_ops.meta.staging import Staging
from torch_attn_ops.ops.public import PUBLIC

PAGE = Path(__file__).parents[1] / "docs" / "support.md"

CARDS = {"CPU": Capabilities(torch.device("cpu"), "CPU")} | {
    f"sm{arch}": Capabilities(torch.device("cuda", 0), "", arch, 100, size, nvrtc_fault=None, capture_fault=None)
    for arch, size in ({75: 64 << 10} | SHARED_MEMORY).items()
}
REFUSALS = {
    Call: "refusals",
    BackwardCall: "backward_refusals",
    Staging: "staging_refusals",
    CacheCall: "cache_refusals",
    Rotary: "rotary_refusals",
}

INTRODUCTION = f"""\
# Support

Which cards each back end serves a feature on. A call goes to the first back end, from the left, that serves all that it
uses. `explain` answers for one call on your machine. [Limits](limits.md#cards) says which cards have been run.

The tables come from asking the back ends about {", ".join(CARDS)}. They take NVRTC and
Triton to be working. Each row is a bf16 call at head size 128, but for what it names.
`python -m tests.support_table` rewrites this page.
"""
BACKWARD_HEADING = """\
## Backward

The [backward](training.md) chooses its back end by itself, and an exact or `fp8` forward that needs gradients
[follows it](training.md#back-ends). e4m3 inputs, `sage_out`, the staged ops and `kvcache` have none.
"""
CACHE_HEADING = """\
## KV cache

`auto` also passes `cuda` over for [caches](kvcache.md) whose rows are not dense and 16-byte aligned.
"""


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def qkv(dim=128, value_dim=None, dtype=torch.bfloat16, tokens=256, kv_heads=4):
    sizes = (4, dim), (kv_heads, dim), (kv_heads, value_dim or dim)
    return {name: empty(1, heads, tokens, d, dtype=dtype) for name, (heads, d) in zip("qkv", sizes, strict=True)}


def job(op, inputs, **options):
    return PUBLIC[op].rehearse(inputs, options)


@functools.cache
def features():
    """Each row's name, and the calls that a back end must all serve."""
    plain, lengths = qkv(), empty(1, dtype=torch.int32)
    packed = {name: x[0].transpose(0, 1) for name, x in plain.items()}
    bounds = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), empty(2, dtype=torch.int32))
    staged = {"q": quantize_q(plain["q"]), "k": quantize_k(plain["k"])}

    def sized(*dims):
        return [job(flash, qkv(dim)) for dim in dims]

    def turned(*dims):
        tables = [dict.fromkeys(("cos", "sin"), empty(256, dim // 2)) for dim in dims]
        return [job(quantize_k, {"k": plain["k"]}, norm_eps=1e-6, **table) for table in tables]

    def masks(*dtypes):
        return [job(flash, plain, attn_mask=empty(rows, 256, dtype=dtype)) for rows in (1, 256) for dtype in dtypes]

    return {
        "`flash`": [job(flash, plain)],
        "`sage`, `int8`": [job(sage, plain, precision="int8")],
        "`sage`, `int8_fp8`": [job(sage, plain, precision="int8_fp8")],
        "`fp8`, float inputs": [job(fp8, plain)],
        "`fp8`, e4m3 inputs": [job(fp8, qkv(dtype=torch.float8_e4m3fn), q_descale=empty(1, 4))],
        **{f"fp{bits}": [job(flash, qkv(dtype=getattr(torch, f"float{bits}")))] for bits in (16, 32, 64)},
        "Head sizes up to 256 that are multiples of 8": sized(*range(8, 257, 8)),
        "Other head sizes up to 256": sized(*(dim for dim in range(1, 257) if dim % 8)),
        "Head sizes from 257 to 576": sized(*range(257, 577)),
        "V of another head size: 192/128, 64/256": [job(flash, qkv(192, 128)), job(flash, qkv(64, 256))],
        f"More than {MAX_LENGTH:,} tokens": [job(flash, qkv(tokens=MAX_LENGTH + 1))],
        "Grouped heads": [job(flash, qkv(kv_heads=2))],
        "Causal": [job(flash, plain, is_causal=True, align=align) for align in ("bottom_right", "top_left")],
        "Windows": [job(flash, plain, window_size=[64, 8])],
        "Bool masks": masks(torch.bool),
        "Additive masks": masks(torch.float16, torch.bfloat16, torch.float32, torch.float64),
        "Packed sequences": [job(flash, packed, **bounds)],
        "`seqused_q`, `seqused_k`": [job(flash, plain, seqused_q=lengths, seqused_k=lengths)],
        "Softcap": [job(flash, plain, softcap=30.0)],
        "ALiBi": [job(flash, plain, alibi_slopes=empty(4))],
        "Sinks": [job(flash, plain, sinks=empty(4))],
        "Dropout": [job(flash, plain, dropout_p=0.1)],
        "`quantize_q`, `quantize_k`": [job(quantize_q, {"q": plain["q"]}), job(quantize_k, {"k": plain["k"]})],
        "The same, with a norm and a rotary of 16n channels": turned(*range(16, 129, 16)),
        "The same, with any other rotary": turned(*(dim for dim in range(2, 129, 2) if dim % 16)),
        "`quantize_v`": [job(quantize_v, {"v": plain["v"]})],
        "`sage_staged`, plain v": [job(sage_staged, staged | {"v": [plain["v"]]})],
        "`sage_staged`, quantized v": [job(sage_staged, staged | {"v": quantize_v(plain["v"])})],
    }


@functools.cache
def backward_features():
    """The same for the gradients of those calls."""
    forward, plain = features(), qkv()
    names = list(forward)

    def both(calls, mask_gradient=False):
        return [*calls, *(backward_of(call, mask_gradient) for call in calls)]

    trained = [name for name in names[: names.index("Grouped heads")] if "e4m3" not in name]
    options = [
        call for name in names[names.index("Grouped heads") : names.index("Dropout") + 1] for call in forward[name]
    ]
    return {name: both(forward[name]) for name in trained} | {
        "Every option above, from grouped heads to dropout": both(options),
        "`deterministic=True`": both([job(flash, plain, deterministic=True)]),
        "The gradient of the sinks": both(forward["Sinks"]),
        "The gradient of an additive mask": both(forward["Additive masks"], mask_gradient=True),
    }


@functools.cache
def cache_features():
    """The same for `kvcache` and `rotary`."""
    e4m3, lengths, bounds = torch.float8_e4m3fn, empty(1, dtype=torch.int32), empty(2, dtype=torch.int32)

    def cached(dim=128, value_dim=None, dtype=torch.bfloat16, cache_dtype=None, slots=256, packed=False, **options):
        tokens, caches = qkv(dim, value_dim, dtype, 1), qkv(dim, value_dim, cache_dtype or dtype, slots)
        if packed:
            tokens = {name: x[0].transpose(0, 1) for name, x in tokens.items()}
            options |= {"cu_seqlens_q": bounds, "cu_seqlens_k_new": bounds}
        inputs = {"q": tokens.pop("q"), "k_cache": caches["k"], "v_cache": caches["v"], "cache_seqlens": lengths}
        return job(kvcache, inputs, **tokens, **options)

    def turned(*dims):
        jobs = []
        for dim, style in itertools.product(dims, (False, True)):
            table = empty(256, dim // 2)
            jobs.append(cached(rotary_cos=table, rotary_sin=table, rotary_interleaved=style))
            jobs.append(job(rotary, {"x": qkv()["q"], "cos": table, "sin": table}, interleaved=style))
        return jobs

    def sized(step, *short_by, **how):
        return [cached(dim - less, **how) for dim in range(step, 577, step) for less in short_by]

    descales = dict.fromkeys(("q_descale", "k_descale", "v_descale"), empty(1, 4))
    scores = {"window_size": [64, 0], "softcap": 30.0, "alibi_slopes": empty(4), "sinks": empty(4)}
    return {
        "`kvcache`, flat, with new keys": [cached()],
        "Pages of any size": [cached(slots=n, page_table=empty(1, 8, dtype=torch.int32)) for n in (1, 3, 16, 256)],
        "`cache_batch_idx`, `cache_leftpad`": [cached(cache_batch_idx=lengths, cache_leftpad=lengths)],
        "Packed queries and new keys": [cached(packed=True)],
        "Causal, windows, softcap, ALiBi, sinks": [cached(is_causal=True, **scores)],
        "`num_splits`": [cached(num_splits=n) for n in (1, 8)],
        "`qv`: 64/256, 64/512": [cached(64, dim, qv=qkv(dim, tokens=1)["q"]) for dim in (256, 512)],
        **{f"fp{bits}": [cached(dtype=getattr(torch, f"float{bits}"))] for bits in (16, 32, 64)},
        "Head sizes up to 576 that are multiples of 8": sized(8, 0),
        "Other head sizes": sized(8, 1),
        "FP8 caches, with 16-bit or FP8 q and new keys": [
            cached(dtype=dtype, cache_dtype=e4m3, **descales) for dtype in (torch.float16, torch.bfloat16, e4m3)
        ],
        "FP8 caches, head sizes that are multiples of 16": sized(16, 0, cache_dtype=e4m3),
        "FP8 caches, other head sizes": sized(16, 1, 8, cache_dtype=e4m3),
        "A rotary of 16n channels, in `kvcache` or as `rotary`": turned(*range(16, 129, 16)),
        "Any other rotary": turned(*(dim for dim in range(2, 129, 2) if dim % 16)),
    }


def serves(backend, work, card):
    module = backend_named(backend)
    refusals = getattr(module, REFUSALS[type(work)])
    return not refusals(dataclasses.replace(work, device=card.device), card)


def cell(backend, jobs):
    """The cards that serve every job, with runs of GPUs given by their ends."""
    served = {name: all(serves(backend, work, card) for work in jobs) for name, card in CARDS.items()}
    if all(served.values()):
        return "all"
    runs = [list(run) for (yes, _), run in itertools.groupby(CARDS, lambda name: (served[name], name == "CPU")) if yes]
    return ", ".join(run[0] if len(run) == 1 else f"{run[0]} to {run[-1]}" for run in runs) or "none"


def table(named_jobs):
    rows = [["Feature", *(f"`{backend}`" for backend in BACKENDS)], ["---"] * (1 + len(BACKENDS))]
    with mock.patch.object(availability, "_start_fault", return_value=None), mock.patch.dict(os.environ):
        os.environ.pop("TRITON_INTERPRET", None)
        rows += [[name, *(cell(backend, jobs) for backend in BACKENDS)] for name, jobs in named_jobs.items()]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def page():
    sections = {"## Attention\n": features, BACKWARD_HEADING: backward_features, CACHE_HEADING: cache_features}
    return "\n".join([INTRODUCTION, *(f"{heading}\n{table(rows())}" for heading, rows in sections.items())])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
