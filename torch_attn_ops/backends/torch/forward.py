"""The forward pass. A quantized precision rounds its operands, and then takes the exact path."""

import torch
from torch import Tensor

from ...meta.call import Call, Tensors
from ...meta.device import Capabilities
from ...meta.outputs import accumulator
from . import quantize
from .arithmetic import grouped_matmul, without_autocast
from .parts import Part, destination, parts
from .scores import Tile, bias_and_hide, cap, dropout_factors, mask_window, sink_logits, softmax, tiles

_HIDES = -10_000  # an additive key mask at or below this hides its key from the means and scales


def forward(call: Call, device: Capabilities, tensors: Tensors, out: Tensor, lse: Tensor | None) -> None:
    dtype = accumulator(call.dtype)
    out = call.heads_first(out)
    lse = out.new_empty(out.shape[:3], dtype=dtype) if lse is None else lse
    sinks = sink_logits(tensors, slice(None), dtype)
    with (
        without_autocast(call.device),
        destination(call, out) as outs,
        destination(call, lse.view(*out.shape[:3], 1), -torch.inf if sinks is None else sinks) as lses,
    ):
        for part in parts(call, tensors):
            part_out, part_lse = _attend(call, tensors, part)
            part.queries.write(outs, part_out)
            part.queries.write(lses, part_lse)


def _attend(call: Call, tensors: Tensors, part: Part) -> tuple[Tensor, Tensor]:
    dtype = accumulator(call.dtype)
    q = part.queries.read(call.heads_first(tensors.q), dtype)
    k, v = (part.keys.read(call.heads_first(x), dtype) for x in (tensors.k, tensors.v))
    sinks = sink_logits(tensors, part.queries.heads, dtype)
    accuracy, offset, weight_dtype = call.dtype, None, None
    if call.precision != "exact":
        accuracy, counted = torch.float32, _counted_keys(call, tensors, part)
        k, mean = quantize.rounded_keys(k, counted)
        offset = grouped_matmul(q, mean.mT.to(dtype), accuracy)  # softcap, sinks and lse need the true scores
        if call.precision == "int8_fp8":
            weight_dtype, v = torch.float8_e4m3fn, quantize.rounded_values(v, counted)
        else:
            weight_dtype = torch.float16 if call.dtype == torch.float16 else torch.bfloat16
            v = v.to(weight_dtype)
        q, k, v = quantize.rounded_queries(q).to(dtype), k.to(dtype), v.to(dtype)

    out = q.new_zeros((*q.shape[:3], call.value_dim))
    lse = q.new_full((*q.shape[:3], 1), -torch.inf)
    if sinks is not None:
        lse.copy_(sinks)
    for tile in tiles(call, part):
        scores = grouped_matmul(q[:, :, tile.rows], k[:, :, tile.keys].mT, accuracy)
        if offset is not None:
            scores.add_(offset[:, :, tile.rows])
        scores = cap(call, scores.mul_(call.softmax_scale))
        row = softmax(bias_and_hide(call, tensors, part, tile, scores), sinks)
        total = row.total()
        lse[:, :, tile.rows] = row.top + total.log()
        if weight_dtype is not None:
            row = row._replace(weights=quantize.rounded_weights(row.weights, weight_dtype))
            total = row.total()  # of the rounded weights, which cancels their bias
        p = row.normalize(total)
        if (factors := dropout_factors(call, tensors, part, tile, dtype)) is not None:
            p.mul_(factors)
        out[:, :, tile.rows] = grouped_matmul(p, v[:, :, tile.keys], accuracy).masked_fill_(row.empty, 0)
    return out, lse


def _counted_keys(call: Call, tensors: Tensors, part: Part) -> Tensor | None:
    """A sequence's own keys, less those that a key mask hides from every head that shares them, unless that is all."""
    used = None if part.keys.unused is None else ~part.keys.unused
    if tensors.attn_mask is None:
        return used
    mask = mask_window(tensors.attn_mask, part, Tile(slice(None), slice(None)))
    if mask.shape[2] > 1 and mask.stride(2) != 0:
        return used
    mask = mask[:, :, 0].expand(-1, -1, call.k_len)
    shown = mask if mask.dtype == torch.bool else mask > _HIDES
    if shown.shape[1] > 1:
        shown = shown.unflatten(1, (-1, call.heads // call.kv_heads)).any(2)
    shown = shown[..., None] if used is None else shown[..., None] & used
    all_hidden = ~shown.any(2, keepdim=True)
    return shown | (all_hidden if used is None else all_hidden & used)
