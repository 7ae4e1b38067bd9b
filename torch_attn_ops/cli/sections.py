"""The sections of `bench`. Each measures what it is given, shows that, and adds it to the report."""

from dataclasses import asdict
from typing import Any

import torch
from rich.console import Console

from . import backward, backward_rows, cases, decode, decode_rows, overhead, sweep, tables
from .console import progress_bar, stderr
from .measure import Comparison, compare, compare_case, mean_speedups
from .shapes import Shape


class Sections:
    """`how` is the dtype, backend, rounds and seconds that every measurement takes."""

    def __init__(self, console: Console, device: torch.device, **how: Any) -> None:
        self._console, self._device, self._how = console, device, how
        self.report: dict[str, Any] = {}
        self.ran: list[bool] = []  # for each shape, case and point so far, whether it has a result

    def shapes(self, chosen: dict[str, Shape], contenders: list[str]) -> dict[str, Comparison]:
        found = {}
        for number, (label, shape) in enumerate(chosen.items(), 1):
            with progress_bar(f"{label} ({number} of {len(chosen)})", self._turns(len(contenders))) as advance:
                found[label] = compare(shape, contenders, self._device, advance=advance, **self._how)
            tables.show_comparison(self._console, label, found[label])
        if mean := mean_speedups(found.values()):
            tables.show_mean(self._console, mean, len(found))
        self.report["shapes"] = {label: asdict(comparison) for label, comparison in found.items()}
        self.report["geometric_mean"] = mean and asdict(mean)
        self.ran += [bool(comparison.results) for comparison in found.values()]
        return found

    def cases(self, names: list[str]) -> None:
        found = {}
        for number, name in enumerate(names, 1):
            with progress_bar(f"{name} ({number} of {len(names)})", self._turns(2)) as advance:
                found[name] = compare_case(cases.CASES[name], self._device, advance=advance, **self._how)
        if found:
            tables.show_cases(self._console, found)
        self._add_pairs("cases", found)

    def decoding(self, names: list[str]) -> None:
        found, timing = {}, {name: self._how[name] for name in ("rounds", "seconds")}
        bandwidth = decode.copy_bandwidth(self._device, **timing) if names else None
        for number, name in enumerate(names, 1):
            with progress_bar(f"{name} ({number} of {len(names)})", self._turns(2)) as advance:
                found[name] = decode.compare_row(decode_rows.ROWS[name], self._device, advance=advance, **self._how)
        if found:
            tables.show_decoding(self._console, found, bandwidth)
        self._add_pairs("decode", found)
        self.report["copy_gb_per_second"] = bandwidth

    def backward(self, names: list[str]) -> None:
        rows = {name: backward_rows.ROWS[name] for name in names if name != backward_rows.MEMORY}
        found: dict[str, backward.BackwardComparison] = {}
        for race in backward.races(rows):
            with progress_bar(", ".join(race), self._turns(len(race) + 1)) as advance:
                found |= backward.compare_rows(race, self._device, advance=advance, **self._how)
        found = {name: found[name] for name in rows}
        means = backward.series_means(found)
        tables.show_backward(self._console, found, means)
        self._add_pairs("backward", found)
        self.report["backward_means"] = {name: asdict(mean) for name, mean in means.items()}
        self.report["backward_memory"] = None
        if backward_rows.MEMORY in names:
            memory = backward.measure_memory(self._device, self._how["dtype"], self._how["backend"])
            tables.show_backward_memory(self._console, memory)
            self.report["backward_memory"] = asdict(memory)
            self.ran.append(bool(memory.results))

    def sweep(self, contenders: list[str], **timing: Any) -> None:
        """It has rounds and seconds of its own."""
        chosen, points = sweep.shapes(self._device), {}
        with progress_bar(f"{len(chosen)} points", len(chosen)) as advance:
            for shape in chosen:
                points[str(shape)] = compare(shape, contenders, self._device, **self._how | timing)
                advance()
        summary = sweep.summarize(points)
        tables.show_sweep(self._console, summary)
        self.report["sweep"] = timing | asdict(summary)
        self.ran += [bool(point.results) for point in points.values()]

    def overhead(self, contenders: list[str]) -> None:
        with stderr.status("Timing the overhead", refresh_per_second=1):
            costs = overhead.measure(contenders, self._device, self._how["dtype"], self._how["backend"])
        tables.show_overhead(self._console, costs)
        self.report["overhead"] = asdict(costs)

    def _turns(self, sides: int) -> int:
        return int(sides * self._how["rounds"])

    def _add_pairs(self, key: str, found: dict[str, Any]) -> None:
        self.report[key] = {name: asdict(outcome) for name, outcome in found.items()}
        self.ran += ["case" in outcome.results for outcome in found.values()]
