"""The clock and the measure of error that the per-layer report and the commands share."""

import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..ops import fp8, sage

T = TypeVar("T")

ROUNDS = 5
SECONDS = 0.5
FLUSH_BYTES = 256 << 20  # more than any card's L2 cache
_PIECE = 1 << 22  # elements that are held in float64 at a time


def op_for(precision: str) -> tuple[Callable[..., Tensor], dict[str, Any]]:
    """The function that gives a precision, and the options that it needs."""
    return (fp8, {}) if precision == "fp8" else (sage, {"precision": precision})


def relative_l1(out: Tensor, expected: Tensor) -> float:
    """sum|out - expected| / sum|expected|; zero where both are all zeros."""
    difference, size = torch.zeros(2, dtype=torch.float64, device=out.device)
    for ours, theirs in zip(out.flatten().split(_PIECE), expected.flatten().split(_PIECE), strict=True):
        difference = difference + (ours.double() - theirs).abs_().sum()
        size = size + theirs.abs().sum(dtype=torch.float64)
    return 0.0 if difference == 0 else float(difference / size)


def time_calls(
    calls: Mapping[str, Callable[[], T]],
    device: torch.device,
    *,
    rounds: int = ROUNDS,
    seconds: float = SECONDS,
    after_run: Callable[[str, T], None] = lambda name, result: None,
    flush: bool = True,
) -> dict[str, float]:
    """Each function's median time for a whole call, in seconds. Each gets about `seconds`, and a call a round at least.

    A card at its power limit slows as it warms, and its clock follows what it has just run. So in every round each
    function gets a run of back-to-back calls, in a new order, so that none always follows the same one. `after_run`
    is given the last result of every run. `flush` empties a GPU's L2 cache before each call.
    """
    run: Callable[[Callable[[], T], int], tuple[list[float], T]]
    run = partial(_run_on_gpu, flush=flush) if device.type == "cuda" else run_on_cpu
    repeats = {}
    for name, call in calls.items():
        run(call, 1)  # may compile
        start = time.perf_counter()
        run(call, 1)
        repeats[name] = max(1, round(seconds / rounds / (time.perf_counter() - start)))
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for name in taking_turns(list(calls), rounds):
        times, result = run(calls[name], repeats[name])
        samples[name] += times
        after_run(name, result)
        del result
    return {name: statistics.median(times) for name, times in samples.items()}


def taking_turns(names: list[str], rounds: int) -> list[str]:
    """Rows of a Williams square, every other one reversed: both a name's place and the name before it keep changing."""
    steps = [(place + 1) // 2 * (1 if place % 2 else -1) for place in range(len(names))]
    return [names[(row + step) % len(names)] for row in range(rounds) for step in steps[:: -1 if row % 2 else 1]]


def run_on_cpu(call: Callable[[], T], repeats: int) -> tuple[list[float], T]:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = call()
        times.append(time.perf_counter() - start)
    return times, result


def _run_on_gpu(call: Callable[[], T], repeats: int, flush: bool) -> tuple[list[float], T]:
    filler = torch.empty(FLUSH_BYTES // 4 if flush else 0, dtype=torch.int32, device="cuda")
    events = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(repeats)]
    results: list[T] = []
    for start, end in events:
        results.clear()  # or the call would have to allocate a second output
        filler.zero_()
        start.record()
        results.append(call())
        end.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) / 1000 for start, end in events], results[0]
