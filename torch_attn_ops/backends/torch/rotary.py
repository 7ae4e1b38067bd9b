"""The rotary embedding, and the sequence and index of each token, from which its position follows."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...meta.call import heads_first
from ...meta.device import Capabilities
from ...meta.outputs import accumulator
from ...meta.rotary import Rotary, RotaryTensors
from ...meta.sequences import clamped_bounds
from .arithmetic import without_autocast


class Places(NamedTuple):
    """Each is (batch, tokens), or for packed tokens (1, total)."""

    sequence: Tensor  # some sequence's number even for a token that has none
    offset: Tensor  # from the sequence's first token
    owned: Tensor  # whether the token belongs to a sequence


def places(batch: int, tokens: int, bounds: Tensor | None, device: torch.device) -> Places:
    """For a batch of at least 1."""
    at = torch.arange(tokens, device=device)[None]
    if bounds is None:
        sequence = torch.arange(batch, device=device)[:, None].expand(-1, tokens)
        return Places(sequence, at.expand(batch, -1), torch.ones_like(sequence, dtype=torch.bool))
    bounds = clamped_bounds(bounds, tokens)
    sequence = (torch.searchsorted(bounds, at, right=True) - 1).clamp(0, batch - 1)
    return Places(sequence, at - bounds[sequence], (at >= bounds[0]) & (at < bounds[-1]))


def turned(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    pairs = cos.shape[-1]
    shape, side = ((pairs, 2), -1) if interleaved else ((2, pairs), -2)
    a, b = x[..., : 2 * pairs].unflatten(-1, shape).unbind(side)
    return torch.cat([torch.stack([a * cos - b * sin, a * sin + b * cos], side).flatten(-2), x[..., 2 * pairs :]], -1)


def angles(cos: Tensor, sin: Tensor, positions: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The tables' rows at (batch, tokens) positions, as (batch, 1, tokens, pairs); NaN where they have none."""
    positions = positions[:, None]
    if len(cos) == 0:
        missing = cos.new_full((*positions.shape, cos.shape[1]), torch.nan, dtype=dtype)
        return missing, missing
    rows = positions.clamp(0, len(cos) - 1)
    cos, sin = (table[rows].to(dtype).masked_fill((rows != positions)[..., None], torch.nan) for table in (cos, sin))
    return cos, sin


def turn(rotary: Rotary, device: Capabilities, tensors: RotaryTensors, out: Tensor) -> None:
    if rotary.batch == 0:
        out.zero_()
        return
    x, out = heads_first(rotary.layout, tensors.x), heads_first(rotary.layout, out)
    width, dtype = rotary.rotary_dim, accumulator(rotary.dtype)
    sequence, positions, owned = places(rotary.batch, rotary.tokens, tensors.cu_seqlens, rotary.device)
    if tensors.offsets is not None:
        # Clamped, so that the sum cannot wrap around.
        positions = positions + tensors.offsets.long().clamp(-rotary.tokens, rotary.positions)[sequence]
    with without_autocast(rotary.device):
        cos, sin = angles(tensors.cos, tensors.sin, positions, dtype)
        out[..., :width] = turned(x[..., :width].to(dtype), cos, -sin if rotary.inverse else sin, rotary.interleaved)
    out[..., width:] = x[..., width:]
    if rotary.layout == "packed":
        out.masked_fill_(~owned[:, None, :, None], 0)
