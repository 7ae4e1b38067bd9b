"""The public ops that quantize q, k and v one at a time, and attend over the results. They are for inference."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Unpack

from ..meta.arguments import positional
from ..meta.call import Call
from ..meta.checks import check_given
from ..meta.forms import describe_staged
from ..meta.lengths import check_lengths, check_used
from ..meta.staging import Staging
from ..meta.staging_arguments import StagingArguments, describe_staging
from ..private.dispatcher import is_plain
from . import inner
from .attention import Function, draw_seed
from .autograd import wants_derivatives
from .options import KeyOptions, QueryOptions, StagedOptions, ValueOptions
from .public import publish
from .views import offset_base, traced_footprint


def _quantizer(function: Function) -> Function:
    role = function.__name__[-1]

    def composite(keys: Any, x: Tensor, **options: Any) -> Any:
        check_given(**{role: x})
        direct = is_plain(keys) and not wants_derivatives(x, **options)
        return (inner.run_quantize if direct else inner.quantize)(x, role, *StagingArguments(**options))

    def rehearse(inputs: dict[str, Any], options: dict[str, Any]) -> Staging:
        staging = describe_staging(inputs[role], role, StagingArguments(**options), traced=True)
        check_used(staging, options.get("seqused_k"))
        return staging

    publish(function, "Tensor[]", composite, rehearse)
    return function


def _attender(function: Function) -> Function:
    with_out = function.__name__.endswith("_out")

    def composite(keys: Any, q: list[Tensor], k: list[Tensor], v: list[Tensor], *out: Tensor, **options: Any) -> Any:
        if with_out:
            check_given(out=out[0])
        if options.get("dropout_p"):
            describe_staged(q, k, v, positional(options), traced=True)
            options["seed"] = draw_seed(q[0])
        direct = is_plain(keys) and not wants_derivatives(*q, *k, *v, *out, **options)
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
        check_lengths(call, tensors)
        if with_out:
            inner.check_destination(call, tensors, inputs["out"], traced_footprint)
        return call

    publish(function, "(Tensor(a!), Tensor)" if with_out else "(Tensor out, Tensor lse)", composite, rehearse)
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
