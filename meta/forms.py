"""Quantized forms as users hold them, and the description of a call that attends over them.

A public form is a list: the fields of its tuple in quantized.py, then a tag. The tag has the source's dtype and the
shape (batch, heads, tokens, dim, FORMAT_VERSION, 0), so it says all that with no memory and no read from the device,
and stays true when every tensor of the form is sliced alike by batch or head. Whatever a later version changes, its tag
must end in (version, 0), so that any release can tell which version it was given.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .arguments import Arguments, build, separate, spec_of
from .call import Call, Staged, Tensors
from .checks import Spec, check_choice, check_given, differ
from .quantized import (
    FORMAT_VERSION,
    FORMS,
    Extent,
    QuantizedKeys,
    QuantizedQueries,
    QuantizedValues,
    empty_fields,
    stored_fields,
)
from .staging import Staging
from .symbols import surely

Specs = tuple[Spec, ...]

_ROLES = {(2, torch.int8): "q", (3, torch.int8): "k", (3, torch.float8_e4m3fn): "v"}  # by fields, and data's dtype


def empty_form(staging: Staging) -> list[Tensor]:
    extent = staging.extent
    tag = (staging.batch, staging.heads, staging.tokens, staging.dim, FORMAT_VERSION, 0), staging.dtype
    return empty_fields(extent, [*stored_fields(staging.role, extent, staging.dim), tag])


def describe_staged(
    q: Sequence[Tensor], k: Sequence[Tensor], v: Sequence[Tensor], values: tuple[Any, ...], traced: bool = False
) -> tuple[Call, Tensors]:
    """`describe`, where each input is a form or a list of one plain tensor. Those of batch 1 are left so."""
    check_given(q=q, k=k, v=v)
    options, values = separate(values)
    q_specs, k_specs, v_specs = (tuple(map(spec_of, x)) for x in (q, k, v))
    call = (_build if traced else _cached)(q_specs, k_specs, v_specs, values)
    staged = Staged(
        QuantizedQueries(*q[:-1]) if len(q) > 1 else None,
        QuantizedKeys(*k[:-1]),
        QuantizedValues(*v[:-1]) if len(v) > 1 else None,
    )
    return call, Tensors(q[0], k[0], v[0], *options)._replace(staged=staged)


def _build(q: Specs, k: Specs, v: Specs, values: tuple[Any, ...]) -> Call:
    arguments = Arguments(*values)._replace(precision="int8_fp8" if len(v) > 1 else "int8")
    check_choice("tensor_layout", arguments.tensor_layout)
    keys = _source("k", k, arguments.tensor_layout)
    queries = q[0] if len(q) == 1 else _source("q", q, arguments.tensor_layout)
    sources = [queries, keys, v[0] if len(v) == 1 else _source("v", v, arguments.tensor_layout)]
    if all(len(shape) == 4 for shape, _, _ in sources):
        sources = _with_one_batch(sources, q_is_plain=len(q) == 1)
    call = build(sources[0], sources[1], sources[2], arguments)
    return dataclasses.replace(call, staged="q" * (len(q) > 1) + "k" + "v" * (len(v) > 1))


_cached = functools.lru_cache(maxsize=1024)(_build)


def _with_one_batch(sources: list[Spec], q_is_plain: bool) -> list[Spec]:
    """A batch of 1 serves any other, but for a plain q's, which out may be written over."""
    batches = [shape[0] for shape, _, _ in sources]
    batch = batches[0] if q_is_plain else next((size for size in batches if not surely(size == 1)), 1)
    return [((batch, *x[0][1:]), x[1], x[2]) if surely(x[0][0] == 1) else x for x in sources]


def _check_tag(name: str, tag: Sequence[int]) -> None:
    is_tag = len(tag) >= 2 and not surely(tag[-1] != 0)
    if is_tag and surely(tag[-2] != FORMAT_VERSION):
        raise ValueError(
            f"{name} is a form of version {tag[-2]}; this release reads version {FORMAT_VERSION}, "
            "so quantize it again or use the release that made it"
        )
    if not is_tag or len(tag) != 6:
        allowed = "" if name == "k" else ", or a plain tensor"
        raise ValueError(f"{name} does not end in a tag; it must be the whole list that quantize_{name} gives{allowed}")


def _source(name: str, form: Specs, layout: str) -> Spec:
    """Check a form, and describe the tensor that it was made from."""
    _check_tag(name, form[-1][0] if len(form) > 1 else ())
    *fields, ((batch, heads, tokens, dim, _, _), dtype, device) = form
    role = _ROLES.get((len(fields), fields[0][1]))
    if role != name:
        found = f"a form from quantize_{role}" if role else f"a list of {len(form)} that starts with {fields[0][1]}"
        raise ValueError(f"{name} is {found}; it must be the whole list that quantize_{name} gives")
    expected = stored_fields(name, Extent(batch, heads, tokens, device), dim)
    for field, found_spec, (shape, kind) in zip(FORMS[name]._fields, fields, expected, strict=True):
        if found_spec[1:] != (kind, device) or differ(found_spec[0], shape):
            raise ValueError(
                f"{name}'s {field} is {_shown(found_spec)}; it must be {_shown((shape, kind, device))}, for its tag's "
                f"(batch, heads, tokens, dim) = {batch, heads, tokens, dim}"
            )
    return ((batch, heads, tokens, dim) if layout == "HND" else (batch, tokens, heads, dim)), dtype, device


def _shown(spec: Spec) -> str:
    return f"{spec[1]} {tuple(spec[0])} on {spec[2]}"
