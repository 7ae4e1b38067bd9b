"""The rows that are quantized: a tensor's own, or those after the RMS norm and the rotary of meta/staging.py."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ...meta.staging import Sources, Staging
from .memory import Channels, Head, Strided, load_tile, row_pointers, strided
from .turning import Rotary, load_partners, partner_of, turned


class Source(NamedTuple):
    x: Strided
    eps: Any = None
    weight: Any = None  # the norm's, with one row a head
    rotary: Any = None


def source_of(staging: Staging, sources: Sources) -> Source:
    eps = weight = rotary = None
    if staging.norm_eps is not None:
        eps = float(staging.norm_eps)
    if sources.norm_weight is not None:
        weight = Strided(sources.norm_weight, 0, sources.norm_weight.stride(0), 0)
    if sources.cos is not None and sources.sin is not None:
        constants = tl.constexpr(staging.rotary_dim // 2), tl.constexpr(staging.interleaved)
        rotary = Rotary(_for_every_head(sources.cos), _for_every_head(sources.sin), *constants)
    return Source(strided(sources.x), eps, weight, rotary)


def _for_every_head(table: Tensor) -> Strided:
    return Strided(table, table.stride(0), 0, table.stride(1))


@triton.jit
def read_part(
    source: Source, head: Head, row: tl.tensor, end: tl.tensor, ROWS: tl.constexpr, column: tl.tensor, cut: Channels
) -> tl.tensor:
    """One part of some rows, in the source's dtype. Rows from `end` onward are zero."""
    tile = load_tile(source.x, head, row, end, ROWS, column, cut.WIDTH, cut.SIZE)
    if source.eps is not None or source.rotary is not None:
        wide, gain = tile.to(tl.float32), None
        exists, columns = (tl.arange(0, ROWS) + row < end)[:, None], tl.arange(0, cut.WIDTH)[None, :] + column
        if source.eps is not None:
            if cut.PARTS == 1:
                squares = tl.sum(wide * wide, 1, keep_dims=True)
            else:
                squares = tl.zeros((ROWS, 1), tl.float32)
                for part in range(cut.PARTS):
                    other = load_tile(source.x, head, row, end, ROWS, part * cut.WIDTH, cut.WIDTH, cut.SIZE)
                    squares += tl.sum(other.to(tl.float32) * other.to(tl.float32), 1, keep_dims=True)
            gain = tl.rsqrt(squares / cut.SIZE + source.eps)
        wide = _normalized(wide, gain, source, head, columns, cut.SIZE)
        if source.rotary is not None:
            partners = None
            if not source.rotary.INTERLEAVED:
                partners = load_partners(row_pointers(source.x, head, row, ROWS), exists, columns, source.rotary.PAIRS)
                partners = _normalized(partners, gain, source, head, partner_of(columns, source.rotary.PAIRS), cut.SIZE)
            cos = row_pointers(source.rotary.cos, head, row, ROWS)
            sin = row_pointers(source.rotary.sin, head, row, ROWS)
            wide = turned(wide, partners, source.rotary, cos, sin, exists, column)
        tile = tl.where(exists & (columns < cut.SIZE), wide, 0.0).to(tile.dtype)
    return tile


@triton.jit
def _normalized(
    tile: tl.tensor, gain: "tl.tensor | None", source: Source, head: Head, columns: tl.tensor, SIZE: tl.constexpr
) -> tl.tensor:
    if gain is not None:
        tile *= gain
    if source.weight is not None:
        tile *= tl.load(row_pointers(source.weight, head, 0, 1) + columns, columns < SIZE, other=0.0)
    return tile
