"""The limits that back ends share."""

import torch

from ..meta.call import Call
from ..meta.device import Capabilities
from ..meta.staging import Staging
from ..meta.symbols import example

MAX_LENGTH = 2**30  # token indices, and sums of two of them, are 32-bit
# Those in which kernels read a rotary's cos and sin. Any other is converted first.
TABLE_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2)


def length_refusals(*lengths: int) -> list[str]:
    longest = max(map(example, lengths))
    return [f"a length of {longest} is over the limit of {MAX_LENGTH}"] if longest > MAX_LENGTH else []


def bounded_softcap(call: Call) -> float:
    """Beyond these bounds a softcap changes no weight, but a kernel's products with it leave fp32's range."""
    return min(max(call.softcap, 1e-20), 1e30)


def fp8_refusals(call: Call, device: Capabilities) -> list[str]:
    return _without_fp8(call.precision, device) if call.fp8_values else []


def form_refusals(staging: Staging, device: Capabilities) -> list[str]:
    """A form that nothing on the device can attend to is refused now, while the caller still has its source."""
    return _without_fp8("v's FP8 form", device) if staging.role == "v" else []


def _without_fp8(what: str, device: Capabilities) -> list[str]:
    return [f"{what} needs sm89 or newer, and the GPU is sm{device.arch}"] if device.lacks_fp8 else []
