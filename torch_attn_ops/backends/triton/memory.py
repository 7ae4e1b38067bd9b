"""How kernels address a (batch, head, row, column) tensor: through strides, or through a TMA descriptor."""

from typing import Any, NamedTuple, TypeAlias

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ...meta.device import Capabilities


class Strided(NamedTuple):
    """A tensor with contiguous, 16-byte aligned rows. Strides are in elements."""

    base: Any  # a tensor on the host, a pointer in a kernel
    batch_stride: int
    head_stride: int
    row_stride: int


Stream: TypeAlias = Strided | TensorDescriptor


class Head(NamedTuple):
    """Which (row, column) matrix of a tensor."""

    batch: tl.tensor
    index: tl.tensor


def strided(tensor: Tensor) -> Strided:
    return Strided(tensor, *tensor.stride()[:3])


def streamed(tensor: Tensor, device: Capabilities, rows: int, columns: int) -> Stream:
    """The fastest way to load tile after tile of this size."""
    # Without TMA, Triton turns a descriptor into unvectorized loads. The driver's manual allows no stride of 0 in one.
    if (device.arch is not None and device.arch < 90) or 0 in tensor.stride():
        return strided(tensor)
    return TensorDescriptor(tensor, list(tensor.shape), list(tensor.stride()), [1, 1, rows, columns])


@triton.jit
def _pointers(
    tensor: Strided, head: Head, row: tl.tensor, column: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    first = head.batch.to(tl.int64) * tensor.batch_stride + head.index.to(tl.int64) * tensor.head_stride
    first += tl.cast(row, tl.int64) * tensor.row_stride + column
    rows = tensor.base + first + tl.arange(0, ROWS).to(tl.int64)[:, None] * tensor.row_stride
    return tl.multiple_of(rows + tl.arange(0, COLUMNS)[None, :], (16, 16))


@triton.jit
def load_tile(
    tensor: "Stream",
    head: Head,
    row: tl.tensor,
    end: "tl.tensor | None",
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    column: tl.tensor = 0,
) -> tl.tensor:
    """Rows from `end`, the tensor's length, onward are zero. None promises that the tile has no such row."""
    if isinstance(tensor, tl.tensor_descriptor):
        tile = tensor.load([head.batch, head.index, row, column]).reshape(ROWS, COLUMNS)
    elif end is None:
        tile = tl.load(_pointers(tensor, head, row, column, ROWS, COLUMNS))
    else:
        inside = (row + tl.arange(0, ROWS) < end)[:, None]
        tile = tl.load(_pointers(tensor, head, row, column, ROWS, COLUMNS), inside, other=0.0)
    return tile


@triton.jit
def store_tile(tensor: Strided, head: Head, row: tl.tensor, end: tl.tensor, tile: tl.tensor) -> None:
    inside = (row + tl.arange(0, tile.shape[0]) < end)[:, None]
    tl.store(_pointers(tensor, head, row, 0, tile.shape[0], tile.shape[1]), tile, inside)
