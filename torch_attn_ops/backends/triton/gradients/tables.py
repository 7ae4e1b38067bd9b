"""What the ROWS role leaves for the others: tables with four numbers for each query, in the order of lse.

They lie side by side so that a tile's are one load. Triton would have every thread fetch a shorter vector for itself.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Tables(NamedTuple):
    softmax: Any
    rounding: Any  # in fp8
    totals: Any  # in fp8, what each row of dS should add up to
    deltas: Any  # where the caller wants them


class Softmax(NamedTuple):
    offset: tl.tensor  # what the shortcut adds to a row's exponents
    delta: tl.tensor
    lse: tl.tensor  # +inf in a row that has no gradient, which makes its P zero
    remainder: tl.tensor


class Rounding(NamedTuple):
    query_scale: tl.tensor
    removed: tl.tensor  # what taking out K's mean took from each score
    grad_scale: tl.tensor
    center: tl.tensor  # what taking out V's center took from dO @ V.T


@triton.jit
def _entries(table: tl.tensor, first: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    return table + first * 4 + (tl.arange(0, ROWS)[:, None] * 4 + tl.arange(0, 4)[None, :])


@triton.jit
def store_numbers(table: tl.tensor, first: tl.tensor, wanted: tl.tensor, numbers: "Softmax | Rounding") -> None:
    joined = tl.join(tl.join(numbers[0], numbers[2]), tl.join(numbers[1], numbers[3]))
    tl.store(_entries(table, first, wanted.shape[0]), joined.reshape(wanted.shape[0], 4), wanted[:, None])


@triton.jit
def _load(
    table: tl.tensor, first: tl.tensor, wanted: "tl.tensor | None", ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Unwanted rows get zeros."""
    entries = _entries(table, first, ROWS)
    joined = tl.load(entries) if wanted is None else tl.load(entries, wanted[:, None], other=0.0)
    even, odd = joined.reshape(ROWS, 2, 2).split()
    a, c = even.split()
    b, d = odd.split()
    return a, b, c, d


@triton.jit
def load_softmax(tables: Tables, first: tl.tensor, wanted: "tl.tensor | None", ROWS: tl.constexpr) -> Softmax:
    offset, delta, lse, remainder = _load(tables.softmax, first, wanted, ROWS)
    return Softmax(offset, delta, lse, remainder)


@triton.jit
def load_rounding(tables: Tables, first: tl.tensor, wanted: "tl.tensor | None", ROWS: tl.constexpr) -> Rounding:
    query_scale, removed, grad_scale, center = _load(tables.rounding, first, wanted, ROWS)
    return Rounding(query_scale, removed, grad_scale, center)
