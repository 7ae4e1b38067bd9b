"""The host side of csrc/: Hopper kernels, compiled by NVRTC when they are first needed."""

import torch

from ...meta.call import Call
from ...meta.device import Capabilities
from ...meta.staging import Staging
from ..limits import MAX_LENGTH, length_refusals
from .attention import forward
from .quantize import stage
from .tiles import GROUP_ROWS

__all__ = ["forward", "refusals", "stage", "staging_refusals"]

_DTYPES = (torch.float16, torch.bfloat16, torch.float8_e4m3fn)
_LARGEST_SCALE = 1e38  # it is multiplied by log2(e) in fp32


def refusals(call: Call, device: Capabilities) -> list[str]:
    reasons = _tensor_refusals(call.dtype, call.head_dim, call.value_dim) + length_refusals(call.q_len, call.k_len)
    if abs(call.softmax_scale) > _LARGEST_SCALE:
        reasons.append(f"the scale is {call.scale}, which is over {_LARGEST_SCALE} in size")
    queries = call.q_len * (1 if call.layout == "packed" else call.batch)
    if (tiles := call.heads * (queries // GROUP_ROWS + call.batch + 2)) > MAX_LENGTH:
        reasons.append(f"the heads and sequences make {tiles} tiles of queries, over the limit of {MAX_LENGTH}")
    return _on(device, reasons)


def staging_refusals(staging: Staging, device: Capabilities) -> list[str]:
    reasons = _tensor_refusals(staging.dtype, staging.dim) + length_refusals(staging.tokens)
    if staging.rotary_dim % 16:
        reasons.append(f"the rotary turns {staging.rotary_dim} channels, not a multiple of 16")
    return _on(device, reasons)


def _tensor_refusals(dtype: torch.dtype, *dims: int) -> list[str]:
    reasons = [] if dtype in _DTYPES else [f"the dtype is {dtype}, not one of {', '.join(map(str, _DTYPES))}"]
    wrong = sorted({dim for dim in dims if dim % 8 or dim > 256})
    return reasons + [f"a head size is {dim}, not a multiple of 8 up to 256" for dim in wrong]


def _on(device: Capabilities, reasons: list[str]) -> list[str]:
    if device.arch is None:
        return ["the device is not an NVIDIA GPU"]
    if device.arch != 90:
        reasons.append(f"the GPU is sm{device.arch}, not sm90")
    if device.nvrtc_fault is not None:
        reasons.append(device.nvrtc_fault)
    return reasons
