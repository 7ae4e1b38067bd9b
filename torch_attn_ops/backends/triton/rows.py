"""Tiles whose rows lie anywhere: several heads of several tokens, or the keys of several pages."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ...meta.call import in_order, whole_count
from .memory import Strided
from .sequences import Lengths, nearest, owners, span_of


class Rows(NamedTuple):
    """Which head of which token each row of a tile is."""

    sequence: tl.tensor  # one that exists, even for a token of none
    head: tl.tensor
    token: tl.tensor  # counted from the tensor's first
    index: tl.tensor  # counted from the sequence's first
    exists: tl.tensor
    owned: tl.tensor  # it exists, and belongs to the sequence


def laid_out(tensor: Tensor, layout: str) -> Strided:
    """A packed tensor has a batch stride of 0, so any sequence's number indexes it."""
    return Strided(tensor, *in_order(layout, tensor.stride()))


def per_head(numbers: Tensor | None) -> Strided | None:
    """Of a (batch, heads) tensor."""
    return None if numbers is None else Strided(numbers, numbers.stride(0), numbers.stride(1), 0)


def row_blocks(layout: str, batch: int, heads: int, tokens: int, rows: int) -> int:
    """The number of blocks that `rows_of` deals a tensor into."""
    return -(-whole_count(layout, batch, tokens) * heads // rows)


@triton.jit
def rows_of(
    block: tl.tensor, lengths: Lengths, batch: tl.tensor, heads: tl.tensor, tokens: tl.tensor, ROWS: tl.constexpr
) -> Rows:
    """A block of all the tensor's rows, which are counted by sequence, then token, then head."""
    flat = block.to(tl.int64) * ROWS + tl.arange(0, ROWS)
    head, token = (flat % heads).to(tl.int32), flat // heads
    if lengths.edges is None:
        sequence, index = (token // tokens).to(tl.int32), (token % tokens).to(tl.int32)
        rows = Rows(nearest(sequence, batch), head, index, index, sequence < batch, sequence < batch)
    else:
        token = token.to(tl.int32)
        sequence = owners(lengths.edges, token, batch, tokens)
        span = span_of(lengths, sequence, batch, tokens)
        index = token - span.start
        rows = Rows(nearest(sequence, batch), head, token, index, token < tokens, (index >= 0) & (index < span.length))
    return rows


@triton.jit
def starts_of(tensor: Strided, batch: tl.tensor, head: tl.tensor, row: tl.tensor) -> tl.tensor:
    """Pointers to the starts of rows. Each index may be one number, or one for each row."""
    offsets = tl.cast(batch, tl.int64) * tensor.batch_stride + tl.cast(head, tl.int64) * tensor.head_stride
    return tensor.base + (offsets + tl.cast(row, tl.int64) * tensor.row_stride)


@triton.jit
def factor_of(factors: "Strided | None", sequence: tl.tensor, head: tl.tensor) -> tl.tensor:
    """From a `per_head` tensor, or 1 if there is none."""
    if factors is None:
        factor = tl.full(head.shape, 1.0, tl.float32)
    else:
        factor = tl.load(starts_of(factors, sequence, head, 0))
    return factor


@triton.jit
def _elements(
    starts: tl.tensor,
    wanted: tl.tensor,
    column: tl.tensor,
    COLUMNS: tl.constexpr,
    SIZE: tl.constexpr,
    stride: "tl.tensor | None",
) -> tuple[tl.tensor, tl.tensor]:
    columns, inside = (tl.arange(0, COLUMNS) + column)[None, :], wanted[:, None]
    if SIZE % COLUMNS != 0:
        inside &= columns < SIZE
    if stride is None:
        pointers = tl.multiple_of(starts[:, None] + columns, (16, 16))
    else:
        pointers = starts[:, None] + columns.to(tl.int64) * stride
    return pointers, inside


@triton.jit
def load_rows(
    starts: tl.tensor,
    wanted: tl.tensor,
    column: tl.tensor,
    COLUMNS: tl.constexpr,
    SIZE: tl.constexpr,
    stride: "tl.tensor | None" = None,
) -> tl.tensor:
    """Unwanted rows, and columns from SIZE onward, are zero. Rows without a `stride` are dense and 16-byte aligned."""
    pointers, inside = _elements(starts, wanted, column, COLUMNS, SIZE, stride)
    return tl.load(pointers, inside, other=0.0)


@triton.jit
def store_rows(
    starts: tl.tensor,
    wanted: tl.tensor,
    column: tl.tensor,
    SIZE: tl.constexpr,
    tile: tl.tensor,
    stride: "tl.tensor | None" = None,
) -> None:
    pointers, inside = _elements(starts, wanted, column, tile.shape[1], SIZE, stride)
    tl.store(pointers, tile, inside)
