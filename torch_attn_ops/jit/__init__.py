"""Compiles CUDA source with NVRTC, caches the result on disk and launches it. Knows nothing of attention."""

import importlib
from types import ModuleType
from typing import Any

NO_ROOM = "CUDA out of memory: the driver has no room to load or start a kernel. torch.cuda.empty_cache() may make some"


class JitError(RuntimeError):
    """NVRTC or the CUDA driver is missing, or has refused a request."""


def binding(name: str) -> ModuleType:
    """`cuda.bindings.<name>`, imported on first use so that the package works without it."""
    try:
        return importlib.import_module(f"cuda.bindings.{name}")
    except ImportError as error:
        raise JitError(f"the cuda-bindings package cannot be imported: {error}") from error


def checked(result: tuple[Any, ...]) -> Any:
    """The value in a binding's (status, value) result.

    A full card is no `JitError`. It passes, so no back end may be given up for it, and users catch torch's error.
    """
    if result[0]:
        if result[0].name == "CUDA_ERROR_OUT_OF_MEMORY":
            import torch  # not above, because `build`'s jobs start without it

            raise torch.OutOfMemoryError(NO_ROOM)
        raise JitError(f"CUDA answered {result[0].name}")
    return result[1] if len(result) == 2 else result[1:]
