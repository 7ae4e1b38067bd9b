"""One call of the rotary embedding, as a hashable description and the tensors that go with it.

Token i of sequence b turns at position `offsets[b] + i`. If the tables lack that position, the channels that would turn
are NaN. Packed tokens that belong to no sequence give zeros.
"""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor


class RotaryTensors(NamedTuple):
    x: Tensor
    cos: Tensor
    sin: Tensor
    offsets: Tensor | None = None
    cu_seqlens: Tensor | None = None


@dataclass(frozen=True, eq=False)
class Rotary:
    precision: ClassVar[str] = "exact"

    device: torch.device
    dtype: torch.dtype
    layout: str  # "HND", "NHD", or "packed": (total, heads, dim)
    batch: int  # when packed, the number of sequences
    heads: int
    tokens: int  # when packed, the total
    dim: int
    rotary_dim: int
    positions: int
    interleaved: bool
    inverse: bool  # turn the other way, as the gradient does
    backend: str
