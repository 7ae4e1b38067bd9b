"""The inner ops' fake implementations: every check that sizes allow, and outputs with no data."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .arguments import describe
from .forms import describe_staged, empty_form
from .outputs import as_results, copy_of_seed, empty_gradients, empty_outputs, empty_with_remainder
from .staging_arguments import StagingArguments, describe_staging


def forward(q: Tensor, k: Tensor, v: Tensor, with_lse: bool, *values: Any) -> tuple[Tensor, Tensor]:
    call, _ = describe(q, k, v, values, traced=True)
    return as_results(*empty_outputs(call, q, with_lse))


def forward_with_remainder(q: Tensor, k: Tensor, v: Tensor, *values: Any) -> tuple[Tensor, ...]:
    call, tensors = describe(q, k, v, values, traced=True)
    return *empty_with_remainder(call, q), copy_of_seed(tensors)


def backward_with_remainder(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, remainder: Tensor | None, *rest: Any
) -> tuple[Tensor, ...]:
    return backward(q, k, v, out, lse, *rest)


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


def quantize(x: Tensor, role: str, *values: Any) -> list[Tensor]:
    return empty_form(describe_staging(x, role, StagingArguments(*values), traced=True))


def staged(q: Sequence[Tensor], k: Sequence[Tensor], v: Sequence[Tensor], *values: Any) -> tuple[Tensor, Tensor]:
    call, _ = describe_staged(q, k, v, values, traced=True)
    return as_results(*empty_outputs(call, q[0], with_lse=True))


def no_backward(grad: Tensor, size: Sequence[int], dtype: torch.dtype, reason: str) -> Tensor:
    return grad.new_empty(size, dtype=dtype)
