"""Tile sizes for attention over a cache, and how finely its work is cut."""

import torch

from ....meta.cache import CacheCall
from ....meta.device import Capabilities
from ....meta.quantized import stored_width
from ....meta.symbols import example
from ..tiles import Tiles, has_hoppers_tiles

FEW_ROWS = 16

# An automatic split aims at so many programs for each multiprocessor, but gives none fewer keys than this.
PROGRAMS_A_MULTIPROCESSOR = 3
LEAST_KEYS = 256

# Both tables are by the kind of work, then by the largest sum of the two padded head sizes that the tiles serve.
# "few rows" are bound by memory, so what counts is the bytes that are in flight on a multiprocessor.
HOPPER = {
    "few rows": {
        128: Tiles(16, 128, 4, 3),
        256: Tiles(16, 32, 2, 4),
        576: Tiles(16, 32, 4, 3, 576),
        1152: Tiles(16, 32, 4, 2, 576, False),
    },
    "many rows": {
        128: Tiles(64, 128, 4, 2),
        256: Tiles(64, 64, 4, 3),
        576: Tiles(64, 32, 4, 2),
        1152: Tiles(64, 32, 4, 2, 256, False),
    },
    "fp32": {256: Tiles(32, 32, 4, 2, 192), 1152: Tiles(32, 32, 4, 2, 128, False)},
}

# Sized for the 99 KB of shared memory of sm86, sm89 and sm120.
OTHER_CARDS = {
    "few rows": {
        128: Tiles(16, 64, 4, 3),
        256: Tiles(16, 64, 4, 2),
        576: Tiles(16, 32, 4, 2, 576),
        1152: Tiles(16, 32, 4, 2, 576, False),
    },
    "many rows": {
        128: Tiles(64, 64, 4, 3),
        256: Tiles(64, 64, 4, 2),
        1152: Tiles(64, 32, 4, 2, 256, False),
    },
    "fp32": {256: Tiles(16, 32, 4, 2, 192), 1152: Tiles(32, 32, 4, 2, 128, False)},
}


def kind_of_work(call: CacheCall) -> str:
    if call.dtype == torch.float32:
        return "fp32"
    # Packed sequences can have any lengths. Only as many tokens as sequences is taken for a step of decoding.
    queries = 1 if call.layout == "packed" and example(call.q_len <= call.batch) else example(call.q_len)
    # The tiles decide the order of sums, which with num_splits=1 must not depend on the batch.
    few = call.num_splits != 1 and queries * call.heads // call.kv_heads <= FEW_ROWS
    return "few rows" if few else "many rows"


def cache_tiles(call: CacheCall, device: Capabilities) -> Tiles:
    table = HOPPER if has_hoppers_tiles(device) else OTHER_CARDS
    width = stored_width(call.head_dim) + stored_width(call.value_dim)
    return next(tiles for largest, tiles in table[kind_of_work(call)].items() if width <= largest)
