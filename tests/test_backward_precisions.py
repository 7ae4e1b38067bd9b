"""What each family's gradients are worth on normal inputs, and what is particular to `sage` and `fp8`."""

import pytest
import torch

from .cases import DIM, ROUNDING, attend, on_gpu, reference, relative_l1, uninterpreted
from .conftest import BACKENDS, TRAINING_BACKEND
from .gradient_cases import FP8_L1, assert_right_gradients, dense, errors, lengths_for, solve, truth

pytestmark = pytest.mark.backward

each_size = pytest.mark.parametrize(
    ("q_len", "k_len", "is_causal"), [(64, 130, False), on_gpu(2048, 2048, False), on_gpu(2048, 2048, True)]
)


@each_size
@pytest.mark.thinned
def test_sage_errs_under_three_times_its_forward(backend, precision, device, q_len, k_len, is_causal):
    problem = dense(device, q_len, k_len, is_causal=is_causal, through_lse=False)
    out = attend(*problem.inputs, is_causal=is_causal, backend=backend, precision=precision)
    forward = relative_l1(out, reference(*problem.inputs, is_causal=is_causal)[0])
    got, want = solve(problem, backend, precision), truth(problem)
    found = {name: relative_l1(got[name], want[name]) for name in want}
    assert max(found.values()) < 3 * forward, f"{found}, {forward=}"
    assert_right_gradients(got, problem)


@pytest.mark.precisions("int8", "int8_fp8", "fp8")
@pytest.mark.thinned
def test_each_rebuilt_row_sums_to_one(backend, precision, device):
    """Row i alone sends a gradient to channel i, so that channel of dV adds up to the row's probabilities.

    The rows are peaked, so that another precision's lse would be several percent off.
    """
    problem = dense(device, DIM, lengths_for(device)[1], through_lse=False)
    problem.inputs[0].mul_(8)
    problem.grad_out.copy_(torch.eye(DIM))
    sums = solve(problem, backend, precision)["v"].double().sum(2).flatten()
    torch.testing.assert_close(sums, torch.ones_like(sums), atol=ROUNDING[torch.bfloat16], rtol=0)


@each_size
@pytest.mark.precisions("fp8")
def test_fp8_errs_as_much_as_fp8_products_do(backend, precision, device, q_len, k_len, is_causal):
    found = errors(dense(device, q_len, k_len, is_causal=is_causal, through_lse=False), backend, precision)
    assert all(0.02 < error < FP8_L1 for error in found.values()), found


@pytest.mark.precisions("fp8")
def test_fp8_rounds_the_incoming_gradient_for_dq_and_not_for_dv(backend, precision, device):
    """Nothing else is rounded: the scores are all zero, and every value is as large as its channel's scale."""
    problem = dense(device, 40, 64)
    problem.inputs[0].zero_()
    problem.inputs[2].sign_()
    found = errors(problem._replace(wanted=("q", "v"), grad_lse=problem.grad_lse * 0), backend, precision)
    assert 0.015 < found["q"] < 0.04, found
    assert found["v"] < ROUNDING[torch.bfloat16], found


@pytest.mark.uninterpreted
@pytest.mark.precisions("fp8")
def test_fp8_rounds_alike_on_every_back_end(backend, backends_run, precision, device):
    """Only the forward's weights are rounded otherwise. That reaches delta, which is small beside dO @ V.T here."""
    if backend == "torch":
        pytest.skip("the others are compared with it")
    problem = dense(device, 203, 333, sizes=(2, 4, 2))
    plain = solve(problem, "torch", precision)
    backends_run.clear()
    got = solve(problem, backend, precision)
    found = {name: relative_l1(got[name], plain[name].double()) for name in got}
    assert max(found.values()) < 0.02, found


@pytest.mark.precisions("fp8")
@pytest.mark.parametrize("factor", [1e-10, uninterpreted(1e3), uninterpreted(0.0)])
def test_fp8_is_linear_in_the_incoming_gradient(backend, precision, device, factor):
    """A power of two changes no rounding. The rest of the factor is in the problem, which the oracle checks."""
    problem = dense(device, *lengths_for(device))
    mantissa, exponent = torch.tensor(factor).frexp()
    unit = problem._replace(grad_out=problem.grad_out * mantissa.item(), grad_lse=problem.grad_lse * mantissa.item())
    power = 2.0 ** exponent.item()
    scaled = unit._replace(grad_out=unit.grad_out * power, grad_lse=unit.grad_lse * power)
    got = solve(scaled, backend, precision)
    assert_right_gradients(got, scaled, precision)
    if factor:
        found = {
            name: relative_l1(got[name], x.double() * power) for name, x in solve(unit, backend, precision).items()
        }
        assert max(found.values()) < 1e-4, found


@pytest.mark.precisions("fp8")
def test_fp8_keeps_small_rows_of_the_incoming_gradient_beside_large_ones(backend, precision, device):
    problem = dense(device, *lengths_for(device))
    for x in problem.grad_out, problem.grad_lse:
        x[:, :, ::2] *= 1e-8
    got, want = (x["q"][:, :, ::2] for x in (solve(problem, backend, precision), truth(problem)))
    assert relative_l1(got, want) < FP8_L1


@pytest.mark.gpu
@pytest.mark.precisions("exact", "int8", "fp8")
def test_left_to_choose_a_step_repeats_only_a_quantized_forward(backends_run, precision, device):
    problem = dense(device, *lengths_for(device))
    got = solve(problem, "auto", precision)
    assert backends_run == [BACKENDS[-1]] * (precision == "int8") + [TRAINING_BACKEND] * 2
    assert_right_gradients(got, problem, "fp8" if precision == "fp8" else "exact")
