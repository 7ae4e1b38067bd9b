"""The software and the card that a figure was measured with."""

import platform
from importlib import metadata

import torch

from .. import __version__, probe
from ..jit import JitError, nvrtc


def versions() -> dict[str, str | None]:
    """By name; None for what is not here."""
    return {
        "torch-attn-ops": __version__,
        "system": platform.platform(),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "cudnn": _cudnn(),
        "nvrtc": _nvrtc(),
        "cuda-bindings": _installed("cuda-bindings"),
        "triton": _installed("triton"),
    }


def header(device: torch.device) -> dict[str, object]:
    """How every JSON report starts."""
    card = probe(device)
    arch, real_arch = (None if number is None else f"sm{number}" for number in (card.arch, card.real_arch))
    return {"device": str(device), "card": title(device), "arch": arch, "real_arch": real_arch, "versions": versions()}


def title(device: torch.device) -> str:
    """The card's name, and which other card it stands in for, if any."""
    card = probe(device)
    return f"{card.name}{card.standing_in}"


def _installed(distribution: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=distribution)), None)


def _cudnn() -> str | None:
    try:
        number = torch.backends.cudnn.version()
    except RuntimeError as error:  # another cuDNN than torch's own is first on the library path
        return str(error)
    return str(number) if number else None


def _nvrtc() -> str | None:
    try:
        return nvrtc.version()
    except JitError:
        return None
