"""attn_mask: a pass that classes its tiles, and its effect on a tile of scores.

A tile is hidden (all False or -inf), clear (all True or 0) or mixed. For each query tile the pass lists the key tiles
that are not hidden, in one row of int32: element 2t counts the listed tiles before tile t, and element 2n + 1 is the
n-th of them, as twice its index, plus 1 if it is mixed. All query tiles share the row of a key mask.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...meta.call import Call
from ...meta.device import Capabilities
from .bounds import Bounds
from .launch import launch, writes
from .memory import Head, Strided, broadcast_strides, row_pointers
from .names import named
from .tiles import Tiles


class Elements(NamedTuple):
    """A `Strided` whose last stride need not be 1."""

    base: Any
    batch_stride: int
    head_stride: int
    row_stride: int
    key_stride: int


class Mask(NamedTuple):
    """Strides are 0 where it broadcasts."""

    elements: Elements  # a key mask's are fp32, padded to whole tiles, and if it was bool their `_ceiling`
    lists: Strided  # a row for each query tile


def _broadcast(tensor: Tensor) -> Elements:
    tensor = tensor.view(torch.uint8) if tensor.dtype == torch.bool else tensor
    return Elements(tensor, *broadcast_strides(tensor))


def survey(call: Call, device: Capabilities, mask: Tensor, tiles: Tiles) -> Mask:
    return _survey(device, mask, tiles.queries, call.k_len, tiles.keys, pad=mask.shape[2] == 1)


def survey_by_keys(call: Call, device: Capabilities, mask: Tensor, tiles: Tiles) -> Mask:
    """Lists the query tiles for each key tile. Not for a key mask, whose lists would all be whole or empty."""
    lists = _survey(device, mask.mT, tiles.keys, call.q_len, tiles.queries, pad=False).lists
    return Mask(_broadcast(mask), lists)


def _survey(device: Capabilities, mask: Tensor, queries: int, k_len: int, keys: int, pad: bool) -> Mask:
    batch, heads, rows, _ = mask.shape
    q_tiles, k_tiles = -(-rows // queries), -(-k_len // keys)
    # Triton compiles again for strides that are not multiples of 16.
    lists = mask.new_empty((batch, heads, q_tiles, (k_tiles // 8 + 1) * 16), dtype=torch.int32)
    bias = mask.new_empty((batch, heads, 1, k_tiles * keys), dtype=torch.float32) if pad else None
    given = Mask(_broadcast(mask), Strided(*_broadcast(lists)[:4]))
    height = 1 if rows == 1 else queries
    group = min(max(2**14 // (height * keys), 1), 32)
    sizes = heads, rows, k_len, height, group, keys
    launch(list_tiles, device, batch * heads * q_tiles, given, bias, *sizes, num_warps=8)
    return given if bias is None else Mask(_broadcast(bias), given.lists)


@triton.jit
def _ceiling(flags: tl.tensor) -> tl.tensor:
    """+inf for a byte of 1 and -inf for 0. A comparison would leave Triton to move predicates between threads."""
    return (tl.cast(flags, tl.int32) << 31 ^ -0x800000).to(tl.float32, bitcast=True)


@triton.jit
def _load(
    mask: Mask,
    head: Head,
    first_row: tl.tensor,
    q_len: tl.tensor,
    ROWS: tl.constexpr,
    first_key: tl.tensor,
    k_len: "tl.tensor | None",
    KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A tile of the mask, and which of its elements exist. A `k_len` of None promises that all of its keys do."""
    inside = (first_row + tl.arange(0, ROWS) < q_len)[:, None]
    if k_len is not None:
        inside &= (first_key + tl.arange(0, KEYS) < k_len)[None, :]
    rows = row_pointers(mask.elements, head, first_row, ROWS) + first_key.to(tl.int64) * mask.elements.key_stride
    keys = tl.arange(0, KEYS).to(tl.int64)[None, :]
    return tl.load(rows + keys * mask.elements.key_stride, inside, other=0), inside


@writes("mask.lists", "padded_bias")
@triton.jit(do_not_specialize=("heads", "q_len", "k_len"), repr=named("summarize_mask"))
def list_tiles(
    mask: Mask,
    padded_bias: "tl.tensor | None",
    heads: tl.tensor,
    q_len: tl.tensor,
    k_len: tl.tensor,
    QUERIES: tl.constexpr,
    GROUP: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One program lists for one query tile, GROUP key tiles at a time."""
    q_tiles, k_tiles = tl.cdiv(q_len, QUERIES), tl.cdiv(k_len, KEYS)
    flat_head, q_tile = tl.program_id(0) // q_tiles, tl.program_id(0) % q_tiles
    head = Head(flat_head // heads, flat_head % heads, 0)
    listing = list_of(mask, head, q_tile)
    tl.store(listing, 0)
    count = tl.zeros((), tl.int32)
    for group in range(tl.cdiv(k_tiles, GROUP)):
        first_key = tl.cast(group, tl.int32) * (GROUP * KEYS)
        values, inside = _load(mask, head, q_tile * QUERIES, q_len, QUERIES, first_key, k_len, GROUP * KEYS)
        if values.dtype == tl.uint8:
            bias, shown, changed = _ceiling(values), values != 0, values == 0
        else:
            bias = values.to(tl.float32)
            shown, changed = bias != -float("inf"), bias != 0
        if padded_bias is not None:
            keys = first_key + tl.arange(0, GROUP * KEYS)[None, :]
            tl.store(padded_bias + flat_head.to(tl.int64) * (k_tiles * KEYS) + keys, bias, keys < k_tiles * KEYS)
        listed, mixed = _any(inside & shown, GROUP), _any(inside & changed, GROUP)
        tile = group * GROUP + tl.arange(0, GROUP)
        counts = count + tl.cumsum(listed, 0)
        tl.store(listing + 2 * tile + 2, counts, tile < k_tiles)
        tl.store(listing + 2 * counts - 1, 2 * tile + mixed, listed != 0)
        count += tl.sum(listed)


@triton.jit
def _any(flags: tl.tensor, GROUP: tl.constexpr) -> tl.tensor:
    """For each of GROUP tiles side by side, 1 or 0."""
    return tl.max(tl.max(flags.to(tl.int32).reshape(flags.shape[0], GROUP, flags.shape[1] // GROUP), 2), 0)


@triton.jit
def list_of(mask: Mask, head: Head, q_tile: tl.tensor) -> tl.tensor:
    lists = mask.lists
    offset = head.batch.to(tl.int64) * lists.batch_stride + head.index.to(tl.int64) * lists.head_stride
    return lists.base + offset + q_tile.to(tl.int64) * lists.row_stride


@triton.jit
def listed_before(listing: tl.tensor, tile: tl.tensor) -> tl.tensor:
    return tl.load(listing + 2 * tile)


@triton.jit
def listed_tile(listing: tl.tensor, n: tl.tensor) -> tl.tensor:
    """The n-th entry. It may be read one past the list's start, to be thrown away."""
    return tl.load(listing + 2 * tl.maximum(n, 0) + 1)


@triton.jit
def key_bias(mask: Mask, head: Head, first_key: tl.tensor, KEYS: tl.constexpr) -> tl.tensor:
    """A key mask's tile, as one row."""
    return tl.load(row_pointers(mask.elements, head, 0, 1) + first_key + tl.arange(0, KEYS)[None, :])


@triton.jit
def mask_tile(
    mask: Mask,
    head: Head,
    bounds: Bounds,
    first_row: tl.tensor,
    first_key: tl.tensor,
    mixed: "tl.tensor | None",
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    WHOLE: tl.constexpr = True,
) -> tl.tensor:
    """Any other mask's tile, unless it is clear. WHOLE promises that one whose class is given has all of its keys."""
    if mixed is None:
        tile = _load(mask, head, first_row, bounds.q_len, QUERIES, first_key, bounds.k_len, KEYS)[0]
    elif mixed:
        tile = _load(mask, head, first_row, bounds.q_len, QUERIES, first_key, None if WHOLE else bounds.k_len, KEYS)[0]
    else:
        tile = tl.zeros((QUERIES, KEYS), mask.elements.base.dtype.element_ty)
    return tile


@triton.jit
def apply_mask(scores: tl.tensor, tile: tl.tensor, mixed: "tl.tensor | None", ADDITIVE: tl.constexpr) -> tl.tensor:
    masked = scores.to(tl.float32)
    if mixed is None or mixed:
        if ADDITIVE:
            masked += tile.to(tl.float32)
        else:  # the minimum passes over a NaN, which then stays hidden, or else is +inf and spoils its row as before
            masked = tl.minimum(masked, _ceiling(tile) if tile.dtype == tl.uint8 else tile)
    return masked
