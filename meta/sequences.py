"""Where the sequences of a call on a KV cache lie, and which are faulty: `cache`'s rules, in tensors on the device."""

from typing import NamedTuple

import torch
from torch import Tensor

from .cache import CacheCall, CacheTensors


class Fault(NamedTuple):
    """A rule that the entries of an argument must keep."""

    name: str
    rule: str
    wrong: Tensor  # bool (batch,), or for the page table (batch, pages a sequence)


class Sequences(NamedTuple):
    """Each is int64 (batch,). Only those of a sequence that is not faulty are sure to lie inside their tensors."""

    row: Tensor
    begin: Tensor
    stored: Tensor  # where the new keys start
    end: Tensor
    queries: Tensor
    position: Tensor  # at which the first query and the first new key turn


def clamped_bounds(bounds: Tensor, total: int) -> Tensor:
    """`cu_seqlens` that never fall and stay inside their tensor, whatever they held."""
    return bounds.long().clamp(0, total).cummax(0).values


def locate(call: CacheCall, tensors: CacheTensors) -> tuple[Sequences, list[Fault]]:
    def read(values: Tensor | None, most: int) -> Tensor:
        """Sums of these cannot overflow, and a value that was out of range still is."""
        return torch.zeros_like(numbers) if values is None else values.long().clamp(-1, most + 1)

    def count(bounds: Tensor | None, tokens: int) -> Tensor:
        return torch.full_like(numbers, tokens) if bounds is None else clamped_bounds(bounds, tokens).diff()

    numbers, capacity = torch.arange(call.batch, device=call.device), call.k_len
    row = numbers if tensors.cache_batch_idx is None else tensors.cache_batch_idx.long()
    stored, leftpad = read(tensors.cache_seqlens, capacity), read(tensors.cache_leftpad, capacity)
    queries, new = count(tensors.cu_seqlens_q, call.q_len), count(tensors.cu_seqlens_k_new, call.new_len)
    end, left = stored + new, call.reach[0]
    begin = end.minimum(leftpad if left is None else leftpad.maximum(end - queries - left))
    position = read(tensors.rotary_seqlens, call.rotary_positions)

    owner = "the caches" if tensors.page_table is None else "page_table"
    faults = [
        Fault("cache_batch_idx", f"be one of the {call.rows} rows of {owner}", (row < 0) | (row >= call.rows)),
        Fault(
            "cache_seqlens",
            f"be at least 0 and, with the sequence's new keys, at most the capacity of {capacity}",
            (stored < 0) | (end > capacity),
        ),
        Fault("cache_leftpad", f"be from 0 to the capacity of {capacity}", (leftpad < 0) | (leftpad > capacity)),
    ]
    if call.rotary_dim:
        turns = new.maximum(queries if call.queries_advance else queries.clamp(max=1))
        faults.append(
            Fault(
                "rotary_seqlens" if "rotary_seqlens" in call.options else "cache_seqlens",
                f"keep the sequence's queries and new keys within the {call.rotary_positions} positions of rotary_cos",
                (turns > 0) & ((position < 0) | (position + turns > call.rotary_positions)),
            )
        )
    if tensors.page_table is not None and call.rows and capacity:
        ids, first = tensors.page_table[row.clamp(0, call.rows - 1)], begin.minimum(stored)
        starts = torch.arange(0, capacity, call.page_size, device=call.device)
        used = (starts < end[:, None]) & (starts + call.page_size > first[:, None]) & (first < end)[:, None]
        rule = f"be one of the {call.pages} pages of the caches, since it is in use"
        faults.append(Fault("page_table", rule, used & ((ids < 0) | (ids >= call.pages))))
    return Sequences(row, begin, stored, end, queries, position), faults
