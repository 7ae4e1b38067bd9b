"""`bench`: its arguments and its report."""

import dataclasses
import importlib
import json
import math
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
import typer
from rich.console import Console

from . import (
    backward,
    backward_rows,
    cases,
    contenders,
    decode,
    decode_rows,
    environment,
    options,
    overhead,
    shapes,
    sweep,
    tables,
    timing,
)
from .console import progress_bar, refuse, stderr, stdout
from .measure import compare, compare_case, mean_speedups

CPU_SHAPES = ["1,4,512,64", "1,4/2,512,128,causal"]
PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def bench(
    shape_names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="SHAPE",
            help=f"{', '.join(shapes.SHAPES)}; all, for those nine; or sizes, as in 2,16,4096,64 and "
            "1,32/8,512x8192,128,causal: batch, heads/KV heads, queries x keys, head size/that of V. "
            "By default all on a GPU, and two small ones on a CPU.",
        ),
    ] = None,
    contender_names: Annotated[
        list[str] | None,
        typer.Option(
            "--contenders",
            "-c",
            help=f"Any of {', '.join(contenders.CONTENDERS)}, joined by commas. "
            "By default SDPA's fused back ends, sage at each precision, flash, fp8 and any installed libraries.",
        ),
    ] = None,
    case_names: Annotated[
        list[str] | None,
        typer.Option(
            "--cases",
            help=f"Time options beside their baselines, and only the shapes named. Any of {', '.join(cases.CASES)}, "
            "joined by commas; all; or targets, for those that have one.",
        ),
    ] = None,
    decode_names: Annotated[
        list[str] | None,
        typer.Option(
            "--decode",
            help="Time kvcache under CUDA graph replay, and only the shapes named. "
            f"Any of {', '.join(decode_rows.ROWS)}, joined by commas; all; or targets, for those that have one.",
        ),
    ] = None,
    backward_names: Annotated[
        list[str] | None,
        typer.Option(
            "--backward",
            help="Time backward passes beside cuDNN's, and only the shapes named. "
            f"Any of {', '.join(backward_rows.NAMES)}, joined by commas; {', '.join(backward_rows.SERIES)}, "
            "for three shapes and their mean; all; or targets, for those that have one.",
        ),
    ] = None,
    backend: options.Backend = "auto",
    dtype: Annotated[Literal["bfloat16", "float16", "float32"], typer.Option(help="Of q, k and v.")] = "bfloat16",
    device: options.Device = None,
    rounds: Annotated[
        int | None,
        typer.Option(
            min=1, help=f"Turns that each contender gets on a shape: {timing.ROUNDS}, or {sweep.ROUNDS} in a sweep."
        ),
    ] = None,
    seconds: Annotated[
        float | None,
        typer.Option(
            help=f"Time that each contender gets on a shape: {timing.SECONDS}, or {sweep.SECONDS} in a sweep."
        ),
    ] = None,
    with_sweep: Annotated[
        bool,
        typer.Option("--sweep", help="Time sage briefly over the ranges of shapes, and only the shapes named."),
    ] = False,
    with_overhead: Annotated[
        bool,
        typer.Option("--overhead", help="Time a tiny call on the host and a first call, and only the shapes named."),
    ] = False,
    as_json: options.Json = False,
    plot: Annotated[Path | None, typer.Option(help="Draw the speeds into this .png, .svg or .pdf file.")] = None,
) -> None:
    """Time sage, flash and fp8 beside SDPA's back ends and any other attention library that is installed."""
    where, element = options.use_device(device), getattr(torch, dtype)
    if not (shape_names or with_sweep or with_overhead or case_names or decode_names or backward_names):
        shape_names = ["all"] if where.type == "cuda" else CPU_SHAPES
    chosen = _shapes(shape_names or [])
    given_names = options.named("--contenders", contender_names, list(contenders.CONTENDERS), {})
    names = given_names or contenders.defaults(where)
    chosen_cases = options.named("--cases", case_names, list(cases.CASES), cases.GROUPS)
    chosen_rows = options.named("--decode", decode_names, list(decode_rows.ROWS), decode_rows.GROUPS)
    chosen_passes = options.named("--backward", backward_names, backward_rows.NAMES, backward_rows.GROUPS)
    briefly = {"rounds": rounds or sweep.ROUNDS, "seconds": sweep.SECONDS if seconds is None else seconds}
    rounds, seconds = rounds or timing.ROUNDS, timing.SECONDS if seconds is None else seconds
    if not 0 <= seconds < math.inf:
        refuse(f"--seconds is {seconds}; it must be finite and not negative")
    if plot is not None:
        _check_plot(plot, chosen)

    console = stderr if as_json else stdout
    report = environment.header(where) | {"dtype": dtype, "rounds": rounds, "seconds": seconds}
    title = f"{report['card']}, {dtype}, torch {torch.__version__}"
    console.print(title, style="bold")
    how: dict[str, Any] = {"dtype": element, "backend": backend, "rounds": rounds, "seconds": seconds}
    comparisons, outcomes, decoded = {}, {}, {}
    for number, (label, shape) in enumerate(chosen.items(), 1):
        with progress_bar(f"{label} ({number} of {len(chosen)})", rounds * len(names)) as advance:
            comparisons[label] = compare(shape, names, where, advance=advance, **how)
        tables.show_comparison(console, label, comparisons[label])
    report["shapes"] = {label: dataclasses.asdict(comparison) for label, comparison in comparisons.items()}
    if mean := mean_speedups(comparisons.values()):
        tables.show_mean(console, mean, len(comparisons))
    report["geometric_mean"] = mean and dataclasses.asdict(mean)
    for number, name in enumerate(chosen_cases, 1):
        with progress_bar(f"{name} ({number} of {len(chosen_cases)})", 2 * rounds) as advance:
            outcomes[name] = compare_case(cases.CASES[name], where, advance=advance, **how)
    if outcomes:
        tables.show_cases(console, outcomes)
    report["cases"] = {name: dataclasses.asdict(outcome) for name, outcome in outcomes.items()}
    bandwidth = decode.copy_bandwidth(where, rounds=rounds, seconds=seconds) if chosen_rows else None
    for number, name in enumerate(chosen_rows, 1):
        with progress_bar(f"{name} ({number} of {len(chosen_rows)})", 2 * rounds) as advance:
            decoded[name] = decode.compare_row(decode_rows.ROWS[name], where, advance=advance, **how)
    if decoded:
        tables.show_decoding(console, decoded, bandwidth)
    report["decode"] = {name: dataclasses.asdict(outcome) for name, outcome in decoded.items()}
    report["copy_gb_per_second"] = bandwidth
    ran = _backward(console, report, chosen_passes, where, how)
    if with_sweep:
        ran += _sweep(console, report, given_names or sweep.CONTENDERS, where, how | briefly)
    if with_overhead:
        with stderr.status("Timing the overhead", refresh_per_second=1):
            costs = overhead.measure(names, where, element, backend)
        tables.show_overhead(console, costs)
        report["overhead"] = dataclasses.asdict(costs)
    if as_json:
        print(json.dumps(report, indent=2))
    ran += [bool(each.results) for each in comparisons.values()]
    ran += ["case" in each.results for each in outcomes.values()] + [
        "case" in each.results for each in decoded.values()
    ]
    if ran and not any(ran):
        raise typer.Exit(1)
    if plot is not None:
        from .plot import save

        save(comparisons, title, plot)


def _backward(
    console: Console, report: dict[str, Any], names: list[str], device: torch.device, how: dict[str, Any]
) -> list[bool]:
    """Measures the backward cases, shows them and adds them to the report. Tells of each whether it ran."""
    rows = {name: backward_rows.ROWS[name] for name in names if name != backward_rows.MEMORY}
    outcomes: dict[str, backward.BackwardComparison] = {}
    for race in backward.races(rows):
        with progress_bar(", ".join(race), (len(race) + 1) * how["rounds"]) as advance:
            outcomes |= backward.compare_rows(race, device, advance=advance, **how)
    outcomes = {name: outcomes[name] for name in rows}
    means = backward.series_means(outcomes)
    tables.show_backward(console, outcomes, means)
    report["backward"] = {name: dataclasses.asdict(outcome) for name, outcome in outcomes.items()}
    report["backward_means"] = {name: dataclasses.asdict(mean) for name, mean in means.items()}
    report["backward_memory"] = None
    ran = ["case" in outcome.results for outcome in outcomes.values()]
    if backward_rows.MEMORY in names:
        memory = backward.measure_memory(device, how["dtype"], how["backend"])
        tables.show_backward_memory(console, memory)
        report["backward_memory"] = dataclasses.asdict(memory)
        ran.append(bool(memory.results))
    return ran


def _sweep(
    console: Console, report: dict[str, Any], names: list[str], device: torch.device, how: dict[str, Any]
) -> list[bool]:
    """Measures the sweep, shows its summary and adds it to the report. Tells of each point whether it ran."""
    chosen, points = sweep.shapes(device), {}
    with progress_bar(f"{len(chosen)} points", len(chosen)) as advance:
        for shape in chosen:
            points[str(shape)] = compare(shape, names, device, **how)
            advance()
    summary = sweep.summarize(points)
    tables.show_sweep(console, summary)
    report["sweep"] = {"rounds": how["rounds"], "seconds": how["seconds"]} | dataclasses.asdict(summary)
    return [bool(point.results) for point in points.values()]


def _shapes(texts: list[str]) -> dict[str, shapes.Shape]:
    labels = [label for text in texts for label in (shapes.SHAPES if text == "all" else [text])]
    try:
        return {label: shapes.parse(label) for label in labels}
    except ValueError as error:
        refuse(str(error))


def _check_plot(path: Path, chosen: dict[str, shapes.Shape]) -> None:
    if not chosen:
        refuse(
            "--plot draws the speeds of shapes; with --sweep, --overhead, --cases, --decode or --backward, name some"
        )
    if path.suffix.lower() not in PLOT_SUFFIXES:
        refuse(f"--plot is {path}; it must end in one of {', '.join(PLOT_SUFFIXES)}")
    try:
        existed = path.exists()
        path.open("ab").close()
        if not existed:
            path.resolve().unlink()
    except OSError as error:
        refuse(f"--plot is {path}, which is not a file that can be written in an existing folder: {error.strerror}")
    try:
        importlib.import_module("matplotlib")
    except ImportError as error:
        refuse(f'--plot needs matplotlib ({error}). It comes with the plot extra: pip install ".[plot]"')
