"""Times a call on a KV cache as a server makes it: replayed from a CUDA graph, on a cache that L2 does not hold."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from . import timing
from .console import reason
from .contenders import Entry
from .decode_inputs import Inputs, forms
from .decode_rows import Row, Workload
from .measure import NOT_FINITE, attempt

# What a graph reads before it comes back to the same cache. A kernel's eviction hints can keep some lines in L2 however
# much streams past them, so this is enough that all of an H100's L2 is under 1% of it.
ROTATED_BYTES = 8 << 30
MOST_COPIES = 256
COPIED_BYTES = {"cuda": 1 << 30, "cpu": 1 << 26}
TRIAL_SHARE = 0.1  # of a contender's time, that each of its forms gets to show which is the fastest


@dataclass(frozen=True)
class Side:
    contender: str
    backend: str | None
    seconds: float  # of one call
    gb_per_second: float  # of the keys and values in use; for a copy, of the bytes read and written
    error: float | None  # relative L1 against float64; None for a copy


@dataclass(frozen=True)
class DecodeComparison:
    workload: Workload
    target: float | None
    speedup: float | None  # the baseline's time over the case's; against a copy, the ratio of GB/s
    results: dict[str, Side]  # of the "case" and the "baseline"
    faults: dict[str, str]


class _Runner(NamedTuple):
    contender: str
    backend: str | None
    run: Callable[[], Any]
    calls: int  # that one run makes
    call_bytes: int
    error: Callable[[Any], float] | None  # of a run's result


def copy_bandwidth(device: torch.device, *, rounds: int, seconds: float) -> float | None:
    """In GB/s, of the bytes read and written. None if there is no room to measure it."""
    try:
        return _race({"copy": _copier(device)}, device, rounds, seconds)["copy"].gb_per_second
    except RuntimeError:
        return None


@torch.no_grad()
def compare_row(
    row: Row,
    device: torch.device,
    *,
    dtype: torch.dtype,
    backend: str,
    rounds: int,
    seconds: float,
    advance: Callable[[], None],
) -> DecodeComparison:
    """Time a row and its baseline in the same rounds."""

    def ready(contender: str, workload: Workload, backend: str) -> _Runner:
        if contender == "copy":
            return _copier(device)
        return _fastest_form(contender, Inputs(workload, dtype, device, backend), seconds * TRIAL_SHARE)

    sides = {
        "case": partial(ready, "kvcache", row.workload, row.backend or backend),
        "baseline": partial(ready, row.baseline, row.baseline_workload or row.workload, backend),
    }
    runners, faults = attempt(sides)
    try:
        timed = _race(runners, device, rounds, seconds, advance)
    except RuntimeError as error:  # out of memory, as a rule
        timed, faults = {}, dict.fromkeys(runners, reason(error)) | faults
    faults |= {name: NOT_FINITE for name, side in timed.items() if side.error == math.inf}
    results = {name: side for name, side in timed.items() if name not in faults}
    if faults:
        speedup = None
    elif row.baseline == "copy":
        speedup = results["case"].gb_per_second / results["baseline"].gb_per_second
    else:
        speedup = results["baseline"].seconds / results["case"].seconds
    return DecodeComparison(row.workload, row.target, speedup, results, faults)


def _fastest_form(contender: str, inputs: Inputs, seconds: float) -> _Runner:
    ways = forms(inputs, contender)
    runners, faults = attempt({name: partial(_rotation, name, make, inputs) for name, make in ways.items()})
    if not runners:
        raise ValueError(faults[contender])
    if len(runners) == 1:
        return runners.popitem()[1]
    trial = _race(runners, inputs.q.device, 2, seconds)
    return runners[min(trial, key=lambda name: (trial[name].error == math.inf, trial[name].seconds))]


def _rotation(name: str, make: Callable[[], Entry], inputs: Inputs) -> _Runner:
    """One call on each of several copies of the cache. On a GPU they are one graph."""
    on_gpu = inputs.q.is_cuda
    rotated = min(ROTATED_BYTES, torch.cuda.mem_get_info(inputs.q.device)[1] // 8) if on_gpu else 1
    copies = min(-(-rotated // inputs.bytes_in_use), MOST_COPIES)
    entries = [make() for _ in range(copies)]
    entries[0].call()  # may compile, or fail

    def calls() -> list[Any]:
        return [entry.call() for entry in entries]

    def error(results: list[Any]) -> float:
        """Of the first call and the last. Their outputs are then spoilt, so that a replay has to write them anew."""
        worst = max(inputs.error(entries[at].finish(results[at])) for at in (0, -1))
        for at in 0, -1:
            results[at].fill_(torch.nan)
        return worst

    run = timing.Replay(calls) if on_gpu else calls
    return _Runner(name, entries[0].backend, run, copies, inputs.bytes_in_use, error)


def _copier(device: torch.device) -> _Runner:
    source, target = torch.empty(2, COPIED_BYTES[device.type] // 4, dtype=torch.int32, device=device).random_()
    return _Runner("copy", None, partial(target.copy_, source), 1, 2 * source.nbytes, None)


def _race(
    runners: dict[str, _Runner],
    device: torch.device,
    rounds: int,
    seconds: float,
    advance: Callable[[], None] = lambda: None,
) -> dict[str, Side]:
    errors: dict[str, float] = {}

    def check(name: str, result: Any) -> None:
        if (error := runners[name].error) is not None:
            errors[name] = max(errors.get(name, 0.0), error(result))
        advance()

    # A flush would leave L2 full of lines that the timed call has to write back.
    runs = {name: runner.run for name, runner in runners.items()}
    times = timing.time_calls(runs, device, rounds=rounds, seconds=seconds, after_run=check, flush=False)
    sides = {}
    for name, runner in runners.items():
        each = times[name] / runner.calls
        sides[name] = Side(runner.contender, runner.backend, each, runner.call_bytes / each / 1e9, errors.get(name))
    return sides
