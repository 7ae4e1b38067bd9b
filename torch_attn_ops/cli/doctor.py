"""`doctor`: what works on this machine, and why the rest does not."""

import importlib
import itertools
import os
from collections.abc import Callable
from functools import partial

import torch
import typer

from .. import explain, probe, sage
from ..integrations._measuring import op_for
from ..jit import cache, nvrtc
from ..meta.call import BACKENDS, PRECISIONS
from . import environment, reference
from .console import percent, reason, stdout
from .shapes import Shape

SHAPE = Shape(1, 4, 2, 200, 200, 64, is_causal=True)  # grouped heads, a whole tile of keys and a part of one
# About twice a right kernel's error on SHAPE in fp16.
ERROR_LIMITS = {"exact": 0.001, "int8": 0.02, "int8_fp8": 0.06, "fp8": 0.09}


def doctor() -> None:
    """Say what works on this machine, and why the rest does not. Exits with 1 if a call fails or is wrong."""
    stdout.print("Versions", style="bold")
    for name, version in environment.versions().items():
        _say(name, version or "not found")
    stdout.print("\nSet-up", style="bold")
    _report("GPUs", _gpus)
    _report("NVRTC", lambda: f"version {nvrtc.version()} loads")
    _report("Triton", _triton)
    _report("kernel cache", _kernel_cache)
    for name, value in sorted(os.environ.items()):
        if name.startswith("TORCH_ATTN_OPS_") or name in ("TRITON_INTERPRET", "CUDA_VISIBLE_DEVICES"):
            _say(name, repr(value))
    devices = [*(torch.device("cuda", index) for index in range(torch.cuda.device_count())), torch.device("cpu")]
    verdicts = [_examine(device) for device in devices]
    if not all(verdicts):
        raise typer.Exit(1)


def _say(subject: str, finding: str, style: str | None = None) -> None:
    stdout.print(f"  {subject}: {finding}", style=style, soft_wrap=True)


def _report(subject: str, check: Callable[[], str]) -> bool:
    try:
        _say(subject, check())
    except Exception as error:
        _say(subject, f"not working: {reason(error)}", "red")
        return False
    return True


def _gpus() -> str:
    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as error:  # a build without CUDA; no driver, an old one, or no card
        return f"none: {error}"
    return str(torch.cuda.device_count())


def _triton() -> str:
    imported = f"version {importlib.import_module('triton').__version__} imports"
    return imported if torch.cuda.is_available() else f"{imported}, but has no GPU to run on"


def _kernel_cache() -> str:
    fault = cache.write_fault()
    return f"{cache.folder()}, {'writable' if fault is None else f'not writable, so each process compiles: {fault}'}"


def _examine(device: torch.device) -> bool:
    """Print the probe's findings, and run every back end at every precision. False if one fails or is wrong."""
    try:
        heading, _, details = str(probe(device)).partition("\n")
        tensors = [tensor.transpose(1, 2) for tensor in SHAPE.inputs(torch.float16, device)]
        expected = reference.attention(*tensors, is_causal=SHAPE.is_causal)
    except Exception as error:
        stdout.print(f"\n{device}: not working: {reason(error)}", style="red", soft_wrap=True)
        return False
    stdout.print(f"\n{heading}", style="bold")
    if details:
        stdout.print(details, soft_wrap=True)

    def run(backend: str, precision: str) -> str:
        op, options = op_for(precision)
        options |= {"is_causal": SHAPE.is_causal, "backend": backend}
        try:
            explain(op, *tensors, **options)
        except ValueError as refusal:
            reasons = str(refusal).split(f"\n  {backend} refused: ")
            return f"refused: {'; '.join(reasons[1:] or reasons)}"
        error, limit = reference.relative_l1(op(*tensors, **options), expected), ERROR_LIMITS[precision]
        if not error <= limit:
            raise ValueError(f"its result is wrong by {percent(error)}, and the limit is {percent(limit)}")
        return f"works, error {percent(error)}"

    verdicts = [_report("default back end", lambda: explain(sage, *tensors).backend)]
    for backend, precision in itertools.product(BACKENDS, PRECISIONS):
        verdicts.append(_report(f"{backend} back end, {precision}", partial(run, backend, precision)))
    return all(verdicts)
