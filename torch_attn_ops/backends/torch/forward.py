"""The forward pass. A quantized precision rounds its operands, and then takes the exact path."""

from collections.abc import Iterable

import torch
from torch import Tensor

from ...meta.call import Call, Tensors
from ...meta.device import Capabilities
from ...meta.outputs import accumulator
from . import quantize
from .arithmetic import accuracy_of, grouped_matmul, without_autocast
from .operands import Operands, operands
from .parts import Part, destination, parts
from .scores import bias_and_hide, capped_scores, dropout_factors, sink_logits, softmax, tiles


def forward(
    call: Call, device: Capabilities, tensors: Tensors, out: Tensor, lse: Tensor | None, remainder: Tensor | None = None
) -> None:
    work = ((part, operands(call, tensors, part)) for part in parts(call, tensors))
    attend(call, tensors, work, out, lse, remainder)


def attend(
    call: Call,
    tensors: Tensors,
    work: Iterable[tuple[Part, Operands]],
    out: Tensor,
    lse: Tensor | None,
    remainder: Tensor | None = None,
) -> None:
    """Write the attention of each part. `work` is lazy, so that only one part's operands are in memory at a time."""
    dtype = accumulator(call.dtype)
    out = call.heads_first(out)
    lse = out.new_empty(out.shape[:3], dtype=dtype) if lse is None else lse
    remainder = torch.empty_like(lse) if remainder is None else remainder
    sinks = sink_logits(tensors, slice(None), dtype)
    with (
        without_autocast(call.device),
        destination(call, out) as outs,
        destination(call, lse.view(*out.shape[:3], 1), -torch.inf if sinks is None else sinks) as lses,
        destination(call, remainder.view(*out.shape[:3], 1)) as remainders,
    ):
        for part, inputs in work:
            part_out, part_lse, part_remainder = _attend(call, tensors, part, inputs)
            del inputs
            part.queries.write(outs, part_out)
            part.queries.write(lses, part_lse)
            part.queries.write(remainders, part_remainder)


def _attend(call: Call, tensors: Tensors, part: Part, inputs: Operands) -> tuple[Tensor, Tensor, Tensor]:
    dtype = accumulator(call.dtype)
    q, k, v, offset, weight_dtype = inputs
    sinks = sink_logits(tensors, part.queries.heads, dtype)
    needs_true_scores = call.softcap or sinks is not None  # otherwise a row's offset moves only its lse
    out = q.new_zeros((*q.shape[:3], call.value_dim))
    lse = q.new_full((*q.shape[:3], 1), -torch.inf)
    remainder = torch.zeros_like(lse)
    if sinks is not None:
        lse.copy_(sinks)
    for tile in tiles(call, part):
        scores = capped_scores(call, tile, q, k, offset if needs_true_scores else None)
        row = softmax(bias_and_hide(call, tensors, part, tile, scores), sinks)
        total = row.total()
        top = row.top if offset is None or needs_true_scores else row.top + offset[:, :, tile.rows] * call.softmax_scale
        lse[:, :, tile.rows] = rounded = top + total.log()
        remainder[:, :, tile.rows] = (top - rounded).add_(total.log()).masked_fill_(rounded == -torch.inf, 0)
        if weight_dtype is not None:
            row = row._replace(weights=quantize.rounded_weights(row.weights, weight_dtype))
            total = row.total()  # of the rounded weights, which cancels their bias
        p = row.normalize(total)
        if (factors := dropout_factors(call, tensors, part, tile, dtype)) is not None:
            p.mul_(factors)
        out[:, :, tile.rows] = grouped_matmul(p, v[:, :, tile.keys], accuracy_of(call)).masked_fill_(row.empty, 0)
    return out, lse, remainder
