"""The outputs of a call. Real and fake ops allocate them here, so their strides agree: all are contiguous."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .call import Call, Tensors


class Gradients(NamedTuple):
    """One for each input that has a gradient, shaped like it; None where it is not wanted."""

    q: Tensor | None
    k: Tensor | None
    v: Tensor | None
    attn_mask: Tensor | None
    sinks: Tensor | None


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """The dtype of scores, sums and lse."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def out_shape(call: Call) -> tuple[int, ...]:
    if call.layout == "HND":
        return call.batch, call.heads, call.q_len, call.value_dim
    rows = call.q_len, call.heads, call.value_dim
    return rows if call.layout == "packed" else (call.batch, *rows)


def lse_shape(call: Call) -> tuple[int, ...]:
    return (call.heads, call.q_len) if call.layout == "packed" else (call.batch, call.heads, call.q_len)


def empty_outputs(call: Call, q: Tensor, with_lse: bool) -> tuple[Tensor, Tensor | None]:
    return q.new_empty(*out_shape(call), dtype=call.out_dtype), empty_lse(call, q) if with_lse else None


def as_results(out: Tensor, lse: Tensor | None) -> tuple[Tensor, Tensor]:
    """What an inner op returns: an lse that nobody wants has no elements."""
    return out, out.new_empty(0) if lse is None else lse


def empty_with_remainder(call: Call, q: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """out, lse and its remainder."""
    return q.new_empty(*out_shape(call), dtype=call.out_dtype), empty_lse(call, q), empty_lse(call, q)


def copy_of_seed(tensors: Tensors) -> Tensor:
    """It has no elements if there is no seed."""
    return tensors.q.new_empty(0, dtype=torch.int64) if tensors.seed is None else tensors.seed.clone()


def empty_lse(call: Call, q: Tensor) -> Tensor:
    return q.new_empty(lse_shape(call), dtype=accumulator(call.dtype))


def empty_gradients(tensors: Tensors, wanted: Sequence[bool]) -> Gradients:
    inputs = [getattr(tensors, name) for name in Gradients._fields]
    return Gradients(
        *[
            torch.empty_like(x, memory_format=torch.contiguous_format) if want else None
            for x, want in zip(inputs, wanted, strict=True)
        ]
    )
