"""The probe's experiments: whether our kernels run on a device, and whether a CUDA graph records them."""

import struct

import torch

from ...jit import JitError, driver, nvrtc
from ...meta.device import Capabilities
from . import arguments
from .variants import Probe, load


def run(device: Capabilities) -> tuple[str | None, str | None]:
    """Why kernels do not run, and why capturing them is unsafe; None for each that works. Keeps no device memory."""
    try:
        # The experiments' own kernel may come from the cache, and so say nothing of the next one.
        if not nvrtc.has_builtins():
            nvrtc.check()
        with driver.beside_captures():
            return None, _capture_fault(device)
    except JitError as error:
        return str(error), "no kernel could be run to test it"


def _capture_fault(device: Capabilities) -> str | None:
    """Raises if a kernel does not run at all."""
    stream = torch.cuda.Stream(device.device)
    with torch.cuda.stream(stream):
        runs = torch.zeros(1, dtype=torch.int32, device=device.device)

        def launch() -> None:
            kernel = load(Probe(), "attn_probe", device, threads=1)
            kernel.launch(1, struct.pack("=Q", runs.data_ptr()), arguments.current_stream(device.device))

        def expect(count: int, otherwise: str) -> None:
            if driver.read_word(runs.data_ptr(), stream.cuda_stream) != count:
                raise JitError(otherwise)

        with driver.context(device.device.index):
            launch()
            expect(1, "a test kernel was launched but did not run")
        try:
            with driver.context(device.device.index), driver.recorded(launch, stream.cuda_stream) as replay:
                expect(1, "the kernel ran while it was being captured")
                replay()
                expect(2, "the kernel did not run when the graph was replayed")
        except JitError as error:
            return f"the probe's capture experiment failed: {error}"
    return None
