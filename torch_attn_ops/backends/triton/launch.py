"""What every launch has in common.

Kernels take their arguments in named tuples, with three cautions for Triton 3.6. A field cannot be called `values`.
A tuple that holds None cannot be compared with None. And a stride of 1, which becomes a constant, is lost from a
nested tuple if its parent has a plain field after it, or a constant before it.
"""

from collections.abc import Callable
from typing import Any

import torch

from ...jit import NO_ROOM
from ...meta.device import Capabilities
from ...meta.symbols import RECORDER
from . import disk

_MOST_PROGRAMS = 2**31 - 1
_DRIVER_IS_FULL = "Triton Error [CUDA]: out of memory"


def writes(*paths: str) -> Callable[[Any], Any]:
    """Names the arguments, or fields of them, whose tensors a kernel writes. A lowered program depends on it."""

    def mark(kernel: Any) -> Any:
        kernel.written = paths
        return kernel

    return mark


def launch(kernel: Any, device: Capabilities, programs: int, *arguments: Any, **options: Any) -> None:
    """Run on the device's current stream. The grid has one axis, because the others stop at 65,535."""
    if (record := RECORDER.get()) is not None:
        record(kernel, programs, arguments, options)
        return
    if programs > _MOST_PROGRAMS:
        raise ValueError(f"the heads and sequences make {programs} tiles, over Triton's limit of {_MOST_PROGRAMS}")
    index = device.device.index if device.device.type == "cuda" else -1  # torch ignores a negative one
    with torch.cuda.device(index), disk.guarded():
        # Asking gives a new thread the context that Triton's tensor maps need. set_device would end a green context.
        if index >= 0:
            torch.cuda.is_current_stream_capturing()
        try:
            # The kernels write out their FMAs. One that the compiler made up could keep x - max(x) from being zero.
            kernel[(programs,)](*arguments, enable_fp_fusion=False, **options)
        except RuntimeError as error:
            if str(error).startswith(_DRIVER_IS_FULL):
                raise torch.OutOfMemoryError(NO_ROOM) from error
            raise
