"""The limits that back ends share."""

import torch

from ..meta.call import Call
from ..meta.device import Capabilities

DTYPES = (torch.float16, torch.bfloat16)
HEAD_DIMS = (64, 128)
MAX_LENGTH = 2**30  # token indices, and sums of two of them, are 32-bit


def kernel_refusals(call: Call) -> list[str]:
    reasons = [f"{option} is not supported" for option in sorted(call.options)]
    if call.dtype not in DTYPES:
        reasons.append(f"the dtype is {call.dtype}, not torch.float16 or torch.bfloat16")
    if call.head_dim not in HEAD_DIMS:
        reasons.append(f"the head size is {call.head_dim}, not 64 or 128")
    if call.value_dim != call.head_dim:
        reasons.append(f"v's head size, {call.value_dim}, differs from q's, {call.head_dim}")
    return reasons + length_refusals(call.q_len, call.k_len)


def length_refusals(*lengths: int) -> list[str]:
    longest = max(lengths)
    return [f"a length of {longest} is over the limit of {MAX_LENGTH}"] if longest > MAX_LENGTH else []


def fp8_refusals(call: Call, device: Capabilities) -> list[str]:
    if call.fp8_values and device.arch is not None and not device.fp8:
        return [f"{call.precision} needs sm89 or newer, and the GPU is sm{device.arch}"]
    return []
