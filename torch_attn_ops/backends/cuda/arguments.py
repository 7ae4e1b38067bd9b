"""A call's tensors and options as the kernels' structs hold them.

The format strings are `struct` codes for the structs of that name.
"""

import functools
import struct
from collections.abc import Iterable
from typing import cast

from torch import Tensor

from ...meta.cache import CacheCall, CacheTensors
from ...meta.call import Call, Tensors, in_order
from ...private.handles import current_stream as current_stream
from ..limits import bounded_softcap

ROWS = "Q3q"
QUANTIZED = "3Q"  # QuantizedKeys and QuantizedValues alike
TOKENS = "2Q2i"
DIVISOR = "3I"
UNBOUNDED = 2**31 - 1

_SCORES = struct.Struct(f"={2 * TOKENS}7if{4 * 'Q2q'}Q2f")
_POINTED_TO = frozenset(Tensors._fields) - {"q", "k", "v", "attn_mask", "seed"}  # by _SCORES
_DROPOUT = struct.Struct("=QIf")
_NO_DROPOUT = bytes(_DROPOUT.size)
_CACHE = struct.Struct(f"={2 * ROWS}{TOKENS}5Qq")
_CACHE_SIZES = struct.Struct(f"={DIVISOR}5i")  # the rest of it
NO_CACHE = bytes(_CACHE.size + _CACHE_SIZES.size)

Strides = tuple[int, ...]  # of batch, head and token, in elements
Addresses = list[int]  # of the fields of a quantized form
NO_FORM: Addresses = [0, 0, 0]


def pointer(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def divisor(value: int) -> tuple[int, int, int]:
    shift = 31 + (value - 1).bit_length()
    return value, -(-(1 << shift) // value), shift


def rows(tensor: Tensor, strides: Strides) -> tuple[int, int, int, int]:
    size = tensor.element_size()
    return tensor.data_ptr(), strides[0] * size, strides[1] * size, strides[2] * size


def rows_in(layout: str, tensor: Tensor | None) -> tuple[int, ...]:
    if tensor is None:
        return 0, 0, 0, 0
    return (tensor.data_ptr(),) + _in_bytes(layout, tensor.stride(), tensor.itemsize)  # noqa: RUF005 (faster)


@functools.lru_cache(maxsize=1024)
def _in_bytes(layout: str, strides: Strides, itemsize: int) -> Strides:
    return tuple(stride * itemsize for stride in in_order(layout, strides))


def table(tensor: Tensor | None) -> tuple[int, int, int]:
    """A pointer, and the first two strides in elements."""
    return (0, 0, 0) if tensor is None else (tensor.data_ptr(), tensor.stride(0), tensor.stride(1))


def quantized(form: Iterable[Tensor] | None) -> Addresses:
    return NO_FORM if form is None else [tensor.data_ptr() for tensor in form]


def scores(call: Call, tensors: Tensors) -> bytes:
    """A Problem and its Terms."""
    return _plain_scores(call) if _POINTED_TO.isdisjoint(call.options) else _scores(call, tensors)


@functools.lru_cache(maxsize=1024)
def _plain_scores(call: Call) -> bytes:
    unused = cast(Tensor, None)
    return _scores(call, Tensors(unused, unused, unused))


def _scores(call: Call, tensors: Tensors) -> bytes:
    softcap = bounded_softcap(call)
    return _SCORES.pack(
        *(pointer(tensors.cu_seqlens_q), pointer(tensors.seqused_q), call.batch, call.q_len),
        *(pointer(tensors.cu_seqlens_k), pointer(tensors.seqused_k), call.batch, call.k_len),
        *(call.heads, call.kv_heads, call.head_dim, call.value_dim),
        *(UNBOUNDED if side is None else side for side in call.reach),
        *(call.align == "bottom_right", call.softmax_scale),
        *(*table(tensors.alibi_slopes), *table(tensors.q_descale), *table(tensors.k_descale)),
        *(*table(tensors.v_descale), pointer(tensors.sinks), softcap, 1 / softcap),
    )


def dropout(call: Call, tensors: Tensors) -> bytes:
    if not call.dropout_p:
        return _NO_DROPOUT
    return _DROPOUT.pack(pointer(tensors.seed), call.dropout_threshold << 16, 1 / (1 - call.dropout_p))


def cache(call: CacheCall, tensors: CacheTensors, long_queries: int) -> bytes:
    pages = tensors.page_table
    return _CACHE.pack(
        *(*rows_in(call.cache_layout, tensors.k_cache), *rows_in(call.cache_layout, tensors.v_cache)),
        *(pointer(tensors.cu_seqlens_k_new), 0, call.batch, call.new_len),
        *(pointer(tensors.cache_seqlens), pointer(tensors.cache_leftpad), pointer(tensors.cache_batch_idx)),
        *(pointer(tensors.rotary_seqlens if call.rotary_dim else None), pointer(pages)),
        0 if pages is None else pages.stride(0),
    ) + _cache_sizes(call, long_queries)


@functools.lru_cache(maxsize=1024)
def _cache_sizes(call: CacheCall, long_queries: int) -> bytes:
    return _CACHE_SIZES.pack(
        *(*divisor(call.page_size), call.rows, call.pages),
        *(min(call.rotary_positions, UNBOUNDED), UNBOUNDED if call.queries_advance else 1, long_queries),
    )
