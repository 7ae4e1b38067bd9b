"""The public ops' keywords, in the order of their schemas. The inner ops' arguments have the defaults."""

from collections.abc import Sequence

from torch import Tensor
from typing_extensions import TypedDict


class _Scores(TypedDict, total=False):
    attn_mask: Tensor | None
    dropout_p: float
    is_causal: bool
    scale: float | None
    tensor_layout: str
    align: str
    window_size: Sequence[int] | None
    softcap: float
    alibi_slopes: Tensor | None
    sinks: Tensor | None


class _Packing(TypedDict, total=False):
    cu_seqlens_q: Tensor | None
    cu_seqlens_k: Tensor | None


class _Running(TypedDict, total=False):
    seqused_q: Tensor | None
    seqused_k: Tensor | None
    deterministic: bool
    backend: str


class Options(_Scores, _Packing, _Running, total=False):
    pass


class SageOptions(Options, total=False):
    precision: str


class Fp8Options(Options, total=False):
    q_descale: Tensor | None
    k_descale: Tensor | None
    v_descale: Tensor | None


class StagedOptions(_Scores, _Running, total=False):
    pass


class QueryOptions(TypedDict, total=False):
    tensor_layout: str
    norm_eps: float | None
    norm_weight: Tensor | None
    cos: Tensor | None
    sin: Tensor | None
    interleaved: bool
    backend: str


class KeyOptions(QueryOptions, total=False):
    mean: Tensor | None
    attn_mask: Tensor | None
    seqused_k: Tensor | None


class ValueOptions(TypedDict, total=False):
    tensor_layout: str
    attn_mask: Tensor | None
    seqused_k: Tensor | None
    backend: str


class CacheOptions(TypedDict, total=False):
    k: Tensor | None
    v: Tensor | None
    page_table: Tensor | None
    cache_batch_idx: Tensor | None
    cache_leftpad: Tensor | None
    cu_seqlens_q: Tensor | None
    cu_seqlens_k_new: Tensor | None
    rotary_cos: Tensor | None
    rotary_sin: Tensor | None
    rotary_seqlens: Tensor | None
    rotary_interleaved: bool
    qv: Tensor | None
    q_descale: Tensor | None
    k_descale: Tensor | None
    v_descale: Tensor | None
    is_causal: bool
    scale: float | None
    tensor_layout: str
    window_size: Sequence[int] | None
    softcap: float
    alibi_slopes: Tensor | None
    sinks: Tensor | None
    num_splits: int
    backend: str


class RotaryOptions(TypedDict, total=False):
    offsets: Tensor | None
    cu_seqlens: Tensor | None
    interleaved: bool
    tensor_layout: str
    backend: str
