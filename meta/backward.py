"""The backward pass of an attention call, as a hashable description and the tensors that go with it.

With s a score after softcap, ALiBi and the mask, and `kept` dropout's mask over 1 - dropout_p:

    P     = exp((s - lse) - remainder)
    delta = rowsum(dO * out) - dlse
    dS    = P * (kept * (dO @ V.T) - delta)          the mask's gradient; times 1 - tanh² under softcap for dQ and dK
    dV    = (kept * P).T @ dO,    dQ = scale * dS @ K,    dK = scale * dS.T @ Q

In the fp8 precision the two products that sum over channels are in e4m3. The scores are the forward's own, from the
same codes of Q and K, so they agree with its lse. `dO @ V.T` takes the forward's codes of V. Its other operand is dO
times V's channel scales, rounded with one scale a row. Delta and the product with V's centers use the same rounded dO,
so that they still cancel. Where a code is subnormal or zero, those two take dO as it is: otherwise a constant channel,
whose scale is tiny, would lose its center, which sinks and dropout do not cancel.

The three products that sum over tokens are in 16 bits, because Hopper's FP8 accumulator truncates a long sum. Without
softcap, dQ takes K less its mean, and then the mean times what a row of dS should add up to, which is dlse plus the
sink's probability times delta: rounding then gains nothing from an offset in K.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from .call import Call
from .checks import FLOATS, check_device, check_dtype, check_shape
from .outputs import lse_shape, out_shape


@dataclass(frozen=True, eq=False, kw_only=True)
class BackwardCall(Call):
    """Its precision is "exact" or "fp8": a quantized `sage` call has the gradients of exact attention."""

    mask_gradient: bool


@functools.lru_cache(maxsize=1024)
def backward_of(call: Call, mask_gradient: bool) -> BackwardCall:
    fields: dict[str, Any] = vars(call) | {"precision": "fp8" if call.precision == "fp8" else "exact"}
    return BackwardCall(**fields, mask_gradient=mask_gradient)


class Results(NamedTuple):
    """What the forward gave, at the BackwardCall's precision, and the gradients that came back."""

    out: Tensor
    lse: Tensor
    # What rounding took from lse: log(sum(exp(s - lse))) over a row and its sink, or 0 if lse is -inf. It matters where
    # scores are far from zero, as in a row that a mask fills with finfo.min.
    remainder: Tensor
    grad_out: Tensor
    grad_lse: Tensor | None


def check_results(call: Call, results: Results, complete: bool) -> None:
    """Autograd gets these right, but another caller may not, and a kernel would read past their ends."""
    rows, sums = ("that of the output", out_shape(call)), ("that of lse", lse_shape(call))
    for name, x, (meaning, shape) in zip(Results._fields, results, (rows, sums, sums, rows, sums), strict=True):
        if x is not None and (complete or name.startswith("grad")):
            spec = x.shape, x.dtype, x.device
            if spec[0] != shape or spec[1] not in FLOATS or spec[2] != call.device:
                check_dtype(name, spec, FLOATS)
                check_device(name, spec, call.device)
                check_shape(name, spec, {meaning: shape})
