"""A dense SageAttention call: from three tensors, or from a list that hands them over to be freed."""

from typing import Any

import torch
from torch import Tensor

from .. import ops
from ..backends.masks import compact
from ..private.modes import function_modes

Inputs = Tensor | list[Tensor]

_SMALL = 2**20  # elements of q, below which "auto" is all but always exact, and asking takes longer than the call


def attend(
    inputs: tuple[Any, Any, Any],
    precision: str,
    tensor_layout: str,
    is_causal: bool,
    scale: float | None,
    attn_mask: Tensor | None,
    with_lse: bool,
    recycle_q: bool,
    **options: Any,
) -> Any:
    options.update(tensor_layout=tensor_layout, is_causal=is_causal, scale=scale, attn_mask=attn_mask, align="top_left")
    handed_over = isinstance(inputs[0], list)
    if handed_over and (len(inputs[0]) != 3 or inputs[1] is not None or inputs[2] is not None):
        raise TypeError("q is a list; it must then be [q, k, v], and every other argument must be given by keyword")
    qkv = inputs[0] if handed_over else list(inputs)
    for name, kind in zip("qkv", [type(x) for x in qkv], strict=True):
        if not issubclass(kind, Tensor):
            raise TypeError(f"{name} is a {kind.__name__}; pass the tensors q, k and v, or one list [q, k, v]")
    trains = torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in (*qkv, attn_mask))
    if recycle_q and trains:
        raise ValueError("recycle_q is True, but an input requires grad; use recycle_q=False, or torch.no_grad()")
    if recycle_q and qkv[0].shape[-1:] != qkv[2].shape[-1:]:
        raise ValueError("recycle_q is True, but the result does not fit in q: v has another head size")
    # A backward needs all three tensors, and a compiled graph frees its own.
    can_free = handed_over and not trains and not torch.compiler.is_compiling() and not _is_watched()
    if can_free and qkv[0].numel() >= (_SMALL if precision == "auto" else 1):
        # This also checks the call, so a bad one leaves the list as it was.
        op, tensors = (ops.sage_out, (0, 1, 2, 0)) if recycle_q else (ops.sage, (0, 1, 2))
        precision = ops.explain(op, *[qkv[at] for at in tensors], precision=precision, **options).precision
        if precision != "exact":
            return _staged(qkv, precision, with_lse, recycle_q, options)
    result = _whole(qkv, with_lse, recycle_q, options | {"precision": precision})
    qkv.clear()
    return result


def _is_watched() -> bool:
    """A per-layer report, and a layer that is kept exact, have to see the call before it is quantized."""
    return any(getattr(mode, "needs_unquantized_inputs", False) for mode in function_modes())


def _whole(qkv: list[Tensor], with_lse: bool, recycle_q: bool, options: dict[str, Any]) -> Any:
    q, k, v = qkv
    if with_lse:
        out, lse = ops.sage_with_lse(q, k, v, **options)
        return q.copy_(out) if recycle_q else out, lse
    return ops.sage_out(q, k, v, q, **options) if recycle_q else ops.sage(q, k, v, **options)


def _staged(qkv: list[Any], precision: str, with_lse: bool, recycle_q: bool, options: dict[str, Any]) -> Any:
    """Replaces each tensor by its quantized form, which drops the last reference to it."""
    q, k, v = qkv
    qkv.clear()
    layout, mask = options["tensor_layout"], options["attn_mask"]
    key_mask = None if mask is None or (mask := compact(mask)).shape[2] != 1 else mask
    k = ops.quantize_k(k, tensor_layout=layout, attn_mask=key_mask)
    if precision == "int8_fp8":
        v = ops.quantize_v(v, tensor_layout=layout, attn_mask=key_mask)
    if recycle_q:
        out, lse = ops.sage_staged_out(q, k, v, q, **options)
    else:
        if not with_lse:  # lse adds q times K's mean back, which would magnify q's rounding
            q = ops.quantize_q(q, tensor_layout=layout)
        out, lse = ops.sage_staged(q, k, v, **options)
    return (out, lse) if with_lse else out
