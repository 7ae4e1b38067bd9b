"""Dropout's mask: a function of (seed, batch, head, i, j) that every back end reproduces bit for bit.

`batch` numbers the sequence, `head` is the query head, and query i and key j count from their sequence's start.

    words = Philox4x32-7(key = (seed's low 32 bits, its high 32 bits),
                         counter = (j // 16 * 4 + j // 2 % 4,  i // 16 * 8 + i % 8,  head,  batch))
    word  = words[2 * (i // 8 % 2) + j // 8 % 2]
    kept  = (word >> 16 * (j % 2)) & 0xFFFF >= threshold(dropout_p)

So one evaluation serves the eight entries of a 16×16 block that one tensor-core thread holds: rows r and r + 8,
columns 2t, 2t + 1, 2t + 8 and 2t + 9. In Triton it is `tl.philox(seed, *counter, n_rounds=7)` on 32-bit counters.
"""

import torch
from torch import Tensor

from ...meta.call import threshold

ROUNDS = 7  # the fewest with which Philox4x32 passes BigCrush
_WORD = 0xFFFFFFFF


def philox(seed: Tensor, counter: tuple[Tensor, Tensor, Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Four 32-bit words from four, each held in int64, where a product that wraps still has the right bits."""
    a, b, c, d = counter
    low, high = seed & _WORD, (seed >> 32) & _WORD
    for _ in range(ROUNDS):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, c = ((second >> 32) ^ b ^ low) & _WORD, ((first >> 32) ^ d ^ high) & _WORD
        b, d = second & _WORD, first & _WORD
        low, high = (low + 0x9E3779B9) & _WORD, (high + 0xBB67AE85) & _WORD
    return a, b, c, d


def kept(seed: Tensor, dropout_p: float, batches: Tensor, heads: slice, rows: slice, keys: slice) -> Tensor:
    """The bool (batches, heads, rows, keys) of the entries that stay."""
    i, j = (
        torch.arange(span.start // 16 * each, -(-span.stop // 16) * each, device=seed.device).view(-1, each)
        for span, each in ((rows, 8), (keys, 4))
    )
    head = torch.arange(heads.start, heads.stop, device=seed.device)
    words = philox(seed, (j, i[..., None, None], head.view(-1, 1, 1, 1, 1), batches.view(-1, 1, 1, 1, 1, 1)))
    # batch, head, i // 16, i // 8 % 2, i % 8, j // 16, j // 8 % 2, j // 2 % 4, j % 2
    mask = seed.new_empty((len(batches), len(head), len(i), 2, 8, len(j), 2, 4, 2), dtype=torch.bool)
    for at, word in enumerate(words):
        for half in range(2):
            mask[:, :, :, at // 2, :, :, at % 2, :, half] = (word >> 16 * half) & 0xFFFF >= threshold(dropout_p)
    mask = mask.flatten(5).flatten(2, 4)[:, :, rows.start % 16 :, keys.start % 16 :]
    return mask[:, :, : rows.stop - rows.start, : keys.stop - keys.start]
