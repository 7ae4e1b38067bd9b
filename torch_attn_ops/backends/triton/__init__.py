"""The Triton back end. Triton itself is imported only once a call could run on it."""

import torch
from torch import Tensor

from ...meta.call import Call, Tensors
from ...meta.device import Capabilities
from .availability import device_fault

HEAD_DIMS = (64, 128)
MAX_LENGTH = 2**30  # token indices, and sums of two of them, are 32-bit


def refusals(call: Call, device: Capabilities) -> list[str]:
    reasons = [f"{option} is not supported" for option in sorted(call.options)]
    if call.dtype not in (torch.float16, torch.bfloat16):
        reasons.append(f"the dtype is {call.dtype}, not torch.float16 or torch.bfloat16")
    if call.head_dim not in HEAD_DIMS:
        reasons.append(f"the head size is {call.head_dim}, not 64 or 128")
    if call.value_dim != call.head_dim:
        reasons.append(f"v's head size, {call.value_dim}, differs from q's, {call.head_dim}")
    if (length := max(call.q_len, call.k_len)) > MAX_LENGTH:
        reasons.append(f"a length of {length} is over the limit of {MAX_LENGTH}")
    if call.precision == "int8_fp8" and device.arch is not None and not device.fp8:
        reasons.append(f"int8_fp8 needs sm89 or newer, and the GPU is sm{device.arch}")
    if (fault := device_fault(device)) is not None:
        reasons.append(fault)
    return reasons


def forward(call: Call, device: Capabilities, tensors: Tensors, out: Tensor, lse: Tensor | None) -> None:
    from .attention import attend

    attend(call, device, tensors, out, lse)
