"""Whether strided tensors share a byte. Exact, since the slices of a fused buffer interleave without overlapping."""

import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor

Term = tuple[int, int, int]  # (step, low, high): step times any integer from low to high


class Footprint(NamedTuple):
    """The memory of a tensor."""

    space: int  # addresses can be compared only within one space
    address: int  # of the first element, in bytes
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def named_tensors(arguments: Mapping[str, Any]) -> Iterator[tuple[str, Tensor]]:
    """The tensors among the arguments. Those of a list are named as "k[0]" is, unless the list has only one."""
    for name, value in arguments.items():
        if isinstance(value, Tensor):
            yield name, value
        elif isinstance(value, list | tuple):
            yield from named_tensors({f"{name}[{at}]" if len(value) > 1 else name: x for at, x in enumerate(value)})


def check_overlap(out: Footprint, inputs: Mapping[str, Footprint]) -> bool:
    """Raise if `out` overlaps itself or any input but q. Say whether it overlaps q other than row for row."""
    if 0 in out.shape:
        return False
    check_distinct("out", out)
    for name, other in inputs.items():
        if name != "q" and overlap(out, other):
            raise ValueError(f"out overlaps {name}; it may share memory with q only")
    return "q" in inputs and out != inputs["q"] and overlap(out, inputs["q"])


def check_distinct(name: str, written: Footprint) -> None:
    if 0 not in written.shape and _overlaps_itself(written.shape, written.strides):
        raise ValueError(
            f"{name} has shape {tuple(written.shape)} and strides {written.strides}, so it overlaps itself; "
            "each element must have memory of its own"
        )


@functools.lru_cache(maxsize=1024)
def check_caches(k_cache: Footprint, v_cache: Footprint) -> None:
    """Raise unless new tokens can be stored in both. A model has a pair a layer, which it passes again and again."""
    check_distinct("k_cache", k_cache)
    check_distinct("v_cache", v_cache)
    if overlap(k_cache, v_cache):
        raise ValueError(
            "v_cache overlaps k_cache, so storing v would change the keys; they may share memory only in a call "
            "without k and v"
        )


def overlap(a: Footprint, b: Footprint) -> bool:
    if a.space != b.space or 0 in a.shape or 0 in b.shape:
        return False
    distance = b.address - a.address
    if not -_extent(*b[2:]) < distance < _extent(*a[2:]):
        return False
    terms = [(step, 0, last) for step, last in _steps(*a[2:])] + [(step, -last, 0) for step, last in _steps(*b[2:])]
    return _can_sum_to(distance, terms)


def _steps(itemsize: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> list[tuple[int, int]]:
    """(step in bytes, last index) for each dimension, and for the bytes of one element."""
    return [(1, itemsize - 1), *((stride * itemsize, size - 1) for size, stride in zip(shape, strides, strict=True))]


@functools.lru_cache(maxsize=1024)
def _extent(itemsize: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    return 1 + sum(step * last for step, last in _steps(itemsize, shape, strides))


@functools.lru_cache(maxsize=1024)
def _overlaps_itself(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    # Two indices that meet differ first in some dimension, by a positive amount if taken in the right order.
    terms = [(stride, 1 - size, size - 1) for size, stride in zip(shape, strides, strict=True) if size > 1]
    return any(_can_sum_to(0, [(step, 1, high), *terms[at + 1 :]]) for at, (step, _, high) in enumerate(terms))


def _can_sum_to(target: int, terms: Iterable[Term]) -> bool:
    merged: dict[int, tuple[int, int]] = {}
    for step, low, high in terms:
        if step and (low or high):
            lows, highs = merged.get(step, (0, 0))
            merged[step] = lows + low, highs + high
    return _search(target, sorted(((step, *bounds) for step, bounds in merged.items()), reverse=True))


def _search(target: int, terms: list[Term]) -> bool:
    """Largest step first, trying only the multiples that the rest can make up for: in real views, two or three."""
    if not terms:
        return target == 0
    if target % math.gcd(*(term[0] for term in terms)):
        return False
    (step, low, high), rest = terms[0], terms[1:]
    least, most = sum(term[0] * term[1] for term in rest), sum(term[0] * term[2] for term in rest)
    multiples = range(max(low, -((most - target) // step)), min(high, (target - least) // step) + 1)
    return any(_search(target - step * multiple, rest) for multiple in multiples)
