"""Finds out, once a device, what it can do."""

import dataclasses
import functools
import os
import platform
import threading
from typing import Any

import torch

from ..backends.cuda import experiments
from ..jit import JitError, nvrtc
from ..meta.device import SHARED_MEMORY, Capabilities, is_capturing, parse_arch

ARCH_VARIABLE = "TORCH_ATTN_OPS_ARCH"
# sm75 has no kernels. It stands for the cards that only the torch back end serves.
_CAN_BE_PLAYED = {75: 64 * 1024} | SHARED_MEMORY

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

    `TORCH_ATTN_OPS_ARCH`, which is read then, makes the GPU stand in for a card of another architecture.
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
    found = Capabilities(
        device,
        card.name,
        arch=10 * card.major + card.minor,
        multiprocessors=card.multi_processor_count,
        shared_memory=card.shared_memory_per_block_optin,
        l2_cache=card.L2_cache_size,
        nvrtc_fault=None,
        capture_fault=NOT_PROBED,
        nvrtc_release=_nvrtc_release(),
    )
    word = os.environ.get(ARCH_VARIABLE)
    return _standing_in(found, word) if word else found


def _nvrtc_release() -> tuple[int, ...] | None:
    try:
        return tuple(map(int, nvrtc.version().split(".")))
    except JitError:  # the experiments meet it again, and report it
        return None


def _standing_in(card: Capabilities, word: str) -> Capabilities:
    assert card.arch is not None
    arch = parse_arch(word)
    if arch == card.arch:
        return card
    if arch is None or arch not in _CAN_BE_PLAYED:
        names = ", ".join(f"sm{known}" for known in _CAN_BE_PLAYED)
        raise ValueError(f"{ARCH_VARIABLE} is {word!r}; it must be one of {names}")
    shared_memory = _CAN_BE_PLAYED[arch]
    needs = {
        "the matrix instructions and asynchronous copies of sm80": arch >= 80 > card.arch,
        "FP8 tensor cores": arch >= 89 > card.arch,
        "TMA": arch >= 90 > card.arch,
        "wgmma": arch == 90,
        f"{shared_memory // 1024} KB of shared memory a block": shared_memory > card.shared_memory,
    }
    if lacking := [what for what, lacks in needs.items() if lacks]:
        raise ValueError(
            f"{ARCH_VARIABLE} is {word!r}, but {card.device} is sm{card.arch}, which cannot stand in for sm{arch}: "
            f"it lacks {', '.join(lacking)}"
        )
    return dataclasses.replace(card, arch=arch, real_arch=card.arch, shared_memory=shared_memory)
