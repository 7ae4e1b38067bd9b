"""The host side of csrc/: kernels that are compiled by NVRTC when they are first needed."""

import torch

from ...meta.backward import BackwardCall
from ...meta.cache import CacheCall
from ...meta.call import Call, whole_count
from ...meta.checks import MAX_HEAD_DIM
from ...meta.device import SHARED_MEMORY, Capabilities
from ...meta.rotary import Rotary
from ...meta.staging import Staging
from ..limits import MAX_LENGTH, form_refusals, fp8_refusals, length_refusals
from .append import turn
from .attention import forward
from .backward import backward
from .cache import use_cache
from .quantize import stage
from .tiles import GROUP_ROWS, HOPPER, WIDEST_HEAD
from .variants import decode_variant

__all__ = [
    "backward",
    "backward_refusals",
    "cache_refusals",
    "forward",
    "refusals",
    "rotary_refusals",
    "stage",
    "staging_refusals",
    "turn",
    "use_cache",
]

ARCHS = tuple(SHARED_MEMORY)  # that there are kernels for
_DTYPES = (torch.float16, torch.bfloat16, torch.float8_e4m3fn)
_FP8_SUMS_RELEASE = (12, 8)  # the first that sums FP8 products in fp16
_LARGEST_SCALE = 1e38  # it is multiplied by log2(e) in fp32


def refusals(call: Call, device: Capabilities) -> list[str]:
    reasons = _attention_refusals(call) + fp8_refusals(call, device)
    release = device.nvrtc_release or _FP8_SUMS_RELEASE
    if call.fp8_values and device.fp8 and device.arch != HOPPER and release < _FP8_SUMS_RELEASE:
        reasons.append(f"{call.precision} needs NVRTC 12.8 or newer on this GPU, not {'.'.join(map(str, release))}")
    return _on(device, reasons)


def backward_refusals(call: BackwardCall, device: Capabilities) -> list[str]:
    reasons = _attention_refusals(call) + ["attn_mask needs a gradient"] * call.mask_gradient
    keys = whole_count(call.layout, call.batch, call.k_len)
    if (tiles := call.heads * (keys // GROUP_ROWS + 2 * call.batch + 4)) > MAX_LENGTH:
        reasons.append(f"the heads and sequences make {tiles} tiles of keys, over the limit of {MAX_LENGTH}")
    if device.arch in ARCHS and device.arch != HOPPER:
        reasons.append(f"the backward has kernels only for sm{HOPPER}, and the GPU is sm{device.arch}")
    return _on(device, reasons)


def cache_refusals(call: CacheCall, device: Capabilities) -> list[str]:
    reasons = _attention_refusals(call, 16 // min(call.cache_dtype.itemsize, 2), MAX_HEAD_DIM)
    layouts = (call.layout, call.q_len * call.heads), (call.new_layout, call.new_len)
    if (rows := max(whole_count(layout, call.batch, count) for layout, count in layouts)) > MAX_LENGTH:
        reasons.append(f"there are {rows} rows of queries or new keys, over the limit of {MAX_LENGTH}")
    if not reasons and device.arch in ARCHS and decode_variant(call, device.arch).blocks == 0:
        reasons.append(f"heads of {call.head_dim} and {call.value_dim} with qv outgrow sm{device.arch}'s shared memory")
    return _on(device, reasons + _turning_refusals(call.rotary_dim))


def staging_refusals(staging: Staging, device: Capabilities) -> list[str]:
    reasons = _tensor_refusals(staging.dtype, [staging.dim]) + length_refusals(staging.tokens)
    reasons += form_refusals(staging, device)
    return _on(device, reasons + _turning_refusals(staging.rotary_dim))


def rotary_refusals(rotary: Rotary, device: Capabilities) -> list[str]:
    tokens = whole_count(rotary.layout, rotary.batch, rotary.tokens)
    reasons = _tensor_refusals(rotary.dtype, [rotary.dim], widest=MAX_HEAD_DIM) + length_refusals(tokens)
    return _on(device, reasons + _turning_refusals(rotary.rotary_dim))


def _attention_refusals(call: Call, multiple: int = 8, widest: int = WIDEST_HEAD) -> list[str]:
    reasons = _tensor_refusals(call.dtype, [call.head_dim, call.value_dim], multiple, widest)
    reasons += length_refusals(call.q_len, call.k_len)
    if abs(call.softmax_scale) > _LARGEST_SCALE:
        reasons.append(f"the scale is {call.scale}, which is over {_LARGEST_SCALE} in size")
    queries = whole_count(call.layout, call.batch, call.q_len)
    if (tiles := call.heads * (queries // GROUP_ROWS + call.batch + 2)) > MAX_LENGTH:
        reasons.append(f"the heads and sequences make {tiles} tiles of queries, over the limit of {MAX_LENGTH}")
    return reasons


def _turning_refusals(rotary_dim: int) -> list[str]:
    return [f"the rotary turns {rotary_dim} channels, not a multiple of 16"] if rotary_dim % 16 else []


def _tensor_refusals(dtype: torch.dtype, dims: list[int], multiple: int = 8, widest: int = WIDEST_HEAD) -> list[str]:
    reasons = [] if dtype in _DTYPES else [f"the dtype is {dtype}, not one of {', '.join(map(str, _DTYPES))}"]
    wrong = sorted({dim for dim in dims if dim % multiple or dim > widest})
    return reasons + [f"a head size is {dim}, not a multiple of {multiple} up to {widest}" for dim in wrong]


def _on(device: Capabilities, reasons: list[str]) -> list[str]:
    if device.arch is None:
        return ["the device is not an NVIDIA GPU"]
    if device.arch not in ARCHS:
        reasons.append(f"the GPU is sm{device.arch}, not one of {', '.join(f'sm{arch}' for arch in ARCHS)}")
    if device.nvrtc_fault is not None:
        reasons.append(device.nvrtc_fault)
    return reasons
