"""A private op for FlashAttention's `return_attn_probs`. The torch back end serves it on every device."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends.torch.probabilities import probabilities
from ..meta.arguments import describe
from ..meta.call import Call
from ..meta.symbols import surely
from . import inner
from .attention import draw_seed
from .autocast import autocast


def _zeros(call: Call, q: Tensor, longest: Sequence[int] | None) -> Tensor:
    for name, size in zip(("max_seqlen_q", "max_seqlen_k"), longest or (), strict=False):
        if surely(size < 0):
            raise ValueError(f"{name} is {size}; it must be at least the longest sequence's length")
    return q.new_zeros((call.batch, call.heads, *(longest or (call.q_len, call.k_len))), dtype=call.out_dtype)


def _real(q: Tensor, k: Tensor, v: Tensor, longest: Sequence[int] | None, *values: Any) -> Tensor:
    call, tensors = describe(q, k, v, values)
    probs = _zeros(call, q, longest)
    probabilities(call, tensors, probs)
    return probs


def _traced(q: Tensor, k: Tensor, v: Tensor, longest: Sequence[int] | None, *values: Any) -> Tensor:
    return _zeros(describe(q, k, v, values, traced=True)[0], q, longest)


_op = inner.define_attention("_probabilities", "SymInt[]? longest", "Tensor probs", _real, _traced)


def with_probabilities(
    inputs: Sequence[Tensor], longest: Sequence[int] | None, **options: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """out, lse, and the (B, H, Sq, Sk) probabilities, negated where out dropped them. Those have no gradient.

    Args:
        longest: for packed sequences, Sq and Sk.
        options: the inner ops' `Arguments`, without the seed.
    """
    q, k, v = autocast(dict(zip("qkv", inputs, strict=True)), options).values()
    # Drawn as the public ops draw it, so that asking for the probabilities does not change the output.
    options["seed"] = draw_seed(q)
    out, lse = inner.forward(q, k, v, True, **options)
    with torch.no_grad():
        return out, lse, _op(q, k, v, longest, **options)
