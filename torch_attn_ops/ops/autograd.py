"""The inner ops' gradients, and errors for the derivatives that they do not have."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .. import dispatch
from ..meta.arguments import Arguments, describe
from ..meta.forms import describe_staged
from ..meta.outputs import Gradients
from ..private.autograd import Formula, any_requires_grad, below_autograd, in_forward_ad, recording
from ..private.compiler import hide_from_dynamo
from ..private.dispatcher import is_plain
from . import inner
from .library import implement
from .views import traced_footprint

_DIFFERENTIABLE = [("q", "k", "v", *Arguments._fields).index(name) for name in Gradients._fields]  # _Attention's inputs
_SEED = Arguments._fields.index("seed")
_NO_DOUBLE_BACKWARD = "torch_attn_ops has no double backward: its gradients cannot be differentiated again"
_FOR_INFERENCE = "is for inference, and has no gradient; sage has one"


def wants_derivatives(*args: Any, **options: Any) -> bool:
    return (torch.is_grad_enabled() and any_requires_grad(*args, **options)) or in_forward_ad()


class _Attention(Formula):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, *values: Any) -> tuple[Tensor, ...]:
        with recording():
            out, lse, remainder, seed = inner.forward_with_remainder(q, k, v, *values)
        # Trailing defaults stay left out, which spares the backward's host time too.
        ctx.values = [None if isinstance(x, Tensor) else x for x in values]
        tensors = [x if isinstance(x, Tensor) else None for x in values]
        if len(values) > _SEED and values[_SEED] is not None:
            tensors[_SEED] = seed
        ctx.save_for_backward(q, k, v, out, lse, remainder, *tensors)
        ctx.mark_non_differentiable(remainder)
        ctx.set_materialize_grads(False)
        return out, lse, remainder, seed

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse, remainder, *tensors = ctx.saved_tensors
        values = [value if x is None else x for x, value in zip(tensors, ctx.values, strict=True)]
        needed = ctx.needs_input_grad
        wanted = [at < len(needed) and needed[at] for at in _DIFFERENTIABLE]
        grad_out = torch.zeros_like(out) if grad_out is None else grad_out
        found = inner.backward_with_remainder(q, k, v, out, lse, remainder, grad_out, grad_lse, wanted, *values)
        gradients: list[Tensor | None] = [None] * len(needed)
        for at, gradient in itertools.compress(zip(_DIFFERENTIABLE, found, strict=True), wanted):
            gradients[at] = gradient
        return tuple(gradients)


class _Inference(Formula):
    """Runs an op that has no gradient, and ties its results to the inputs that would need one."""

    @staticmethod
    def forward(ctx: Any, op: Any, args: Sequence[Any], reason: str, *needy: Tensor) -> tuple[Tensor, ...]:
        ctx.gradients = [(x.shape, x.dtype, reason) for x in needy]
        ctx.set_materialize_grads(False)
        with recording():
            return tuple(op(*args))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        grad = next((x for x in grads if x is not None), None)
        return None, None, None, *[None if grad is None else inner.no_backward(grad, *x) for x in ctx.gradients]


def without_gradient(op: Any, args: Sequence[Any], reason: str) -> Any:
    return _Inference.apply(op, args, reason, *[x for x in _tensors_in(args) if x.requires_grad])


def _tensors_in(args: Sequence[Any]) -> list[Tensor]:
    return [x for arg in args for x in (arg if isinstance(arg, list) else [arg]) if isinstance(x, Tensor)]


def _refuse_dual_tensors(*args: Any) -> None:
    # Left alone, forward mode would take the tangent to be zero.
    if in_forward_ad() and any(forward_ad.unpack_dual(x).tangent is not None for x in _tensors_in(args)):
        raise NotImplementedError("torch_attn_ops has no forward-mode derivatives (jvp, jacfwd); use reverse mode")


def differentiable_forward(keys: Any, q: Tensor, k: Tensor, v: Tensor, with_lse: bool, *values: Any) -> Any:
    if not needs_graph((q, k, v, *values)):
        with below_autograd():
            return inner.forward(q, k, v, with_lse, *values)
    # The backward gets lse even from a program that was traced without gradients, and so never asked for it.
    out, lse, *_ = _recorded(keys, q, k, v, values)
    return out, lse if with_lse else q.new_empty(0)


def _forward_with_remainder(keys: Any, q: Tensor, k: Tensor, v: Tensor, *values: Any) -> Any:
    if not needs_graph((q, k, v, *values)):
        with below_autograd():
            return inner.forward_with_remainder(q, k, v, *values)
    return _recorded(keys, q, k, v, values)


def _recorded(keys: Any, q: Tensor, k: Tensor, v: Tensor, values: tuple[Any, ...]) -> Any:
    arguments = Arguments(*values)
    refuse_slopes_gradient(arguments.alibi_slopes)
    if q.dtype == torch.float8_e4m3fn:
        reason = "fp8 has no gradient for float8_e4m3fn inputs; give it the float tensors, which it quantizes itself"
        return without_gradient(inner.forward_with_remainder, (q, k, v, *values), reason)
    if is_plain(keys):  # a traced call has no device to ask yet
        mask = arguments.attn_mask
        dispatch.check_backward(describe(q, k, v, values)[0], mask is not None and mask.requires_grad)
    return _Attention.apply(q, k, v, *values)


def refuse_slopes_gradient(slopes: Tensor | None) -> None:
    if torch.is_grad_enabled() and slopes is not None and slopes.requires_grad:
        raise ValueError("alibi_slopes requires grad, but has no gradient; detach it, or pass the bias as attn_mask")


def refuse_gradient(**arguments: Any) -> None:
    for name, value in arguments.items():
        if torch.is_grad_enabled() and isinstance(value, Tensor) and value.requires_grad:
            raise ValueError(f"{name} requires grad, but sage_out has no gradient; use sage, or torch.no_grad()")


def _forward_out(*args: Any) -> None:
    _refuse_dual_tensors(*args)
    refuse_gradient(**dict(zip(("q", "k", "v", "out", *Arguments._fields), args, strict=False)))
    with below_autograd():
        inner.forward_out(*args)


def needs_graph(args: Sequence[Any]) -> bool:
    _refuse_dual_tensors(*args)
    return torch.is_grad_enabled() and any_requires_grad(*args)


def _quantize(*args: Any) -> Any:
    if needs_graph(args):
        return list(without_gradient(inner.quantize, args, f"quantize_{args[1]} {_FOR_INFERENCE}"))
    with below_autograd():
        return inner.quantize(*args)


def _staged(*args: Any) -> Any:
    if needs_graph(args):
        return without_gradient(inner.staged, args, f"sage_staged {_FOR_INFERENCE}")
    with below_autograd():
        return inner.staged(*args)


def _staged_out(q: list[Tensor], k: list[Tensor], v: list[Tensor], out: Tensor, *values: Any) -> Any:
    if not needs_graph((q, k, v, out, *values)):
        with below_autograd():
            return inner.staged_out(q, k, v, out, *values)
    # Through a temporary, so that autograd learns of the write, and refuses it where it would refuse any other.
    inner.check_destination(*describe_staged(q, k, v, values, traced=True), out, traced_footprint)
    result, lse = inner.staged(q, k, v, *values)
    out.copy_(result)
    return lse


def _first_order(op: Any, run: Callable[..., Any]) -> Callable[..., Any]:
    def kernel(keys: Any, *args: Any) -> Any:
        if needs_graph(args):
            return without_gradient(op, args, _NO_DOUBLE_BACKWARD)
        with below_autograd():
            return run(*args) if is_plain(keys) else op(*args)

    return kernel


implement("_forward", "Autograd", differentiable_forward, with_keyset=True)
implement("_forward_with_remainder", "Autograd", _forward_with_remainder, with_keyset=True)
implement("_forward_out", "Autograd", _forward_out)
implement("_quantize", "Autograd", _quantize)
implement("_staged", "Autograd", _staged)
implement("_staged_out", "Autograd", _staged_out)
implement("_backward", "Autograd", _first_order(inner.backward, inner.run_backward), with_keyset=True)
implement(
    "_backward_with_remainder",
    "Autograd",
    _first_order(inner.backward_with_remainder, inner.run_backward_with_remainder),
    with_keyset=True,
)
hide_from_dynamo(_Attention.backward)
hide_from_dynamo(_Inference.backward)
