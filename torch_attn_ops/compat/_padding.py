"""Between padded batches and packed sequences, as `flash_attn.bert_padding` does it."""

from typing import cast

import torch
from torch import Tensor

__all__ = ["index_first_axis", "pad_input", "unpad_input"]


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """The rows of `input` at `indices`."""
    return input.index_select(0, indices)


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Pack the tokens of (batch, seqlen, ...) that a mask marks. It reads their number back from the device.

    Args:
        attention_mask: (batch, seqlen), nonzero for the tokens that count.
        unused_mask: the same, for tokens that keep their place but do not count.

    Returns:
        The tokens, their indices in the flattened batch, cu_seqlens, the longest length, and seqused.
    """
    for name, mask in ("attention_mask", attention_mask), ("unused_mask", unused_mask):
        if mask is not None and mask.shape != hidden_states.shape[:2]:
            raise ValueError(
                f"{name} has shape {tuple(mask.shape)}; it must be (batch, seqlen) = {tuple(hidden_states.shape[:2])}"
            )
    used = attention_mask != 0
    kept = used if unused_mask is None else used | (unused_mask != 0)
    indices = kept.flatten().nonzero()[:, 0]
    lengths = torch.nn.functional.pad(kept.sum(1), (1, 0))
    tokens = index_first_axis(hidden_states.flatten(0, 1), indices)
    longest = cast(int, lengths.max().item())  # int() would ask export for the value
    return tokens, indices, lengths.cumsum(0, dtype=torch.int32), longest, used.sum(1, dtype=torch.int32)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Put packed tokens back at the `indices` that `unpad_input` gave, in zeros of shape (batch, seqlen, ...)."""
    padded = hidden_states.new_zeros((batch * seqlen, *hidden_states.shape[1:]))
    return torch.unflatten(padded.index_put_((indices,), hidden_states), 0, (batch, seqlen))
