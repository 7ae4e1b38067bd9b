"""`bench`: its arguments, its tables and its report."""

import dataclasses
import importlib
import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
import typer
from rich.console import Console

from . import cases, contenders, decode, decode_rows, environment, options, overhead, shapes, timing
from .console import indented, percent, progress_bar, refuse, stderr, stdout, table
from .measure import CaseComparison, Comparison, Mean, Side, compare, compare_case, mean_speedups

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
    backend: options.Backend = "auto",
    dtype: Annotated[Literal["bfloat16", "float16", "float32"], typer.Option(help="Of q, k and v.")] = "bfloat16",
    device: options.Device = None,
    rounds: Annotated[int, typer.Option(min=1, help="Turns that each contender gets on a shape.")] = timing.ROUNDS,
    seconds: Annotated[float, typer.Option(help="Time that each contender gets on a shape.")] = timing.SECONDS,
    with_overhead: Annotated[
        bool,
        typer.Option("--overhead", help="Time a tiny call on the host and a first call, and only the shapes named."),
    ] = False,
    as_json: options.Json = False,
    plot: Annotated[Path | None, typer.Option(help="Draw the speeds into this .png, .svg or .pdf file.")] = None,
) -> None:
    """Time sage, flash and fp8 beside SDPA's back ends and any other attention library that is installed."""
    where, element = options.use_device(device), getattr(torch, dtype)
    if not shape_names and not with_overhead and not case_names and not decode_names:
        shape_names = ["all"] if where.type == "cuda" else CPU_SHAPES
    chosen = _shapes(shape_names or [])
    names = _named("--contenders", contender_names, list(contenders.CONTENDERS), {}) or contenders.defaults(where)
    chosen_cases = _named("--cases", case_names, list(cases.CASES), cases.GROUPS)
    chosen_rows = _named("--decode", decode_names, list(decode_rows.ROWS), decode_rows.GROUPS)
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
        _show_comparison(console, label, comparisons[label])
    report["shapes"] = {label: dataclasses.asdict(comparison) for label, comparison in comparisons.items()}
    if mean := mean_speedups(comparisons.values()):
        _show_mean(console, mean, len(comparisons))
    report["geometric_mean"] = mean and dataclasses.asdict(mean)
    for number, name in enumerate(chosen_cases, 1):
        with progress_bar(f"{name} ({number} of {len(chosen_cases)})", 2 * rounds) as advance:
            outcomes[name] = compare_case(cases.CASES[name], where, advance=advance, **how)
    if outcomes:
        _show_cases(console, outcomes)
    report["cases"] = {name: dataclasses.asdict(outcome) for name, outcome in outcomes.items()}
    bandwidth = decode.copy_bandwidth(where, rounds=rounds, seconds=seconds) if chosen_rows else None
    for number, name in enumerate(chosen_rows, 1):
        with progress_bar(f"{name} ({number} of {len(chosen_rows)})", 2 * rounds) as advance:
            decoded[name] = decode.compare_row(decode_rows.ROWS[name], where, advance=advance, **how)
    if decoded:
        _show_decoding(console, decoded, bandwidth)
    report["decode"] = {name: dataclasses.asdict(outcome) for name, outcome in decoded.items()}
    report["copy_gb_per_second"] = bandwidth
    if with_overhead:
        with stderr.status("Timing the overhead", refresh_per_second=1):
            costs = overhead.measure(names, where, element, backend)
        _show_overhead(console, costs)
        report["overhead"] = dataclasses.asdict(costs)
    if as_json:
        print(json.dumps(report, indent=2))
    ran = [bool(each.results) for each in comparisons.values()] + ["case" in each.results for each in outcomes.values()]
    ran += ["case" in each.results for each in decoded.values()]
    if ran and not any(ran):
        raise typer.Exit(1)
    if plot is not None:
        from .plot import save

        save(comparisons, title, plot)


def _shapes(texts: list[str]) -> dict[str, shapes.Shape]:
    labels = [label for text in texts for label in (shapes.SHAPES if text == "all" else [text])]
    try:
        return {label: shapes.parse(label) for label in labels}
    except ValueError as error:
        refuse(str(error))


def _named(option: str, texts: list[str] | None, known: list[str], groups: dict[str, list[str]]) -> list[str]:
    words = [word.strip() for text in texts or [] for word in text.split(",")]
    for word in words:
        if word not in known and word not in groups:
            refuse(f"{option} has {word!r}, which is not one of {', '.join([*known, *groups])}")
    return list(dict.fromkeys(name for word in words for name in groups.get(word, [word])))


def _check_plot(path: Path, chosen: dict[str, shapes.Shape]) -> None:
    if not chosen:
        refuse("--plot draws the speeds of shapes; with --overhead, --cases or --decode, name some")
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


def _show_comparison(console: Console, label: str, comparison: Comparison) -> None:
    heading = f"{label} ({comparison.shape})" if label in shapes.SHAPES else label
    console.print(
        f"\n{heading}, against {comparison.baseline}" if comparison.baseline else f"\n{heading}", style="bold"
    )
    rows = [
        (
            name,
            f"{result.backend} {result.precision}" if result.backend else "",
            f"{result.seconds * 1e3:.3f}",
            f"{result.tflops:.{0 if result.tflops >= 100 else 3}f}",
            f"{result.speedup:.2f}x",
            percent(result.error),
            "" if result.memory is None else f"{result.memory:.2f} q",
        )
        for name, result in comparison.results.items()
    ]
    if rows:
        console.print(table(["contender", "ran"], ["ms", "TFLOP/s", "speed", "error", "memory"], rows))
    _show_faults(console, comparison.faults)


def _show_mean(console: Console, mean: Mean, count: int) -> None:
    console.print(f"\nGeometric mean over the {count} shapes, against {mean.baseline}", style="bold")
    console.print(table(["contender"], ["speed"], [(name, f"{speed:.2f}x") for name, speed in mean.speedups.items()]))


def _show_cases(console: Console, outcomes: dict[str, CaseComparison]) -> None:
    def cells(side: Side) -> list[str]:
        ran = f"{side.backend} {side.precision}" if side.backend else ""
        return [side.contender, ran, f"{side.seconds * 1e3:.3f}", percent(side.error)]

    _show_pairs(console, "Cases", ["ms"], outcomes, cells)


def _show_decoding(console: Console, outcomes: dict[str, decode.DecodeComparison], bandwidth: float | None) -> None:
    def cells(side: decode.Side) -> list[str]:
        figures = f"{side.seconds * 1e6:.1f}", f"{side.gb_per_second:.{0 if side.gb_per_second >= 100 else 2}f}"
        return [side.contender, side.backend or "", *figures, "" if side.error is None else percent(side.error)]

    heading = "Decoding" if bandwidth is None else f"Decoding, where a copy reads and writes {bandwidth:.0f} GB/s"
    _show_pairs(console, heading, ["us", "GB/s"], outcomes, cells)


def _show_pairs(
    console: Console,
    heading: str,
    units: list[str],
    outcomes: Mapping[str, CaseComparison | decode.DecodeComparison],
    cells: Callable[[Any], list[str]],
) -> None:
    """Each case above its baseline. `cells` gives a side's contender, what ran, its figures and its error."""
    rows = []
    faults: dict[str, str] = {}
    for name, outcome in outcomes.items():
        speeds = ["" if speed is None else f"{speed:.2f}x" for speed in (outcome.speedup, outcome.target)]
        if "case" in outcome.results:
            rows.append([name, *cells(outcome.results["case"]), *speeds])
            if "baseline" in outcome.results:
                rows.append(["  against", *cells(outcome.results["baseline"]), "", ""])
        faults |= {name if side == "case" else f"{name}'s baseline": fault for side, fault in outcome.faults.items()}
    console.print(f"\n{heading}", style="bold")
    if rows:
        console.print(table(["case", "contender", "ran"], [*units, "error", "speed", "target"], rows))
    _show_faults(console, faults)


def _show_overhead(console: Console, costs: overhead.Overhead) -> None:
    console.print(f"\nHost time of a tiny eager call ({overhead.TINY})", style="bold")
    host = costs.host_seconds
    rows = [(name, f"{time * 1e6:.1f}", f"{time / host['sdpa']:.2f}x") for name, time in host.items()]
    console.print(table(["contender"], ["microseconds", "of sdpa's"], rows))
    console.print("\nImport and first call of sage, in a new process", style="bold")
    for state, time in costs.first_call_seconds.items():
        console.print(indented(f"{state.replace('_', ' kernel ')}: {time:.2f} s"))
    _show_faults(console, costs.faults)


def _show_faults(console: Console, faults: dict[str, str]) -> None:
    for name, fault in faults.items():
        console.print(indented(f"{name}: {fault}"), style="yellow")
