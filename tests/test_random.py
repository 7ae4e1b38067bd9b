"""Seeded random combinations of options, shapes, strides and dtypes, against the oracle."""

import random

import pytest
import torch

from torch_attn_ops.backends.torch import parts
from torch_attn_ops.meta.call import PRECISIONS

from .cases import ROUNDING, check, every_precision, next_kept, skip_unless_served
from .ops_helpers import assert_matches_oracle
from .random_cases import DTYPES, draw_call, draw_features


def kernel_variants(count):
    for seed in range(count):
        rng = random.Random(seed)
        precision, dtype = PRECISIONS[seed % 4], "fp32" if seed % 11 == 10 else rng.choice(["fp16", "bf16"])
        dim = rng.choice([32, 64, 64, 80, 128, 128, 136, 256])
        value_dim = rng.choice([dim, dim, 48, 128, 200])
        features = draw_features(rng)
        name = "-".join([str(seed), precision, dtype, f"D{dim}_{value_dim}", "+".join(features)])
        marks = [pytest.mark.gpu] if seed >= 16 else []
        yield pytest.param(seed, precision, DTYPES[dtype], dim, value_dim, features, id=name, marks=marks)


@pytest.mark.parametrize(
    ("seed", "precision", "dtype", "dim", "value_dim", "features"), list(kernel_variants(32)), indirect=["precision"]
)
@pytest.mark.parametrize("draw", [0, *(pytest.param(draw, marks=pytest.mark.gpu) for draw in range(1, 5))])
def test_forward(backend, device, seed, precision, dtype, dim, value_dim, features, draw):
    skip_unless_served(backend, dtype, dim, value_dim)
    lengths = [0, 1, 7, 64, 129, 192, 333, 640, 1001] if draw else [1, 7, 40, 70, 131]
    inputs, options = draw_call(random.Random(f"{seed} {draw}"), device, dtype, dim, value_dim, features, lengths)
    check(*inputs, backend, precision, **options)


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
