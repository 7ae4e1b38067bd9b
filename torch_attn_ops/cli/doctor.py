"""`doctor`: what works on this machine, and why the rest does not."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Annotated, Literal

import torch
import typer

from .. import explain, probe, sage
from ..meta.call import BACKENDS
from . import environment, installation, trials
from .console import percent, reason, stdout

_REFUSED, _BROKEN = "refused", "not working"


def doctor(
    backend: Annotated[
        Literal["all", "cuda", "triton", "torch"], typer.Option(help="The back end whose kernels are checked.")
    ] = "all",
) -> None:
    """Say what works on this machine, and why the rest does not. Exits with 1 if a call fails or is wrong."""
    stdout.print("Versions", style="bold")
    for name, version in environment.versions().items():
        _say(name, version or "not found")
    stdout.print("\nSet-up", style="bold")
    _report("GPUs", installation.gpus)
    _report("NVRTC", installation.cuda_compiler)
    has_triton = not _report("Triton", installation.triton).startswith(_BROKEN)
    _report("kernel cache", installation.kernel_cache)
    if has_triton:
        _report("Triton's cache", installation.triton_cache)
    for name, value in sorted(os.environ.items()):
        if name.startswith("TORCH_ATTN_OPS_") or name in ("TRITON_INTERPRET", "CUDA_VISIBLE_DEVICES"):
            _say(name, repr(value))
    devices = [*(torch.device("cuda", index) for index in range(torch.cuda.device_count())), torch.device("cpu")]
    verdicts = [_examine(device, BACKENDS if backend == "all" else [backend]) for device in devices]
    if not all(verdicts):
        raise typer.Exit(1)


def _say(subject: str, finding: str, style: str | None = None) -> None:
    stdout.print(f"  {subject}: {finding}", style=style, soft_wrap=True)


def _report(subject: str, check: Callable[[], str]) -> str:
    try:
        finding, style = check(), None
    except Exception as error:
        finding, style = f"{_BROKEN}: {reason(error)}", "red"
    _say(subject, finding, style)
    return finding


def _examine(device: torch.device, backends: Sequence[str]) -> bool:
    """Print the probe's findings, and run each back end's trials. False if one fails or is wrong."""
    try:
        heading, _, details = str(probe(device)).partition("\n")
        tensors = [tensor.transpose(1, 2) for tensor in trials.SHAPE.inputs(torch.float16, device)]
    except Exception as error:
        stdout.print(f"\n{device}: not working: {reason(error)}", style="red", soft_wrap=True)
        return False
    stdout.print(f"\n{heading}", style="bold")
    if details:
        stdout.print(details, soft_wrap=True)
    findings = [_report("default back end", lambda: explain(sage, *tensors).backend)]
    for backend in backends:
        forwards = _try_each(trials.FORWARDS, device, backend)
        findings += forwards
        if backend != "torch" and not all(finding.startswith(_REFUSED) for finding in forwards):
            findings += _try_each(trials.OTHERS, device, backend)
    return not any(finding.startswith(_BROKEN) for finding in findings)


def _try_each(named: Mapping[str, trials.Trial], device: torch.device, backend: str) -> list[str]:
    return [
        _report(f"{backend} back end, {name}", partial(_try, each, device, backend)) for name, each in named.items()
    ]


def _try(trial: trials.Trial, device: torch.device, backend: str) -> str:
    try:
        errors = trials.errors(trial, device, backend)
    except ValueError as error:
        if reasons := str(error).split(f"\n  {backend} refused: ")[1:]:
            return f"{_REFUSED}: {'; '.join(reasons)}"
        raise
    if wrong := [f"its {name} is wrong by {percent(x)}" for name, x in errors.items() if not x <= trial.limit]:
        raise ValueError(f"{', '.join(wrong)}, and the limit is {percent(trial.limit)}")
    return f"works, error {percent(max(errors.values()))}"
