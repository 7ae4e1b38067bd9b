"""Launches csrc/cache/decode.cu."""

import functools
import struct
from typing import NamedTuple

import torch
from torch import Tensor

from ...jit.driver import Kernel
from ...meta.cache import CacheCall
from ...meta.call import whole_count
from ...meta.device import Capabilities
from . import arguments
from .arguments import DIVISOR, ROWS, divisor, pointer, rows_in
from .decode_tiles import TILE_KEYS, WARP_ROWS
from .variants import arch_of, decode_variant, load

# The rest of DecodeParams.
_ADDRESSES = struct.Struct(f"={3 * ROWS}3Q")
_SIZES = struct.Struct(f"={3 * DIVISOR}2i{2 * DIVISOR}i")
_NOTE_FLOATS = 4
_MERGE_THREADS = 256
_MERGE_BLOCKS = 3  # that a multiprocessor holds
_PIECES_AT_ONCE = 6  # that a merging thread reads


class _Plan(NamedTuple):
    """All of a launch that does not depend on addresses."""

    decode: Kernel
    merge: Kernel
    decode_blocks: int
    merge_blocks: int
    pieces: int
    sizes: bytes


def decode(
    call: CacheCall,
    device: Capabilities,
    head: bytes,
    queries: tuple[Tensor, Tensor | None],
    out: Tensor,
    lse: Tensor | None,
    follows_append: bool,
) -> None:
    """`head` starts DecodeParams, and `queries` are q and qv."""
    plan, (q, qv) = _plan(call, device, follows_append), queries
    pieces = q.new_empty(plan.pieces * (_NOTE_FLOATS + call.value_dim), dtype=torch.float32)
    params = head + _ADDRESSES.pack(
        *(*rows_in(call.layout, q), *rows_in(call.layout, qv), *rows_in(call.layout, out), pointer(lse)),
        *(pieces.data_ptr(), pieces.data_ptr() + plan.pieces * _NOTE_FLOATS * pieces.itemsize),
    )
    stream = arguments.current_stream(call.device)
    plan.decode.launch(plan.decode_blocks, params + plan.sizes, stream, dependent=True)
    plan.merge.launch(plan.merge_blocks, params + plan.sizes, stream, dependent=True)


@functools.lru_cache(maxsize=1024)
def _plan(call: CacheCall, device: Capabilities, follows_append: bool) -> _Plan:
    variant = decode_variant(call, arch_of(device))
    tile_rows, group = WARP_ROWS * variant.row_warps, call.heads // call.kv_heads
    tokens = whole_count(call.layout, call.batch, call.q_len)
    stints = max(min(call.batch, tokens), tokens * group // tile_rows)  # if lengths are even
    # With num_splits=1, spare workers make it likelier that each stint has one to itself.
    splits = call.num_splits if call.num_splits > 1 else call.k_len // TILE_KEYS + 2
    workers = max(1, min(variant.blocks * device.multiprocessors // call.kv_heads, stints * splits))

    followers = 0 if call.num_splits == 1 else (workers - 1) // stints
    sharers = min(16, 1 << (followers // _PIECES_AT_ONCE).bit_length())
    most_blocks = -(-call.heads * call.value_dim // 4 * sharers // _MERGE_THREADS)
    token_blocks = min(most_blocks, -(-_MERGE_BLOCKS * device.multiprocessors // tokens))
    heads = *divisor(call.batch), *divisor(call.kv_heads), *divisor(group)
    return _Plan(
        load(variant, "attn_decode", device, 32 * variant.row_warps * variant.slices, variant.shared_bytes),
        load(variant, "attn_merge", device, _MERGE_THREADS),
        workers * call.kv_heads,
        tokens * token_blocks,
        tokens * call.heads + workers * call.kv_heads * tile_rows,
        _SIZES.pack(*heads, workers, call.num_splits != 1, *divisor(sharers), *divisor(token_blocks), follows_append),
    )
