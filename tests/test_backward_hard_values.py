"""Values that break backward kernels: degenerate, offset, far from zero, and too large for fp16."""

import pytest
import torch

from torch_attn_ops import merge

from .cases import ROUNDING, assert_same_bits, attend_with_lse, on_gpu, relative_l1, uninterpreted
from .gradient_cases import (
    FP8_L1,
    assert_right_gradients,
    both_backwards,
    check_each,
    check_gradients,
    dense,
    errors,
    lengths_for,
    locate,
    solve,
    truth,
)
from .gradient_oracle import differentiate

pytestmark = [both_backwards, pytest.mark.backward, pytest.mark.thinned]


def test_equal_keys_and_equal_values(backend, precision, device):
    problem = dense(device, *lengths_for(device))
    _, k, v = problem.inputs
    k[:], v[:] = k[:, :, :1].clone(), 0.001
    check_gradients(problem._replace(grad_lse=problem.grad_lse * 0), backend, precision)


@pytest.mark.parametrize("size", [0.0, uninterpreted(1e-7)])
def test_a_vanishing_input(backend, precision, device, size):
    def problems():
        for at, name in enumerate("qkv"):
            problem = dense(device, *lengths_for(device))
            problem.inputs[at].mul_(size)
            yield name, problem._replace(grad_lse=problem.grad_lse * 0)

    check_each(problems(), backend, precision)


def test_channels_of_v_that_are_zero_constant_or_huge(backend, precision, device):
    """Dropout keeps a constant channel from cancelling. The huge ones get small gradients, so all channels count."""
    problem = dense(device, *lengths_for(device), dropout_p=0.3)
    v = problem.inputs[2]
    v[..., 3], v[..., 4] = 0, 8
    plain = errors(problem, backend, precision)
    v[..., 64:] *= 2**17
    problem.grad_out[..., 64:] /= 2**17
    found = errors(problem, backend, precision)
    assert max(plain.values()) < (FP8_L1 if precision == "fp8" else ROUNDING[v.dtype]), plain
    assert all(found[name] < 1.2 * plain[name] for name in plain), f"{found}, {plain=}"


@pytest.mark.uninterpreted
def test_sums_beyond_fp16(backend, precision, device):
    """dO @ V.T and delta are beyond fp16, and their difference is not."""
    problem = dense(device, 20, 700, 64, dtype=torch.float16, is_causal=True)
    problem.inputs[0].zero_()
    problem.inputs[2].add_(2000)
    problem.grad_out.add_(1)
    check_gradients(problem, backend, precision)


def test_a_row_with_one_key_has_next_to_no_dq(backend, precision, device):
    """dO @ V.T and delta must cancel. In fp8 they do only if both take the same rounded dO and V."""
    problem = dense(device, 20, 20, sizes=(1, 4, 1), is_causal=True)
    got = check_gradients(problem._replace(grad_lse=problem.grad_lse * 0), backend, precision)
    assert got["q"][:, :, 0].abs().mean() < ROUNDING[torch.bfloat16]


@pytest.mark.uninterpreted
def test_an_offset_in_k(backend, precision, device):
    """Only fp8 takes K's mean out for dQ. The exact dQ multiplies dS's rounding by it, as naive PyTorch does."""
    problem = dense(device, *lengths_for(device), 64, dtype=torch.float16, is_causal=True)
    problem.grad_lse.zero_()
    problem.inputs[1].add_(50)
    check_gradients(problem, backend, precision)
    shifted = errors(problem, backend, precision)
    problem.inputs[1].sub_(50)
    plain = errors(problem, backend, precision)
    assert all(shifted[name] < 1.2 * plain[name] for name in ("qkv" if precision == "fp8" else "kv")), (shifted, plain)


@pytest.mark.parametrize("k_len", [uninterpreted(1024), pytest.param(131_072, marks=pytest.mark.gpu)])
def test_an_offset_in_v(backend, precision, device, k_len):
    """e4m3 rounds a value of 4 by a tenth of V's spread. Delta's share must cancel, or dK would be far worse."""
    problem = dense(device, 64, k_len)
    problem.inputs[2].add_(4)
    check_gradients(problem, backend, precision)
    found = errors(problem, backend, precision)
    assert max(found.values()) < (0.15 if precision == "fp8" else 2 * ROUNDING[torch.bfloat16]), found


@pytest.mark.uninterpreted
@pytest.mark.parametrize("k_len", [1024, on_gpu(16_384)])
def test_peaks_at_both_ends_and_scores_that_rise_or_fall(backend, precision, device, k_len):
    def problems():
        ramp = torch.linspace(-2, 2, k_len, device=device)
        for name, scores in ("peaks", 8.0 * (ramp.abs() == 2)), ("rising", ramp), ("falling", -ramp):
            problem = dense(device, 20, k_len, scale=1.0)
            q, k, _ = problem.inputs
            q.zero_()[..., 0], k.zero_()[..., 0] = 1, scores
            yield name, problem

    check_each(problems(), backend, precision)


@pytest.mark.uninterpreted
def test_halves_with_opposite_offsets_merge(backend, precision, device):
    def in_halves(q, k, v):
        halves = zip(k.chunk(2, 2), v.chunk(2, 2), strict=True)
        return merge(*zip(*(attend_with_lse(q, *x, backend=backend, precision=precision) for x in halves), strict=True))

    problem = dense(device, 37, 266, sizes=(1, 4, 2))
    problem.inputs[1][:, :, :133] += 5
    problem.inputs[1][:, :, 133:] -= 5
    assert_right_gradients(differentiate(in_halves, problem), problem, precision)


@pytest.mark.uninterpreted
def test_the_future_does_not_leak_into_dq(backend, precision, device):
    problem = dense(device, 300, 300, is_causal=True, deterministic=True)
    before = solve(problem, backend, precision)["q"][:, :, :-1]
    problem.inputs[2][:, :, -1] *= 1000
    after = solve(problem, backend, precision)["q"][:, :, :-1]
    if precision == "fp8":  # V's scales span the tokens, so the rounding changes
        assert relative_l1(after, truth(problem)["q"][:, :, :-1]) < FP8_L1
    else:
        assert_same_bits(after, before)


@pytest.mark.parametrize("score", [-120.0, -250_000.0, uninterpreted(250_000.0)])
def test_every_score_far_from_zero(backend, precision, device, score):
    problem = dense(device, 192 if device.type == "cuda" else 20, 192, scale=0.125)
    q, k, _ = (x.mul_(1.6).round_().div_(2) for x in problem.inputs)  # fp32 then holds the products exactly
    q[..., 0], k[..., 0] = 8, score
    check_gradients(problem, backend, precision)


@pytest.mark.gpu
@pytest.mark.precisions("exact")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def test_narrow_heads(backend, precision, device, dtype):
    """On the cuda back end their lse and delta are subtracted by the tensor cores, lse in units of the scale."""

    def narrow(**options):
        return dense(device, 203, 333, 64, dtype=dtype, is_causal=True, **options)

    def problems():
        for scale in (-0.06, 0.0, 1e-35, 1e-20):
            yield f"{scale=}", narrow(scale=scale)
        for score in (-240.0, 240.0, -2000.0):
            problem = narrow(scale=0.125)
            q, k, _ = (x.mul_(1.6).round_().div_(2) for x in problem.inputs)
            q[..., 0], k[..., 0] = 8, score
            yield f"{score=}", problem
        problem = narrow()
        problem.inputs[2].add_(4)
        yield "an offset in v", problem

    check_each(problems(), backend, precision)


@pytest.mark.precisions("exact")
def test_rows_with_one_huge_score(backend, precision, device):
    """Any gap between the forward's score and the backward's would be multiplied by the score."""
    problem = dense(device, 20, lengths_for(device)[1], scale=1e7 / 3)
    if device.type == "cpu":  # NumPy's order of summing depends on the tiles' shapes, so the products must be exact
        for x in problem.inputs[:2]:
            x.mul_(8).round_().div_(8)
    got, want = solve(problem, backend, precision), truth(problem)
    torch.testing.assert_close(got["v"].double(), want["v"], atol=0.03, rtol=ROUNDING[torch.bfloat16])
    assert all(x.isfinite().all() for x in got.values())


@pytest.mark.parametrize("kind", ["rows", uninterpreted("keys")])
def test_a_mask_of_the_lowest_finite_value(backend, precision, device, kind):
    """A row that has nothing else weighs all its keys alike, and its lse has no room for their number."""
    q_len, k_len = lengths_for(device)
    heads, rows = (1 + (device.type == "cuda"), q_len) if kind == "rows" else (1, 1)
    mask = torch.zeros(2, heads, rows, k_len, dtype=torch.bfloat16, device=device)
    mask[..., k_len // 3 :] = mask[1, :, :150:2] = torch.finfo(mask.dtype).min
    check_gradients(dense(device, q_len, k_len, sizes=(2, heads, 1), attn_mask=mask), backend, precision)


@pytest.mark.uninterpreted
@pytest.mark.precisions("exact")
def test_sinks_far_from_the_scores(backend, precision, device):
    sinks = torch.tensor([-torch.inf, -200.0, 30.0, 1e30], device=device)
    check_gradients(dense(device, 20, 40, sizes=(1, 4, 4), sinks=sinks), backend, precision)


@pytest.mark.parametrize("name", ["q", uninterpreted("k"), "v"])
def test_an_overflow_gives_inf(backend, precision, device, name):
    """Loss scaling skips a step on inf, and would take a saturated gradient for a true one. dS stays in range."""
    problem = dense(device, 60, 60, 64, dtype=torch.float16, is_causal=True)
    q, k, v = problem.inputs
    if name == "v":
        problem.grad_out.sign_()[..., :32].abs_()
        problem.grad_out.mul_(60_000)
        v.mul_(2**-8)
    else:
        problem.grad_out.mul_(256)
        (k if name == "q" else q).mul_(4096)
        (q if name == "q" else k).div_(4096)
    got, want = solve(problem, backend, precision)[name], truth(problem)[name]
    beyond = want.abs() > 2.5 * torch.finfo(torch.float16).max
    assert beyond.any()
    wrong = beyond & (got != want.sign() * torch.inf)
    assert not wrong.any(), f"{got[wrong][:5].tolist()} {locate(wrong)}"


@pytest.mark.uninterpreted
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_an_incoming_gradient_that_is_not_finite_stays_so(backend, precision, device, poison):
    problem = dense(device, *lengths_for(device), sizes=(1, 2, 2))
    problem.grad_out[0, 0, 7, 5] = poison
    got = solve(problem, backend, precision)
    for name, spoilt in ("q", got["q"][0, 0, 7]), ("k", got["k"][0, 0]), ("v", got["v"][0, 0, :, 5]):
        assert not spoilt.isfinite().any(), name
        assert got[name][0, 1].isfinite().all(), name
