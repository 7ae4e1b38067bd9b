"""The choice of back end: the first that has no reason to refuse."""

import dataclasses
import functools
import importlib
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, cast

import torch

from ..backends import Backend
from ..backends.triton.availability import reservation
from ..meta.backward import BackwardCall, backward_of
from ..meta.cache import CacheCall
from ..meta.call import BACKENDS, Call
from ..meta.device import Capabilities, is_capturing
from ..meta.rotary import Rotary
from ..meta.staging import Staging
from ..private.python import variable_reader
from .precision import fastest_precision
from .probe import probe

BACKEND_VARIABLE = "TORCH_ATTN_OPS_BACKEND"
_default_backend = variable_reader(BACKEND_VARIABLE)
_UNALIGNED = "it would have to copy the caches, whose rows are not all contiguous and 16-byte aligned"
_FOR_GRADIENTS = "the call needs gradients, so it runs where its backward does, and"

Job = TypeVar("Job", Call, BackwardCall, CacheCall, Staging, Rotary)


@dataclass(frozen=True)
class Choice(Generic[Job]):
    """What a call gets, and why each back end before that one refused it."""

    call: Job  # with its back end and precision filled in
    device: Capabilities
    refusals: dict[str, list[str]]
    warning: str | None  # set where the user would want to know that a slower back end runs

    @property
    def backend(self) -> str:
        return self.call.backend

    @property
    def precision(self) -> str:
        return self.call.precision

    def __str__(self) -> str:
        where = f"{self.device.device}{self.device.standing_in}"
        return f"{self.backend} back end, {self.precision} precision, on {where}{_listed(self.refusals)}"

    __repr__ = __str__


@functools.cache
def backend_named(name: str) -> Backend:
    return cast(Backend, importlib.import_module(f"..backends.{name}", __package__))


def wanted_backend(call: Call | Staging | Rotary) -> str:
    return (_default_backend() or "auto") if call.backend == "auto" else call.backend


def choose(call: Call | Staging | Rotary, saves: bool = False) -> Choice[Any]:
    """The back end and precision that the call gets here and now. Raises ValueError if a named back end refuses.

    `saves` says that the call is a forward whose results are kept for a backward.
    """
    wanted, device = wanted_backend(call), probe(call.device)
    return _choose(call, wanted, device, device.capture_fault is not None and is_capturing(call.device), saves)


@functools.lru_cache(maxsize=1024)
def _choose(
    call: Call | Staging | Rotary, wanted: str, device: Capabilities, unsafe_capture: bool, saves: bool
) -> Choice[Any]:
    if wanted != "auto" and wanted not in BACKENDS:
        raise ValueError(f"{BACKEND_VARIABLE} is {wanted!r}; it must be one of {('auto', *BACKENDS)}")
    refusals: dict[str, list[str]] = {}
    warning = None
    for name in BACKENDS if wanted == "auto" else (wanted,):
        reasons = _refusals(backend_named(name), call, device)
        if not reasons and name == "cuda" and wanted == "auto" and isinstance(call, CacheCall):
            reasons = [] if call.aligned_caches else [_UNALIGNED]
        if not reasons and name == "cuda" and unsafe_capture:
            reasons = [f"the stream is capturing a CUDA graph, and {device.capture_fault}"]
            warning = f"torch_attn_ops is not using its CUDA kernels: {reasons[0]}"
        if not reasons and name == "triton" and wanted == "auto" and (why := reservation(call.device)):
            reasons = [why]
        if reasons:
            refusals[name] = reasons
            continue
        if name == "torch" and wanted == "auto" and call.device.type != "cpu":
            warning = f"torch_attn_ops is using its slow, plain PyTorch back end on {call.device}{_listed(refusals)}"
        if not isinstance(call, Call):
            return Choice(dataclasses.replace(call, backend=name), device, refusals, warning)
        precision = fastest_precision(call, name, device) if call.precision == "auto" else call.precision
        choice = Choice(dataclasses.replace(call, backend=name, precision=precision), device, refusals, warning)
        return _beside_backward(call, choice, unsafe_capture) if saves and wanted == "auto" else choice
    work = "this call's backward" if isinstance(call, BackwardCall) else "this call"
    if wanted == "auto":
        raise ValueError(f"no back end can serve {work}{_listed(refusals)}")
    named_by = "backend" if call.backend == wanted else BACKEND_VARIABLE
    raise ValueError(f"{named_by}={wanted!r} cannot serve {work}{_listed(refusals)}")


def _beside_backward(call: Call, choice: Choice[Call], unsafe_capture: bool) -> Choice[Call]:
    """Move a forward to its backward's back end, if that saves the backward from running it again.

    After a quantized `sage` it runs again anyway, and the torch back end is too slow to be worth the saving. A mask's
    gradient is left out, because a compiled forward cannot tell whether it will be wanted.
    """
    if choice.precision not in ("exact", "fp8") or call.dtype == torch.float8_e4m3fn:
        return choice
    later = _choose(backward_of(call, False), "auto", choice.device, unsafe_capture, False)
    if later.backend in (choice.backend, "torch"):
        return choice
    refusals = {name: [f"{_FOR_GRADIENTS} {why}" for why in reasons] for name, reasons in later.refusals.items()}
    moved = dataclasses.replace(choice.call, backend=later.backend)
    return Choice(moved, choice.device, refusals | choice.refusals, None)


def _refusals(backend: Backend, call: Call | Staging | Rotary, device: Capabilities) -> list[str]:
    if isinstance(call, CacheCall):
        return backend.cache_refusals(call, device)
    if isinstance(call, BackwardCall):
        return backend.backward_refusals(call, device)
    if isinstance(call, Rotary):
        return backend.rotary_refusals(call, device)
    return backend.refusals(call, device) if isinstance(call, Call) else backend.staging_refusals(call, device)


def _listed(refusals: dict[str, list[str]]) -> str:
    return "".join(f"\n  {name} refused: {reason}" for name, reasons in refusals.items() for reason in reasons)
