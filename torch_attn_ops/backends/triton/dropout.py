"""The dropout mask that backends/torch/dropout.py defines."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...meta.call import Call, Tensors


class Dropout(NamedTuple):
    seed: Any
    threshold: Any  # a float, because Triton would compile again for an integer that 16 divides
    gain: Any


def dropout_of(call: Call, tensors: Tensors) -> Dropout | None:
    if not call.dropout_p:
        return None
    return Dropout(tensors.seed, float(call.dropout_threshold), 1 / (1 - call.dropout_p))


@triton.jit
def kept(
    dropout: Dropout,
    sequence: tl.tensor,
    head: tl.tensor,
    first_row: tl.tensor,
    first_key: tl.tensor,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tensor:
    """Which entries of a tile stay. Its first row and first key are multiples of 16."""
    zeros = tl.zeros((ROWS // 2, KEYS // 4), tl.int32)
    i, j = first_row // 2 + tl.arange(0, ROWS // 2)[:, None], first_key // 4 + tl.arange(0, KEYS // 4)[None, :]
    a, b, c, d = tl.philox(tl.load(dropout.seed), zeros + j, zeros + i, zeros + head, zeros + sequence, n_rounds=7)
    words = tl.join(tl.join(a, b), tl.join(c, d))
    # Each half of a word is compared as the top of one.
    halves = tl.join(words << 16, words)
    # From i // 16, i % 8, j // 16, j // 2 % 4, j // 8 % 2, i // 8 % 2, j % 2 into the order of their weights.
    halves = halves.reshape(ROWS // 16, 8, KEYS // 16, 4, 2, 2, 2).permute(0, 5, 1, 2, 4, 3, 6).reshape(ROWS, KEYS)
    return halves >= tl.cast(dropout.threshold, tl.uint32) << 16
