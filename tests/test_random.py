"""Seeded random combinations of ops, options, shapes, strides, dtypes and ranges of values, against the oracles.

TORCH_ATTN_OPS_RANDOM=0-99,0-49 pytest tests/test_random.py -k "draws and (cuda or triton)"
"""

import random

import pytest
import torch

from torch_attn_ops.backends.torch import parts
from torch_attn_ops.dispatch.choice import backend_named

from .cases import ROUNDING, check, every_precision, next_kept, skip_unless_served
from .conftest import BACKENDS
from .ops_helpers import assert_matches_oracle
from .random_cases import DTYPES, draw_call, draw_features
from .random_draws import Draw, wanted_run
from .random_variants import variant_of

RUN = wanted_run()


def marked(variant):
    marks = [pytest.mark.needs_fp8] * ("fp8" in variant.precision) + [pytest.mark.backward] * (variant.op == "backward")
    return pytest.param(variant, marks=marks, id=str(variant))


@pytest.fixture
def passes_run(backends_run, monkeypatch):
    """`backends_run`, with staging."""
    for name in BACKENDS:
        module = backend_named(name)
        monkeypatch.setattr(
            module, "stage", lambda *args, name=name, run=module.stage: (backends_run.append(name), run(*args))
        )
    return backends_run


@pytest.mark.parametrize("variant", [marked(variant_of(seed)) for seed in RUN.seeds])
def test_draws(backend, device, variant, passes_run, record_property):
    if variant.op != "kvcache" or max(variant.dim, variant.value_dim) <= 256:  # a cache's heads may be wider
        skip_unless_served(backend, variant.dtype, variant.dim, variant.value_dim)
    elif variant.dtype == torch.float32:
        skip_unless_served(backend, variant.dtype)
    run, failures = RUN.sized_for(backend, device), []
    for number in run.draws:
        passes_run.clear()
        if failure := Draw(variant, number, run.longest, device).failure(backend):
            failures.append(failure)
        elif set(passes_run) != {backend}:
            failures.append(f"draw {number} ran on {passes_run}")
        if device.type == "cuda" and torch.cuda.memory_reserved() > 2**30:  # parallel test processes share the card
            torch.cuda.empty_cache()
    record_property("cases", len(run.draws))
    record_property("wrong", len(failures))
    if failures:
        pytest.fail("\n".join([f"{len(failures)} of {len(run.draws)} draws are wrong", *failures]), pytrace=False)


def small_call(seed, device, dims):
    rng, dtype = random.Random(seed), list(DTYPES.values())[seed % 4]
    return draw_call(rng, device, dtype, *rng.choices(dims, k=2), draw_features(rng), [0, 1, 2, 7, 19, 40, 150])


@pytest.mark.parametrize("seed", range(160))
def test_gradients_on_the_torch_back_end(device, seed, monkeypatch):
    if seed % 3 == 0:  # as a long call is cut up
        monkeypatch.setattr(parts, "tile_elements", lambda device: 6000)
    if seed % 5 == 0:
        monkeypatch.setattr(parts, "is_capturing", lambda device: True)
    inputs, options = small_call(seed, device, (1, 5, 16, 24))
    for leaf in *inputs, options.get("sinks"), options.get("attn_mask"):
        if leaf is not None and leaf.is_floating_point():
            leaf.requires_grad_()
    before, kept = [x.clone() for x in inputs], next_kept(*inputs[:2], **options)
    assert_matches_oracle(inputs, ROUNDING[inputs[0].dtype], kept, backend="torch", **options)
    torch.testing.assert_close(inputs, before, rtol=0, atol=0)


@every_precision
@pytest.mark.parametrize("seed", range(25))
def test_every_precision_on_the_torch_back_end(device, precision, seed):
    inputs, options = small_call(seed, device, (24, 32, 48))
    check(*inputs, "torch", precision, **options)
