"""The per-layer report: its data, and how it prints."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from ..meta.call import PRECISIONS


class Shape(NamedTuple):
    """In any layout. The lengths of packed sequences are their totals."""

    batch: int
    heads: int
    kv_heads: int
    q_len: int
    k_len: int
    head_dim: int
    value_dim: int

    def __str__(self) -> str:
        pairs = (self.heads, self.kv_heads), (self.q_len, self.k_len), (self.head_dim, self.value_dim)
        return " x ".join([str(self.batch), *(str(a) if a == b else f"{a}/{b}" for a, b in pairs)])


@dataclass(frozen=True)
class Row:
    """One attention call. The dictionaries are by precision, and `seconds` has "sdpa" too where that ran."""

    module: str
    shape: Shape | None  # None if these ops cannot take the call
    ran: str  # the precision that the model got, or "sdpa"
    auto: str | None = None  # what precision="auto" chooses; None if the call has no choice of precision
    backends: dict[str, str] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)  # relative L1, against exact attention on the same inputs
    refusals: dict[str, str] = field(default_factory=dict)  # why a precision was not measured


@dataclass(frozen=True, repr=False)
class Report:
    """A row for each call, in their order. It prints with a line for each module and shape."""

    precisions: tuple[str, ...]
    rows: list[Row] = field(default_factory=list)

    def above(self, limit: float, precision: str) -> list[str]:
        """The modules with a call whose error at this precision, which may be "auto", is over the limit or NaN."""
        allowed = ("auto", *self.precisions)
        if precision not in allowed:
            raise ValueError(f"precision is {precision!r}; in this report it must be one of {allowed}")
        if not limit >= 0:
            raise ValueError(f"limit is {limit}; it must be at least 0, such as 0.02 for 2%")
        errors = [
            (row.module, row.errors.get(row.auto if precision == "auto" else precision, 0.0))
            for row in self.rows
            if row.auto is not None
        ]
        return list(dict.fromkeys(module for module, error in errors if not error <= limit))

    def __repr__(self) -> str:
        if not self.rows:
            return "No attention call was seen in the model's modules."
        timed = [name for name in ("sdpa", *PRECISIONS) if any(name in row.seconds for row in self.rows)]
        groups = defaultdict(list)
        for row in self.rows:
            groups[row.module, row.shape].append(row)
        lines = [["module", "B x H x S x D", "back end", "ran", "auto", "calls"]]
        lines[0] += [title for name in timed for title in [f"{name} ms", "error"][: _width(name)]]
        for (module, shape), rows in groups.items():
            backends = _distinct(backend for row in rows for backend in row.backends.values())
            ran, auto = _distinct(row.ran for row in rows), _distinct(row.auto for row in rows)
            lines.append([_shown(module), str(shape or "-"), backends, ran, auto, *_figures(rows, timed)])
        lines.append(["all", "", "", "", "", *_figures(self.rows, timed)])
        notes = [f"{name} was not measured: {why}" for row in self.rows for name, why in row.refusals.items()]
        return "\n".join([*_aligned(lines, words=5), *dict.fromkeys(notes)])


def _width(name: str) -> int:
    return 1 if name in ("sdpa", "exact") else 2


def _distinct(words: Iterable[str | None]) -> str:
    return "/".join(dict.fromkeys(filter(None, words))) or "-"


def _shown(module: str) -> str:
    return "(model)" if not module else module if module.isprintable() else ascii(module)


def _figures(rows: list[Row], timed: list[str]) -> list[str]:
    """The number of calls, and for each precision their total time and their worst error."""
    cells = [str(len(rows))]
    for name in timed:
        times = [row.seconds[name] for row in rows if name in row.seconds]
        errors = [row.errors[name] for row in rows if name in row.errors]
        worst = max(errors, key=lambda error: (math.isnan(error), error), default=None)
        time = f"{1000 * sum(times):.3f}" if len(times) == len(rows) else "-"
        cells += [time, "-" if worst is None else f"{worst:.2%}"][: _width(name)]
    return cells


def _aligned(lines: list[list[str]], words: int) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return [
        "  ".join(cell.ljust(widths[at]) if at < words else cell.rjust(widths[at]) for at, cell in enumerate(line))
        for line in lines
    ]
