"""Turns the arguments of a call on a KV cache into its checked description."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .arguments import Arguments, hashable
from .cache import CacheCall, CacheTensors
from .checks import (
    DESCALES,
    FLOATS,
    INTEGERS,
    Shapes,
    Sizes,
    Spec,
    check_device,
    check_divides,
    check_dtype,
    check_shapes,
    check_sizes,
    check_together,
    check_values,
    count_sequences,
    read_sizes,
    read_window,
    term_shapes,
)
from .rotary_arguments import read_tables
from .symbols import surely


class CacheArguments(NamedTuple):
    """What the inner ops take after their own. As with `Arguments`, a new one goes at the end, with a default."""

    is_causal: bool = False
    scale: float | None = None
    tensor_layout: str = "HND"
    backend: str = "auto"
    num_splits: int = 0
    k: Tensor | None = None
    v: Tensor | None = None
    page_table: Tensor | None = None
    rotary_cos: Tensor | None = None
    rotary_sin: Tensor | None = None
    rotary_interleaved: bool = True
    rotary_seqlens: Tensor | None = None
    cache_batch_idx: Tensor | None = None
    cache_leftpad: Tensor | None = None
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k_new: Tensor | None = None
    window_size: Sequence[int] | None = None
    softcap: float = 0.0
    alibi_slopes: Tensor | None = None
    sinks: Tensor | None = None
    qv: Tensor | None = None
    q_descale: Tensor | None = None
    k_descale: Tensor | None = None
    v_descale: Tensor | None = None


_FP8 = torch.float8_e4m3fn
_BESIDE_FP8 = (torch.float16, torch.bfloat16, _FP8)
_INPUTS, _TENSOR_OPTIONS = CacheTensors._fields[:4], frozenset(CacheTensors._fields[4:])
_BY_SEQUENCE = ("cache_seqlens", "cache_batch_idx", "cache_leftpad", "rotary_seqlens")
_DTYPES = {
    **dict.fromkeys((*_BY_SEQUENCE, "page_table", "cu_seqlens_q", "cu_seqlens_k_new"), INTEGERS),
    **dict.fromkeys(("alibi_slopes", "sinks"), FLOATS),
    **dict.fromkeys(DESCALES, (torch.float32,)),
}


def by_name(values: Sequence[Any]) -> dict[str, Any]:
    """Those of the leading `CacheArguments` that are not None."""
    return {name: value for name, value in zip(CacheArguments._fields, values, strict=False) if value is not None}


def describe_cache(
    inputs: Sequence[Any], options: Mapping[str, Any], traced: bool = False
) -> tuple[CacheCall, CacheTensors]:
    """Check a call. Equal calls share one CacheCall, unless they are traced.

    Args:
        inputs: q, k_cache, v_cache and cache_seqlens. A cache that this step does not touch is given as its `Spec`.
        options: any of the `CacheArguments`.
    """
    call = (_build if traced else _cached)(tuple(options), *map(hashable, inputs), *map(hashable, options.values()))
    given = {name: options[name] for name in _TENSOR_OPTIONS & call.options}
    if "rotary_cos" in given:
        given.setdefault("rotary_seqlens", inputs[3])
    return call, CacheTensors(*inputs, **given)


def _build(names: tuple[str, ...], *values: Any) -> CacheCall:
    given: dict[str, Any] = CacheArguments._field_defaults | dict(zip(_INPUTS + names, values, strict=True))
    check_values(Arguments._field_defaults | given)
    if given["num_splits"] < 0:
        raise ValueError(f"num_splits is {given['num_splits']}; it must be at least 1, or 0 to let the op choose")
    specs = {name: given[name] for name in CacheTensors._fields if given[name] is not None}
    check_together(specs, "k", "v")
    if "cu_seqlens_k_new" in specs and "k" not in specs:
        raise ValueError("cu_seqlens_k_new is given; it must be None without new keys (k and v)")
    if "rotary_cos" not in specs:
        specs.pop("rotary_seqlens", None)
    _check_types(specs)

    cache_layout = given["tensor_layout"]
    layout, new_layout = ("packed" if name in specs else cache_layout for name in ("cu_seqlens_q", "cu_seqlens_k_new"))
    queries = read_sizes("q", specs["q"], layout, "cu_seqlens_q")
    batch = count_sequences("cu_seqlens_q", specs["cu_seqlens_q"]) if layout == "packed" else queries.batch
    keys, cached = _read_caches(specs, cache_layout, queries)
    _check_shapes(specs, batch, queries, keys, cached.dim)
    rows, capacity = _read_rows(specs, batch, keys)
    new_len = _read_new(specs, new_layout, batch, keys, cached) if "k" in specs else 0
    positions, rotary_dim = read_tables(specs, "rotary_cos", "rotary_sin", queries.dim)

    window, options = read_window(given)
    options |= specs.keys() - set(_INPUTS) | ({"softcap"} if given["softcap"] else set())
    if surely(rotary_dim == 0):
        options -= {"rotary_cos", "rotary_sin", "rotary_seqlens"}
    return CacheCall(
        device=specs["q"][2],
        dtype=specs["q"][1],
        layout=layout,
        batch=batch,
        heads=queries.heads,
        kv_heads=keys.heads,
        q_len=queries.tokens,
        k_len=capacity,
        head_dim=queries.dim,
        value_dim=cached.dim,
        scale=given["scale"],
        is_causal=given["is_causal"],
        align="bottom_right",
        window=window,
        softcap=given["softcap"],
        dropout_p=0.0,
        deterministic=False,
        options=frozenset(options),
        precision="exact",
        backend=given["backend"],
        cache_dtype=specs["k_cache"][1],
        cache_layout=cache_layout,
        pages=keys.batch,
        page_size=keys.tokens,
        rows=rows,
        aligned_caches=True,  # until dispatch has seen their strides
        new_dtype=specs.get("k", specs["k_cache"])[1],
        new_layout=new_layout,
        new_len=new_len,
        rotary_dim=rotary_dim,
        rotary_positions=positions,
        rotary_interleaved=given["rotary_interleaved"] and "rotary_cos" in options,
        num_splits=given["num_splits"],
    )


_cached = functools.lru_cache(maxsize=1024)(_build)


def _check_types(specs: Mapping[str, Spec]) -> None:
    for name, spec in specs.items():
        check_device(name, spec, specs["q"][2])
    check_dtype("k_cache", specs["k_cache"], (*FLOATS, _FP8))
    is_fp8 = specs["k_cache"][1] == _FP8
    like = {"v_cache": "k_cache", "v": "k", "qv": "q"} | ({} if is_fp8 else {"q": "k_cache", "k": "k_cache"})
    for name, spec in specs.items():
        if name in like and spec[1] != (dtype := specs[like[name]][1]):
            raise TypeError(f"{name} has dtype {spec[1]}; it must have {like[name]}'s dtype, {dtype}")
        if is_fp8 and name in ("q", "k") and spec[1] not in _BESIDE_FP8:
            allowed = ", ".join(map(str, _BESIDE_FP8))
            raise TypeError(f"{name} has dtype {spec[1]}; with FP8 caches it must be one of {allowed}")
        if name in DESCALES and not is_fp8:
            raise ValueError(
                f"{name} is given with {specs['k_cache'][1]} caches; it must be None unless they are {_FP8}"
            )
        if name in _DTYPES:
            check_dtype(name, spec, _DTYPES[name])


def _read_caches(specs: Mapping[str, Spec], layout: str, queries: Sizes) -> tuple[Sizes, Sizes]:
    keys, values = (read_sizes(name, specs[name], layout) for name in ("k_cache", "v_cache"))
    check_sizes("k_cache", specs["k_cache"], layout, "q", dim=queries.dim)
    check_sizes("v_cache", specs["v_cache"], layout, "k_cache", batch=keys.batch, heads=keys.heads, tokens=keys.tokens)
    check_divides("k_cache", specs["k_cache"], layout, keys.heads, queries.heads)
    return keys, values


def _check_shapes(specs: Mapping[str, Spec], batch: int, queries: Sizes, keys: Sizes, value_dim: int) -> None:
    counted = "(sequences in cu_seqlens_q,)" if "cu_seqlens_q" in specs else "(q's batch,)"
    allowed: dict[str, Shapes] = {
        **{name: {counted: (batch,)} for name in _BY_SEQUENCE},
        "cu_seqlens_k_new": {"(batch + 1,)": (batch + 1,)},
        "qv": {"q's with v_cache's last size": (*specs["q"][0][:-1], value_dim)},
        **{name: {"(batch, k_cache's heads)": (batch, keys.heads)} for name in DESCALES},
        **term_shapes(batch, queries.heads),
    }
    check_shapes(specs, allowed)


def _read_rows(specs: Mapping[str, Spec], batch: int, keys: Sizes) -> tuple[int, int]:
    """How many rows there are to give to sequences, and the capacity of each."""
    name = "page_table" if "page_table" in specs else "k_cache"
    shape = tuple(specs[name][0])
    if name == "page_table" and len(shape) != 2:
        raise ValueError(f"page_table has shape {shape}; it must be (batch, pages a sequence)")
    if "cache_batch_idx" not in specs and surely(shape[0] < batch):
        raise ValueError(
            f"{name} has shape {shape}; without cache_batch_idx it must have a row for each of the {batch} sequences"
        )
    return shape[0], keys.tokens * (shape[1] if name == "page_table" else 1)


def _read_new(specs: Mapping[str, Spec], layout: str, batch: int, keys: Sizes, values: Sizes) -> int:
    """The number of new tokens."""
    new, _ = (read_sizes(name, specs[name], layout, "cu_seqlens_k_new") for name in "kv")
    for name, cache in ("k", keys), ("v", values):
        check_sizes(name, specs[name], layout, f"{name}_cache", heads=cache.heads, dim=cache.dim)
        if layout != "packed":
            check_sizes(name, specs[name], layout, "cache_seqlens", batch=batch)
    check_sizes("v", specs["v"], layout, "k", tokens=new.tokens)
    return new.tokens
