"""Gradients that are asked to be deterministic have the same bits on every run."""

import pytest
import torch

from .cases import uniform
from .gradient_cases import (
    assert_same_gradients,
    check_gradients,
    dense,
    packed,
    solve,
    watch_backward,
    with_options,
)
from .layouts import MANY

pytestmark = pytest.mark.backward

RUNS = 12


@pytest.fixture
def torch_is_deterministic():
    torch.set_deterministic_debug_mode("error")  # use_deterministic_algorithms(True), without importing Inductor
    yield
    torch.set_deterministic_debug_mode("default")


@pytest.mark.parametrize("asked_by", ["argument", "torch"])
def test_the_request_reaches_the_back_end(backend, device, asked_by, monkeypatch, request):
    seen = []
    watch_backward(monkeypatch, backend, lambda run, call, *rest: (seen.append(call.deterministic), run(call, *rest)))
    problem = dense(device, 5, 20)
    solve(problem, backend)
    if asked_by == "torch":
        request.getfixturevalue("torch_is_deterministic")
    check_gradients(with_options(problem, deterministic=asked_by == "argument"), backend)
    assert seen == [False, True]


def crowded(name, device):
    """Many tiles add to each element of each gradient, and there are more tiles than multiprocessors."""
    lengths, wanted = (603, 1301), ("q", "k", "v", "attn_mask")
    blocks = (uniform(device, 3, 8, 5, 11) > 0.5).repeat_interleave(128, 2).repeat_interleave(128, 3)
    if name == "packed":
        return packed(device, [*MANY[:12], 700], [*MANY[70:82], 1500], 8, is_causal=True)
    options = {
        "dense": {},
        "causal": {"is_causal": True},
        "top_left": {"is_causal": True, "align": "top_left"},
        "window": {"window_size": (500, 130)},
        "mask": {"attn_mask": blocks[..., : lengths[0], : lengths[1]].contiguous()},
        "sinks": {"sinks": 6 * uniform(device, 8)},
        "fp16_D64": {"is_causal": True, "dim": 64, "dtype": torch.float16},
        "D256": {"is_causal": True, "dim": 256},
        # In fp32, so that rounding the sum to 16 bits does not hide its order.
        "mask_gradient": {"attn_mask": uniform(device, *lengths), "wanted": wanted},
        "key_mask_gradient": {"attn_mask": uniform(device, 1, lengths[1]), "wanted": wanted},
    }[name]
    return dense(device, *lengths, sizes=(3, 8, 8 if name == "dense" else 2), **options)


def assert_repeats(problem, backend, precision="exact"):
    first = check_gradients(problem, backend, precision)
    rival, stream = torch.ones(2048, 2048, device=problem.grad_out.device), torch.cuda.Stream()
    torch.cuda.synchronize()
    for run in range(RUNS):
        with torch.cuda.stream(stream):  # takes multiprocessors away, so that blocks start in another order
            for _ in range(run % 4):
                rival @ rival
        assert_same_gradients(solve(problem, backend, precision), first, problem, f"run {run}:")
    torch.cuda.synchronize()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("precision", "name"),
    [
        *(("exact", name) for name in ("dense", "causal", "top_left", "window", "packed", "mask", "sinks")),
        *(("exact", name) for name in ("fp16_D64", "D256", "mask_gradient", "key_mask_gradient")),
        *(("fp8", name) for name in ("dense", "causal")),
    ],
    indirect=["precision"],
)
def test_the_same_bits_on_every_run(backend, precision, device, name):
    if backend == "cuda" and name.endswith("gradient"):
        pytest.skip("the cuda back end gives no gradient for a mask")
    assert_repeats(with_options(crowded(name, device), deterministic=True), backend, precision)


@pytest.mark.gpu
def test_the_same_bits_in_torchs_deterministic_mode(backend, device):
    problem = crowded("causal", device)
    torch.use_deterministic_algorithms(True)
    try:
        assert_repeats(problem, backend)
    finally:
        torch.use_deterministic_algorithms(False)
