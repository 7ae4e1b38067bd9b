"""Attention in plain PyTorch: every option and gradient on any device, in tiles so that memory is linear in length."""

from ...meta.backward import BackwardCall
from ...meta.cache import CacheCall
from ...meta.call import Call
from ...meta.device import Capabilities
from ...meta.rotary import Rotary
from ...meta.staging import Staging
from ..limits import form_refusals, fp8_refusals
from .backward import backward
from .cache import use_cache
from .forward import forward
from .rotary import turn
from .staging import stage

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


def refusals(call: Call, device: Capabilities) -> list[str]:
    return fp8_refusals(call, device)


def backward_refusals(call: BackwardCall, device: Capabilities) -> list[str]:
    return fp8_refusals(call, device)


def staging_refusals(staging: Staging, device: Capabilities) -> list[str]:
    return form_refusals(staging, device)


def cache_refusals(call: CacheCall, device: Capabilities) -> list[str]:
    return []


def rotary_refusals(rotary: Rotary, device: Capabilities) -> list[str]:
    return []
