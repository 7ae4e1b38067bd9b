"""Runs contenders side by side on one shape: their speed, their error and their memory."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from . import reference, timing
from .console import reason
from .contenders import CONTENDERS, SDPA, Entry, Problem
from .shapes import Shape

SAMPLED_ROWS = 64


@dataclass(frozen=True)
class Result:
    backend: str | None
    precision: str | None
    seconds: float
    tflops: float
    speedup: float  # the baseline's time over this one's
    error: float  # relative L1 against float64
    memory: float | None  # peak extra memory in sizes of q; None on a CPU


@dataclass(frozen=True)
class Comparison:
    shape: Shape
    baseline: str | None  # the first of SDPA's back ends that ran, or else the first contender that did
    results: dict[str, Result]
    faults: dict[str, str]  # why each of the other contenders has no result


def prepare(names: Sequence[str], problem: Problem) -> tuple[dict[str, Entry], dict[str, str]]:
    """The contenders that got through one call, and the reason of each that did not."""
    entries, faults = {}, {}
    for name in names:
        try:
            entry = CONTENDERS[name](problem)
            entry.call()
            torch.get_device_module(problem.q.device).synchronize()
        except Exception as error:
            faults[name] = reason(error)
        else:
            entries[name] = entry
    return entries, faults


@torch.no_grad()
def compare(
    shape: Shape,
    names: Sequence[str],
    device: torch.device,
    *,
    dtype: torch.dtype = torch.bfloat16,
    backend: str = "auto",
    rounds: int = timing.ROUNDS,
    seconds: float = timing.SECONDS,
    advance: Callable[[], None] = lambda: None,
) -> Comparison:
    """Time the named contenders on the CPU or the current GPU. `advance` is called once a round for each that runs."""
    faults: dict[str, str] = {}
    try:
        problem = Problem(*shape.inputs(dtype, device), shape.is_causal, backend)
        entries, faults = prepare(names, problem)
        times, errors = _time_and_check(entries, problem, rounds, seconds, advance)
        peaks = {name: timing.peak_memory(entry.call) for name, entry in entries.items() if device.type == "cuda"}
    except RuntimeError as error:  # out of memory, as a rule
        return Comparison(shape, None, {}, dict.fromkeys(names, reason(error)) | faults)
    faults |= {name: "its output is not finite" for name in entries if not math.isfinite(errors[name])}
    ran = [name for name in entries if name not in faults]
    if not ran:
        return Comparison(shape, None, {}, faults)
    baseline = next((name for name in SDPA if name in ran), ran[0])
    results = {
        name: Result(
            entries[name].backend,
            entries[name].precision,
            seconds=times[name],
            tflops=shape.flops / times[name] / 1e12,
            speedup=times[baseline] / times[name],
            error=errors[name],
            memory=peaks[name] / problem.q.nbytes if peaks else None,
        )
        for name in ran
    }
    return Comparison(shape, baseline, results, faults)


def _time_and_check(
    entries: dict[str, Entry], problem: Problem, rounds: int, seconds: float, advance: Callable[[], None]
) -> tuple[dict[str, float], dict[str, float]]:
    """Each entry's median time, and the worst error of its timed outputs: infinite if any part of one is not finite."""
    q, k, v = (tensor.transpose(1, 2) for tensor in problem[:3])
    length = q.shape[2]
    rows = torch.linspace(0, length - 1, min(SAMPLED_ROWS, length), dtype=torch.float64).long().to(q.device)
    expected = reference.attention(q, k, v, is_causal=problem.is_causal, rows=rows)
    errors = dict.fromkeys(entries, 0.0)

    def check(name: str, result: Any) -> None:
        out = entries[name].finish(result)
        finite = out.sum(dtype=torch.float32).isfinite()
        error = reference.relative_l1(out[:, rows].transpose(1, 2), expected) if finite else math.inf
        errors[name] = max(errors[name], error)
        advance()

    calls = {name: entry.call for name, entry in entries.items()}
    return timing.time_calls(calls, q.device, rounds=rounds, seconds=seconds, after_run=check), errors
