"""Values that break attention kernels: degenerate, huge, offset, peaked and not finite."""

import pytest
import torch

from .cases import (
    FP8_VALUES,
    L1_LIMITS,
    assert_same_bits,
    attend,
    attend_with_lse,
    check,
    each_dim,
    each_dtype,
    every_precision,
    on_gpu,
    random_qkv,
    reference,
    relative_l1,
)

pytestmark = [each_dim, every_precision]


def usual_error(precision):
    return L1_LIMITS["fp8" if precision == "fp8" else "int8_fp8"][0]


def test_equal_keys_and_equal_values(backend, precision, device, dim):
    q, k, v = random_qkv(device, 20, 200, dim)
    out, _ = check(q, k[:, :, :1].repeat(1, 1, 200, 1), v.fill_(0.001), backend, precision)
    assert_same_bits(out, v[:, :, :20])


def test_a_zero_channel_stays_zero(backend, precision, device, dim):
    q, k, v = random_qkv(device, 20, 200, dim)
    v[..., 3] = 0
    assert not check(q, k, v, backend, precision)[0][..., 3].any()


@pytest.mark.parametrize("size", [0.0, 1e-7])
@pytest.mark.parametrize("which", range(3), ids=["q", "k", "v"])
def test_a_vanishing_input(backend, precision, device, dim, which, size):
    inputs = random_qkv(device, 20, 200, dim)
    inputs[which] *= size
    check(*inputs, backend, precision)


def test_fp16_inputs_below_the_normal_range(backend, precision, device, dim):
    q, k, v = random_qkv(device, 20, 200, dim, dtype=torch.float16)
    check(q * 1e-7, k * 1e-7, v, backend, precision)


def test_sums_beyond_fp16(backend, precision, device, dim):
    q, k, v = random_qkv(device, 20, 700, dim, dtype=torch.float16)
    out, _ = check(q.zero_(), k, v + 2000, backend, precision)
    assert (out - 2000).abs().max() <= 1


def test_bf16_channels_beyond_fp16(backend, precision, device, dim):
    q, k, v = random_qkv(device, 40, 300, dim)
    v[..., ::2] *= 1e5
    out, _ = check(q, k, v, backend, precision)
    assert relative_l1(out[..., 1::2], reference(q, k, v)[0][..., 1::2]) < usual_error(precision)


@each_dtype
def test_values_at_the_largest_of_their_dtype(backend, precision, device, dim, dtype):
    q, k, v = random_qkv(device, 40, 300, dim, dtype=dtype)
    v = v.sign()
    v[..., 0], v[..., 1], v[..., 2] = 1, -1, 1
    v[:, :, 0, 2] = -1  # leaves this channel no center to take out
    v *= torch.finfo(dtype).max
    out = attend(q, k, v, backend=backend, precision=precision)
    want = reference(q, k, v)[0]
    assert out.isfinite().all()
    assert relative_l1(out[..., :3], want[..., :3]) < 0.01
    assert relative_l1(out[..., 3:], want[..., 3:]) < usual_error(precision)


def test_an_offset_in_k(backend, precision, device, dim):
    q, k, v = random_qkv(device, 70, 300, dim, dtype=torch.float16)
    shifted = k + 50
    want = reference(q, shifted, v)[0]
    with_offset, without = (check(q, keys, v, backend, precision)[0] for keys in (shifted, shifted - 50))
    assert relative_l1(with_offset, want) < 1.2 * relative_l1(without, want)


@pytest.mark.parametrize("k_len", [1024, *(pytest.param(n, marks=pytest.mark.gpu) for n in (4096, 18432, 131072))])
def test_an_offset_in_v(backend, precision, device, dim, k_len):
    q, k, v = random_qkv(device, 64, k_len, dim, heads=2)
    v += 4
    v[:, 1, 0] = -1  # in this head no channel has a center to take out
    out, want = attend(q, k, v, backend=backend, precision=precision), reference(q, k, v)[0]
    assert max(relative_l1(out[:, head], want[:, head]) for head in range(2)) < 0.01


def with_scores(scores, dim, q_len=20):
    """q and k whose product, at a scale of 1, is `scores` in every row."""
    q = scores.new_zeros(1, 1, q_len, dim, dtype=torch.bfloat16)
    k = q.new_zeros(1, 1, len(scores), dim)
    q[..., 0], k[..., 0] = 1, scores
    return q, k


@pytest.mark.parametrize("k_len", [2048, pytest.param(16384, marks=pytest.mark.gpu)])
def test_peaks_at_both_ends(backend, precision, device, dim, k_len):
    scores = torch.zeros(k_len, device=device)
    scores[[0, -1]] = 8
    q, k = with_scores(scores, dim)
    v = torch.ones_like(k)
    v[:, :, [0, -1], 1] = 0  # this channel shows the share of all the small weights
    out = attend(q, k, v, scale=1.0, backend=backend, precision=precision)
    torch.testing.assert_close(
        out.double(), reference(q, k, v, scale=1.0)[0], atol=0, rtol=0.05 if precision in FP8_VALUES else 0.02
    )


@pytest.mark.parametrize("slope", [0.004, -0.004, 0.06, -0.06])
def test_scores_that_rise_or_fall(backend, precision, device, dim, slope):
    q, k = with_scores(torch.arange(-512, 512, device=device) * slope, dim)
    v = random_qkv(device, 1, 1024, dim)[2]
    out = attend(q, k, v + 1, scale=1.0, backend=backend, precision=precision)
    coarse = precision == "fp8" and abs(slope) > 0.01  # e4m3 holds a score of 30 only to within 1
    limit = 0.005 if precision == "exact" else 0.1 if coarse else 0.03
    assert relative_l1(out, reference(q, k, v + 1, scale=1.0)[0]) < limit


@each_dtype
# By the jump among 2,000 keys Hopper has set some of its FP8 sums aside, since a deterministic call is not cut by keys.
@pytest.mark.parametrize("keys", [600, on_gpu(2000)])
def test_scores_that_jump(backend, precision, device, dim, dtype, keys):
    """Each row's scores jump by another amount in a middle tile: from hardly at all to past fp32's range of weights."""
    jumps = torch.tensor([0, 3, 6, 9, 20, 45, 52, 60, 75, 82, 90, 120, 1000], device=device)
    q, k, v = random_qkv(device, len(jumps), keys, dim, dtype=dtype)
    q.zero_()[..., 0] = jumps
    k.zero_()[:, :, 260:270, 0] = 1
    out, lse = attend_with_lse(q, k, v + 1, scale=1.0, deterministic=True, backend=backend, precision=precision)
    want, want_lse = reference(q, k, v + 1, scale=1.0)
    assert max(map(relative_l1, out[0, 0], want[0, 0])) < (0.03 if precision in FP8_VALUES else 0.005)
    torch.testing.assert_close(lse.double(), want_lse, atol=0.1, rtol=1e-5 if precision == "exact" else 0.07)


@pytest.mark.gpu
def test_small_weights_after_a_sink(backend, precision, device, dim):
    """Next to the first key's weight the others are too small for FP8, but together they are a twentieth of the row."""
    scores = torch.zeros(32768, device=device)
    scores[0] = 13.25
    q, k = with_scores(scores, dim)
    v = torch.ones_like(k)
    v[:, :, 0] = 0
    out = attend(q, k, v, scale=1.0, backend=backend, precision=precision)
    assert relative_l1(out, reference(q, k, v, scale=1.0)[0]) < 0.05


@pytest.mark.parametrize("score", [-120.0, -250_000.0, 250_000.0])
def test_every_score_far_from_zero(backend, precision, device, dim, score):
    q, k, v = random_qkv(device, 20, 192, dim)
    q, k = (q * 2).round() / 2, (k * 2).round() / 2  # fp32 then holds the products exactly
    q[..., 0], k[..., 0] = 8, score / 8 / 0.125
    out, lse = attend_with_lse(q, k, v, scale=0.125, backend=backend, precision=precision)
    want, want_lse = reference(q, k, v, scale=0.125)
    assert relative_l1(out, want) < {"exact": 0.01, "int8": 0.03, "int8_fp8": 0.06, "fp8": 0.085}[precision]
    torch.testing.assert_close(lse.double(), want_lse, atol=0.1, rtol=0)


@pytest.mark.parametrize("size", [1e5, 1e10, 3e38, -3e38])
@pytest.mark.parametrize("carrier", ["inputs", "scale"])
def test_scores_of_any_finite_size(backend, precision, device, dim, carrier, size):
    """Each query has one key that beats the others by far, in the first, a middle or the last tile."""
    winners = [0, 150, 299]
    q, k, v = random_qkv(device, 3, 300, dim)
    q.zero_()[0, 0, range(3), range(3)] = 1 if size > 0 else -1
    k.fill_(0.7)[0, 0, winners, range(3)] = 0.97 if size > 0 else 0.4
    scale = abs(size)
    if carrier == "inputs":
        q, k, scale = q * scale**0.5, k * scale**0.5, 1.0
    else:
        q, scale = q * 4, scale / 4
    out, lse = attend_with_lse(q, k, v, scale=scale, backend=backend, precision=precision)
    assert relative_l1(out, v[:, :, winners].double()) <= (0.04 if precision in FP8_VALUES else 0.004)
    torch.testing.assert_close(lse.double(), reference(q, k, v, scale=scale)[1], atol=0, rtol=0.01)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("which", range(3), ids=["q", "k", "v"])
def test_what_is_not_finite_stays_so(backend, precision, device, dim, which, poison):
    inputs = random_qkv(device, 20, 200, dim, heads=2)
    clean = attend(*inputs, backend=backend, precision=precision)
    inputs[which][0, 0, 7, 5] = poison
    out = attend(*inputs, backend=backend, precision=precision)
    spoilt = ~reference(*inputs)[0].isfinite()
    assert spoilt.any()
    assert not out[spoilt].isfinite().any()
    assert_same_bits(out[:, 1], clean[:, 1])


def test_the_future_does_not_leak(backend, precision, device, dim):
    q, k, v = random_qkv(device, 300, 300, dim)
    before = attend(q, k, v, is_causal=True, backend=backend, precision=precision)
    v[:, :, -1] *= 1000
    after = attend(q, k, v, is_causal=True, backend=backend, precision=precision)
    if precision in FP8_VALUES:  # V's scales span the tokens, so the rounding changes
        assert relative_l1(after[:, :, :-1], reference(q, k, v, is_causal=True)[0][:, :, :-1]) < usual_error(precision)
    else:
        assert_same_bits(after[:, :, :-1], before[:, :, :-1])


@pytest.mark.parametrize(("spread", "growth"), [(1, 30), (6, 100)])
def test_a_later_query_and_key_change_no_bit_of_an_exact_row(backend, device, dim, spread, growth):
    q, k, v = random_qkv(device, 700, 700, dim)
    q *= spread
    before = attend(q, k, v, is_causal=True, backend=backend, precision="exact")
    q[:, :, -1] *= growth
    k[:, :, -1] *= -0.5
    after = attend(q, k, v, is_causal=True, backend=backend, precision="exact")
    assert_same_bits(after[:, :, :-1], before[:, :, :-1])


def test_scores_past_fp32_give_no_wrong_number(backend, precision, device, dim):
    q, k, v = random_qkv(device, 20, 200, dim)
    q, k = q * 3e19, k * 3e19
    out, want = attend(q, k, v, scale=1.0, backend=backend, precision=precision), reference(q, k, v, scale=1.0)[0]
    finite = out.isfinite().all(-1)
    assert not finite.any() or relative_l1(out[finite], want[finite]) < 0.3  # rounding may pick another winner
