"""Runs contenders side by side on one shape or case: their speed, their error and their memory."""

import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import geometric_mean
from typing import Any, TypeVar

import torch
from torch import Tensor

from . import reference, timing
from .cases import Case
from .console import reason
from .contenders import CONTENDERS, SDPA, Entry, Problem, dropout_seed
from .shapes import Shape

T = TypeVar("T")

SAMPLED_ROWS = 64
NOT_FINITE = "its output is not finite"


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


@dataclass(frozen=True)
class Mean:
    baseline: str
    speedups: dict[str, float]  # geometric means, of the contenders that ran on every shape


@dataclass(frozen=True)
class Side:
    contender: str
    backend: str | None
    precision: str | None
    seconds: float
    error: float


@dataclass(frozen=True)
class CaseComparison:
    shape: Shape
    target: float | None
    speedup: float | None  # the baseline's time over the case's; for packed sequences, each over its own FLOPs
    results: dict[str, Side]  # of the "case" and the "baseline"
    faults: dict[str, str]


def attempt(makers: Mapping[str, Callable[[], T]]) -> tuple[dict[str, T], dict[str, str]]:
    """What each function gave, and the reason of each that failed."""
    made, faults = {}, {}
    for name, make in makers.items():
        try:
            made[name] = make()
        except Exception as error:
            faults[name] = reason(error)
    return made, faults


def prepare(names: Sequence[str], problem: Problem) -> tuple[dict[str, Entry], dict[str, str]]:
    """The contenders that got through one call, and the reason of each that did not."""
    return try_out({name: partial(CONTENDERS[name], problem) for name in names}, problem.q.device)


def try_out(makers: Mapping[str, Callable[[], Entry]], device: torch.device) -> tuple[dict[str, Entry], dict[str, str]]:
    """`attempt`, where an entry must also get through one call."""

    def ready(make: Callable[[], Entry]) -> Entry:
        entry = make()
        entry.call()
        torch.get_device_module(device).synchronize()
        return entry

    return attempt({name: partial(ready, make) for name, make in makers.items()})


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
        expected = dict.fromkeys(entries, _sample(problem))
        times, errors = _time_and_check(entries, expected, device, rounds, seconds, advance)
        peaks = {name: timing.peak_memory(entry.call) for name, entry in entries.items() if device.type == "cuda"}
    except RuntimeError as error:  # out of memory, as a rule
        return Comparison(shape, None, {}, dict.fromkeys(names, reason(error)) | faults)
    faults |= {name: NOT_FINITE for name in entries if not math.isfinite(errors[name])}
    ran = [name for name in entries if name not in faults]
    if not ran:
        return Comparison(shape, None, {}, faults)
    baseline = _baseline(ran)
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


def mean_speedups(comparisons: Collection[Comparison]) -> Mean | None:
    """None unless some contender ran on each of two or more shapes."""
    tables = [comparison.results for comparison in comparisons]
    if len(tables) < 2 or not (names := [name for name in tables[0] if all(name in table for table in tables)]):
        return None
    baseline = _baseline(names)
    return Mean(
        baseline, {name: geometric_mean(t[baseline].seconds / t[name].seconds for t in tables) for name in names}
    )


@torch.no_grad()
def compare_case(
    case: Case,
    device: torch.device,
    *,
    dtype: torch.dtype,
    backend: str,
    rounds: int,
    seconds: float,
    advance: Callable[[], None],
) -> CaseComparison:
    """Time a case and its baseline in the same rounds."""
    names = {"case": case.contender, "baseline": case.baseline or case.contender}
    entries, expected, faults = {}, {}, {}
    try:
        plain = Problem(*case.shape.inputs(dtype, device), case.shape.is_causal, backend)
        changed, work = _packed(case, plain) if case.lengths else (case.change(plain), 1.0)
        for side, problem in ("case", changed), ("baseline", plain):
            ready, failed = prepare([names[side]], problem)
            if ready:
                entries[side], expected[side] = ready[names[side]], _sample(problem)
            else:
                faults[side] = failed[names[side]]
        times, errors = _time_and_check(entries, expected, device, rounds, seconds, advance)
    except RuntimeError as error:  # out of memory, as a rule
        return CaseComparison(case.shape, case.target, None, {}, {"case": reason(error)} | faults)
    faults |= {side: NOT_FINITE for side in entries if not math.isfinite(errors[side])}
    results = {
        side: Side(names[side], entry.backend, entry.precision, times[side], errors[side])
        for side, entry in entries.items()
        if side not in faults
    }
    speedup = None if faults else work * times["baseline"] / times["case"]
    return CaseComparison(case.shape, case.target, speedup, results, faults)


def _packed(case: Case, plain: Problem) -> tuple[Problem, float]:
    """The case's packed problem, and its FLOPs as a multiple of the plain one's."""
    bounds = [0, *itertools.accumulate(case.lengths)]
    whole, *parts = (replace(case.shape, batch=1, q_len=n, k_len=n) for n in (bounds[-1], *case.lengths))
    options = {"cu_seqlens": plain.q.new_tensor(bounds, dtype=torch.int32)}
    problem = Problem(*whole.inputs(plain.q.dtype, plain.q.device), plain.is_causal, plain.backend, options)
    return problem, sum(part.flops for part in parts) / case.shape.flops


def _baseline(names: list[str]) -> str:
    return next((name for name in SDPA if name in names), names[0])


def _sample(problem: Problem) -> tuple[Tensor, Tensor]:
    """Evenly spaced rows, and their outputs in float64."""
    q, k, v = (tensor.transpose(1, 2) for tensor in problem[:3])
    rows = reference.evenly_spaced(q.shape[2], SAMPLED_ROWS, q.device)
    seed = dropout_seed(q.device) if "dropout_p" in problem.options else None
    return rows, reference.attention(q, k, v, rows=rows, is_causal=problem.is_causal, seed=seed, **problem.options)


def _time_and_check(
    entries: dict[str, Entry],
    samples: dict[str, tuple[Tensor, Tensor]],
    device: torch.device,
    rounds: int,
    seconds: float,
    advance: Callable[[], None],
) -> tuple[dict[str, float], dict[str, float]]:
    """Each entry's median time, and the worst error of its timed outputs: infinite if any part of one is not finite."""
    errors = dict.fromkeys(entries, 0.0)

    def check(name: str, result: Any) -> None:
        out, (rows, expected) = entries[name].finish(result), samples[name]
        finite = out.sum(dtype=torch.float32).isfinite()
        error = reference.relative_l1(out[:, rows].transpose(1, 2), expected) if finite else math.inf
        errors[name] = max(errors[name], error)
        advance()

    calls = {name: entry.call for name, entry in entries.items()}
    return timing.time_calls(calls, device, rounds=rounds, seconds=seconds, after_run=check), errors
