"""The limits that back ends share."""

import torch

from ..meta.call import Call
from ..meta.device import Capabilities
from ..meta.staging import Staging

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
    return _without_fp8(call.precision, device) if call.fp8_values else []


def form_refusals(staging: Staging, device: Capabilities) -> list[str]:
    """A form that nothing on the device can attend to is refused now, while the caller still has its source."""
    return _without_fp8("v's FP8 form", device) if staging.role == "v" else []


def _without_fp8(what: str, device: Capabilities) -> list[str]:
    if device.arch is None or device.fp8:
        return []
    return [f"{what} needs sm89 or newer, and the GPU is sm{device.arch}"]
