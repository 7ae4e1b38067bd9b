"""The tile sizes of the forward kernel in csrc/sm80/, by card, precision and head size."""

from collections.abc import Iterator
from typing import NamedTuple

from ...meta.device import SHARED_MEMORY
from .tiles import GROUP_ROWS, Operands, resident_blocks, tile_bytes

GEFORCE = (86, 89, 120)  # whose tensor cores sum twice as fast in fp16 as in fp32
_GROUPS = 2
_QUERIES = _GROUPS * GROUP_ROWS
_FEW_REGISTERS = 176  # for a thread's sums, scores and queries together, that leave enough for the rest
_MOST_REGISTERS = 192  # for its sums and scores, in a loop that does little else


class Sm80Tiles(NamedTuple):
    bands: int  # of 16 queries, that a warp computes
    keys: int
    stages: int  # key and value tiles in shared memory
    queries_in_registers: bool
    blocks: int  # that a multiprocessor holds
    shared_bytes: int
    groups: int = _GROUPS


def sm80_tiles(arch: int, operands: Operands, mask_bytes: int, key_mask: bool, crowded: bool) -> Sm80Tiles | None:
    """The largest tiles with which a multiprocessor holds eight warps, and room for the mask's entries, if any do.

    Two bands halve what a warp reads from shared memory for each product. A `crowded` loop needs more registers.
    """
    for bands, keys in _shapes(operands, crowded):
        held = bands * (operands.value_dim + keys) // 2
        in_registers = held + bands * operands.head_dim * operands.key_bytes // 8 <= _FEW_REGISTERS - 32 * crowded
        queries = 0 if in_registers else _QUERIES * operands.head_dim * operands.key_bytes
        mask = keys * mask_bytes * (_QUERIES // 16 if key_mask else _QUERIES)
        for stages in 2, 1:
            # The last term is at least the rest of `Storage`. The kernel asserts that it fits.
            size = stages * _stage_bytes(operands, keys) + -(-(queries + mask + _rest(operands)) // 1024) * 1024
            if resident_blocks(size, SHARED_MEMORY[arch]) >= bands:
                return Sm80Tiles(bands, keys, stages, in_registers, bands, size)
    return None


def _shapes(operands: Operands, crowded: bool) -> Iterator[tuple[int, int]]:
    for bands in 2, 1:
        for keys in (64,) if operands.value_bytes == 1 else (64, 32):  # a row of FP8 values has a byte for each key
            if bands * (operands.value_dim + keys) // 2 <= _MOST_REGISTERS - 32 * crowded:
                yield bands, keys


def _stage_bytes(operands: Operands, keys: int) -> int:
    values = (operands.value_dim, keys) if operands.value_bytes == 1 else (keys, 2 * operands.value_dim)
    return tile_bytes(keys, operands.head_dim * operands.key_bytes) + tile_bytes(*values)


def _rest(operands: Operands) -> int:
    return 1024 if operands.key_bytes == 2 else 2048
