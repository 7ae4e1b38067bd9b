"""The cases that `bench` times: a call with one option, or an unusual size, beside the call it should keep up with."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .contenders import Problem
from .shapes import SHAPES, Shape, parse

Change = Callable[[Problem], Problem]


@dataclass(frozen=True)
class Case:
    """`contender` on the changed problem, against `baseline` on the plain one."""

    contender: str
    shape: Shape
    change: Change = lambda problem: problem
    target: float | None = None  # the speed that it should reach on an H100
    baseline: str | None = None  # by default the same contender
    lengths: tuple[int, ...] = ()  # of packed sequences, which the contender gets in place of the shape's batch


def _given(**options: Any) -> Change:
    return lambda problem: problem._replace(options=options)


def _made(name: str, make: Callable[[Tensor], Tensor]) -> Change:
    """An option that is a tensor, made to fit a (batch, tokens, heads, dim) q."""
    return lambda problem: problem._replace(options={name: make(problem.q)})


def _uniform(q: Tensor, *shape: int) -> Tensor:
    return torch.rand(shape, generator=torch.Generator().manual_seed(0)).to(q.device)


def _long_holes(q: Tensor) -> Tensor:
    """Four holes, which together hide a twentieth of the keys."""
    place = torch.arange(q.shape[1], device=q.device) * 80 // q.shape[1]
    return place % 20 != 7


def _scattered_holes(q: Tensor) -> Tensor:
    return _uniform(q, q.shape[1]) >= 0.1


def _key_bias(q: Tensor) -> Tensor:
    return torch.where(_scattered_holes(q), 0, torch.finfo(q.dtype).min).to(q.dtype)


def _blocks(q: Tensor) -> Tensor:
    """32 by 32 blocks, of which each row shows 8."""
    block = torch.arange(q.shape[1], device=q.device) * 32 // q.shape[1]
    return (_uniform(q, 32, 32).argsort() < 8)[block][:, block]


def _dense_bias(q: Tensor) -> Tensor:
    return (_uniform(q, q.shape[1], q.shape[1]) * 4 - 2).to(q.dtype)


def _causal_bias(q: Tensor) -> Tensor:
    return q.new_full((q.shape[1], q.shape[1]), torch.finfo(q.dtype).min).triu(1)


def _slopes(q: Tensor) -> Tensor:
    return 2 ** (-8 * torch.arange(1, q.shape[2] + 1, device=q.device) / q.shape[2])


def _sinks(q: Tensor) -> Tensor:
    return _uniform(q, q.shape[2]) * 4


_PACKED = (256, *random.Random(0).sample(range(257, 8192), 30), 8192)
_WAN, _LLAMA = SHAPES["wan480"], SHAPES["llama8k"]

CASES = {
    "long_holes": Case("sage", _WAN, _made("attn_mask", _long_holes), 0.9),
    "scattered_holes": Case("sage", _WAN, _made("attn_mask", _scattered_holes), 0.9),
    "block_mask": Case("sage", parse("1,40,16384,128"), _made("attn_mask", _blocks), 2.5),
    "window": Case("flash", SHAPES["llama32k"], _given(window_size=(1024, 0)), 10),
    "softcap": Case("flash", _LLAMA, _given(softcap=30.0), 0.8),
    "alibi": Case("flash", _LLAMA, _made("alibi_slopes", _slopes), 0.8),
    "packed": Case("flash", _LLAMA, target=0.9, lengths=_PACKED),
    "d256": Case("sage", parse("1,16,16384,256"), target=1.2, baseline="sdpa_cudnn"),
    "v_offset": Case("fp8", _WAN, lambda problem: problem._replace(v=problem.v + 4), 1.35, "sdpa_cudnn"),
    "dropout": Case("flash", _LLAMA, _given(dropout_p=0.1)),
    "sinks": Case("flash", _LLAMA, _made("sinks", _sinks)),
    "dense_bias": Case("flash", SHAPES["flux"], _made("attn_mask", _dense_bias)),
    "causal_bias": Case("flash", parse("1,32/8,8192,128"), _made("attn_mask", _causal_bias)),
    "key_bias": Case("sage", _WAN, _made("attn_mask", _key_bias)),
    "d96": Case("flash", parse("1,32,8192,96"), baseline="sdpa_cudnn"),
    "d192_128": Case("flash", parse("1,32,8192,192/128,causal"), baseline="sdpa_cudnn"),
}
GROUPS = {"all": list(CASES), "targets": [name for name, case in CASES.items() if case.target is not None]}
