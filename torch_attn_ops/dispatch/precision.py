"""What `precision="auto"` means for a call."""

from ..meta.call import Call
from ..meta.device import Capabilities


def fastest_precision(call: Call, backend: str, device: Capabilities) -> str:
    if backend == "torch" or device.arch is None or min(call.q_len, call.k_len) < 2048:
        return "exact"
    return "int8"
