"""Whether Triton can run on a device, and the reason if it cannot."""

import functools
import importlib
import importlib.util
import os

import torch

from ...meta.device import Capabilities


def device_fault(device: Capabilities) -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if device.device.type == "cpu":
        if os.environ.get("TRITON_INTERPRET") != "1":
            return "CPU tensors need Triton's interpreter (TRITON_INTERPRET=1)"
    elif device.arch is None:
        return f"the device, {device.name}, is not an NVIDIA GPU"
    elif device.arch < 80:
        return f"the GPU is sm{device.arch}, older than sm80"
    return _start_fault(on_cpu=device.device.type == "cpu")


def reservation(device: torch.device) -> str | None:
    """Why a back end that has no fault should still run only when it is named."""
    if device.type == "cpu":
        return "its interpreter runs only when the back end is named"
    return _lack()


@functools.cache
def _lack() -> str | None:
    return importlib.import_module(".selfcheck", __package__).lack()  # type: ignore[no-any-return]


@functools.cache
def _start_fault(on_cpu: bool) -> str | None:
    try:
        importlib.import_module(".forward_launch", __package__)
        return importlib.import_module(".selfcheck", __package__).fault(on_cpu)  # type: ignore[no-any-return]
    except Exception as error:  # a broken install raises anything: a missing library, no C compiler, a failed build
        return f"Triton does not work: {type(error).__name__}: {error}"
