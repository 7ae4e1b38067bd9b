"""Inputs and tolerances for the tests that every back end must pass."""

from functools import partial

import pytest
import torch
from torch.nn.functional import avg_pool1d

import torch_attn_ops
from torch_attn_ops.meta.call import PRECISIONS, SAGE_PRECISIONS, Call

from .ops_helpers import bounds, next_dropout_mask
from .oracle import attention as reference

# The head sizes have different tiles. The interpreter is slow, so it runs most cases at one of them.
each_dim = pytest.mark.parametrize("dim", [64, pytest.param(128, marks=pytest.mark.gpu)])
each_dtype = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
each_align = pytest.mark.parametrize("align", ["bottom_right", "top_left"])
every_precision = pytest.mark.precisions(*PRECISIONS)
sage_precisions = pytest.mark.precisions(*SAGE_PRECISIONS)
# For what quantization hardly touches. Between them these two have both kinds of scores and both kinds of values.
two_precisions = pytest.mark.precisions("exact", "int8_fp8")

DIM = 128  # options are tested at one head size, because each combination with another is compiled anew
FP8_VALUES = ("int8_fp8", "fp8")

# Relative L1 error, overall and in the worst row. On normal inputs the first is 0.2% for exact in bf16, 1.1% for int8,
# 3.7% for int8_fp8 and 5.2% for fp8.
L1_LIMITS = {"exact": (0.005, 0.015), "int8": (0.02, 0.06), "int8_fp8": (0.05, 0.12), "fp8": (0.07, 0.25)}
# A row with one key shows that score's rounding whole, and with FP8 values the rounding of its weight as well.
LSE_LIMITS = {"exact": 1e-3, "int8": 0.08, "int8_fp8": 0.12, "fp8": 0.3}
# A unit in the last place for 16 bits, and room for the order of sums above that.
ROUNDING = {torch.float16: 2**-10, torch.bfloat16: 2**-7, torch.float32: 2e-5, torch.float64: 1e-12}


def on_gpu(*values, id=None):
    return pytest.param(*values, marks=pytest.mark.gpu, id=id)


def uninterpreted(*values, id=None):
    return pytest.param(*values, marks=pytest.mark.uninterpreted, id=id)


def skip_unless_served(backend, dtype, *dims):
    """All that a back end may refuse. Any other refusal fails its test."""
    if backend != "torch" and dtype == torch.float64:
        pytest.skip("only the torch back end serves fp64")
    if backend == "cuda" and (dtype == torch.float32 or any(dim % 8 or dim > 256 for dim in dims)):
        pytest.skip("the cuda back end serves neither fp32 nor head sizes other than multiples of 8 up to 256")


def random_qkv(
    device, q_len, k_len, dim=64, *, value_dim=None, batch=1, heads=1, kv_heads=None, dtype=torch.bfloat16, seed=0
):
    generator = torch.Generator().manual_seed(seed)  # on the CPU, so that every machine tests the same numbers
    keys = batch, kv_heads or heads, k_len
    shapes = (batch, heads, q_len, dim), (*keys, dim), (*keys, value_dim or dim)
    return [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes]


def random_packed(device, q_lens, k_lens, dim=DIM, *, trailing=0, **how):
    """[q, k, v] and their cu_seqlens. Each ends in `trailing` rows that belong to no sequence."""
    inputs = random_qkv(device, sum(q_lens) + trailing, sum(k_lens) + trailing, dim, **how)
    lengths = {"cu_seqlens_q": bounds(q_lens, device), "cu_seqlens_k": bounds(k_lens, device)}
    return [x[0].transpose(0, 1).contiguous() for x in inputs], lengths


def uniform(device, *shape, seed=0):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed)).to(device)


def score_options(device, heads):
    """Every option that changes a score or a weight, but for a mask."""
    slopes, sinks = uniform(device, 2, heads)
    return {"softcap": 5.0, "alibi_slopes": slopes / 32, "sinks": sinks * 4, "dropout_p": 0.2}


def every_option(device, form, sizes):
    batch, heads, kv_heads, q_len, k_len = sizes
    options = score_options(device, heads) | {"window_size": (k_len // 2, 70), "scale": 0.07}
    used = 0.6 + 0.4 * uniform(device, 2, batch)
    options |= {"seqused_q": (used[0] * q_len).int(), "seqused_k": (used[1] * k_len).int()}
    if form == "dense":
        inputs = random_qkv(device, q_len, k_len, DIM, batch=batch, heads=heads, kv_heads=kv_heads)
        return inputs, options | {"attn_mask": uniform(device, heads, q_len, k_len) > 0.3}
    inputs, lengths = random_packed(device, [q_len] * batch, [k_len] * batch, heads=heads, kv_heads=kv_heads)
    return inputs, options | lengths


def surrounded(tensor, filler):
    """(buffer, view): a copy with `filler` on every side of it, whose rows are aligned, so kernels use it in place."""
    *outer, dim = tensor.shape
    buffer = tensor.new_full((*(size + 2 for size in outer), dim + -dim % 16 + 32), filler)
    return buffer, buffer[(slice(1, -1),) * len(outer)][..., 16 : 16 + dim].copy_(tensor)


def dense_call(q, k, precision, layout="HND"):
    """The description of a plain call, for tests that go to a back end directly."""
    (batch, heads, q_len, dim), (_, kv_heads, k_len, _) = (x.transpose(1, 1 + (layout == "NHD")).shape for x in (q, k))
    sizes = batch, heads, kv_heads, q_len, k_len, dim, dim
    options = None, False, "bottom_right", (-1, -1), 0.0, 0.0, False, frozenset()
    return Call(q.device, q.dtype, layout, *sizes, *options, precision, "auto")


def attend_with_lse(q, k, v, *, precision, **options):
    if precision == "fp8":
        return torch_attn_ops.fp8_with_lse(q, k, v, **options)
    return torch_attn_ops.sage_with_lse(q, k, v, precision=precision, **options)


def attend(q, k, v, *, precision, **options):
    if precision == "fp8":
        return torch_attn_ops.fp8(q, k, v, **options)
    return torch_attn_ops.sage(q, k, v, precision=precision, **options)


def relative_l1(got, want):
    return ((got.double() - want).abs().sum() / want.abs().sum()).item()


def assert_right(out, lse, q, k, v, precision, **options):
    """Holds a result to its precision's tolerance. `lse` may be None."""
    assert_near(out, lse, partial(reference, q, k, v, **options), output_dtype(q), precision)


def output_dtype(q):
    return torch.bfloat16 if q.dtype == torch.float8_e4m3fn else q.dtype


def assert_near(out, lse, oracle, dtype, precision="exact"):
    """`oracle` gives (out, lse), computed in float64 or in the `dtype=` that it is passed."""
    want, want_lse = oracle()
    assert (out.shape, out.dtype) == (want.shape, dtype)
    assert out.isfinite().all(), f"not finite {where(~out.isfinite().all(-1))}"
    live = want.any(-1)
    assert not out[~live].any(), f"not zero {where(out.any(-1) & ~live)}"
    error = (out.double() - want).abs()
    if live.any():
        overall, by_row = L1_LIMITS[precision]
        sums = torch.stack([error[live].sum(-1), want[live].abs().sum(-1)])
        rows = -(-64 // out.shape[-1])  # narrow rows are judged a few at a time
        worst = torch.div(*avg_pool1d(sums, min(rows, sums.shape[1]), 1)).max().item()
        mean = relative_l1(out, want)
        assert worst <= by_row, f"{worst=:.4f}, {mean=:.4f}, {where(error.sum(-1) > by_row * want.abs().sum(-1))}"
        assert mean <= overall or live.sum() < 8 * rows, f"{mean=:.4f}"  # fewer rows do not average out
        if precision == "exact":
            naive = oracle(dtype=dtype)[0]
            if not naive.isfinite().all():  # its scores overflowed 16 bits
                naive = oracle(dtype=torch.float32)[0]
            rounding = ROUNDING[dtype] * want.abs().max().clamp(min=torch.finfo(dtype).tiny)
            limit = 2 * (naive - want).abs().max() + rounding
            assert error.max() <= limit, where(error.amax(-1) > limit)
    if lse is not None:
        assert lse.dtype == torch.promote_types(out.dtype, torch.float32)
        torch.testing.assert_close(lse.double(), want_lse, atol=LSE_LIMITS[precision], rtol=1e-5)


def where(wrong):
    rows = wrong.nonzero().tolist()
    return f"in {len(rows)} of {tuple(wrong.shape)} rows, from {rows[:3]} to {rows[-3:]}"


def next_kept(q, k, **options):
    """The entries that dropout will keep in the next call, as the oracle takes them; None without dropout."""
    if not options.get("dropout_p"):
        return None
    if "cu_seqlens_q" in options:
        lengths = [options[f"cu_seqlens_{side}"].diff() for side in "qk"]
        shape = len(lengths[0]), q.shape[1], *(int(each.max()) for each in lengths)
    else:
        q, k = (x.transpose(1, 1 + (options.get("tensor_layout") == "NHD")) for x in (q, k))
        shape = *q.shape[:3], k.shape[2]
    return next_dropout_mask(options["dropout_p"], shape, q.device)


def check(q, k, v, backend, precision, **options):
    """Runs a call, compares it with the oracle, and returns (out, lse)."""
    torch.manual_seed(0)
    kept = next_kept(q, k, **options)
    out, lse = attend_with_lse(q, k, v, backend=backend, precision=precision, **options)
    assert_right(out, lse, q, k, v, precision, kept=kept, **options)
    return out, lse


def check_keys_seen(q, k, v, backend, precision, **options):
    """Checks which keys each row sees, where `check` could miss one in its tolerance. For HND or packed inputs.

    The scores are all zero, and key j has one nonzero value: a power of two in channel j % Dv. No precision rounds
    those, so each output spells out the keys of its channel.
    """
    key, dim = torch.arange(len(v) if v.ndim == 3 else v.shape[2], device=v.device)[:, None], v.shape[-1]
    code = (key % dim == torch.arange(dim, device=v.device)) * 2 ** (key // dim % 4)
    q, v = torch.zeros_like(q), torch.empty_like(v).copy_(code[:, None] if v.ndim == 3 else code)
    torch.manual_seed(0)
    want, want_lse = reference(q, k, v, kept=next_kept(q, k, **options), **options)
    out, lse = attend_with_lse(q, k, v, backend=backend, precision=precision, **options)
    wrong = ~out.double().isclose(want, rtol=0.01, atol=0).all(-1)
    assert not wrong.any(), f"other keys are seen {where(wrong)}"
    torch.testing.assert_close(lse.double(), want_lse, atol=LSE_LIMITS["exact"], rtol=0)


def assert_same_bits(got, want):
    torch.testing.assert_close(got, want, atol=0, rtol=0)
