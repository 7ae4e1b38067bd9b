"""The host side of csrc/: Hopper kernels, compiled by NVRTC when they are first needed."""

from ...meta.call import Call
from ...meta.device import Capabilities
from .attention import forward
from .variants import DTYPES, HEAD_DIMS

__all__ = ["forward", "refusals"]

LONGEST = 2**30  # so that the sum of two token indices fits 32 bits


def refusals(call: Call, device: Capabilities) -> list[str]:
    if device.arch is None:
        return ["the device is not an NVIDIA GPU"]
    reasons = []
    if device.arch != 90:
        reasons.append(f"its kernels are for sm90, and the card is sm{device.arch}")
    if device.nvrtc_fault is not None:
        reasons.append(device.nvrtc_fault)
    if call.dtype not in DTYPES:
        reasons.append(f"the dtype is {call.dtype}, not torch.float16 or torch.bfloat16")
    if call.head_dim not in HEAD_DIMS:
        reasons.append(f"the head size is {call.head_dim}, not one of {HEAD_DIMS}")
    if call.value_dim != call.head_dim:
        reasons.append(f"v's head size ({call.value_dim}) differs from q's ({call.head_dim})")
    if max(call.q_len, call.k_len) > LONGEST:
        reasons.append(f"the length is {max(call.q_len, call.k_len)}, above {LONGEST}")
    return reasons + [f"it does not take {option}" for option in sorted(call.options)]
