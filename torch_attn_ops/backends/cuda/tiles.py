"""The forward kernel's tile sizes, by precision and head size."""

from typing import NamedTuple

SHARED_BYTES = 227 * 1024  # one block has a multiprocessor to itself
_DIMS = (64, 96, 128, 192, 256)


class Tiles(NamedTuple):
    stages: int  # key and value tiles in shared memory
    query_stages: int
    queries_in_registers: bool
    late_steps: int  # of the product with V that may still run when the next scores start; each holds 4 registers
    groups: int = 3  # computing warpgroups
    keys: int = 128
    totals_replace_queries: bool = False


def tile_dim(dim: int) -> int:
    """The channels that the kernel computes with. The copy engine fills those past the tensor's with zeros."""
    return next(size for size in _DIMS if size >= dim)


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


def forward_tiles(key_bytes: int, value_bytes: int, head_dim: int, value_dim: int) -> Tiles:
    rows = _TABLE[key_bytes, value_bytes].items()
    return next(tiles for (head, value), tiles in rows if head >= head_dim and value >= value_dim)
