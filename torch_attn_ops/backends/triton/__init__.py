"""The Triton back end. Triton itself is imported only once a call could run on it."""

from torch import Tensor

from ...meta.call import Call, Tensors
from ...meta.device import Capabilities
from ..limits import fp8_refusals, kernel_refusals
from .availability import device_fault


def refusals(call: Call, device: Capabilities) -> list[str]:
    reasons = kernel_refusals(call) + fp8_refusals(call, device)
    if (fault := device_fault(device)) is not None:
        reasons.append(fault)
    return reasons


def forward(call: Call, device: Capabilities, tensors: Tensors, out: Tensor, lse: Tensor | None) -> None:
    from .attention import attend

    attend(call, device, tensors, out, lse)
