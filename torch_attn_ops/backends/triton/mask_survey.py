"""The pass that classes a mask's tiles, and writes the lists that `masks` describes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...meta.call import Call
from ...meta.device import Capabilities
from .launch import launch, writes
from .masks import Elements, Mask, ceiling, list_of, load_elements
from .memory import Head, Strided, broadcast_strides
from .names import named
from .tiles import Tiles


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
        values, inside = load_elements(mask, head, q_tile * QUERIES, q_len, QUERIES, first_key, k_len, GROUP * KEYS)
        if values.dtype == tl.uint8:
            bias, shown, changed = ceiling(values), values != 0, values == 0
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
