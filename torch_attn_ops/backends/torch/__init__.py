"""Attention in plain PyTorch: every option and gradient on any device, in tiles so that memory is linear in length."""

from ...meta.call import Call
from ...meta.device import Capabilities
from .backward import backward
from .forward import forward

__all__ = ["backward", "forward", "refusals"]


def refusals(call: Call, device: Capabilities) -> list[str]:
    if call.precision == "int8_fp8" and device.arch is not None and not device.fp8:
        return [f"precision='int8_fp8' needs sm89 or newer, and this GPU is sm{device.arch}"]
    return []
