"""The host side of csrc/: Hopper kernels, compiled by NVRTC when they are first needed."""

from ...meta.call import Call
from ...meta.device import Capabilities
from ..limits import kernel_refusals
from .attention import forward

__all__ = ["forward", "refusals"]


def refusals(call: Call, device: Capabilities) -> list[str]:
    if device.arch is None:
        return ["the device is not an NVIDIA GPU"]
    reasons = kernel_refusals(call)
    if device.arch != 90:
        reasons.append(f"the GPU is sm{device.arch}, not sm90")
    if device.nvrtc_fault is not None:
        reasons.append(device.nvrtc_fault)
    return reasons
