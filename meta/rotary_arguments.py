"""Turns the arguments of `rotary` into its checked description."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from .arguments import hashable
from .checks import (
    FLOATS,
    INTEGERS,
    Spec,
    check_any_float,
    check_choice,
    check_device,
    check_dtype,
    check_shape,
    check_together,
    count_sequences,
    read_sizes,
)
from .rotary import Rotary, RotaryTensors
from .symbols import surely


class RotaryArguments(NamedTuple):
    """What the inner op takes after x, cos and sin. As with `Arguments`, a new one goes at the end, with a default."""

    offsets: Tensor | None = None
    cu_seqlens: Tensor | None = None
    interleaved: bool = False
    tensor_layout: str = "HND"
    backend: str = "auto"
    inverse: bool = False


def describe_rotary(
    x: Tensor, cos: Tensor, sin: Tensor, arguments: RotaryArguments, traced: bool = False
) -> tuple[Rotary, RotaryTensors]:
    """Check a call. Equal calls share one Rotary, unless they are traced."""
    rotary = (_build if traced else _cached)(*map(hashable, (x, cos, sin, *arguments)))
    return rotary, RotaryTensors(x, cos, sin, arguments.offsets, arguments.cu_seqlens)


def _build(x: Spec, cos: Spec, sin: Spec, *values: Any) -> Rotary:
    arguments = RotaryArguments(*values)
    check_choice("tensor_layout", arguments.tensor_layout)
    check_choice("backend", arguments.backend)
    given = {"cos": cos, "sin": sin, **arguments._asdict()}
    specs = {name: given[name] for name in RotaryTensors._fields[1:] if given[name] is not None}
    check_dtype("x", x, FLOATS)
    for name, spec in specs.items():
        if name in ("offsets", "cu_seqlens"):
            check_dtype(name, spec, INTEGERS)
        check_device(name, spec, x[2], "x")
    layout = "packed" if "cu_seqlens" in specs else arguments.tensor_layout
    sizes = read_sizes("x", x, layout, "cu_seqlens")
    batch = count_sequences("cu_seqlens", specs["cu_seqlens"]) if layout == "packed" else sizes.batch
    if "offsets" in specs:
        check_shape("offsets", specs["offsets"], {"(batch,)": (batch,), "one for all": (1,), "a scalar": ()})
    positions, rotary_dim = read_tables(specs, "cos", "sin", sizes.dim)
    return Rotary(
        device=x[2],
        dtype=x[1],
        layout=layout,
        batch=batch,
        heads=sizes.heads,
        tokens=sizes.tokens,
        dim=sizes.dim,
        rotary_dim=rotary_dim,
        positions=positions,
        interleaved=arguments.interleaved,
        inverse=arguments.inverse,
        backend=arguments.backend,
    )


_cached = functools.lru_cache(maxsize=1024)(_build)


def read_tables(specs: Mapping[str, Spec], cos: str, sin: str, dim: int) -> tuple[int, int]:
    """How many positions the tables of these names have, and how many channels they turn; zeros without them."""
    check_together(specs, cos, sin)
    if cos not in specs:
        return 0, 0
    for name in cos, sin:
        check_any_float(name, specs[name])
    shape = tuple(specs[cos][0])
    if len(shape) != 2 or surely(2 * shape[1] > dim):
        raise ValueError(f"{cos} has shape {shape}; it must be (positions, pairs), with at most {dim // 2} pairs")
    check_shape(sin, specs[sin], {f"that of {cos}": shape})
    return shape[0], 2 * shape[1]
