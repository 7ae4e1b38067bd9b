"""The gradients' tolerances catch the faults that kernels have, and say where they are."""

import pytest
import torch

from .gradient_cases import assert_right_gradients, dense, solve, truth, with_options

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def problem():
    """Its first rows have gradients ten times those of its last, so the largest error says little about the last."""
    return dense(CPU, 256, 256, 64, is_causal=True, sinks=torch.ones(1))


@pytest.fixture
def right(problem, precision):
    got = solve(problem, "torch", precision)
    assert_right_gradients(got, problem, precision)
    return got


@pytest.mark.precisions("exact", "fp8")
@pytest.mark.parametrize("name", "qkv")
def test_a_row_that_is_not_written(problem, precision, right, name):
    right[name][:, :, 200] = 0
    with pytest.raises(AssertionError, match=rf"d{name}: .* rows 200;"):
        assert_right_gradients(right, problem, precision)


@pytest.mark.parametrize(
    ("precision", "name", "factor"),
    [("exact", "q", 1.015), ("exact", "v", 0.985), ("exact", "sinks", 1.1), ("fp8", "k", 1.15)],
    indirect=["precision"],
)
def test_a_wrong_factor(problem, precision, right, name, factor):
    right[name] *= factor
    with pytest.raises(AssertionError, match=f"d{name}: "):
        assert_right_gradients(right, problem, precision)


@pytest.mark.precisions("exact")
def test_one_pair_that_is_hidden(problem, right):
    mask = torch.ones(256, 256, dtype=torch.bool)
    mask[250, 128] = False
    got = solve(with_options(problem, attn_mask=mask), "torch")
    with pytest.raises(AssertionError, match=r"dk: .* rows 128;"):
        assert_right_gradients(got, problem)


@pytest.mark.precisions("exact", "fp8")
def test_a_gradient_of_lse_that_is_dropped(problem, precision):
    with pytest.raises(AssertionError, match="dk: "):
        assert_right_gradients(solve(problem._replace(grad_lse=None), "torch", precision), problem, precision)


@pytest.mark.parametrize(("value", "message"), [(1e-20, "no terms"), (torch.nan, "1 NaN")])
def test_a_stray_value_in_a_row_that_sees_no_key(value, message):
    problem = dense(CPU, 9, 5, is_causal=True)
    got = {name: x.bfloat16() for name, x in truth(problem).items()}
    got["q"][0, 0, 2, 17] = value
    with pytest.raises(AssertionError, match=rf"dq: .*{message}.* rows 2; channels 17\)"):
        assert_right_gradients(got, problem)
