"""The inner ops' fake implementations: every check that sizes allow, and outputs with no data."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .arguments import describe
from .outputs import empty_gradients, empty_outputs


def forward(q: Tensor, k: Tensor, v: Tensor, with_lse: bool, *values: Any) -> tuple[Tensor, Tensor]:
    call, _ = describe(q, k, v, values, traced=True)
    return empty_outputs(call, q, with_lse)


def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    wanted: Sequence[bool],
    *values: Any,
) -> tuple[Tensor, ...]:
    _, tensors = describe(q, k, v, values, traced=True)
    return tuple(q.new_empty(0) if grad is None else grad for grad in empty_gradients(tensors, wanted))


def no_backward(grad: Tensor, size: Sequence[int], dtype: torch.dtype, reason: str) -> Tensor:
    return grad.new_empty(size, dtype=dtype)
