"""The backward pass: the gradients of exact attention, whatever precision the forward ran in.

A tile holds whole rows, so it rebuilds their softmax and needs neither out nor lse, which carry the forward's rounding.
Every sum is taken in a fixed order.
"""

import contextlib

import torch
from torch import Tensor

from ...meta.backward import BackwardCall, Results
from ...meta.call import Call, Tensors
from ...meta.device import Capabilities
from ...meta.outputs import Gradients, accumulator
from .arithmetic import by_group, grouped_matmul, matmul, without_autocast
from .parts import Part, destination, parts
from .scores import bias_and_hide, cap, dropout_factors, mask_window, sink_logits, softmax, tiles


def backward(
    call: BackwardCall, device: Capabilities, tensors: Tensors, results: Results, gradients: Gradients
) -> None:
    """Write each of `gradients` that is not None."""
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
        for part in parts(call, tensors):
            _differentiate(call, tensors, part, grad_out, grad_lse, Gradients(dq, dk, dv, grad_mask, dsink))
    if gradients.attn_mask is not None and grad_mask is not None:
        gradients.attn_mask.copy_(grad_mask)
    if gradients.sinks is not None and sink_terms is not None:
        grad_sink, sees_keys = sink_terms.split(1, -1)
        gradients.sinks.copy_(torch.where(sees_keys.bool(), grad_sink, grad_lse).sum((0, 2, 3)))


def _differentiate(
    call: Call, tensors: Tensors, part: Part, grad_out: Tensor, grad_lse: Tensor, targets: Gradients
) -> None:
    dtype = accumulator(call.dtype)
    q, grad_out, grad_lse = (part.queries.read(x, dtype) for x in (call.heads_first(tensors.q), grad_out, grad_lse))
    k, v = (part.keys.read(call.heads_first(x), dtype) for x in (tensors.k, tensors.v))
    sinks = sink_logits(tensors, part.queries.heads, dtype)
    dq, dk, dv, sink_terms = torch.zeros_like(q), torch.zeros_like(k), torch.zeros_like(v), q.new_zeros(*q.shape[:3], 2)

    def summed_over_rows(a: Tensor, b: Tensor) -> Tensor:
        return matmul(by_group(a, k.shape[1]).mT, by_group(b, k.shape[1]), call.dtype)

    for tile in tiles(call, part):
        rows, keys = ((slice(None), slice(None), span) for span in tile)
        scores = cap(call, grouped_matmul(q[rows], k[keys].mT, call.dtype).mul_(call.softmax_scale))
        cap_slope = 1 - (scores / call.softcap).square_() if call.softcap else None
        row = softmax(bias_and_hide(call, tensors, part, tile, scores), sinks)
        total = row.total()
        p = row.normalize(total)
        # What comes back for a row with no key may be NaN, as its lse is -inf, and zero times NaN is not zero.
        do, dlse = grad_out[rows].masked_fill(row.empty, 0), grad_lse[rows].masked_fill(row.empty, 0)
        factors = dropout_factors(call, tensors, part, tile, dtype)
        if targets.v is not None:
            dv[keys] += summed_over_rows(p if factors is None else p * factors, do)
        dp = grouped_matmul(do, v[keys].mT, call.dtype)
        if factors is not None:
            dp.mul_(factors)
        delta = (p * dp).sum(-1, keepdim=True) - dlse
        ds = dp.sub_(delta).mul_(p)
        if targets.sinks is not None:
            sink_terms[rows] = torch.cat([-delta * row.sink / total, (~row.empty).to(dtype)], -1)
        if targets.attn_mask is not None:
            window = mask_window(targets.attn_mask, part, tile)
            window += ds.sum_to_size(window.shape)
        if cap_slope is not None:
            ds.mul_(cap_slope)
        if targets.q is not None:
            dq[rows] = grouped_matmul(ds, k[keys], call.dtype).mul_(call.softmax_scale)
        if targets.k is not None:
            dk[keys] += summed_over_rows(ds, q[rows]).mul_(call.softmax_scale)

    for tokens, target, values in (
        (part.queries, targets.q, dq),
        (part.keys, targets.k, dk),
        (part.keys, targets.v, dv),
        (part.queries, targets.sinks, sink_terms),
    ):
        if target is not None:
            tokens.write(target, values)
