"""`bench`: its arguments."""

import importlib
import json
import math
from pathlib import Path
from typing import Annotated, Literal

import torch
import typer

from . import backward_rows, cases, contenders, decode_rows, environment, options, shapes, sweep, timing
from .console import complain, refuse, stderr, stdout
from .sections import Sections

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
    header = environment.header(where) | {"dtype": dtype, "rounds": rounds, "seconds": seconds}
    title = f"{header['card']}, {dtype}, torch {torch.__version__}"
    console.print(title, style="bold")
    sections = Sections(console, where, dtype=element, backend=backend, rounds=rounds, seconds=seconds)
    comparisons = sections.shapes(chosen, names)
    sections.cases(chosen_cases)
    sections.decoding(chosen_rows)
    sections.backward(chosen_passes)
    if with_sweep:
        sections.sweep(given_names or sweep.CONTENDERS, **briefly)
    if with_overhead:
        sections.overhead(names)
    if as_json:
        print(json.dumps(header | sections.report, indent=2))
    if sections.ran and not any(sections.ran):
        raise typer.Exit(1)
    if plot is not None:
        if not any(comparison.results for comparison in comparisons.values()):
            complain(f"no contender ran on any shape, so {plot} was not drawn")
            raise typer.Exit(1)
        from .plot import save

        save(comparisons, title, plot)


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
