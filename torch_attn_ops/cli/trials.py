"""The small calls that `doctor` makes: one or more for each family of kernels, in fp16."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .. import flash, kvcache, quantize_k, quantize_q, quantize_v, rotary, sage_staged
from ..integrations._measuring import op_for
from ..meta.call import PRECISIONS
from . import reference
from .shapes import Shape

SHAPE = Shape(1, 4, 2, 200, 200, 64, is_causal=True)  # grouped heads, a whole tile of keys and a part of one
HEAD_SIZES = (64, 128, 256)  # each has tiles of its own
# About twice a right kernel's error on SHAPE.
ERROR_LIMITS = {"exact": 0.001, "int8": 0.02, "int8_fp8": 0.06, "fp8": 0.09}
GRADIENT_LIMITS = {"exact": 0.002, "fp8": 0.15}

_DIM = 128  # of the calls that have only one head size
_PAGE, _PAGES = 16, 40  # tokens a page, and pages a sequence
_LENGTHS = (333, 0, 37)

Results = dict[str, Tensor]  # by the name that an error message gives each


class Trial(NamedTuple):
    run: Callable[[torch.device, str, str], Results]  # given a back end and a precision, on the same inputs each time
    precision: str = "exact"
    limit: float = ERROR_LIMITS["exact"]


def errors(trial: Trial, device: torch.device, backend: str) -> dict[str, float]:
    """Of each result, against exact attention on the torch back end. That one is itself held to float64."""
    found = trial.run(device, backend, trial.precision)
    expected = _in_float64(device) if backend == "torch" else trial.run(device, "torch", "exact")
    return {name: reference.relative_l1(found[name], expected[name].double()) for name in found}


def _inputs(device: torch.device, dim: int = _DIM) -> list[Tensor]:
    return [x.transpose(1, 2) for x in replace(SHAPE, head_dim=dim).inputs(torch.float16, device)]


def _normal(device: torch.device, seed: int, *size: int) -> Tensor:
    return torch.randn(size, dtype=torch.float16, device=device, generator=torch.Generator(device).manual_seed(seed))


def _tables(device: torch.device) -> tuple[Tensor, Tensor]:
    angles = _normal(device, 1, _PAGE * _PAGES, _DIM // 4).float()
    return angles.cos(), angles.sin()


def _at_each_head_size(device: torch.device, attend: Callable[..., Tensor]) -> Results:
    return {f"result at head size {dim}": attend(*_inputs(device, dim), is_causal=True) for dim in HEAD_SIZES}


def _in_float64(device: torch.device) -> Results:
    return _at_each_head_size(device, reference.attention)


def _forward(device: torch.device, backend: str, precision: str) -> Results:
    op, options = op_for(precision)
    return _at_each_head_size(device, partial(op, backend=backend, **options))


def _masked(device: torch.device, backend: str, _: str) -> Results:
    mask = _normal(device, 1, SHAPE.q_len, SHAPE.k_len) > 0
    return {"result": flash(*_inputs(device), attn_mask=mask, backend=backend)}


def _staged(device: torch.device, backend: str, precision: str) -> Results:
    q, k, v = _inputs(device)
    if precision == "exact":
        return {"result": flash(q, k, v, is_causal=True, backend=backend)}
    values = quantize_v(v, backend=backend) if precision == "int8_fp8" else v
    queries, keys = quantize_q(q, backend=backend), quantize_k(k, backend=backend)
    return {"result": sage_staged(queries, keys, values, is_causal=True, backend=backend)[0]}


def _on_cache(queries: int, dtype: torch.dtype, appends: bool, device: torch.device, backend: str, _: str) -> Results:
    batch = len(_LENGTHS)
    q = _normal(device, 2, batch, SHAPE.heads, queries, _DIM)
    before = _normal(device, 3, 2, batch * _PAGES, SHAPE.kv_heads, _PAGE, _DIM).to(dtype)
    k_cache, v_cache = before.clone()
    table = torch.arange(batch * _PAGES, dtype=torch.int32, device=device).flip(0).view(batch, _PAGES)
    lengths = torch.tensor(_LENGTHS, dtype=torch.int32, device=device)
    attend = partial(kvcache, q, k_cache, v_cache, lengths, page_table=table, is_causal=True, backend=backend)
    if not appends:
        return {"result": attend()}
    (k, v), (cos, sin) = _normal(device, 4, 2, batch, SHAPE.kv_heads, queries, _DIM), _tables(device)
    out = attend(k=k, v=v, rotary_cos=cos, rotary_sin=sin)
    # The change, because a few wrong rows would be lost in the whole cache.
    return {"result": out, "change to the cache": torch.stack([k_cache, v_cache]).float() - before.float()}


def _rotary(device: torch.device, backend: str, _: str) -> Results:
    return {"result": rotary(_inputs(device)[0], *_tables(device), backend=backend)}


@torch.enable_grad()
def _backward(device: torch.device, backend: str, precision: str) -> Results:
    (op, options), leaves = op_for(precision), [x.requires_grad_() for x in _inputs(device)]
    out = op(*leaves, is_causal=True, backend=backend, **options)
    gradients = torch.autograd.grad(out, leaves, _normal(device, 1, *out.shape))
    return dict(zip(reference.GRADIENTS, gradients, strict=True))


FORWARDS = {precision: Trial(_forward, precision, ERROR_LIMITS[precision]) for precision in PRECISIONS}
# For the kernel back ends only.
OTHERS = {
    "mask": Trial(_masked),
    **{f"staged {name}": Trial(_staged, name, ERROR_LIMITS[name]) for name in ("int8", "int8_fp8")},
    "paged decoding": Trial(partial(_on_cache, 1, torch.float16, True)),
    "prefill on a cache": Trial(partial(_on_cache, 300, torch.float16, True)),
    "FP8 cache": Trial(partial(_on_cache, 1, torch.float8_e4m3fn, False)),
    "rotary": Trial(_rotary),
    **{f"{name} backward": Trial(_backward, name, limit) for name, limit in GRADIENT_LIMITS.items()},
}
