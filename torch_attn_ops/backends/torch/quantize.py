"""The rounding of the quantized precisions, and the plain twins of the kernels' quantization passes.

`counted`, where given, is a bool that broadcasts to (B, Hkv, S, 1): only those keys count towards means and ranges.
The others are stored saturated.
"""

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
    QuantizedValues,
    rotation,
)
from .arithmetic import matmul, without_autocast

_PROBABILITY_SCALE = 256.0  # the largest power of two in FP8, which leaves the most room for small probabilities


def quantize_keys(k: Tensor, counted: Tensor | None = None) -> QuantizedKeys:
    """The stored form of (B, Hkv, S, D) keys."""
    with without_autocast(k.device):
        data, scale, mean = _key_codes(k.float(), counted)
    return QuantizedKeys(_whole_blocks(data).to(torch.int8).contiguous(), scale, mean[:, :, 0])


def quantize_values(v: Tensor, counted: Tensor | None = None) -> QuantizedValues:
    """The stored form of (B, Hkv, S, Dv) values."""
    data, scale, center = _value_codes(v.float(), counted)
    data = _whole_blocks(data).unflatten(2, (-1, KEY_BLOCK // 16, 16))[..., KEY_ORDER, :].flatten(3, 4)
    return QuantizedValues(data.mT.contiguous().to(torch.float8_e4m3fn), scale[:, :, 0], center[:, :, 0])


def rounded_queries(q: Tensor) -> Tensor:
    """q @ rotation, as INT8 with one scale a row holds it."""
    q = _rotate(q.float())
    largest = q.abs().amax(-1, keepdim=True).clamp(min=SMALLEST_RANGE)
    return q.mul_(INT8_MAX / largest).round_().mul_(largest / INT8_MAX)


def rounded_keys(k: Tensor, counted: Tensor | None) -> tuple[Tensor, Tensor]:
    """(k - mean) @ rotation as the stored form holds it, and the mean, (B, Hkv, 1, D)."""
    data, scale, mean = _key_codes(k.float(), counted)
    return data * _for_each_key(scale, k.shape[2]), mean


def rounded_values(v: Tensor, counted: Tensor | None) -> Tensor:
    """v as the stored form holds it."""
    data, scale, center = _value_codes(v.float(), counted)
    return data * scale + center


def rounded_weights(weights: Tensor, dtype: torch.dtype) -> Tensor:
    """Softmax's weights as a kernel rounds them: last block of keys first, against the largest weight so far."""
    keys = weights.shape[-1]
    size = min(keys, KEY_BLOCK)
    blocks: Tensor = pad(weights, (0, -keys % size)).unflatten(-1, (-1, size))
    running = blocks.amax(-1).flip(-1).cummax(-1).values.flip(-1)[..., None]
    unit: Tensor = running.clamp(min=SMALLEST_RANGE) / _PROBABILITY_SCALE
    return blocks.div(unit).to(dtype).to(weights.dtype).mul_(unit).flatten(-2)[..., :keys]


def _rotate(x: Tensor) -> Tensor:
    return matmul(x, rotation(x.shape[-1], x.device), torch.float32)


def _whole_blocks(x: Tensor) -> Tensor:
    return pad(x, (0, 0, 0, -x.shape[2] % KEY_BLOCK))


def _for_each_key(by_block: Tensor, keys: int) -> Tensor:
    return by_block[:, :, torch.arange(keys, device=by_block.device) // KEY_BLOCK, None]


def _only(counted: Tensor | None, x: Tensor, otherwise: float) -> Tensor:
    return x if counted is None else x.masked_fill(~counted, otherwise)


def _key_codes(k: Tensor, counted: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    count = k.shape[2] if counted is None else counted.sum(2, keepdim=True).clamp(min=1)
    mean = (_only(counted, k, 0) / count).sum(2, keepdim=True)  # divided first, so that the sum cannot overflow
    k = _rotate(k - mean)
    largest = _whole_blocks(_only(counted, k.abs().amax(-1, keepdim=True), 0))
    largest = largest.unflatten(2, (-1, KEY_BLOCK)).amax((3, 4)).clamp(min=SMALLEST_RANGE)
    data = (k * _for_each_key(INT8_MAX / largest, k.shape[2])).round_().clamp_(-INT8_MAX, INT8_MAX)
    return data, largest / INT8_MAX, mean


def _value_codes(v: Tensor, counted: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    low, high = _only(counted, v, torch.inf).amin(2, keepdim=True), _only(counted, v, -torch.inf).amax(2, keepdim=True)
    center = (low.clamp(min=0) + high.clamp(max=0)).masked_fill(low > high, 0)
    largest = (high - center).maximum(center - low).clamp(min=SMALLEST_RANGE)
    data = ((v - center) * (FP8_MAX / largest)).clamp_(-FP8_MAX, FP8_MAX)
    return data.to(torch.float8_e4m3fn).float(), largest / FP8_MAX, center
