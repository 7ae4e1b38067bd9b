"""The rotary embedding: its public op, its opaque one, and its gradient, which is the turn back."""

from typing import Any

import torch
from torch import Tensor
from typing_extensions import Unpack

from .. import dispatch
from ..meta.checks import check_given, check_strided
from ..meta.lengths import check_packing
from ..meta.rotary import Rotary
from ..meta.rotary_arguments import RotaryArguments, describe_rotary
from ..private.autograd import Formula, below_autograd, recording
from ..private.compiler import hide_from_dynamo
from ..private.dispatcher import is_plain
from .autograd import needs_graph, wants_derivatives
from .batching import register_vmap, rotary_fold
from .inner import opaque
from .library import implement, schema_of
from .options import RotaryOptions
from .public import publish


def rotary(x: Tensor, cos: Tensor, sin: Tensor, **options: Unpack[RotaryOptions]) -> Tensor:
    """Turn each pair (a, b) of x's leading channels into (a cos - b sin, a sin + b cos), computed in fp32.

    Args:
        x: (B, H, tokens, D), in fp16, bf16, fp32 or fp64, with any strides. It alone has a gradient.
        cos: (positions, r / 2), of any float dtype. The first r channels turn, and the others are copied.
        sin: shaped like cos.
        offsets: (B,) integers, or one for all: the position of each sequence's first token, 0 by default. At a position
            that the tables lack, the first r channels are NaN.
        cu_seqlens: (B + 1,) bounds of packed sequences; x is then (total, H, D). Tokens of no sequence give zeros.
        interleaved: whether pair i is channels 2i and 2i + 1, and not i and i + r / 2.
        tensor_layout: "HND", or "NHD" for (batch, tokens, heads, dim).
        backend: "auto", "cuda", "triton" or "torch". A named one raises if it cannot serve the call.

    Returns:
        A contiguous tensor with x's shape and dtype.
    """
    out: Tensor = torch.ops.attn.rotary(x, cos, sin, **options)
    return out


def _composite(keys: Any, x: Tensor, cos: Tensor, sin: Tensor, **options: Any) -> Any:
    if x is None or cos is None or sin is None:
        check_given(x=x, cos=cos, sin=sin)
    if not (plain := is_plain(keys)):
        check_strided({"x": x, "cos": cos, "sin": sin, **options})
    direct = plain and not wants_derivatives(x, cos, sin)
    return (_real if direct else _op)(x, cos, sin, *RotaryArguments(**options))


def _rehearse(inputs: dict[str, Any], options: dict[str, Any]) -> Rotary:
    call, tensors = describe_rotary(inputs["x"], inputs["cos"], inputs["sin"], RotaryArguments(**options), traced=True)
    check_packing(call, tensors.cu_seqlens)
    _refuse_tables_gradient(tensors.cos, tensors.sin)
    return call


def _real(x: Tensor, cos: Tensor, sin: Tensor, *values: Any) -> Tensor:
    call, tensors = describe_rotary(x, cos, sin, RotaryArguments(*values))
    check_packing(call, tensors.cu_seqlens)
    out = torch.empty_like(x, memory_format=torch.contiguous_format)
    dispatch.turn(call, tensors, out)
    return out


def _traced(x: Tensor, cos: Tensor, sin: Tensor, *values: Any) -> Tensor:
    describe_rotary(x, cos, sin, RotaryArguments(*values), traced=True)
    return torch.empty_like(x, memory_format=torch.contiguous_format)


def _refuse_tables_gradient(cos: Tensor, sin: Tensor) -> None:
    for name, table in ("cos", cos), ("sin", sin):
        if torch.is_grad_enabled() and table.requires_grad:
            raise ValueError(f"{name} requires grad, but rotary has a gradient for x only; detach it")


class _Turn(Formula):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, arguments: RotaryArguments) -> Any:
        ctx.save_for_backward(cos, sin, arguments.offsets, arguments.cu_seqlens)
        ctx.arguments = arguments._replace(offsets=None, cu_seqlens=None, inverse=not arguments.inverse)
        with recording():
            return _op(x, cos, sin, *arguments)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        cos, sin, offsets, bounds = ctx.saved_tensors
        return _op(grad, cos, sin, *ctx.arguments._replace(offsets=offsets, cu_seqlens=bounds)), None, None, None


def _with_gradient(x: Tensor, cos: Tensor, sin: Tensor, *values: Any) -> Any:
    if not needs_graph((x, cos, sin)):
        with below_autograd():
            return _op(x, cos, sin, *values)
    _refuse_tables_gradient(cos, sin)
    return _Turn.apply(x, cos, sin, RotaryArguments(*values))


_op = opaque(
    "_rotary", f"(Tensor x, Tensor cos, Tensor sin, {schema_of(RotaryArguments._fields)}) -> Tensor", _real, _traced
)
implement("_rotary", "Autograd", _with_gradient)
register_vmap(_op, ["x"], rotary_fold)
hide_from_dynamo(_Turn.backward)
publish(rotary, "Tensor", _composite, _rehearse, cast=None, maps=True)
