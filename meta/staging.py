"""One call that turns q, k or v into its quantized form, as a hashable description and the tensors that go with it."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .quantized import Extent, Form

__all__ = ["Form", "Sources", "Staging"]


class Sources(NamedTuple):
    """A staging's inputs, as back ends get them.

    A row of x is first normalized, then turned, both in fp32, and then rounded once to x's dtype:
    x * rsqrt(mean(x²) + norm_eps) * norm_weight; and of the first `rotary_dim` channels, each pair (a, b) becomes
    (a cos - b sin, a sin + b cos). Pair i is channels 2i and 2i + 1 if interleaved, or else i and i + rotary_dim / 2.

    norm_weight, cos and sin start on 16 bytes, and are contiguous but for dimensions that broadcast.
    """

    x: Tensor  # (B, heads, tokens, dim), whatever the user's layout, with aligned rows
    norm_weight: Tensor | None = None  # fp32 (heads, dim), with a last stride of 1; only with norm_eps
    cos: Tensor | None = None  # fp32 (B, tokens, rotary_dim / 2), with a last stride of 1
    sin: Tensor | None = None  # with the strides of cos
    mean: Tensor | None = None  # contiguous fp32 (B, heads, dim), for K to lose in place of its own
    shares: Tensor | None = None  # for K and V: see backends/masks.py


@dataclass(frozen=True, eq=False)
class Staging:
    """Like `Call`, it hashes by identity, and equal eager calls share one."""

    role: str  # "q", "k" or "v"
    device: torch.device
    dtype: torch.dtype
    batch: int
    heads: int
    tokens: int
    dim: int
    norm_eps: float | None  # None for no norm
    rotary_dim: int  # 0 for no rotary
    interleaved: bool
    backend: str

    @property
    def precision(self) -> str:
        """The first of sage's precisions that uses this form."""
        return "int8_fp8" if self.role == "v" else "int8"

    @property
    def extent(self) -> Extent:
        return Extent(self.batch, self.heads, self.tokens, self.device)
