"""The forward tiles of cards other than Hopper give the right numbers. Neither Hopper nor the interpreter uses them."""

import inspect

import pytest
import torch

from .cases import assert_right, attend_with_lse, random_qkv, uniform

pytest.importorskip("triton")

from torch_attn_ops.backends.triton import forward_launch, tiles


@pytest.fixture
def other_cards(monkeypatch):
    monkeypatch.setattr(tiles, "HOPPER", tiles.OTHER_CARDS)
    monkeypatch.setattr(forward_launch, "_plan", inspect.unwrap(forward_launch._plan))  # without its cache


@pytest.mark.usefixtures("other_cards")
@pytest.mark.parametrize("backend", ["triton"], indirect=True)
@pytest.mark.parametrize(
    ("precision", "dtype", "dim"),
    [
        ("exact", torch.float32, 128),
        ("exact", torch.float32, 256),
        ("exact", torch.bfloat16, 128),
        ("int8", torch.float16, 128),
    ],
    ids=str,
)
def test_a_masked_call_over_several_tiles(device, backend, precision, dtype, dim):
    q, k, v = random_qkv(device, 135, 150, dim, dtype=dtype)
    options = {"attn_mask": uniform(device, 135, 150) > 0.3, "is_causal": True}
    out, lse = attend_with_lse(q, k, v, precision=precision, backend=backend, **options)
    assert_right(out, lse, q, k, v, precision, **options)
