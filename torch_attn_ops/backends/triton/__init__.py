"""The Triton back end. Triton itself is imported only once a call could run on it."""

import torch
from torch import Tensor

from ...meta.backward import BackwardCall, Results
from ...meta.cache import CacheCall, CacheTensors
from ...meta.call import Call, Tensors
from ...meta.device import Capabilities
from ...meta.outputs import Gradients
from ...meta.rotary import Rotary, RotaryTensors
from ...meta.staging import Form, Sources, Staging
from ..limits import form_refusals, fp8_refusals, length_refusals
from .availability import device_fault


def refusals(call: Call, device: Capabilities) -> list[str]:
    return length_refusals(call.q_len, call.k_len) + fp8_refusals(call, device) + _shared_refusals(call.dtype, device)


def forward(
    call: Call, device: Capabilities, tensors: Tensors, out: Tensor, lse: Tensor | None, remainder: Tensor | None = None
) -> None:
    from .forward_launch import attend

    attend(call, device, tensors, out, lse, remainder)


def backward_refusals(call: BackwardCall, device: Capabilities) -> list[str]:
    return refusals(call, device)


def backward(
    call: BackwardCall, device: Capabilities, tensors: Tensors, results: Results, gradients: Gradients
) -> None:
    from .gradients.passes import differentiate

    differentiate(call, device, tensors, results, gradients)


def staging_refusals(staging: Staging, device: Capabilities) -> list[str]:
    return length_refusals(staging.tokens) + form_refusals(staging, device) + _shared_refusals(staging.dtype, device)


def stage(staging: Staging, device: Capabilities, sources: Sources, form: Form) -> None:
    from .quantize import write_form

    write_form(staging, device, sources, form)


def cache_refusals(call: CacheCall, device: Capabilities) -> list[str]:
    return length_refusals(call.q_len, call.k_len, call.new_len) + _shared_refusals(call.dtype, device)


def use_cache(
    call: CacheCall, device: Capabilities, tensors: CacheTensors, out: Tensor | None, lse: Tensor | None
) -> None:
    from .cache.steps import append_and_attend

    append_and_attend(call, device, tensors, out, lse)


def rotary_refusals(rotary: Rotary, device: Capabilities) -> list[str]:
    return length_refusals(rotary.tokens) + _shared_refusals(rotary.dtype, device)


def turn(rotary: Rotary, device: Capabilities, tensors: RotaryTensors, out: Tensor) -> None:
    from .rotary import turn_tokens

    turn_tokens(rotary, device, tensors, out)


def _shared_refusals(dtype: torch.dtype, device: Capabilities) -> list[str]:
    reasons = ["torch.float64 is not supported"] if dtype == torch.float64 else []
    if (fault := device_fault(device)) is not None:
        reasons.append(fault)
    return reasons
