"""Attention in plain PyTorch: every option and gradient on any device, in tiles so that memory is linear in length."""

from ...meta.call import Call
from ...meta.device import Capabilities
from ..limits import fp8_refusals
from .backward import backward
from .forward import forward

__all__ = ["backward", "forward", "refusals"]


def refusals(call: Call, device: Capabilities) -> list[str]:
    return fp8_refusals(call, device)
