"""`bench --sweep`: short timings over the ranges of shapes, to find where `sage` is slow or chooses badly."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from statistics import geometric_mean

import torch

from .measure import Comparison
from .shapes import Shape, parse

CONTENDERS = ["sdpa", "flash", "sage_int8", "sage_int8_fp8", "sage"]
ROUNDS, SECONDS = 3, 0.009
SLOW = 0.90  # of the baseline's speed
MARGIN = 1.05  # by which a less accurate precision has to win
PINNED = {"exact": "flash", "int8": "sage_int8", "int8_fp8": "sage_int8_fp8"}  # most accurate first

_HEAD_DIMS = (64, 96, 128, 256)
# Of self-attention, by length. The longest have few, so that no call takes more than some tens of milliseconds.
_HEADS = {
    256: (1, 64),
    577: (12,),
    1024: (4, 48),
    1537: (24,),
    2048: (8, 64),
    3001: (2, 32),
    4096: (1, 16, 64),
    6007: (4, 40),
    8192: (2, 32),
    12289: (16,),
    16384: (1, 12),
    24001: (8,),
    32760: (4,),
    65537: (2,),
    131072: (1,),
}
_GROUPED = ("1,32/8,1024,{},causal", "1,16/1,2048,{}", "1,32/8,4096,{},causal", "1,32/4,8192,{},causal")
_BATCHED = ("32,8,256,{}", "16,16,512,{},causal", "8,16,1025,{}", "4,16,2048,{},causal")
_FEW_QUERIES = ("1,32,16x8192,{}", "1,16,128x32768,{}", "1,32,1024x16384,{}")
_FEW_KEYS = ("1,24,16384x77,{}", "1,32,16384x512,{}", "1,16,32768x2048,{}")
_CPU_FLOPS = 1e8  # the most that a point may take there


@dataclass(frozen=True)
class HeadSize:
    """Of `sage`, over the points where it ran."""

    points: int
    lowest: float
    geometric_mean: float


@dataclass(frozen=True)
class Sweep:
    points: dict[str, Comparison]
    head_sizes: dict[int, HeadSize]
    slow: list[str]  # the points where `sage` is under SLOW, slowest first
    missed: dict[str, str]  # the points where "auto" took another precision than these timings call for, and that one


def shapes(device: torch.device) -> list[Shape]:
    squares = [Shape(1, heads, heads, n, n, dim) for dim in _HEAD_DIMS for n in _HEADS for heads in _HEADS[n]]
    points = [replace(shape, is_causal=is_causal) for shape in squares for is_causal in (False, True)]
    points += [parse(text.format(dim)) for dim in _HEAD_DIMS for text in _GROUPED + _BATCHED + _FEW_QUERIES + _FEW_KEYS]
    return [shape for shape in points if device.type == "cuda" or shape.flops <= _CPU_FLOPS]


def summarize(points: dict[str, Comparison]) -> Sweep:
    sage = {label: point.results["sage"] for label, point in points.items() if "sage" in point.results}
    speeds: dict[int, list[float]] = {}
    missed = {}
    for label, result in sage.items():
        speeds.setdefault(points[label].shape.head_dim, []).append(result.speedup)
        times = {name: each.seconds for name, each in points[label].results.items()}
        if times.keys() >= set(PINNED.values()) and (intended := _intended(times)) != result.precision:
            missed[label] = intended
    head_sizes = {dim: HeadSize(len(each), min(each), geometric_mean(each)) for dim, each in speeds.items()}
    slow = sorted((label for label in sage if sage[label].speedup < SLOW), key=lambda label: sage[label].speedup)
    return Sweep(points, head_sizes, slow, missed)


def _intended(times: Mapping[str, float]) -> str:
    best = "exact"
    for precision, name in PINNED.items():
        if times[name] * MARGIN <= times[PINNED[best]]:
            best = precision
    return best
