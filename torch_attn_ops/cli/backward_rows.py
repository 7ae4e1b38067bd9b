"""The backward passes that `bench --backward` times beside cuDNN's, and those whose memory it measures."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from .shapes import Shape, parse


@dataclass(frozen=True)
class Variant:
    contender: str
    deterministic: bool = False
    backend: str | None = None  # by default the one that the command names


@dataclass(frozen=True)
class Row:
    """The variant on the shape, against BASELINE."""

    variant: Variant
    shape: Shape
    target: float | None = None  # the speed that it should reach on an H100
    with_forward: bool = False


class Series(NamedTuple):
    """Rows that are judged by the geometric mean of their speeds."""

    rows: list[str]
    target: float


BASELINE = Variant("sdpa_cudnn")
VARIANTS = {
    "flash": Variant("flash"),
    "deterministic": Variant("flash", deterministic=True),
    "triton": Variant("flash", backend="triton"),
    "fp8": Variant("fp8"),
    "sage": Variant("sage"),
}
_SHAPES = {
    "train8k": parse("2,32/8,8192,128,causal"),
    "dit16k": parse("1,16,16384,128"),
    "gpt2k": parse("8,16,2048,64,causal"),
}

ROWS = {
    **{name: Row(VARIANTS["flash"], shape, 0.95) for name, shape in _SHAPES.items()},
    **{f"{name}_det": Row(VARIANTS["deterministic"], shape) for name, shape in _SHAPES.items()},
    **{f"{name}_triton": Row(VARIANTS["triton"], shape) for name, shape in _SHAPES.items()},
    "fp8": Row(VARIANTS["fp8"], _SHAPES["dit16k"], 1.1, with_forward=True),
    "sage": Row(VARIANTS["sage"], _SHAPES["dit16k"], with_forward=True),
    "d256": Row(VARIANTS["flash"], parse("1,16,8192,256")),
}
SERIES = {
    variant: Series([name + suffix for name in _SHAPES], target)
    for variant, suffix, target in (("flash", "", 1.22), ("deterministic", "_det", 0.9), ("triton", "_triton", 0.6))
}

MEMORY = "memory"
MEMORY_SHAPES = [replace(_SHAPES["dit16k"], heads=4, kv_heads=4, q_len=n, k_len=n) for n in (16 << 10, 160 << 10)]

NAMES = [*ROWS, MEMORY]
GROUPS = {name: series.rows for name, series in SERIES.items()} | {
    "all": NAMES,
    "targets": [*(name for series in SERIES.values() for name in series.rows), "fp8", MEMORY],
}
