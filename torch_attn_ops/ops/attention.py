"""The public attention ops. Each function's signature is its op's schema."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Unpack

from ..dispatch import foresee
from ..meta.arguments import describe, positional, spec_of
from ..meta.call import Call, Tensors
from ..meta.checks import check_choice, check_device, check_given, check_strided
from ..meta.lengths import check_lengths
from ..private.dispatcher import is_at_autograd, is_plain
from . import inner
from .autograd import differentiable_forward, refuse_gradient, refuse_slopes_gradient, wants_derivatives
from .options import Fp8Options, Options, SageOptions
from .public import Function, Rehearsal, publish
from .views import offset_base, traced_footprint


def draw_seed(q: Tensor) -> Tensor:
    """Drawn outside the opaque op, where the compiler sees it: otherwise two equal calls would be merged into one.

    Check the call first, so that a bad one launches nothing and leaves the generator alone.
    """
    if not torch.compiler.is_exporting():
        return torch.randint(2**62, (1,), device=q.device)
    # The same draw, on whichever device q is when the program runs. Every factory would decompose to a fixed one.
    # `nothing` uses up no random number. Being a draw, it keeps torch 2.11 from merging two of these into one.
    nothing = torch.rand_like(q[..., :0], dtype=torch.float32)
    return torch.randint_like(nothing.sum()[None], 2**62, dtype=torch.int64)


def _settle_precision(options: dict[str, Any], fixed: str | None) -> None:
    if fixed is not None:
        options["precision"] = fixed
    elif "precision" in options:
        check_choice("precision", options["precision"])


def _check_tensors(call: Call, tensors: Tensors, out: Tensor | None) -> None:
    """The checks that the inner ops make beyond describing the call."""
    check_lengths(call, tensors)
    if out is not None:
        refuse_gradient(**tensors._asdict(), out=out)
        inner.check_destination(call, tensors, out, traced_footprint)
    refuse_slopes_gradient(tensors.alibi_slopes)


def _composite(with_lse: bool, with_out: bool, precision: str | None) -> Callable[..., Any]:
    def composite(keys: Any, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None = None, **options: Any) -> Any:
        if q is None or k is None or v is None or (with_out and out is None):
            check_given(q=q, k=k, v=v, out=out)
        if not (plain := is_plain(keys)):
            check_strided({"q": q, "k": k, "v": v, "out": out, **options})
        _settle_precision(options, precision)
        # Where nothing would see the inner op, two more trips through the dispatcher would double a call's host time.
        direct = plain and not wants_derivatives(q, k, v, out, **options)
        if options.get("dropout_p"):
            call, tensors = describe(q, k, v, positional(options), traced=not plain)
            if plain:  # any other may have no data or device to ask
                _check_tensors(call, tensors, out)
                foresee(call, not direct, tensors.attn_mask)
            elif out is not None:
                check_device("out", spec_of(out), call.device)
            options["seed"] = draw_seed(q)
        if out is not None and not direct and offset_base(out) is not None:
            refuse_gradient(q=q, k=k, v=v, out=out, **options)
            inner.check_destination(*describe(q, k, v, positional(options), traced=True), out, traced_footprint)
            return out.copy_(inner.forward(q, k, v, False, *positional(options))[0])
        if out is not None:
            (inner.run_forward_out if direct else inner.forward_out)(q, k, v, out, *positional(options))
            return out
        if direct:
            results = inner.attend(*describe(q, k, v, positional(options)), with_lse)
        elif is_at_autograd(keys):
            results = differentiable_forward(keys, q, k, v, with_lse, *positional(options))
        else:
            results = inner.forward(q, k, v, with_lse, *positional(options))
        return results if with_lse else results[0]

    return composite


def _rehearsal(precision: str | None) -> Rehearsal:
    def rehearse(inputs: dict[str, Any], options: dict[str, Any]) -> Call:
        _settle_precision(options, precision)
        call, tensors = describe(inputs["q"], inputs["k"], inputs["v"], positional(options), traced=True)
        _check_tensors(call, tensors, inputs.get("out"))
        return call

    return rehearse


def _operator(precision: str | None = None) -> Callable[[Function], Function]:
    """Publish the function, as one of the family that has this precision, or that takes it as an option."""

    def register(function: Function) -> Function:
        signature = inspect.signature(function)
        with_lse, with_out = signature.return_annotation is not Tensor, "out" in signature.parameters
        returns = "(Tensor out, Tensor lse)" if with_lse else "Tensor(a!)" if with_out else "Tensor"
        publish(function, returns, _composite(with_lse, with_out, precision), _rehearsal(precision), maps=not with_out)
        return function

    return register


@_operator(precision="exact")
def flash(q: Tensor, k: Tensor, v: Tensor, **options: Unpack[Options]) -> Tensor:
    """Exact attention: products in the inputs' dtype, sums in fp32.

    Args:
        q: (B, H, Sq, D), in fp16, bf16, fp32 or fp64, with any strides.
        k: (B, Hkv, Sk, D), where Hkv divides H.
        v: (B, Hkv, Sk, Dv). D and Dv are from 1 to 576.
        attn_mask: bool (True attends) or additive, broadcastable to (B, H, Sq, Sk) in both layouts.
        dropout_p: the chance of dropping a probability, in [0, 1). Seeded from torch's generator.
        is_causal: hide the keys after the one that a query is aligned with.
        scale: multiplies q·k; D ** -0.5 by default.
        tensor_layout: "HND", or "NHD" for (batch, tokens, heads, dim).
        align: "bottom_right" aligns the last query with the last key, "top_left" the first with the first.
        window_size: (left, right), how far a query sees on each side of its key; -1 is unbounded.
        softcap: if positive, scores become softcap * tanh(score / softcap).
        alibi_slopes: (H,) or (B, H); takes slope times distance off each score.
        sinks: (H,) logits that join the softmax's denominator only.
        cu_seqlens_q: (B + 1,) bounds of packed sequences; q, k and v are then (total, heads, dim).
        cu_seqlens_k: the same for k and v.
        seqused_q: (B,); only so many queries of each sequence count.
        seqused_k: the same for k and v.
        deterministic: ask for the same gradient bits on every run.
        backend: "auto", "cuda", "triton" or "torch". A named one raises if it cannot serve the call.

    Returns:
        A contiguous tensor with q's layout and dtype, and last size Dv. A row that sees no key is zero.
    """
    out: Tensor = torch.ops.attn.flash(q, k, v, **options)
    return out


@_operator(precision="exact")
def flash_with_lse(q: Tensor, k: Tensor, v: Tensor, **options: Unpack[Options]) -> tuple[Tensor, Tensor]:
    """`flash`, and the natural log of each row's denominator: (B, H, Sq), or (H, total) when packed.

    lse is fp32 (fp64 for fp64 inputs), has a gradient, and is -inf for a row with no key and no sink.
    """
    out, lse = torch.ops.attn.flash_with_lse(q, k, v, **options)
    return out, lse


@_operator()
def sage(q: Tensor, k: Tensor, v: Tensor, **options: Unpack[SageOptions]) -> Tensor:
    """Quantized attention. It takes the arguments of `flash`, and has the gradients of exact attention.

    Args:
        precision: "int8" multiplies Q and K in INT8, and P and V in 16 bits. "int8_fp8" multiplies P and V in FP8.
            "exact" is `flash`. "auto" takes the fastest for the shape and device: short calls and the CPU are exact.
    """
    out: Tensor = torch.ops.attn.sage(q, k, v, **options)
    return out


@_operator()
def sage_with_lse(q: Tensor, k: Tensor, v: Tensor, **options: Unpack[SageOptions]) -> tuple[Tensor, Tensor]:
    """`sage`, and lse as `flash_with_lse` gives it."""
    out, lse = torch.ops.attn.sage_with_lse(q, k, v, **options)
    return out, lse


@_operator()
def sage_out(q: Tensor, k: Tensor, v: Tensor, out: Tensor, **options: Unpack[SageOptions]) -> Tensor:
    """`sage`, written into `out`, which is returned. It has no gradient.

    `out` has the result's shape and dtype and any strides. It may be q, and must not overlap another input or itself.
    """
    torch.ops.attn.sage_out(q, k, v, out, **options)
    return out


@_operator(precision="fp8")
def fp8(q: Tensor, k: Tensor, v: Tensor, **options: Unpack[Fp8Options]) -> Tensor:
    """Attention with both products in FP8 e4m3. It takes the arguments of `flash`.

    Float inputs are quantized inside, and their backward multiplies in FP8 too. `float8_e4m3fn` inputs are multiplied
    as they are, give bf16, and have no gradient.

    Args:
        q_descale: fp32 (B, Hkv), for e4m3 inputs only: what q is to be multiplied by. 1 by default.
        k_descale: the same for k.
        v_descale: the same for v.
    """
    out: Tensor = torch.ops.attn.fp8(q, k, v, **options)
    return out


@_operator(precision="fp8")
def fp8_with_lse(q: Tensor, k: Tensor, v: Tensor, **options: Unpack[Fp8Options]) -> tuple[Tensor, Tensor]:
    """`fp8`, and lse as `flash_with_lse` gives it."""
    out, lse = torch.ops.attn.fp8_with_lse(q, k, v, **options)
    return out, lse
