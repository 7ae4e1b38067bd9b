"""A part's scores, one tile at a time. A tile is some rows with all the keys that they may see."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ...meta.call import Call, Tensors
from ...meta.quantized import KEY_BLOCK
from . import dropout
from .arithmetic import accuracy_of, grouped_matmul
from .parts import Part, slices


class Tile(NamedTuple):
    rows: slice
    keys: slice


class Softmax(NamedTuple):
    """A row's maximum and sum are kept apart: beside a huge maximum, lse would lose the sum."""

    weights: Tensor  # exp(score - top)
    top: Tensor  # the larger of the row's highest score and its sink; finite
    sink: Tensor | float  # exp(sink - top)
    empty: Tensor  # whether the row sees no key

    def total(self) -> Tensor:
        return self.weights.sum(-1, keepdim=True) + self.sink

    def normalize(self, total: Tensor) -> Tensor:
        """The probabilities, in place of the weights. The top entry alone weighs 1, so only an empty total is less."""
        return self.weights.div_(total.clamp(min=1))


def tiles(call: Call, part: Part) -> Iterator[Tile]:
    """Leaves out rows that surely see no key. The keys start on a block of the quantized forms."""
    left, right = call.reach
    low, high = part.diagonals if call.align == "bottom_right" else (0, 0)
    for rows in slices(part.queries.padded, part.tile_rows):
        start = 0 if left is None else max(0, rows.start + low - left)
        stop = part.keys.padded if right is None else min(part.keys.padded, rows.stop + high + right)
        if start < stop:
            yield Tile(rows, slice(start - start % KEY_BLOCK, stop))


def mask_window(mask: Tensor, part: Part, tile: Tile) -> Tensor:
    """The view of a mask, or of its gradient, that broadcasts to the tile."""
    mask = mask[(None,) * (4 - mask.ndim)]
    spans = part.queries.batch, part.queries.heads, *tile
    return mask[tuple(slice(None) if size == 1 else span for size, span in zip(mask.shape, spans, strict=True))]


def capped_scores(call: Call, tile: Tile, q: Tensor, k: Tensor, offset: Tensor | None) -> Tensor:
    """Scaled and under any softcap, but not yet biased or hidden. `offset` is added to each row's products."""
    scores = grouped_matmul(q[:, :, tile.rows], k[:, :, tile.keys].mT, accuracy_of(call))
    if offset is not None:
        scores.add_(offset[:, :, tile.rows])
    scores.mul_(call.softmax_scale)
    return scores.div_(call.softcap).tanh_().mul_(call.softcap) if call.softcap else scores


def bias_and_hide(call: Call, tensors: Tensors, part: Part, tile: Tile, scores: Tensor) -> Tensor:
    """Add ALiBi and the mask, and set the scores of keys that are not visible to -inf, in place."""
    left, right = call.reach
    hidden = []
    if left is not None or right is not None or tensors.alibi_slopes is not None:
        i, j = (torch.arange(span.start, span.stop, device=call.device) for span in tile)
        d = i[:, None] + (part.keys.lengths - part.queries.lengths if call.align == "bottom_right" else 0)
        if left is not None:
            hidden.append(j < d - left)
        if right is not None:
            hidden.append(j > d + right)
        if tensors.alibi_slopes is not None:
            slopes = tensors.alibi_slopes.expand(call.batch, -1)[part.sequences, part.queries.heads, None, None]
            scores.addcmul_(slopes.to(scores.dtype), (d - j).abs_().to(scores.dtype), value=-1)
    if tensors.attn_mask is not None:
        mask = mask_window(tensors.attn_mask, part, tile)
        if mask.dtype == torch.bool:
            hidden.append(~mask)
        else:
            scores.add_(mask)
    if part.queries.unused is not None:
        hidden.append(part.queries.unused[:, :, tile.rows])
    if part.keys.unused is not None:
        hidden.append(part.keys.unused[:, :, tile.keys].mT)
    for where in hidden:
        scores.masked_fill_(where, -torch.inf)
    return scores


def softmax(scores: Tensor, sinks: Tensor | None) -> Softmax:
    """Overwrites the scores."""
    top = scores.amax(-1, keepdim=True)
    empty = top == -torch.inf
    top = (top if sinks is None else top.maximum(sinks)).clamp(min=torch.finfo(top.dtype).min)
    return Softmax(scores.sub_(top).exp_(), top, 0.0 if sinks is None else (sinks - top).exp(), empty)


def sink_logits(tensors: Tensors, heads: slice, dtype: torch.dtype) -> Tensor | None:
    return None if tensors.sinks is None else tensors.sinks[heads, None, None].to(dtype)


def dropout_factors(call: Call, tensors: Tensors, part: Part, tile: Tile, dtype: torch.dtype) -> Tensor | None:
    """What dropout multiplies the tile's probabilities by."""
    if not call.dropout_p:
        return None
    assert tensors.seed is not None
    kept = dropout.kept(tensors.seed, call.dropout_p, part.sequences, part.queries.heads, *tile)
    return kept.to(dtype).div_(1 - call.dropout_p)
