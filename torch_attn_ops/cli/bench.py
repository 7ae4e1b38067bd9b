"""`bench`: its arguments, its tables and its report."""

import dataclasses
import importlib
import json
import math
from pathlib import Path
from typing import Annotated, Literal

import torch
import typer
from rich.console import Console

from . import contenders, environment, options, overhead, shapes, timing
from .console import indented, percent, progress_bar, refuse, stderr, stdout, table
from .measure import Comparison, compare

CPU_SHAPES = ["1,4,512,64", "1,4/2,512,128,causal"]
PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def bench(
    shape_names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="SHAPE",
            help=f"{', '.join(shapes.SHAPES)}; all, for those nine; or sizes, as in 2,16,4096,64 and "
            "1,32/8,512x8192,128,causal: batch, heads/KV heads, queries x keys, head size. "
            "By default all on a GPU, and two small ones on a CPU.",
        ),
    ] = None,
    contender_names: Annotated[
        list[str] | None,
        typer.Option(
            "--contenders",
            "-c",
            help=f"Any of {', '.join(contenders.CONTENDERS)}, joined by commas. "
            "By default SDPA's fused back ends, sage at each precision, flash and the libraries that are installed.",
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
    """Time sage and flash beside SDPA's back ends and any other attention library that is installed."""
    where, element = options.use_device(device), getattr(torch, dtype)
    if not shape_names and not with_overhead:
        shape_names = ["all"] if where.type == "cuda" else CPU_SHAPES
    chosen = _shapes(shape_names or [])
    names = _contenders(contender_names) if contender_names else contenders.defaults(where)
    if not 0 <= seconds < math.inf:
        refuse(f"--seconds is {seconds}; it must be finite and not negative")
    if plot is not None:
        _check_plot(plot, chosen)

    console = stderr if as_json else stdout
    report = environment.header(where) | {"dtype": dtype, "rounds": rounds, "seconds": seconds}
    title = f"{report['card']}, {dtype}, torch {torch.__version__}"
    console.print(title, style="bold")
    comparisons = {}
    for number, (label, shape) in enumerate(chosen.items(), 1):
        with progress_bar(f"{label} ({number} of {len(chosen)})", rounds * len(names)) as advance:
            comparisons[label] = compare(
                shape, names, where, dtype=element, backend=backend, rounds=rounds, seconds=seconds, advance=advance
            )
        _show_comparison(console, label, comparisons[label])
    report["shapes"] = {label: dataclasses.asdict(comparison) for label, comparison in comparisons.items()}
    if with_overhead:
        with stderr.status("Timing the overhead", refresh_per_second=1):
            costs = overhead.measure(names, where, element, backend)
        _show_overhead(console, costs)
        report["overhead"] = dataclasses.asdict(costs)
    if as_json:
        print(json.dumps(report, indent=2))
    if comparisons and not any(comparison.results for comparison in comparisons.values()):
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


def _contenders(texts: list[str]) -> list[str]:
    names = list(dict.fromkeys(name.strip() for text in texts for name in text.split(",")))
    for name in names:
        if name not in contenders.CONTENDERS:
            refuse(f"--contenders has {name!r}, which is not one of {', '.join(contenders.CONTENDERS)}")
    return names


def _check_plot(path: Path, chosen: dict[str, shapes.Shape]) -> None:
    if not chosen:
        refuse("--plot draws the speeds of shapes; with --overhead, name some")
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
