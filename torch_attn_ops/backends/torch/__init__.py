"""Attention in plain PyTorch: every option and gradient on any device, in tiles so that memory is linear in length."""

from ...meta.call import Call
from ...meta.device import Capabilities
from ...meta.staging import Staging
from ..limits import form_refusals, fp8_refusals
from .backward import backward
from .forward import forward
from .staging import stage

__all__ = ["backward", "forward", "refusals", "stage", "staging_refusals"]


def refusals(call: Call, device: Capabilities) -> list[str]:
    return fp8_refusals(call, device)


def staging_refusals(staging: Staging, device: Capabilities) -> list[str]:
    return form_refusals(staging, device)
