"""How kernels address a (batch, head, row, column) tensor: through strides, or through a TMA descriptor."""

import functools
from typing import Any, NamedTuple, TypeAlias

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ...meta.device import Capabilities
from ...meta.quantized import stored_width
from ...meta.symbols import RECORDER, surely


class Strided(NamedTuple):
    """A tensor with contiguous, 16-byte aligned rows. Strides are in elements."""

    base: Any  # a tensor on the host, a pointer in a kernel
    batch_stride: int
    head_stride: int
    row_stride: int


Stream: TypeAlias = Strided | TensorDescriptor


class Head(NamedTuple):
    """One sequence's (row, column) matrix in a tensor."""

    batch: tl.tensor
    index: tl.tensor
    start: tl.tensor  # the tensor's row that is the sequence's first


class Channels(NamedTuple):
    """A row's SIZE channels, padded with zeros and cut into PARTS tiles, because a tile's WIDTH is a power of two."""

    SIZE: tl.constexpr
    WIDTH: tl.constexpr
    PARTS: tl.constexpr


@functools.cache
def channels(size: int, padded: int | None = None) -> Channels:
    """By default the parts are the blocks of the quantized forms' rotation."""
    padded = padded or stored_width(size)
    width = min(padded & -padded, 128)
    return Channels(tl.constexpr(size), tl.constexpr(width), tl.constexpr(padded // width))


def strided(tensor: Tensor) -> Strided:
    return Strided(tensor, *tensor.stride()[:3])


def broadcast_strides(tensor: Tensor) -> list[int]:
    """0 for a size of 1, whose stride may be anything."""
    return [0 if surely(size == 1) else step for size, step in zip(tensor.shape, tensor.stride(), strict=True)]


def streamed(tensor: Tensor, device: Capabilities, rows: int, columns: int) -> Stream:
    """The fastest way to load tile after tile of this size."""
    # Without TMA, Triton turns a descriptor into unvectorized loads. The driver refuses some strides in one.
    # AOTInductor builds them wrongly for rows of over 128 bytes.
    strides = tensor.stride()
    if (device.arch is not None and device.arch < 90) or RECORDER.get() or not _describable(strides):
        return strided(tensor)
    return TensorDescriptor(tensor, list(tensor.shape), list(strides), [1, 1, rows, columns])


@triton.jit
def row_pointers(tensor: Strided, head: Head, row: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """A column of pointers to the starts of rows."""
    first = head.batch.to(tl.int64) * tensor.batch_stride + head.index.to(tl.int64) * tensor.head_stride
    first += tl.cast(head.start + row, tl.int64) * tensor.row_stride
    return tensor.base + first + tl.arange(0, ROWS).to(tl.int64)[:, None] * tensor.row_stride


@triton.jit
def _pointers(
    tensor: Strided, head: Head, row: tl.tensor, ROWS: tl.constexpr, column: tl.tensor, COLUMNS: tl.constexpr
) -> tl.tensor:
    return tl.multiple_of(row_pointers(tensor, head, row, ROWS) + (tl.arange(0, COLUMNS) + column)[None, :], (16, 16))


@triton.jit
def _inside(
    row: tl.tensor,
    end: "tl.tensor | None",
    ROWS: tl.constexpr,
    column: tl.tensor,
    COLUMNS: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tensor:
    inside = tl.full((1, 1), True, tl.int1)
    if end is not None:
        inside &= (tl.arange(0, ROWS) + row < end)[:, None]
    if SIZE % COLUMNS != 0:
        inside &= (tl.arange(0, COLUMNS) + column < SIZE)[None, :]
    return inside


@triton.jit
def load_tile(
    tensor: "Stream",
    head: Head,
    row: tl.tensor,
    end: "tl.tensor | None",
    ROWS: tl.constexpr,
    column: tl.tensor,
    COLUMNS: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tensor:
    """Columns from SIZE onward are zero, and so are rows from `end`; None promises that the tile has no such row.

    A descriptor ignores `end`, and gives zeros only past its tensor's last row.
    """
    if isinstance(tensor, tl.tensor_descriptor):
        tile = tensor.load([head.batch, head.index, head.start + row, column]).reshape(ROWS, COLUMNS)
    elif end is None and SIZE % COLUMNS == 0:
        tile = tl.load(_pointers(tensor, head, row, ROWS, column, COLUMNS))
    else:
        inside = _inside(row, end, ROWS, column, COLUMNS, SIZE)
        tile = tl.load(_pointers(tensor, head, row, ROWS, column, COLUMNS), inside, other=0.0)
    return tile


@triton.jit
def store_tile(
    tensor: Strided, head: Head, row: tl.tensor, end: tl.tensor, column: tl.tensor, SIZE: tl.constexpr, tile: tl.tensor
) -> None:
    inside = _inside(row, end, tile.shape[0], column, tile.shape[1], SIZE)
    tl.store(_pointers(tensor, head, row, tile.shape[0], column, tile.shape[1]), tile, inside)


@triton.jit
def load_channels(vectors: tl.tensor, index: tl.tensor, column: tl.tensor, cut: Channels) -> tl.tensor:
    """A part of one of some contiguous vectors with an element for each channel."""
    columns = tl.arange(0, cut.WIDTH) + column
    return tl.load(vectors + index * cut.SIZE + columns, columns < cut.SIZE, other=0.0)


@triton.jit
def store_channels(vectors: tl.tensor, index: tl.tensor, column: tl.tensor, cut: Channels, part: tl.tensor) -> None:
    columns = tl.arange(0, cut.WIDTH) + column
    tl.store(vectors + index * cut.SIZE + columns, part, columns < cut.SIZE)


def _describable(strides: tuple[int, ...]) -> bool:
    """A descriptor's strides lie above 0 and below 2^40 bytes. That of a size of 1 may be anything."""
    return min(strides) > 0 and max(strides) < 2**38
