"""Turns the arguments of quantize_q, quantize_k and quantize_v into their checked description."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .arguments import spec_of
from .checks import (
    FLOATS,
    FP32,
    INTEGERS,
    Sizes,
    Spec,
    check_any_float,
    check_choice,
    check_device,
    check_dtype,
    check_shape,
    check_together,
    read_sizes,
)
from .staging import Staging
from .symbols import surely


class StagingArguments(NamedTuple):
    """What the inner op takes after x and its role. As with `Arguments`, a new one goes at the end, with a default."""

    tensor_layout: str = "HND"
    backend: str = "auto"
    norm_eps: float | None = None
    norm_weight: Tensor | None = None
    cos: Tensor | None = None
    sin: Tensor | None = None
    interleaved: bool = False
    mean: Tensor | None = None
    attn_mask: Tensor | None = None
    seqused_k: Tensor | None = None


_TENSORS = ("norm_weight", "cos", "sin", "mean", "attn_mask", "seqused_k")
_DTYPES = {"attn_mask": (torch.bool, *FLOATS), "seqused_k": INTEGERS}  # the others may have any float dtype


def describe_staging(x: Tensor, role: str, arguments: StagingArguments, traced: bool = False) -> Staging:
    """Check a staging. Equal ones share one Staging, unless they are traced."""
    mask = arguments.attn_mask
    specs: dict[str, Any] = {name: spec_of(t) for name in _TENSORS if (t := getattr(arguments, name)) is not None}
    if mask is not None and mask.ndim > 1 and surely(mask.stride(-2) == 0):
        specs["attn_mask"] = (*mask.shape[:-2], 1, mask.shape[-1]), mask.dtype, mask.device
    return (_build if traced else _cached)(spec_of(x), role, arguments._replace(**specs))


def _build(x: Spec, role: str, arguments: StagingArguments) -> Staging:
    check_choice("tensor_layout", arguments.tensor_layout)
    check_choice("backend", arguments.backend)
    check_dtype(role, x, FLOATS)
    sizes = read_sizes(role, x, arguments.tensor_layout)
    specs = {name: spec for name in _TENSORS if (spec := getattr(arguments, name)) is not None}
    for name, spec in specs.items():
        if name in _DTYPES:
            check_dtype(name, spec, _DTYPES[name])
        else:
            check_any_float(name, spec)
        check_device(name, spec, x[2], role)
    _check_norm(arguments.norm_eps, specs, sizes)
    _check_counting(specs, sizes)
    return Staging(
        role=role,
        device=x[2],
        dtype=x[1],
        batch=sizes.batch,
        heads=sizes.heads,
        tokens=sizes.tokens,
        dim=sizes.dim,
        norm_eps=arguments.norm_eps,
        rotary_dim=_rotary_dim(specs, sizes),
        interleaved=arguments.interleaved,
        backend=arguments.backend,
    )


_cached = functools.lru_cache(maxsize=1024)(_build)


def _check_norm(eps: float | None, specs: Mapping[str, Spec], sizes: Sizes) -> None:
    if eps is not None and not 0 <= eps <= FP32.max:
        raise ValueError(f"norm_eps is {eps}; it must be at least 0 and finite in fp32, or None for no norm")
    if "norm_weight" in specs:
        if eps is None:
            raise ValueError("norm_eps is None; it must be given together with norm_weight")
        shapes = {"(dim,)": (sizes.dim,), "(heads, dim)": (sizes.heads, sizes.dim)}
        check_shape("norm_weight", specs["norm_weight"], shapes)


def _rotary_dim(specs: Mapping[str, Spec], sizes: Sizes) -> int:
    check_together(specs, "cos", "sin")
    if "cos" not in specs:
        return 0
    shape = tuple(specs["cos"][0])
    if not shape or surely(2 * shape[-1] > sizes.dim):
        raise ValueError(
            f"cos has shape {shape}; its last size counts pairs of channels, and must be at most {sizes.dim // 2}"
        )
    rows = sizes.tokens, shape[-1]
    check_shape("cos", specs["cos"], {"(tokens, pairs)": rows, **_by_batch("tokens, pairs", sizes, rows)})
    check_shape("sin", specs["sin"], {"that of cos": shape})
    return 2 * shape[-1]


def _check_counting(specs: Mapping[str, Spec], sizes: Sizes) -> None:
    """Of what decides the means and ranges."""
    if "mean" in specs:
        check_shape("mean", specs["mean"], _by_batch("heads, dim", sizes, (sizes.heads, sizes.dim)))
    if "seqused_k" in specs:
        check_shape("seqused_k", specs["seqused_k"], {"(batch,)": (sizes.batch,)})
    if "attn_mask" in specs:
        shape = tuple(specs["attn_mask"][0])
        batch, heads, queries, keys = (1, 1, 1, 1, *shape)[-4:]
        heads = sizes.heads if _is_multiple(heads, sizes.heads) else heads
        pairs = (batch, sizes.batch), (heads, sizes.heads), (queries, 1), (keys, sizes.tokens)
        if len(shape) > 4 or any(surely(size != 1) and surely(size != full) for size, full in pairs):
            raise ValueError(
                f"attn_mask has shape {shape}; it must be a key mask, and broadcast to "
                f"(batch, heads or a multiple of them, 1, keys) = {sizes.batch, sizes.heads, 1, sizes.tokens}"
            )


def _by_batch(names: str, sizes: Sizes, rest: Sequence[int]) -> dict[str, tuple[int, ...]]:
    return {f"(batch, {names})": (sizes.batch, *rest), f"(1, {names})": (1, *rest)}


def _is_multiple(many: int, few: int) -> bool:
    return not (surely(few == 0) or surely(many == 0) or surely(many % few != 0))
