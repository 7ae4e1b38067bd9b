"""The backward pass, as `meta.backward` defines it. Every sum is taken in a fixed order.

A tile holds whole rows, so it rebuilds their softmax and needs no lse. Only the fp8 precision reads the forward's out.
"""

import contextlib
from typing import NamedTuple

import torch
from torch import Tensor

from ...meta.backward import BackwardCall, Results
from ...meta.call import Call, Tensors
from ...meta.device import Capabilities
from ...meta.outputs import Gradients, accumulator
from . import quantize
from .arithmetic import accuracy_of, by_group, grouped_matmul, matmul, without_autocast
from .operands import Operands, counted_keys, narrow_dtype, operands
from .parts import Part, destination, parts
from .scores import bias_and_hide, capped_scores, dropout_factors, mask_window, sink_logits, softmax, tiles


class _Factors(NamedTuple):
    """What a part multiplies. In the exact precision those of one tensor are all that tensor."""

    rounded: Operands  # the forward's, for the scores and dP
    rounded_grad: Tensor  # dO, for dP and delta
    q: Tensor  # for dK
    k: Tensor  # for dQ, less `mean`
    grad_out: Tensor  # for dV
    mean: Tensor | None = None
    out: Tensor | None = None


def backward(
    call: BackwardCall, device: Capabilities, tensors: Tensors, results: Results, gradients: Gradients
) -> None:
    """Write each of `gradients` that is not None. Unlike a kernel's, each is shaped like its input."""
    dtype = accumulator(call.dtype)
    grad_out, grad_lse = call.heads_first(results.grad_out), results.grad_lse
    by_row = (*grad_out.shape[:3], 1)
    grad_lse = grad_out.new_zeros(by_row, dtype=dtype) if grad_lse is None else grad_lse.reshape(by_row)
    grad_mask = None if gradients.attn_mask is None else torch.zeros_like(gradients.attn_mask, dtype=dtype)
    # For each row, its share of the sink's gradient and whether it sees a key. If it sees none, its lse is the sink.
    sink_terms = None if gradients.sinks is None else grad_lse.new_empty((*by_row[:3], 2))
    with without_autocast(call.device), contextlib.ExitStack() as stack:
        targets = [None if x is None else call.heads_first(x) for x in gradients[:3]] + [sink_terms]
        dq, dk, dv, dsink = (None if x is None else stack.enter_context(destination(call, x)) for x in targets)
        places = Gradients(dq, dk, dv, grad_mask, dsink)
        for part in parts(call, tensors):
            _differentiate(call, tensors, part, _factors(call, tensors, part, results), grad_lse, places)
    if gradients.attn_mask is not None and grad_mask is not None:
        gradients.attn_mask.copy_(grad_mask)
    if gradients.sinks is not None and tensors.sinks is not None and sink_terms is not None:
        grad_sink, sees_keys = sink_terms.split(1, -1)
        total = torch.where(sees_keys.bool(), grad_sink, grad_lse).sum((0, 2, 3))
        gradients.sinks.copy_(total.masked_fill_(tensors.sinks == -torch.inf, 0))


def _factors(call: Call, tensors: Tensors, part: Part, results: Results) -> _Factors:
    dtype = accumulator(call.dtype)
    rounded, grad_out = operands(call, tensors, part), part.queries.read(call.heads_first(results.grad_out), dtype)
    if call.precision == "exact":
        return _Factors(rounded, grad_out, rounded.q, rounded.k, grad_out)
    q, out = (part.queries.read(call.heads_first(x), dtype) for x in (tensors.q, results.out))
    k, v = (part.keys.read(call.heads_first(x), torch.float32) for x in (tensors.k, tensors.v))
    counted = counted_keys(tensors, part)
    mean = None if call.softcap else quantize.key_mean(k, counted)[:, :, None].to(dtype)
    rounded_grad = quantize.rounded_gradient(grad_out, v, counted).to(dtype)
    q, k, grad_out = (_narrowed(call, x.to(dtype)) for x in (q, k if mean is None else k - mean, grad_out))
    return _Factors(rounded, rounded_grad, q, k, grad_out, mean, out)


def _narrowed(call: Call, x: Tensor) -> Tensor:
    """As a product that sums over tokens takes it."""
    return x if call.precision == "exact" else x.to(narrow_dtype(call)).to(x.dtype)


def _differentiate(
    call: Call, tensors: Tensors, part: Part, inputs: _Factors, grad_lse: Tensor, targets: Gradients
) -> None:
    dtype, accuracy = accumulator(call.dtype), accuracy_of(call)
    rounded, rounded_grad, q, k, grad_out, mean, out = inputs
    grad_lse, sinks = part.queries.read(grad_lse, dtype), sink_logits(tensors, part.queries.heads, dtype)
    offset = rounded.offset if call.softcap or sinks is not None else None  # otherwise it moves only lse
    dq, dk, dv = (torch.zeros_like(x) for x in (q, k, rounded.v))
    sink_terms = q.new_zeros(*q.shape[:3], 2)

    def summed_over_rows(a: Tensor, b: Tensor) -> Tensor:
        return matmul(by_group(a, k.shape[1]).mT, by_group(b, k.shape[1]), accuracy)

    for tile in tiles(call, part):
        rows, keys = ((slice(None), slice(None), span) for span in tile)
        scores = capped_scores(call, tile, rounded.q, rounded.k, offset)
        cap_slope = 1 - (scores / call.softcap).square_() if call.softcap else None
        row = softmax(bias_and_hide(call, tensors, part, tile, scores), sinks)
        total = row.total()
        p = row.normalize(total)
        # What comes back for a row with no key may be NaN, as its lse is -inf, and zero times NaN is not zero.
        do, rounded_do, dlse = (x[rows].masked_fill(row.empty, 0) for x in (grad_out, rounded_grad, grad_lse))
        factors = dropout_factors(call, tensors, part, tile, dtype)
        if targets.v is not None:
            dv[keys] += summed_over_rows(_narrowed(call, p if factors is None else p * factors), do)
        dp = grouped_matmul(rounded_do, rounded.v[keys].mT, accuracy)
        if factors is not None:
            dp.mul_(factors)
        delta = (p * dp if out is None else rounded_do * out[rows]).sum(-1, keepdim=True) - dlse
        ds = dp.sub_(delta).mul_(p)
        sink_ds = -delta * row.sink / total.clamp(min=1)
        if targets.sinks is not None:
            sink_terms[rows] = torch.cat([sink_ds, (~row.empty).to(dtype)], -1)
        if targets.attn_mask is not None:
            window = mask_window(targets.attn_mask, part, tile)
            window += ds.sum_to_size(window.shape)
        ds = _narrowed(call, ds if cap_slope is None else ds.mul_(cap_slope))
        if targets.q is not None:
            dq[rows] = grouped_matmul(ds, k[keys], accuracy)
            if mean is not None:  # with its sink's, a row of dS adds up to dlse
                dq[rows] += grouped_matmul(dlse - sink_ds, mean, accuracy)
        if targets.k is not None:
            dk[keys] += summed_over_rows(ds, q[rows])

    for tokens, target, values in (
        (part.queries, targets.q, dq.mul_(call.softmax_scale)),
        (part.keys, targets.k, dk.mul_(call.softmax_scale)),
        (part.keys, targets.v, dv),
        (part.queries, targets.sinks, sink_terms),
    ):
        if target is not None:
            tokens.write(target, values)
