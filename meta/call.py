"""One attention call, as a hashable description and the tensors that go with it."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .quantized import Extent, QuantizedKeys, QuantizedQueries, QuantizedValues
from .symbols import surely

SAGE_PRECISIONS = ("exact", "int8", "int8_fp8")
PRECISIONS = (*SAGE_PRECISIONS, "fp8")
BACKENDS = ("cuda", "triton", "torch")


def threshold(dropout_p: float) -> int:
    """Dropout drops an entry if its 16 random bits are below this."""
    return min(round(dropout_p * 2**16), 2**16 - 1)


def in_order(layout: str, strides: tuple[int, ...]) -> tuple[int, int, int]:
    """The (batch, head, token) strides among those of a tensor in this layout."""
    first, second, third = strides[:3]
    if layout == "packed":
        return 0, second, first
    return (first, second, third) if layout == "HND" else (first, third, second)


def heads_first(layout: str, tensor: Tensor) -> Tensor:
    """A (batch, heads, tokens, dim) view of a tensor in this layout. A packed one gets a batch of 1."""
    if layout == "packed":
        tensor = tensor.unsqueeze(0)
    return tensor if layout == "HND" else tensor.transpose(1, 2)


def whole_count(layout: str, batch: int, count: int) -> int:
    """Over all sequences, of something that a dense tensor counts for each one."""
    return count if layout == "packed" else batch * count


class Staged(NamedTuple):
    """The inputs that came in their quantized forms. Their `data` also stands in for q, k or v in `Tensors`."""

    queries: QuantizedQueries | None
    keys: QuantizedKeys
    values: QuantizedValues | None  # given exactly if the precision is int8_fp8


class Tensors(NamedTuple):
    """A call's inputs, in the layout and with the strides that the user gave."""

    q: Tensor
    k: Tensor
    v: Tensor
    attn_mask: Tensor | None = None
    alibi_slopes: Tensor | None = None
    sinks: Tensor | None = None
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    seqused_q: Tensor | None = None
    seqused_k: Tensor | None = None
    seed: Tensor | None = None
    q_descale: Tensor | None = None
    k_descale: Tensor | None = None
    v_descale: Tensor | None = None
    staged: Staged | None = None


TENSOR_OPTIONS = Tensors._fields[3:-1]


@dataclass(frozen=True, eq=False)
class Call:
    """Everything about a checked call but its data, pointers and strides.

    Eager calls with the same shapes and options share one instance, and it hashes by identity, so
    whatever is derived from it is cheap to cache. While tracing, the sizes may be symbolic.
    """

    device: torch.device
    dtype: torch.dtype  # of q, k and v; for a staged one, of the tensor that it was made from
    layout: str  # "HND", "NHD", or "packed": (total, heads, dim)
    batch: int  # when packed, the number of sequences
    heads: int
    kv_heads: int
    q_len: int  # when packed, the total
    k_len: int
    head_dim: int
    value_dim: int
    scale: float | None  # None stands for head_dim ** -0.5, which a symbolic size cannot give
    is_causal: bool
    align: str
    window: tuple[int, int]  # (left, right), -1 = unbounded; is_causal is not folded in
    softcap: float
    dropout_p: float
    deterministic: bool
    options: frozenset[str]  # the arguments in use beyond dense causal attention, by name: "sinks", "softcap", ...
    precision: str  # "auto" until dispatch has chosen one of PRECISIONS
    backend: str  # "auto" until dispatch has chosen one of BACKENDS
    dense_bias: bool = False  # attn_mask is additive, and has a row for each query
    staged: str = ""  # those of "qkv" that come in their quantized forms

    @property
    def out_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.dtype == torch.float8_e4m3fn else self.dtype

    @property
    def fp8_values(self) -> bool:
        return self.precision in ("int8_fp8", "fp8")

    @property
    def reach(self) -> tuple[int | None, int | None]:
        """How far a query sees to the left and right of its key; None where there is no limit."""
        left, right = (None if side < 0 or surely(side >= self.q_len + self.k_len) else side for side in self.window)
        return left, 0 if self.is_causal else right

    @property
    def softmax_scale(self) -> float:
        return self.head_dim**-0.5 if self.scale is None else self.scale

    @property
    def diagonal(self) -> int:
        """In a dense call with whole sequences, query i is aligned with key i + diagonal."""
        return self.k_len - self.q_len if self.align == "bottom_right" else 0

    @property
    def dropout_threshold(self) -> int:
        return threshold(self.dropout_p)

    @property
    def has_unused_keys(self) -> bool:
        """Whether there may be blocks in the quantized forms that nothing writes."""
        return self.layout == "packed" or "seqused_k" in self.options

    @property
    def key_extent(self) -> Extent:
        return Extent(self.batch, self.kv_heads, self.k_len, self.device, self.layout == "packed")

    def strides(self, tensor: Tensor) -> tuple[int, int, int]:
        """The (batch, head, token) strides of a tensor laid out like q, in elements."""
        return in_order(self.layout, tensor.stride())

    def heads_first(self, tensor: Tensor) -> Tensor:
        return heads_first(self.layout, tensor)
