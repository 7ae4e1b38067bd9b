"""The public ops that quantize q, k and v one at a time, and attend over the results. They are for inference."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Unpack

from ..dispatch import choose
from ..meta.arguments import positional, spec_of
from ..meta.call import Call, Tensors
from ..meta.checks import check_device, check_given, check_strided
from ..meta.forms import describe_staged
from ..meta.lengths import check_lengths, check_used
from ..meta.staging import Staging
from ..meta.staging_arguments import StagingArguments, describe_staging
from ..private.dispatcher import is_plain
from . import inner
from .attention import draw_seed
from .autocast import autocast
from .autograd import wants_derivatives
from .options import KeyOptions, QueryOptions, StagedOptions, ValueOptions
from .public import Function, publish
from .views import offset_base, traced_footprint


def _quantizer(function: Function) -> Function:
    role = function.__name__[-1]

    def composite(keys: Any, x: Tensor, **options: Any) -> Any:
        if x is None:
            check_given(**{role: x})
        if not (plain := is_plain(keys)):
            check_strided({role: x, **options})
        direct = plain and not wants_derivatives(x, **options)
        return (inner.run_quantize if direct else inner.quantize)(x, role, *StagingArguments(**options))

    def rehearse(inputs: dict[str, Any], options: dict[str, Any]) -> Staging:
        staging = describe_staging(inputs[role], role, StagingArguments(**options), traced=True)
        check_used(staging, options.get("seqused_k"))
        return staging

    publish(function, "Tensor[]", composite, rehearse)
    return function


def _check_writable(out: Tensor) -> None:
    if out is None:
        check_given(out=out)
    if out.requires_grad and out.is_leaf and torch.is_grad_enabled():
        raise ValueError("out is a leaf that requires grad, so it cannot be written; detach it, or use torch.no_grad()")


def _cast(inputs: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    if "out" in inputs:  # the op may see only a temporary in its place
        _check_writable(inputs["out"])
    return autocast(inputs, options)


def _check_tensors(call: Call, tensors: Tensors, out: Tensor | None = None) -> None:
    """The checks that the inner ops make beyond describing the call."""
    check_lengths(call, tensors)
    if out is not None:
        inner.check_destination(call, tensors, out, traced_footprint)


def _attender(function: Function) -> Function:
    with_out = function.__name__.endswith("_out")

    def composite(keys: Any, q: list[Tensor], k: list[Tensor], v: list[Tensor], *out: Tensor, **options: Any) -> Any:
        if with_out:
            _check_writable(out[0])
        if not (plain := is_plain(keys)):
            check_strided({"q": q, "k": k, "v": v, "out": out, **options})
        if options.get("dropout_p"):
            call, tensors = describe_staged(q, k, v, positional(options), traced=not plain)
            if plain:  # any other may have no data or device to ask
                _check_tensors(call, tensors, *out)
                choose(call)
            elif with_out:
                check_device("out", spec_of(out[0]), call.device)
            options["seed"] = draw_seed(q[0])
        direct = plain and not wants_derivatives(*q, *k, *v, *out, **options)
        if with_out and not direct and offset_base(out[0]) is not None:
            inner.check_destination(
                *describe_staged(q, k, v, positional(options), traced=True), out[0], traced_footprint
            )
            result, lse = inner.staged(q, k, v, *positional(options))
            return out[0].copy_(result), lse
        if with_out:
            return out[0], (inner.run_staged_out if direct else inner.staged_out)(q, k, v, *out, *positional(options))
        return (inner.run_staged if direct else inner.staged)(q, k, v, *positional(options))

    def rehearse(inputs: dict[str, Any], options: dict[str, Any]) -> Call:
        call, tensors = describe_staged(inputs["q"], inputs["k"], inputs["v"], positional(options), traced=True)
        _check_tensors(call, tensors, inputs.get("out"))
        return call

    publish(function, "(Tensor(a!), Tensor)" if with_out else "(Tensor out, Tensor lse)", composite, rehearse, _cast)
    return function


def listed(x: Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
    """What the staged ops take for a form or a plain tensor."""
    return [x] if isinstance(x, Tensor) else x


@_quantizer
def quantize_q(q: Tensor, **options: Unpack[QueryOptions]) -> list[Tensor]:
    """q's INT8 form, for `sage_staged`: [data, scale, tag]. It shares no memory with q.

    Args:
        q: (B, H, Sq, D), in fp16, bf16, fp32 or fp64, with any strides.
        tensor_layout: "HND", or "NHD" for (batch, tokens, heads, dim). A form always starts with (batch, heads).
        norm_eps: if given, each head's row is first divided by sqrt(its mean square + norm_eps).
        norm_weight: (D,) or (heads, D); multiplies the normalized row.
        cos: (tokens, r / 2) or (B, tokens, r / 2); with sin, turns the first r channels after any norm.
        sin: shaped like cos.
        interleaved: whether pair i is channels 2i and 2i + 1, and not i and i + r / 2.
        backend: "auto", "cuda", "triton" or "torch". Every back end reads what any other wrote.
    """
    form: list[Tensor] = torch.ops.attn.quantize_q(q, **options)
    return form


@_quantizer
def quantize_k(k: Tensor, **options: Unpack[KeyOptions]) -> list[Tensor]:
    """k's INT8 form: [data, scale, mean, tag]. It takes the arguments of `quantize_q`.

    Args:
        mean: (B, Hkv, D) or (1, Hkv, D), to take off the keys in place of their own mean; another form's, for instance.
        attn_mask: a key mask, broadcastable to (B, heads, 1, Sk). Keys that it hides do not count towards means and
            scales. It does not hide them from attention: pass it there too.
        seqused_k: (B,); likewise only so many keys count, and the rest may hold NaN.
    """
    form: list[Tensor] = torch.ops.attn.quantize_k(k, **options)
    return form


@_quantizer
def quantize_v(v: Tensor, **options: Unpack[ValueOptions]) -> list[Tensor]:
    """v's FP8 form: [data, scale, center, tag]. Its arguments mean what they do in `quantize_k`."""
    form: list[Tensor] = torch.ops.attn.quantize_v(v, **options)
    return form


@_attender
def sage_staged(
    q: Tensor | Sequence[Tensor], k: Sequence[Tensor], v: Tensor | Sequence[Tensor], **options: Unpack[StagedOptions]
) -> tuple[Tensor, Tensor]:
    """`sage_with_lse` over quantized forms. It takes the options of `flash`, but for packed sequences.

    k is a form. q and v are each a form or a plain tensor: v's form means precision "int8_fp8", and a plain v "int8".
    Any of them but a plain q may have a batch of 1, which serves the others' batch.
    """
    out, lse = torch.ops.attn.sage_staged(listed(q), listed(k), listed(v), **options)
    return out, lse


@_attender
def sage_staged_out(
    q: Tensor | Sequence[Tensor],
    k: Sequence[Tensor],
    v: Tensor | Sequence[Tensor],
    out: Tensor,
    **options: Unpack[StagedOptions],
) -> tuple[Tensor, Tensor]:
    """`sage_staged`, written into `out`, which is returned with lse.

    `out` has any strides. It may be q or the tensor that q's form was made from, and must not overlap another input.
    """
    _, lse = torch.ops.attn.sage_staged_out(listed(q), listed(k), listed(v), out, **options)
    return out, lse
