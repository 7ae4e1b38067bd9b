"""What a part multiplies: its q, k and v, rounded as the call's precision rounds them or decoded from their forms."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...meta.call import Call, Tensors
from ...meta.outputs import accumulator
from ...meta.quantized import QuantizedKeys, QuantizedValues
from ..masks import key_shares
from . import quantize
from .arithmetic import grouped_matmul
from .parts import Part
from .scores import Tile, mask_window


class Operands(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    offset: Tensor | None = None  # q·mean for each row: what q·k lacks, since k has lost its mean
    weight_dtype: torch.dtype | None = None  # what the softmax's weights are rounded to


def operands(call: Call, tensors: Tensors, part: Part) -> Operands:
    dtype = accumulator(call.dtype)
    if call.precision == "exact" or call.dtype == torch.float8_e4m3fn:
        q = part.queries.read(call.heads_first(tensors.q), dtype)
        k, v = (part.keys.read(call.heads_first(x), dtype) for x in (tensors.k, tensors.v))
        if call.precision == "exact":
            return Operands(q, k, v)
        k, v = descaled(k, part, tensors.q_descale, tensors.k_descale), descaled(v, part, tensors.v_descale)
        return Operands(q, k, v, weight_dtype=torch.float8_e4m3fn)
    codes = torch.float8_e4m3fn if call.precision == "fp8" else torch.int8
    counted = None if call.staged else counted_keys(tensors, part)
    k, mean = _keys(call, tensors, part, counted, codes)
    q, offset = _queries(call, tensors, part, mean[:, :, None], codes)
    v, weight_dtype = _values(call, tensors, part, counted)
    q, k, v = (x.to(dtype).contiguous() for x in (q, k, v))
    return Operands(q, k, v, offset, weight_dtype)


def narrow_dtype(call: Call) -> torch.dtype:
    """That of a quantized precision's 16-bit products."""
    return torch.float16 if call.dtype == torch.float16 else torch.bfloat16


def descaled(x: Tensor, part: Part, *descales: Tensor | None) -> Tensor:
    for descale in descales:
        if descale is not None:
            x = x * descale[part.sequences, part.keys.heads, None, None]
    return x


def counted_keys(tensors: Tensors, part: Part) -> Tensor | None:
    keys = part.keys
    if tensors.attn_mask is not None:
        mask = mask_window(tensors.attn_mask, part, Tile(slice(None), slice(None)))
        used = keys.lengths.flatten() if isinstance(keys.lengths, Tensor) else None
        shares = key_shares(mask, used, len(part.sequences), keys.heads.stop - keys.heads.start, keys.padded)
        if shares is not None:
            return shares[..., None] > 0
    return None if keys.unused is None else ~keys.unused


def _queries(call: Call, tensors: Tensors, part: Part, mean: Tensor, codes: torch.dtype) -> tuple[Tensor, Tensor]:
    dtype = accumulator(call.dtype)
    if tensors.staged is not None and (form := tensors.staged.queries) is not None:
        data, scale = (part.queries.read(x, torch.float32) for x in (form.data, form.scale[..., None]))
        q = rounded = data * scale
        mean = quantize.rotated(mean)
    else:
        q = part.queries.read(call.heads_first(tensors.q), dtype)
        rounded = quantize.rounded_queries(q, codes)
    return rounded, grouped_matmul(q.to(dtype), mean.mT.to(dtype), torch.float32)


def _keys(
    call: Call, tensors: Tensors, part: Part, counted: Tensor | None, codes: torch.dtype
) -> tuple[Tensor, Tensor]:
    if tensors.staged is None:
        return quantize.rounded_keys(part.keys.read(call.heads_first(tensors.k), torch.float32), counted, codes)
    form = QuantizedKeys(*[x[part.keys.batch, part.keys.heads] for x in tensors.staged.keys])
    return quantize.decoded_keys(form, call.k_len), form.mean.contiguous()


def _values(call: Call, tensors: Tensors, part: Part, counted: Tensor | None) -> tuple[Tensor, torch.dtype]:
    if tensors.staged is not None and (form := tensors.staged.values) is not None:
        form = QuantizedValues(*[x[part.keys.batch, part.keys.heads] for x in form])
        return quantize.decoded_values(form, call.k_len), torch.float8_e4m3fn
    v = call.heads_first(tensors.v)
    if call.fp8_values:
        return quantize.rounded_values(part.keys.read(v, torch.float32), counted), torch.float8_e4m3fn
    return part.keys.read(v, narrow_dtype(call)), narrow_dtype(call)
