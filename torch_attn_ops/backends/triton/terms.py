"""Softcap, ALiBi and sinks. They work on true scores, in natural units."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...meta.call import Call, Tensors
from ..limits import bounded_softcap
from .softmax import FLOAT_MAX


class Terms(NamedTuple):
    """None where the call has no such term."""

    softcap: Any
    sinks: Any
    slopes: Any
    batch_stride: Any = None  # of the slopes
    head_stride: Any = None


def softcap_of(call: Call) -> float | None:
    return float(bounded_softcap(call)) if call.softcap else None


def terms_of(call: Call, tensors: Tensors) -> Terms:
    slopes = tensors.alibi_slopes
    return Terms(softcap_of(call), tensors.sinks, slopes, *(() if slopes is None else slopes.stride()))


@triton.jit
def tanh(x: tl.tensor, PRECISE: tl.constexpr) -> tl.tensor:
    """To fp32's precision, or else in one instruction, to that of a 16-bit weight."""
    if PRECISE:
        # Near zero the closed form cancels, and Lambert's continued fraction has converged.
        square = x * x
        above = tl.fma(square + 105.0, square, 945.0)
        below = tl.fma(tl.fma(square, 15.0, 420.0), square, 945.0)
        near = tl.abs(x) < 0.625
        ratio = tl.where(near, x * above, 2.0) / tl.where(near, below, tl.exp(2 * tl.abs(x)) + 1)
        result = tl.where(near, ratio, tl.where(x < 0, ratio - 1, 1 - ratio))
    else:
        result = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)
    return result


@triton.jit
def slope_of(terms: Terms, sequence: tl.tensor, head: tl.tensor) -> tl.tensor:
    return tl.load(terms.slopes + sequence.to(tl.int64) * terms.batch_stride + head.to(tl.int64) * terms.head_stride)


@triton.jit
def scaled(
    products: tl.tensor, gain: tl.tensor, removed: tl.tensor, softcap: "tl.tensor | None", PRECISE: tl.constexpr
) -> tl.tensor:
    """The products times each row's gain. Under a softcap, each row's `removed` is added before they are capped."""
    if softcap is None:
        scores = products.to(tl.float32) * _finite(gain)[:, None]
    else:
        scores = squashed(products, gain, removed, softcap, PRECISE) * softcap
    return scores


@triton.jit
def squashed(
    products: tl.tensor, gain: tl.tensor, removed: tl.tensor, softcap: tl.tensor, PRECISE: tl.constexpr
) -> tl.tensor:
    """The capped scores over the cap."""
    slope, offset = _finite(gain / softcap)[:, None], (removed / softcap)[:, None]
    return tanh(tl.fma(products.to(tl.float32), slope, offset), PRECISE)


@triton.jit
def _finite(gain: tl.tensor) -> tl.tensor:
    """So that a product of 0 is a score of 0."""
    return tl.minimum(gain, FLOAT_MAX, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def add_alibi(scores: tl.tensor, slope: tl.tensor, aligned: tl.tensor) -> tl.tensor:
    """`aligned` holds the column that each row's query is aligned with."""
    columns = tl.arange(0, scores.shape[1]).to(tl.float32)
    return tl.fma(tl.abs(aligned.to(tl.float32)[:, None] - columns[None, :]), -slope, scores)


@triton.jit
def join_sink(lse: tl.tensor, sink: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each row's lse with the sink in it, and the share of the softmax that is left to its keys."""
    lesser = tl.where(lse == -float("inf"), 0.0, tl.exp(-tl.abs(lse - sink)))  # the smaller term over the larger
    return tl.maximum(lse, sink) + tl.log(1 + lesser), tl.where(lse > sink, 1.0, lesser) / (1 + lesser)
