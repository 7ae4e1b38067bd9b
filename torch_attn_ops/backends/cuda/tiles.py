"""The sizes that tiles have on any card, and those of Hopper's forward and backward by precision and head size."""

from typing import NamedTuple

from ...meta.device import SHARED_MEMORY

HOPPER = 90
GROUP_ROWS = 64  # queries that one warpgroup computes
SHARED_BYTES = SHARED_MEMORY[HOPPER]  # one block has a multiprocessor to itself
RESERVED_BYTES = 1024  # of shared memory, by the driver, for each block
WIDEST_HEAD = 256
_DIMS = (64, 96, 128, 192, WIDEST_HEAD)


class Operands(NamedTuple):
    query_bytes: int  # of an element in shared memory
    key_bytes: int
    value_bytes: int
    head_dim: int
    value_dim: int


class Tiles(NamedTuple):
    stages: int  # key and value tiles in shared memory
    query_stages: int
    queries_in_registers: bool
    late_steps: int  # of the product with V that may still run when the next scores start; each holds 4 registers
    groups: int = 3  # computing warpgroups
    keys: int = 128
    totals_replace_queries: bool = False


def tile_dim(dim: int) -> int:
    """The channels that the kernel computes with. Those past the tensor's are filled with zeros."""
    return next(size for size in _DIMS if size >= dim)


def tile_bytes(rows: int, row_bytes: int) -> int:
    """The size of a Tile."""
    return -(-rows * (64 if row_bytes <= 64 else -(-row_bytes // 128) * 128) // 1024) * 1024


def resident_blocks(block_bytes: int, limit: int) -> int:
    """How many blocks fit in a multiprocessor's shared memory, on a card where one may ask for `limit` bytes."""
    return (limit + RESERVED_BYTES) // (block_bytes + RESERVED_BYTES)


# By the bytes of an element of K and of V, then by the largest (head_dim, value_dim) that the tiles serve.
_TABLE = {
    (2, 2): {
        (64, 64): Tiles(4, 2, True, 4),
        (128, 128): Tiles(2, 2, False, 0),
        (192, 128): Tiles(2, 1, False, 8, groups=2),
        (192, 192): Tiles(3, 1, True, 4, groups=2, keys=64),
        (256, 256): Tiles(2, 1, False, 4, groups=2, keys=64),
    },
    (1, 2): {
        (64, 64): Tiles(4, 2, True, 2),
        (128, 128): Tiles(2, 2, False, 1),
        (256, 128): Tiles(2, 1, True, 8, groups=2),
        (256, 256): Tiles(3, 1, True, 2, groups=2, keys=64),
    },
    (1, 1): {
        (64, 64): Tiles(4, 2, True, 4),
        (128, 128): Tiles(2, 1, False, 0),
        (256, 128): Tiles(3, 1, True, 4, groups=2, totals_replace_queries=True),
        (256, 256): Tiles(2, 1, True, 2, groups=2, keys=64, totals_replace_queries=True),
    },
}


def forward_tiles(operands: Operands, mask_bytes: int = 0, crowded: bool = False) -> Tiles | None:
    """The table's tiles, or the nearest that leave each warpgroup `mask_bytes` a key of shared memory, if any do.

    A `crowded` loop does so much to each score that 128 keys would not fit in its registers.
    """
    rows = _TABLE[operands.key_bytes, operands.value_bytes].items()
    best = next(tiles for (head, value), tiles in rows if head >= operands.head_dim and value >= operands.value_dim)
    if not mask_bytes and not crowded:
        return best
    short = best._replace(keys=64, late_steps=min(best.late_steps, 2 * operands.value_bytes))
    kinds = [short] if crowded else [best, short]
    if operands.value_bytes == 1:
        kinds.append(short._replace(queries_in_registers=True, totals_replace_queries=True))
    choices = (tiles._replace(stages=stages, query_stages=1) for tiles in kinds for stages in (4, 3, 2))
    return next((tiles for tiles in choices if _shared_bytes(operands, tiles, mask_bytes) <= SHARED_BYTES), None)


def _shared_bytes(operands: Operands, tiles: Tiles, mask_bytes: int) -> int:
    """At least the size of `Storage`, with one stage of queries. The kernel asserts that it fits."""
    fp8 = operands.value_bytes == 1
    queries = tile_bytes(GROUP_ROWS, operands.head_dim * operands.query_bytes)
    totals = (operands.value_dim // 8 + 1) * 2048 * fp8
    keys = tile_bytes(tiles.keys, operands.head_dim * operands.key_bytes)
    values = tile_bytes(operands.value_dim + 8, tiles.keys) if fp8 else tile_bytes(tiles.keys, 2 * operands.value_dim)
    group = max(queries, totals) if tiles.totals_replace_queries else queries + totals
    return tiles.groups * (group + tiles.keys * mask_bytes) + tiles.stages * (keys + values) + 2048


class BackwardTiles(NamedTuple):
    queries: int  # that meet a block's 128 keys at a time
    stages: int  # query tiles in shared memory
    key_stages: int = 1  # with 2, the next job's keys and values load early
    sum_stages: int = 2  # with 1, the warpgroups share a buffer for dQ


def backward_tiles(width: int, fp8: bool, softcap: bool, crowded: bool) -> BackwardTiles:
    """Softcap keeps a third value for each score, and a `crowded` loop needs registers for other work on them."""
    if width == 64:
        return BackwardTiles(64, 3, 2) if softcap or crowded else BackwardTiles(128, 2, 1 if fp8 else 2, 1)
    if width == 128 and not softcap:
        return BackwardTiles(64, 2, 1, 1) if fp8 else BackwardTiles(64 if crowded else 80, 2)
    return BackwardTiles(32, 2 if width > 128 else 4)
