"""Where a sequence's positions lie in a cache."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ....meta.call import heads_first
from ..memory import broadcast_strides


class Cache(NamedTuple):
    """K's or V's. A row of a flat cache is one page."""

    base: Any
    page_stride: int
    head_stride: int
    slot_stride: int
    channel_stride: int


class Paging(NamedTuple):
    table: Any  # None for a flat cache
    table_stride: tl.tensor
    page_size: tl.tensor
    multiplier: tl.tensor  # see `divisor`
    shift: tl.tensor


def cache_of(tensor: Tensor, layout: str) -> Cache:
    return Cache(tensor, *broadcast_strides(heads_first(layout, tensor)))  # Triton draws conclusions from a stride of 1


def divisor(page_size: int) -> tuple[int, int, int]:
    """(page_size, multiplier, shift): below 2**30, position // page_size is position * multiplier >> 30 + shift.

    That is far cheaper than a division, and one compiled kernel serves every page size.
    """
    shift = (page_size - 1).bit_length()
    return page_size, -(-(1 << 30 + shift) // page_size), shift


@triton.jit
def _wide(index: tl.tensor) -> tl.tensor:
    """No index in use is negative, and without a sign its products take fewer instructions."""
    return index.to(tl.uint32).to(tl.int64)


@triton.jit
def _page_number(paging: Paging, positions: tl.tensor) -> tl.tensor:
    return (tl.umulhi(positions.to(tl.uint32) << 2, paging.multiplier.to(tl.uint32)) >> paging.shift).to(tl.int32)


@triton.jit
def pages_of(paging: Paging, row: tl.tensor, positions: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """`row` is the sequence's, in the page table or in a flat cache."""
    if paging.table is None:
        pages = row
    else:
        ids = paging.table + row.to(tl.int64) * paging.table_stride
        pages = tl.load(ids + _wide(_page_number(paging, positions)), wanted, other=0)
    return pages


@triton.jit
def slots_of(cache: Cache, paging: Paging, pages: tl.tensor, head: tl.tensor, positions: tl.tensor) -> tl.tensor:
    """Pointers to the starts of rows."""
    if paging.table is not None:
        positions -= _page_number(paging, positions) * paging.page_size
    first = cache.base + head.to(tl.int64) * cache.head_stride
    return first + (_wide(pages) * cache.page_stride + _wide(positions) * cache.slot_stride)
