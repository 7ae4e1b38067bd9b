"""The decoding kernel's tile sizes, by card, by head size and by the rows that share a KV head."""

from typing import NamedTuple

from ...meta.device import SHARED_MEMORY
from .tiles import RESERVED_BYTES, resident_blocks, tile_bytes

WARP_ROWS, TILE_KEYS = 16, 32
_WARP_CHANNELS = 256  # of the values, that one warp has registers for
_BYTES_UNDER_WAY = 144 * 1024  # to a multiprocessor; more add no speed, only pieces to merge


class DecodeTiles(NamedTuple):
    row_warps: int
    slices: int  # of the values' channels, each with warps of its own
    stages: int  # key and value tiles in shared memory
    blocks: int  # that a multiprocessor holds
    shared_bytes: int


def decode_tiles(arch: int, head_dim: int, value_dim: int, item_bytes: int, rows: int, qv: bool) -> DecodeTiles:
    """`rows` is what a sequence is expected to have. It affects the speed, but no row's rounding.

    For the very widest heads, `shared_bytes` is more than the smallest cards have.
    """
    limit = SHARED_MEMORY[arch]
    slices = -(-value_dim // _WARP_CHANNELS)
    head_dim, value_dim = head_dim + -head_dim % 32, value_dim + -value_dim % (32 * slices)
    stage = tile_bytes(TILE_KEYS, head_dim * item_bytes) + tile_bytes(TILE_KEYS, value_dim * item_bytes)
    queries = tile_bytes(WARP_ROWS, 2 * head_dim) + qv * tile_bytes(WARP_ROWS, 2 * value_dim)  # of one warp's rows
    stages = max(1, min(3 if stage <= 16 * 1024 else 2, (limit - queries) // stage))
    most_warps = 12 if value_dim <= 128 else 8  # by their registers
    row_warps = max(
        warps
        for warps in (1, 2, 4)
        if warps == 1 or (rows > WARP_ROWS * warps // 2 and warps * slices <= most_warps)
        if warps == 1 or stages * stage + warps * queries <= limit
    )
    shared_bytes = stages * stage + row_warps * queries
    fitting = resident_blocks(shared_bytes, limit)
    blocks = min(fitting, most_warps // (row_warps * slices), -(-_BYTES_UNDER_WAY // (stages * stage)), 8)
    # With room for one more, blocks that start beside an earlier kernel would crowd onto some multiprocessors.
    too_many = (limit + RESERVED_BYTES) // (blocks + 1)
    return DecodeTiles(row_warps, slices, stages, blocks, max(shared_bytes, too_many))
