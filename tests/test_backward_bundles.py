"""On the cuda back end one job may take several of the query heads that share a KV head."""

import importlib

import pytest
import torch

from .cases import every_option, uniform
from .gradient_cases import assert_same_gradients, both_backwards, check_each, dense, pose, solve

pytestmark = [pytest.mark.gpu, pytest.mark.backward]
HEADS, KV_HEADS = 12, 2


@pytest.fixture(params=[2, 6], ids=["some_heads", "all_heads"])
def bundled(request, backend, monkeypatch):
    """Left alone, only calls that are too large for the oracle would get bundles."""
    if backend != "cuda":
        pytest.skip("it has no bundles")
    module = importlib.import_module("torch_attn_ops.backends.cuda.backward")
    monkeypatch.setattr(module, "_plan", module._plan.__wrapped__)
    monkeypatch.setattr(module, "backward_bundles", lambda *_: HEADS // request.param)


@pytest.mark.usefixtures("bundled", "poisoned_allocations")
@both_backwards
def test_lengths_and_layouts(backend, precision, device, monkeypatch):
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: False)
    sizes = 3, HEADS, KV_HEADS
    problems = {
        "causal": dense(device, 601, 1333, sizes=sizes, is_causal=True, tensor_layout="NHD"),
        "window": dense(device, 707, 259, 64, sizes=sizes, window_size=(70, 9)),
        "short": dense(device, 3, 3001, 64, sizes=sizes),
    }
    check_each(problems.items(), backend, precision)


@pytest.mark.usefixtures("bundled")
@pytest.mark.parametrize("form", ["dense", "packed"])
@both_backwards
def test_each_head_has_its_own_options(backend, precision, device, form):
    inputs, options = every_option(device, form, (2, HEADS, KV_HEADS, 203, 333))
    changes = {"softcap": 0.0, "scale": -0.07} if form == "packed" else {}
    check_each([(form, pose(inputs, **options | changes))], backend, precision)


@pytest.mark.usefixtures("bundled")
@pytest.mark.precisions("exact")
def test_each_head_skips_its_own_blocks(backend, precision, device):
    shown = (uniform(device, 2, HEADS, 4, 5) > 0.6).repeat_interleave(128, 2).repeat_interleave(128, 3)
    problem = dense(device, 512, 640, sizes=(2, HEADS, KV_HEADS), attn_mask=shown)
    check_each([("blocks", problem)], backend, precision)


@pytest.mark.usefixtures("bundled")
@both_backwards
def test_the_same_bits_on_every_run(backend, precision, device):
    problem = dense(device, 603, 1301, sizes=(3, HEADS, KV_HEADS), is_causal=True, deterministic=True)
    first = solve(problem, backend, precision)
    for _ in range(4):
        assert_same_gradients(solve(problem, backend, precision), first, problem)
