"""Times backward passes as training makes them, through autograd, and measures their memory."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import geometric_mean

import torch
from torch import Tensor

from . import reference, timing
from .backward_rows import BASELINE, MEMORY, MEMORY_SHAPES, SERIES, VARIANTS, Row, Variant
from .console import reason
from .contenders import CONTENDERS, Entry, Problem
from .measure import SAMPLED_ROWS, attempt, try_out
from .shapes import Shape, incoming_gradient

BACKWARD_WORK = 2.5  # five products to the forward's two
NOT_FINITE = "its gradients are not finite"
MEMORY_GAUGES = {"cuda"}  # the devices whose allocator keeps its peak


@dataclass(frozen=True)
class Side:
    contender: str
    backend: str | None
    precision: str | None
    seconds: float
    tflops: float
    errors: dict[str, float]  # of dq, dk and dv: relative L1 against float64


@dataclass(frozen=True)
class BackwardComparison:
    shape: Shape
    with_forward: bool
    target: float | None
    speedup: float | None  # the baseline's time over the case's
    results: dict[str, Side]  # of the "case" and the "baseline"
    faults: dict[str, str]


@dataclass(frozen=True)
class SeriesMean:
    speedup: float
    target: float


@dataclass(frozen=True)
class Peak:
    tokens: int
    backend: str | None
    bytes: int  # the gradients included
    memory: float  # the same in sizes of q


@dataclass(frozen=True)
class Memory:
    results: dict[str, list[Peak]]  # by variant, then by length
    faults: dict[str, str]


class _Inputs:
    """A shape's tensors, laid out (batch, tokens, heads, dim)."""

    def __init__(self, shape: Shape, dtype: torch.dtype, device: torch.device) -> None:
        self.q, self.k, self.v = (tensor.requires_grad_() for tensor in shape.inputs(dtype, device))
        self.grad_out = incoming_gradient(self.q, self.v)
        self.is_causal = shape.is_causal

    def entry(self, variant: Variant, backend: str, with_forward: bool) -> Entry:
        """Its call gives dq, dk and dv. Without the forward, every call differentiates the same output."""
        make, leaves = CONTENDERS[variant.contender], (self.q, self.k, self.v)
        problem = Problem(*leaves, self.is_causal, variant.backend or backend, {"deterministic": variant.deterministic})
        forward = make(problem)
        if forward.backend is not None:  # named, so that the back end which is reported is that of both passes
            forward = make(problem._replace(backend=forward.backend))
        kept = None if with_forward else forward.finish(forward.call())

        def call() -> Sequence[Tensor]:
            out = forward.finish(forward.call()) if kept is None else kept
            return torch.autograd.grad(out, leaves, self.grad_out, retain_graph=kept is not None)

        return Entry(call, backend=forward.backend, precision=forward.precision)

    def checker(self) -> Callable[[Sequence[Tensor]], list[float]]:
        """From gradients to their errors: dq's on some rows of every head, dk's and dv's on the last KV head."""
        q, k, v, grad_out = (tensor.detach().transpose(1, 2) for tensor in (self.q, self.k, self.v, self.grad_out))
        rows, group = reference.evenly_spaced(q.shape[2], SAMPLED_ROWS, q.device), q.shape[1] // k.shape[1]
        exact = partial(reference.gradients, is_causal=self.is_causal)
        expected = exact(q, k, v, grad_out, rows=rows)[:1]
        expected += exact(q[-1:, -group:], k[-1:, -1:], v[-1:, -1:], grad_out[-1:, -group:])[1:]

        def errors(gradients: Sequence[Tensor]) -> list[float]:
            if not all(tensor.sum(dtype=torch.float32).isfinite() for tensor in gradients):
                return [math.inf] * 3
            dq, dk, dv = (tensor.transpose(1, 2) for tensor in gradients)
            return list(map(reference.relative_l1, (dq[:, :, rows], dk[-1:, -1:], dv[-1:, -1:]), expected))

        return errors


def races(rows: Mapping[str, Row]) -> list[dict[str, Row]]:
    """The rows, grouped by their baseline, which is then timed once for each group."""
    groups: dict[tuple[Shape, bool], dict[str, Row]] = {}
    for name, row in rows.items():
        groups.setdefault((row.shape, row.with_forward), {})[name] = row
    return list(groups.values())


def compare_rows(
    rows: Mapping[str, Row],
    device: torch.device,
    *,
    dtype: torch.dtype,
    backend: str,
    rounds: int,
    seconds: float,
    advance: Callable[[], None],
) -> dict[str, BackwardComparison]:
    """Time one of `races`, and its baseline, in the same rounds."""
    shape, with_forward = next((row.shape, row.with_forward) for row in rows.values())
    variants = {name: row.variant for name, row in rows.items()} | {"baseline": BASELINE}
    errors = dict.fromkeys(variants, (0.0, 0.0, 0.0))
    faults: dict[str, str] = {}

    def check(name: str, gradients: Sequence[Tensor]) -> None:
        dq, dk, dv = map(max, errors[name], errors_of(gradients))
        errors[name] = dq, dk, dv
        advance()

    try:
        inputs = _Inputs(shape, dtype, device)
        makers = {name: partial(inputs.entry, variant, backend, with_forward) for name, variant in variants.items()}
        entries, faults = try_out(makers, device)
        if entries:
            errors_of = inputs.checker()
        calls = {name: entry.call for name, entry in entries.items()}
        times = timing.time_calls(calls, device, rounds=rounds, seconds=seconds, after_run=check)
    except RuntimeError as error:  # out of memory, as a rule
        times, faults = {}, dict.fromkeys(variants, reason(error)) | faults
    faults |= {name: NOT_FINITE for name in times if math.inf in errors[name]}

    def side(name: str) -> Side:
        tflops = shape.flops * (BACKWARD_WORK + with_forward) / times[name] / 1e12
        named = dict(zip(reference.GRADIENTS, errors[name], strict=True))
        return Side(
            variants[name].contender, entries[name].backend, entries[name].precision, times[name], tflops, named
        )

    def comparison(name: str) -> BackwardComparison:
        pair = {"case": name, "baseline": "baseline"}
        results = {role: side(who) for role, who in pair.items() if who not in faults}
        failed = {role: faults[who] for role, who in pair.items() if who in faults}
        speedup = None if failed else times["baseline"] / times[name]
        return BackwardComparison(shape, with_forward, rows[name].target, speedup, results, failed)

    return {name: comparison(name) for name in rows}


def series_means(outcomes: Mapping[str, BackwardComparison]) -> dict[str, SeriesMean]:
    """Of the series in which every row has a speed."""
    speeds = {name: outcome.speedup for name, outcome in outcomes.items() if outcome.speedup is not None}
    return {
        name: SeriesMean(geometric_mean(speeds[row] for row in rows), target)
        for name, (rows, target) in SERIES.items()
        if speeds.keys() >= set(rows)
    }


def measure_memory(device: torch.device, dtype: torch.dtype, backend: str) -> Memory:
    """What each variant's backward holds at its peak, beyond what the forward has left."""

    def peak(variant: Variant, shape: Shape) -> Peak:
        inputs = _Inputs(shape, dtype, device)
        entry = inputs.entry(variant, backend, with_forward=False)
        most = timing.peak_memory(entry.call)
        return Peak(shape.q_len, entry.backend, most, most / inputs.q.nbytes)

    def peaks(variant: Variant) -> list[Peak]:
        return [peak(variant, shape) for shape in MEMORY_SHAPES]

    if device.type not in MEMORY_GAUGES:
        return Memory({}, {MEMORY: "it is measured only on a GPU"})
    return Memory(*attempt({name: partial(peaks, variant) for name, variant in VARIANTS.items()}))
