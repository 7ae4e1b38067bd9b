"""Inputs and tolerances for the tests that every back end must pass."""

import pytest
import torch

from torch_attn_ops import sage_with_lse
from torch_attn_ops.meta.call import Call

from . import oracle

# The head sizes have different tiles. The interpreter is slow, so it runs most cases at one of them.
each_dim = pytest.mark.parametrize("dim", [64, pytest.param(128, marks=pytest.mark.gpu)])
each_dtype = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])

# Relative L1 error, overall and in the worst row. On normal inputs the first is 1.1% for int8 and 3.7% for int8_fp8.
L1_LIMITS = {"int8": (0.02, 0.06), "int8_fp8": (0.05, 0.12)}
# A row with one key shows that score's INT8 error whole, and in FP8 the rounding of its weight as well.
LSE_LIMITS = {"exact": 1e-3, "int8": 0.08, "int8_fp8": 0.12}
SCORES_AT_ONCE = 2**25


def random_qkv(device, q_len, k_len, dim=64, *, batch=1, heads=1, kv_heads=None, dtype=torch.bfloat16, seed=0):
    generator = torch.Generator().manual_seed(seed)  # on the CPU, so that every machine tests the same numbers
    shapes = [(batch, heads, q_len, dim)] + 2 * [(batch, kv_heads or heads, k_len, dim)]
    return [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes]


def dense_call(q, k, precision, layout="HND"):
    """The description of a plain call, for tests that go to a back end directly."""
    (batch, heads, q_len, dim), (_, kv_heads, k_len, _) = (x.transpose(1, 1 + (layout == "NHD")).shape for x in (q, k))
    sizes = batch, heads, kv_heads, q_len, k_len, dim, dim
    options = None, False, "bottom_right", (-1, -1), 0.0, 0.0, False, frozenset()
    return Call(q.device, q.dtype, layout, *sizes, *options, precision, "auto")


def reference(q, k, v, *, is_causal=False, align="bottom_right", **options):
    """The oracle's answer for HND inputs, taken a few rows at a time where the scores would not fit in memory."""
    q_len, k_len = q.shape[2], k.shape[2]
    step = max(1, SCORES_AT_ONCE // max(1, q.shape[0] * q.shape[1] * k_len))
    if step >= q_len:
        return oracle.attention(q, k, v, is_causal=is_causal, align=align, **options)
    last_key = torch.arange(q_len, device=q.device)[:, None] + (k_len - q_len if align == "bottom_right" else 0)
    parts = [
        oracle.attention(
            rows, k, v, attn_mask=torch.arange(k_len, device=q.device) <= last if is_causal else None, **options
        )
        for rows, last in zip(q.split(step, 2), last_key.split(step), strict=True)
    ]
    return tuple(torch.cat(part, 2) for part in zip(*parts, strict=True))


def relative_l1(got, want):
    return ((got.double() - want).abs().sum() / want.abs().sum()).item()


def assert_right(out, lse, q, k, v, precision, **options):
    """Holds a result for HND inputs to its precision's tolerance. `lse` may be None."""
    want, want_lse = reference(q, k, v, **options)
    assert (out.shape, out.dtype) == (want.shape, q.dtype)
    assert out.isfinite().all()
    assert not out[want_lse == -torch.inf].any()
    error = (out.double() - want).abs()
    if precision == "exact":
        naive = reference(q, k, v, dtype=q.dtype, **options)[0]
        if not naive.isfinite().all():  # its scores overflowed 16 bits
            naive = reference(q, k, v, dtype=torch.float32, **options)[0]
        rounding = torch.finfo(q.dtype).eps * want.abs().max().clamp(min=torch.finfo(q.dtype).tiny)
        assert error.max() <= 2 * (naive - want).abs().max() + rounding
    else:
        overall, by_row = L1_LIMITS[precision]
        if want.any(-1).sum() >= 8:  # fewer rows do not average out
            assert error.sum() <= overall * want.abs().sum()
        assert (error.sum(-1) / want.abs().sum(-1)).nan_to_num(0).max() <= by_row
    if lse is not None:
        assert lse.dtype == torch.float32
        torch.testing.assert_close(lse.double(), want_lse, atol=LSE_LIMITS[precision], rtol=1e-5)


def check(q, k, v, backend, precision, **options):
    """Runs HND inputs, compares with the oracle, and returns (out, lse)."""
    out, lse = sage_with_lse(q, k, v, backend=backend, precision=precision, **options)
    assert_right(out, lse, q, k, v, precision, **options)
    return out, lse


def assert_same_bits(got, want):
    torch.testing.assert_close(got, want, atol=0, rtol=0)
