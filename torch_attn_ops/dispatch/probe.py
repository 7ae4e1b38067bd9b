"""Finds out, once a device, what it can do."""

import dataclasses
import functools
import platform
import threading
from typing import Any

import torch

from ..backends.cuda import experiments
from ..meta.device import Capabilities, is_capturing

NOT_PROBED = (
    "the probe, which cannot run inside a capture, has not yet checked that capturing is safe. "
    "Call torch_attn_ops.probe(device), or make one eager call, before capturing"
)

_probed: dict[torch.device, Capabilities] = {}
_lock = threading.Lock()


def probe(device: torch.device | str | int | None = None) -> Capabilities:
    """The capabilities of a device: by default the current GPU, or the CPU where there is none.

    On an NVIDIA GPU the first call compiles a tiny kernel, runs it, and records it in a CUDA graph. Inside a capture
    those experiments have to wait, and the answer says so.
    """
    if isinstance(device, torch.device) and device in _probed:
        return _probed[device]
    device = _resolve(device)
    with _lock:
        if device not in _probed:
            found = _properties(device)
            if found.arch is not None:
                if is_capturing(device):
                    return found
                nvrtc_fault, capture_fault = experiments.run(found)
                found = dataclasses.replace(found, nvrtc_fault=nvrtc_fault, capture_fault=capture_fault)
            _probed[device] = found
        return _probed[device]


def _resolve(device: torch.device | str | int | None) -> torch.device:
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type != "cuda":
        return device
    count = torch.cuda.device_count()
    if (device.index or 0) >= count:
        raise ValueError(f"device is {device}, but torch sees {count} GPUs")
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device


@functools.cache
def _properties(device: torch.device) -> Capabilities:
    if device.type != "cuda":
        return Capabilities(device, platform.machine() if device.type == "cpu" else device.type)
    card: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return Capabilities(device, card.name)
    return Capabilities(
        device,
        card.name,
        arch=10 * card.major + card.minor,
        multiprocessors=card.multi_processor_count,
        shared_memory=card.shared_memory_per_block_optin,
        l2_cache=card.L2_cache_size,
        nvrtc_fault=None,
        capture_fault=NOT_PROBED,
    )
