"""The tables that `bench` prints."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from rich.console import Console

from . import backward, backward_rows, decode, overhead, shapes, sweep
from .console import indented, percent, table
from .measure import CaseComparison, Comparison, Mean, Side


def show_comparison(console: Console, label: str, comparison: Comparison) -> None:
    heading = f"{label} ({comparison.shape})" if label in shapes.SHAPES else label
    console.print(
        f"\n{heading}, against {comparison.baseline}" if comparison.baseline else f"\n{heading}", style="bold"
    )
    rows = [
        (
            name,
            f"{result.backend} {result.precision}" if result.backend else "",
            f"{result.seconds * 1e3:.3f}",
            _tflops(result.tflops),
            f"{result.speedup:.2f}x",
            percent(result.error),
            "" if result.memory is None else f"{result.memory:.2f} q",
        )
        for name, result in comparison.results.items()
    ]
    if rows:
        console.print(table(["contender", "ran"], ["ms", "TFLOP/s", "speed", "error", "memory"], rows))
    _show_faults(console, comparison.faults)


def show_mean(console: Console, mean: Mean, count: int) -> None:
    console.print(f"\nGeometric mean over the {count} shapes, against {mean.baseline}", style="bold")
    console.print(table(["contender"], ["speed"], [(name, f"{speed:.2f}x") for name, speed in mean.speedups.items()]))


def show_cases(console: Console, outcomes: dict[str, CaseComparison]) -> None:
    def cells(side: Side) -> list[str]:
        ran = f"{side.backend} {side.precision}" if side.backend else ""
        return [side.contender, ran, f"{side.seconds * 1e3:.3f}", percent(side.error)]

    _show_pairs(console, "Cases", ["ms"], outcomes, cells)


def show_decoding(console: Console, outcomes: dict[str, decode.DecodeComparison], bandwidth: float | None) -> None:
    def cells(side: decode.Side) -> list[str]:
        figures = f"{side.seconds * 1e6:.1f}", f"{side.gb_per_second:.{0 if side.gb_per_second >= 100 else 2}f}"
        return [side.contender, side.backend or "", *figures, "" if side.error is None else percent(side.error)]

    heading = "Decoding" if bandwidth is None else f"Decoding, where a copy reads and writes {bandwidth:.0f} GB/s"
    _show_pairs(console, heading, ["us", "GB/s"], outcomes, cells)


def show_backward(
    console: Console, outcomes: dict[str, backward.BackwardComparison], means: dict[str, backward.SeriesMean]
) -> None:
    def cells(side: backward.Side) -> list[str]:
        figures = f"{side.seconds * 1e3:.3f}", _tflops(side.tflops), percent(max(side.errors.values()))
        return [side.contender, side.backend or "", *figures]

    for with_forward, heading in (False, "Backward"), (True, "Forward plus backward"):
        if alike := {name: outcome for name, outcome in outcomes.items() if outcome.with_forward == with_forward}:
            _show_pairs(console, heading, ["ms", "TFLOP/s"], alike, cells)
    if means:
        console.print(f"\nBackward, geometric means against {backward_rows.BASELINE.contender}", style="bold")
        rows = [(name, f"{mean.speedup:.2f}x", f"{mean.target:.2f}x") for name, mean in means.items()]
        console.print(table(["cases"], ["speed", "target"], rows))


def show_backward_memory(console: Console, memory: backward.Memory) -> None:
    rows = [
        (name, peak.backend or "", f"{peak.tokens:,}", f"{peak.bytes / 2**20:.1f}", f"{peak.memory:.2f} q")
        for name, peaks in memory.results.items()
        for peak in peaks
    ]
    console.print("\nPeak extra memory of a backward", style="bold")
    if rows:
        console.print(table(["case", "ran"], ["tokens", "MiB", "memory"], rows))
    _show_faults(console, memory.faults)


def _show_pairs(
    console: Console,
    heading: str,
    units: list[str],
    outcomes: Mapping[str, CaseComparison | decode.DecodeComparison | backward.BackwardComparison],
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


def show_sweep(console: Console, summary: sweep.Sweep) -> None:
    def show(heading: str, labels: list[str], figures: list[str], rows: list[list[str]]) -> None:
        console.print(f"\n{heading}{'' if rows else ': none'}", style="bold")
        if rows:
            console.print(table(labels, figures, rows))

    def speeds(label: str, names: Iterable[str]) -> list[str]:
        return [f"{points[label].results[name].speedup:.2f}x" for name in names]

    def chosen(label: str) -> str:
        return str(points[label].results["sage"].precision)

    points = summary.points
    baselines = ", ".join(sorted({point.baseline for point in points.values() if point.baseline}))
    if summary.head_sizes:
        rows = [
            [str(dim), str(size.points), f"{size.lowest:.2f}x", f"{size.geometric_mean:.2f}x"]
            for dim, size in summary.head_sizes.items()
        ]
        show(f"Speed of sage, against {baselines}", ["head size"], ["points", "lowest", "geometric mean"], rows)
        rows = [[label, chosen(label), *speeds(label, ["sage"])] for label in summary.slow]
        show(f"Points under {sweep.SLOW:.2f}x", ["shape", "chosen"], ["speed"], rows)
        rows = [[at, chosen(at), best, *speeds(at, sweep.PINNED.values())] for at, best in summary.missed.items()]
        show("Points where auto missed", ["shape", "chosen", "intended"], list(sweep.PINNED), rows)
    errors: dict[str, dict[str, float]] = {}
    for label, point in points.items():
        for name, result in point.results.items():
            errors.setdefault(name, {})[label] = result.error
    rows = [[name, max(each, key=each.__getitem__), percent(max(each.values()))] for name, each in errors.items()]
    show("Worst errors", ["contender", "shape"], ["error"], rows)
    _show_faults(console, {f"{name} on {at}": fault for at in points for name, fault in points[at].faults.items()})


def show_overhead(console: Console, costs: overhead.Overhead) -> None:
    console.print(f"\nHost time of a tiny eager call ({overhead.TINY})", style="bold")
    host = costs.host_seconds
    rows = [(name, f"{time * 1e6:.1f}", f"{time / host['sdpa']:.2f}x") for name, time in host.items()]
    console.print(table(["contender"], ["microseconds", "of sdpa's"], rows))
    console.print("\nImport and first call of sage, in a new process", style="bold")
    for state, time in costs.first_call_seconds.items():
        console.print(indented(f"{state.replace('_', ' kernel ')}: {time:.2f} s"))
    _show_faults(console, costs.faults)


def _tflops(tflops: float) -> str:
    return f"{tflops:.{0 if tflops >= 100 else 3}f}"


def _show_faults(console: Console, faults: dict[str, str]) -> None:
    for name, fault in faults.items():
        console.print(indented(f"{name}: {fault}"), style="yellow")
