"""The opaque ops. Decomposed programs store their schemas, so those can only gain defaulted arguments at the end."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import dispatch
from ..meta import fake
from ..meta.arguments import Arguments, describe
from ..meta.call import Call, Tensors
from ..meta.checks import check_out
from ..meta.lengths import check_lengths
from ..meta.outputs import empty_gradients, empty_outputs, out_shape
from ..meta.overlap import Footprint, check_overlap
from . import private
from .library import LIBRARY, define, implement, schema_of


def _opaque(name: str, schema: str, real: Callable[..., Any], traced: Callable[..., Any]) -> Any:
    op = define(name, schema)
    implement(name, "CompositeExplicitAutograd", real)
    torch.library.register_fake(op, traced, lib=LIBRARY)
    return op


def _define(name: str, own: str, returns: str, real: Callable[..., Any], traced: Callable[..., Any]) -> Any:
    schema = f"(Tensor q, Tensor k, Tensor v, {own}, {schema_of(Arguments._fields)}) -> ({returns})"
    return _opaque(name, schema, real, traced)


def run_forward(q: Tensor, k: Tensor, v: Tensor, with_lse: bool, *values: Any) -> tuple[Tensor, Tensor]:
    call, tensors = describe(q, k, v, values)
    if call.options:
        check_lengths(call, tensors)
    out, lse = empty_outputs(call, q, with_lse)
    dispatch.forward(call, tensors, out, lse if with_lse else None)
    return out, lse


def check_destination(call: Call, tensors: Tensors, out: Tensor, locate: Callable[[Tensor], Footprint]) -> bool:
    """Raise unless `out` can take the result. Say whether writing one row of it could spoil another of q."""
    check_out((out.shape, out.dtype, out.device), out_shape(call), call.dtype, call.device)
    inputs = {name: locate(x) for name, x in zip(Tensors._fields, tensors, strict=True) if x is not None}
    return check_overlap(locate(out), inputs)


def run_forward_out(q: Tensor, k: Tensor, v: Tensor, out: Tensor, *values: Any) -> None:
    call, tensors = describe(q, k, v, values)
    if call.options:
        check_lengths(call, tensors)
    target = out.new_empty(out.shape) if check_destination(call, tensors, out, private.footprint) else out
    dispatch.forward(call, tensors, target, None)
    if target is not out:
        out.copy_(target)
    torch.autograd.graph.increment_version(out)  # kernels write behind autograd's back


def _traced_forward_out(q: Tensor, k: Tensor, v: Tensor, out: Tensor, *values: Any) -> None:
    # The compiler may hand the real op a copy of out, so overlaps have to be found while tracing too.
    check_destination(*describe(q, k, v, values, traced=True), out, private.traced_footprint)
    if isinstance(out.storage_offset(), torch.SymInt):
        private.keep_offsets_in_inductor()


def _backward(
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
    if torch.are_deterministic_algorithms_enabled():
        values = Arguments(*values)._replace(deterministic=True)
    call, tensors = describe(q, k, v, values)
    gradients = empty_gradients(tensors, wanted)
    dispatch.backward(call, tensors, out, lse, grad_out, grad_lse, gradients)
    return tuple(q.new_empty(0) if grad is None else grad for grad in gradients)


def _no_backward(grad: Tensor, size: Sequence[int], dtype: torch.dtype, reason: str) -> Tensor:
    raise NotImplementedError(reason)


forward = _define("_forward", "bool with_lse", "Tensor out, Tensor lse", run_forward, fake.forward)
forward_out = _define("_forward_out", "Tensor(a!) out", "", run_forward_out, _traced_forward_out)
# `wanted` and the results follow meta.outputs.Gradients. A gradient that is not wanted has no elements.
backward = _define(
    "_backward",
    "Tensor out, Tensor lse, Tensor grad_out, Tensor? grad_lse, bool[] wanted",
    "Tensor grad_q, Tensor grad_k, Tensor grad_v, Tensor grad_attn_mask, Tensor grad_sinks",
    _backward,
    fake.backward,
)
# The gradient of a call that has none. It raises when it runs, and not when a compiler traces the backward ahead.
no_backward = _opaque(
    "_no_backward",
    "(Tensor grad, SymInt[] size, ScalarType dtype, str reason) -> Tensor",
    _no_backward,
    fake.no_backward,
)
