"""`accuracy`: each precision's error on tensors saved from a model."""

import dataclasses
import json
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Annotated, Literal

import torch
import typer
from rich.console import Console

from .. import explain
from ..dispatch import backward_backend
from ..integrations._measuring import op_for
from ..meta.call import PRECISIONS
from . import environment, options, reference, samples, shapes
from .console import complain, indented, percent, progress_bar, reason, refuse, stderr, stdout, table
from .samples import Saved


@dataclass(frozen=True)
class Score:
    backend: str
    error: float
    sage2_ratio: float | None
    gradients: dict[str, float] | None  # the errors of dq, dk and dv, where asked for


@dataclass(frozen=True)
class FileReport:
    path: str  # or the shape of random tensors
    sage2_error: float | None
    results: dict[str, Score]  # by precision
    faults: dict[str, str]  # why each of the other precisions, or the whole "file", has no result


def accuracy(
    files: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="FILE",
            readable=False,
            help="Written by torch.save: a dict with q, k and v, and optionally scale, causal and sage2_error.",
        ),
    ] = None,
    randn: Annotated[
        list[str] | None,
        typer.Option(metavar="SHAPE", help="Also measure normal bfloat16 tensors of this shape, written as for bench."),
    ] = None,
    with_gradients: Annotated[
        bool, typer.Option("--gradients", help="Also measure dq, dk and dv, for a normal gradient of the output.")
    ] = False,
    backend: options.Backend = "auto",
    layout: Annotated[Literal["HND", "NHD"], typer.Option(help="Heads before tokens, or after them.")] = "HND",
    v_offset: Annotated[
        float, typer.Option(help="Add this to v. Values that share a sign show the drift of truncated FP8 sums.")
    ] = 0.0,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Measure each precision's relative L1 error against float64, on saved q, k and v."""
    where = options.use_device(device)
    if not math.isfinite(v_offset):
        refuse(f"--v-offset is {v_offset}; it must be finite")
    if not files and not randn:
        refuse("there is nothing to measure; name a FILE, or give --randn SHAPE")
    sources = [(str(path), partial(samples.load, path, layout, where, v_offset)) for path in files or []]
    try:
        sources += [(text, partial(samples.draw, shapes.parse(text), where, v_offset)) for text in randn or []]
    except ValueError as error:
        refuse(str(error))
    reports = []
    with progress_bar("Measuring", len(sources)) as advance:
        for label, load in sources:
            try:
                reports.append(_measure(label, load(), backend, with_gradients))
            except (OSError, RuntimeError, TypeError, ValueError) as error:  # RuntimeError: out of memory, as a rule
                reports.append(FileReport(label, None, {}, {"file": reason(error)}))
            advance()
    saved, drawn = reports[: len(files or [])], reports[len(files or []) :]
    means = _means(saved)
    _show(stderr if as_json else stdout, saved, means, drawn)
    if as_json:
        body = {"v_offset": v_offset, "files": [dataclasses.asdict(report) for report in saved]}
        body["randn"] = [dataclasses.asdict(report) for report in drawn]
        mean = {precision: dataclasses.asdict(score) for precision, score in means.items()}
        print(json.dumps(environment.header(where) | body | {"mean": mean}, indent=2))
    if not all(report.results for report in reports):
        raise typer.Exit(1)


def _measure(label: str, saved: Saved, backend: str, with_gradients: bool) -> FileReport:
    q, k, v = (tensor.detach() for tensor in saved.tensors)
    expected = [reference.attention(q, k, v, **saved.options)]
    if with_gradients:
        grad_out = shapes.incoming_gradient(q, v)
        expected += reference.gradients(q, k, v, grad_out, **saved.options)
    leaves = [tensor.requires_grad_(with_gradients) for tensor in (q, k, v)]
    results, faults = {}, {}
    for precision in PRECISIONS:
        op, arguments = op_for(precision)
        arguments |= saved.options
        try:
            # Named, so that the back end which is reported is that of both passes.
            choice = explain(op, *leaves, backend=backend, **arguments)
            served_by = backward_backend(choice, backend) if with_gradients else choice.backend
            out = op(*leaves, backend=served_by if with_gradients else backend, **arguments)
            found = [out.detach(), *(torch.autograd.grad(out, leaves, grad_out) if with_gradients else ())]
        except ValueError as refusal:
            faults[precision] = reason(refusal)
            continue
        l1, *rest = errors = list(map(reference.relative_l1, found, expected))
        if all(map(math.isfinite, errors)):
            ratio = l1 / saved.sage2_error if saved.sage2_error else None
            results[precision] = Score(served_by, l1, ratio, _by_gradient(rest))
        else:
            faults[precision] = "the error is not finite"
    return FileReport(label, saved.sage2_error, results, faults)


def _by_gradient(errors: Iterable[float]) -> dict[str, float] | None:
    return dict(zip(reference.GRADIENTS, errors, strict=False)) or None


def _means(reports: list[FileReport]) -> dict[str, Score]:
    """By precision. The ratio is that of the two mean errors, over the files that have SageAttention's."""
    means = {}
    for precision in PRECISIONS:
        scored = [(report.results[precision], report.sage2_error) for report in reports if precision in report.results]
        if scored:
            pairs = [(score.error, theirs) for score, theirs in scored if theirs]
            ratio = sum(ours for ours, _ in pairs) / sum(theirs for _, theirs in pairs) if pairs else None
            scores = [score for score, _ in scored]
            columns = zip(*(score.gradients.values() for score in scores if score.gradients), strict=True)
            gradients = _by_gradient(map(fmean, columns))
            means[precision] = Score(_backends(scores), fmean(score.error for score in scores), ratio, gradients)
    return means


def _backends(scores: list[Score]) -> str:
    return ", ".join(dict.fromkeys(score.backend for score in scores))


def _show(console: Console, saved: list[FileReport], means: dict[str, Score], drawn: list[FileReport]) -> None:
    # Files go by their names alone unless two share one.
    unique = len({Path(report.path).name for report in saved}) == len(saved)
    rows = [(Path(r.path).name if unique else r.path, r.results) for r in saved if r.results]
    rows += [("mean", means)] if rows[1:] else []
    rows += [(f"randn {r.path}", r.results) for r in drawn if r.results]

    def show(heading: str, cell: Callable[[Score], str]) -> None:
        lines = [
            [label, _backends(list(scores.values())), *(cell(scores[p]) if p in scores else "" for p in PRECISIONS)]
            for label, scores in rows
        ]
        console.print(heading, style="bold")
        console.print(table(["file", "back end"], PRECISIONS, lines))

    if rows:
        show("Relative L1 error against float64", _output_cell)
    if any(score.sage2_ratio is not None for score in means.values()):
        console.print(indented("In brackets: as a multiple of SageAttention 2's error (sage2_error)."))
    if any(score.gradients for _, scores in rows for score in scores.values()):
        for name in reference.GRADIENTS:
            show(f"\nThe same for {name}", partial(_gradient_cell, name))
    for report in saved + drawn:
        for what, fault in report.faults.items():
            complain(f"{report.path}: {fault}" if what == "file" else f"{report.path}, {what}: {fault}")


def _output_cell(score: Score) -> str:
    return percent(score.error) + ("" if score.sage2_ratio is None else f" ({score.sage2_ratio:.2f})")


def _gradient_cell(name: str, score: Score) -> str:
    return percent(score.gradients[name]) if score.gradients else ""
