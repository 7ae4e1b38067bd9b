"""Makes docs/support.md from the back ends' own refusals. `python -m tests.support_table` rewrites the page."""

import dataclasses
import itertools
import os
from pathlib import Path
from unittest import mock

import torch

from torch_attn_ops import flash, fp8, quantize_k, quantize_q, quantize_v, sage, sage_staged
from torch_attn_ops.backends.limits import MAX_LENGTH
from torch_attn_ops.backends.triton import availability
from torch_attn_ops.dispatch.choice import backend_named
from torch_attn_ops.meta.call import BACKENDS, Call
from torch_attn_ops.meta.device import Capabilities
from torch_attn_ops.ops.public import PUBLIC

PAGE = Path(__file__).parents[1] / "docs" / "support.md"

SHARED_KB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
CARDS = {"CPU": Capabilities(torch.device("cpu"), "CPU")} | {
    f"sm{arch}": Capabilities(torch.device("cuda", 0), "", arch, 100, kb << 10, nvrtc_fault=None, capture_fault=None)
    for arch, kb in SHARED_KB.items()
}

INTRODUCTION = f"""\
# Support

Which cards each back end serves a feature on. A call goes to the first back end, from the left, that serves all that it
uses. `explain` answers for one call on your machine. [Benchmarks](benchmarks.md#cards) says which cards have been run.

The table comes from asking the back ends about {", ".join(CARDS)}. It takes NVRTC and
Triton to be working. Each row is a bf16 forward at head size 128, but for what it names. The backward always runs on
`torch`. `python -m tests.support_table` rewrites this page.
"""


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def qkv(dim=128, value_dim=None, dtype=torch.bfloat16, tokens=256, kv_heads=4):
    sizes = (4, dim), (kv_heads, dim), (kv_heads, value_dim or dim)
    return {name: empty(1, heads, tokens, d, dtype=dtype) for name, (heads, d) in zip("qkv", sizes, strict=True)}


def job(op, inputs, **options):
    return PUBLIC[op].rehearse(inputs, options)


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


def serves(backend, work, card):
    module = backend_named(backend)
    refusals = module.refusals if isinstance(work, Call) else module.staging_refusals
    return not refusals(dataclasses.replace(work, device=card.device), card)


def cell(backend, jobs):
    """The cards that serve every job, with runs of GPUs given by their ends."""
    served = {name: all(serves(backend, work, card) for work in jobs) for name, card in CARDS.items()}
    if all(served.values()):
        return "all"
    runs = [list(run) for (yes, _), run in itertools.groupby(CARDS, lambda name: (served[name], name == "CPU")) if yes]
    return ", ".join(run[0] if len(run) == 1 else f"{run[0]} to {run[-1]}" for run in runs) or "none"


def page():
    rows = [["Feature", *(f"`{backend}`" for backend in BACKENDS)], ["---"] * (1 + len(BACKENDS))]
    with mock.patch.object(availability, "_start_fault", return_value=None), mock.patch.dict(os.environ):
        os.environ.pop("TRITON_INTERPRET", None)
        rows += [[name, *(cell(backend, jobs) for backend in BACKENDS)] for name, jobs in features().items()]
    return INTRODUCTION + "\n" + "".join(f"| {' | '.join(row)} |\n" for row in rows)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
