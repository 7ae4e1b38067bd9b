"""The rounding of the quantized precisions, and the plain twins of the kernels' quantization passes.

`counted`, where given, is a bool that broadcasts to (B, Hkv, S, 1): only those keys count towards means and ranges.
The others are stored saturated, or as zero if they are not finite.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...meta.quantized import (
    FP8_MAX,
    INT8_MAX,
    KEY_BLOCK,
    KEY_ORDER,
    SMALLEST_RANGE,
    QuantizedKeys,
    QuantizedQueries,
    QuantizedValues,
    rotation,
    stored_width,
)
from .arithmetic import matmul, without_autocast

_LARGEST = {torch.int8: INT8_MAX, torch.float8_e4m3fn: FP8_MAX}
_PROBABILITY_SCALE = 256.0  # the largest power of two in FP8, which leaves the most room for small probabilities


def quantize_queries(q: Tensor) -> QuantizedQueries:
    """The stored form of (B, H, S, D) queries."""
    data, scale = _query_codes(q.float(), torch.int8)
    return QuantizedQueries(data.to(torch.int8).contiguous(), scale[..., 0])


def quantize_keys(
    k: Tensor, counted: Tensor | None = None, codes: torch.dtype = torch.int8, mean: Tensor | None = None
) -> QuantizedKeys:
    """The stored form of (B, Hkv, S, D) keys."""
    data, scale, mean = _key_codes(k.float(), counted, codes, mean)
    return QuantizedKeys(_whole_blocks(data).to(codes).contiguous(), scale, mean)


def quantize_values(v: Tensor, counted: Tensor | None = None) -> QuantizedValues:
    """The stored form of (B, Hkv, S, Dv) values."""
    data, scale, center = _value_codes(v.float(), counted)
    data = _whole_blocks(_whole_rows(data)).unflatten(2, (-1, KEY_BLOCK // 16, 16))
    data = _reordered(data, KEY_ORDER).flatten(3, 4)
    return QuantizedValues(data.mT.contiguous().to(torch.float8_e4m3fn), scale[:, :, 0], center[:, :, 0])


def rounded_queries(q: Tensor, codes: torch.dtype) -> Tensor:
    """q @ rotation, as the stored form holds it."""
    data, scale = _query_codes(q.float(), codes)
    return data.mul_(scale)


def rounded_keys(k: Tensor, counted: Tensor | None, codes: torch.dtype) -> tuple[Tensor, Tensor]:
    """(k - mean) @ rotation as the stored form holds it, and the mean."""
    form = QuantizedKeys(*_key_codes(k.float(), counted, codes, None))
    return decoded_keys(form, k.shape[2]), form.mean


def rounded_values(v: Tensor, counted: Tensor | None) -> Tensor:
    """v as the stored form holds it."""
    data, scale, center = _value_codes(v.float(), counted)
    return data * scale + center


def rounded_gradient(grad_out: Tensor, v: Tensor, counted: Tensor | None) -> Tensor:
    """(B, H, S, Dv) rows of dO, as their e4m3 product with v's codes sees them."""
    channel_scale = _value_codes(v.float(), counted)[1].repeat_interleave(grad_out.shape[1] // v.shape[1], 1)
    scaled = grad_out.float() * channel_scale
    largest = scaled.abs().amax(-1, keepdim=True).clamp(min=SMALLEST_RANGE)
    data = _codes(scaled, FP8_MAX / largest, torch.float8_e4m3fn)
    is_lost = data.abs() < torch.finfo(torch.float8_e4m3fn).smallest_normal
    return torch.where(is_lost, grad_out.float(), data * (largest / FP8_MAX) / channel_scale)


def key_mean(k: Tensor, counted: Tensor | None) -> Tensor:
    count = k.shape[2] if counted is None else counted.sum(2, keepdim=True).clamp(min=1)
    return (_only(counted, k, 0) / count).sum(2)  # divided first, so that the sum cannot overflow


def decoded_keys(form: QuantizedKeys, keys: int) -> Tensor:
    """What `rounded_keys` gives, from the stored form."""
    return form.data[:, :, :keys].float() * _for_each_key(form.scale, keys)


def decoded_values(form: QuantizedValues, keys: int) -> Tensor:
    """What `rounded_values` gives, from the stored form."""
    data = form.data[:, :, :, : form.scale.shape[2]].float().mT.unflatten(3, (-1, 16))
    data = _reordered(data, [KEY_ORDER.index(key) for key in range(16)]).flatten(2, 4)
    return data[:, :, :keys] * form.scale[:, :, None] + form.center[:, :, None]


def rounded_weights(weights: Tensor, dtype: torch.dtype) -> Tensor:
    """Softmax's weights as a kernel rounds them: last block of keys first, against the largest weight so far."""
    keys = weights.shape[-1]
    size = min(keys, KEY_BLOCK)
    blocks: Tensor = pad(weights, (0, -keys % size)).unflatten(-1, (-1, size))
    running = blocks.amax(-1).flip(-1).cummax(-1).values.flip(-1)[..., None]
    unit: Tensor = running.clamp(min=SMALLEST_RANGE) / _PROBABILITY_SCALE
    return blocks.div(unit).to(dtype).to(weights.dtype).mul_(unit).flatten(-2)[..., :keys]


def rotated(x: Tensor) -> Tensor:
    """fp32 rows, padded to their stored width and multiplied by the rotation."""
    with without_autocast(x.device):
        return matmul(_whole_rows(x).contiguous(), rotation(stored_width(x.shape[-1]), x.device), torch.float32)


def _reordered(x: Tensor, order: Sequence[int]) -> Tensor:
    # Indexing by a list would copy it from the host, which a CUDA graph cannot record.
    return torch.stack([x[..., at, :] for at in order], -2)


def _whole_rows(x: Tensor) -> Tensor:
    return pad(x, (0, stored_width(x.shape[-1]) - x.shape[-1]))


def _whole_blocks(x: Tensor) -> Tensor:
    return pad(x, (0, 0, 0, -x.shape[2] % KEY_BLOCK))


def _for_each_key(by_block: Tensor, keys: int) -> Tensor:
    return by_block[:, :, torch.arange(keys, device=by_block.device) // KEY_BLOCK, None]


def _only(counted: Tensor | None, x: Tensor, otherwise: float) -> Tensor:
    return x if counted is None else x.masked_fill(~counted, otherwise)


def _codes(x: Tensor, factor: Tensor, codes: torch.dtype, counted: Tensor | None = None) -> Tensor:
    """x * factor, rounded to that dtype and kept in fp32."""
    data = (x * factor).clamp_(-_LARGEST[codes], _LARGEST[codes])
    if counted is not None:
        data.masked_fill_(~(counted | x.isfinite()), 0)
    return data.round_() if codes == torch.int8 else data.to(codes).float()


def _query_codes(q: Tensor, codes: torch.dtype) -> tuple[Tensor, Tensor]:
    q = rotated(q)
    largest = q.abs().amax(-1, keepdim=True).clamp(min=SMALLEST_RANGE)
    return _codes(q, _LARGEST[codes] / largest, codes), largest / _LARGEST[codes]


def _key_codes(
    k: Tensor, counted: Tensor | None, codes: torch.dtype, mean: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    mean = key_mean(k, counted) if mean is None else mean
    k = rotated(k - mean[:, :, None])
    largest = _whole_blocks(_only(counted, k.abs().amax(-1, keepdim=True), 0))
    largest = largest.unflatten(2, (-1, KEY_BLOCK)).amax((3, 4)).clamp(min=SMALLEST_RANGE)
    data = _codes(k, _for_each_key(_LARGEST[codes] / largest, k.shape[2]), codes, counted)
    return data, largest / _LARGEST[codes], mean


def _value_codes(v: Tensor, counted: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    if v.shape[2] == 0:
        low = high = v.sum(2, keepdim=True)
    else:
        low = _only(counted, v, torch.inf).amin(2, keepdim=True)
        high = _only(counted, v, -torch.inf).amax(2, keepdim=True)
    center = (low.clamp(min=0) + high.clamp(max=0)).masked_fill(low > high, 0)
    largest = (high - center).maximum(center - low).clamp(min=SMALLEST_RANGE)
    return _codes(v - center, FP8_MAX / largest, torch.float8_e4m3fn, counted), largest / FP8_MAX, center
