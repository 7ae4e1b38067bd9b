"""What the probe found out about a device, and whether it is capturing."""

import re
from dataclasses import dataclass

import torch

# The most shared memory that one block may ask for, in bytes, by architecture.
SHARED_MEMORY: dict[int, int] = {
    80: 163 * 1024,
    86: 99 * 1024,
    87: 163 * 1024,
    89: 99 * 1024,
    90: 227 * 1024,
    100: 227 * 1024,
    120: 99 * 1024,
}
EMULATING_FP8 = (100,)  # whose mma.sync widens FP8 operands to fp16, in registers


def parse_arch(word: str) -> int | None:
    """89 for "sm89", "sm_89", "8.9" or "89"; None for a word that names no architecture."""
    match = re.fullmatch(r"(?:sm_?)?([0-9]{1,2})\.?([0-9])a?", word)
    return None if match is None else int(match[1] + match[2])


@dataclass(frozen=True, eq=False)
class Capabilities:
    """The facts that back ends decide by. Each `*_fault` is None where the thing works, or else says why not."""

    device: torch.device
    name: str
    arch: int | None = None  # NVIDIA's compute capability, 90 for sm90; None on any other device
    multiprocessors: int = 0
    shared_memory: int = 0  # the most that one block may ask for, in bytes
    l2_cache: int = 0  # bytes
    nvrtc_fault: str | None = "the device is not an NVIDIA GPU"  # compiling a kernel, loading it and running it
    capture_fault: str | None = "the device is not an NVIDIA GPU"  # recording that kernel in a CUDA graph
    # The card that is present, where it stands in for `arch`. Kernels are chosen by `arch`, and compiled for this.
    real_arch: int | None = None
    nvrtc_release: tuple[int, ...] | None = None  # None unless NVRTC works

    @property
    def fp8(self) -> bool:
        """Whether the tensor cores multiply FP8."""
        return self.arch is not None and self.arch >= 89

    @property
    def lacks_fp8(self) -> bool:
        """Whether it is an NVIDIA GPU from before FP8. Other devices are left to emulate it."""
        return self.arch is not None and not self.fp8

    @property
    def standing_in(self) -> str:
        """What follows the card's name wherever it is printed. Empty for a card that is itself."""
        return "" if self.real_arch is None else f" (sm{self.real_arch} standing in for sm{self.arch})"

    def __str__(self) -> str:
        lines = [f"{self.device}: {self.name}{self.standing_in}"]
        if self.arch is not None:
            lines += [
                f"  architecture: sm{self.arch}, {self.multiprocessors} multiprocessors",
                f"  shared memory: {self.shared_memory // 1024} KB a block",
                f"  FP8: {'yes' if self.fp8 else 'no'}",
                f"  NVRTC kernels: {self.nvrtc_fault or 'compile, load and run'}",
                f"  graph capture: {self.capture_fault or 'safe'}",
            ]
        return "\n".join(lines)


def is_capturing(device: torch.device) -> bool:
    """Whether the device's current stream is recording a CUDA graph, so that nothing can be read back."""
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()
