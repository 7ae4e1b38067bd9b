"""Turns the arguments of PyTorch's SDPA into those of our ops, and their result into SDPA's."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..private.tensors import jagged_like

DECIDED = ("attn_mask", "dropout_p", "is_causal", "scale", "tensor_layout", "align", "cu_seqlens_q", "cu_seqlens_k")


class Translation(NamedTuple):
    inputs: tuple[Tensor, Tensor, Tensor]
    options: dict[str, Any]
    finish: Callable[[Tensor], Tensor]


def translate(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Translation:
    """What is not checked here, the op checks."""
    _check_types(query, key, value, is_causal, enable_gqa)
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"dropout_p is {dropout_p}; it must be from 0 to 1")
    options: dict[str, Any] = {"is_causal": is_causal, "scale": scale, "align": "top_left"}
    if 0 < dropout_p < 1:
        options["dropout_p"] = dropout_p
    if attn_mask is not None and hasattr(attn_mask, "seq_len_kv"):  # importing CausalBias would import Dynamo
        options.update(is_causal=True, align=_alignment(attn_mask, query, key, is_causal))
        attn_mask = None
    if attn_mask is not None:
        _check_mask(attn_mask, query)
    arrange = _jagged if query.is_nested or key.is_nested or value.is_nested else _dense
    inputs, more, finish = arrange(query, key, value, attn_mask, enable_gqa)
    # Multiplying by 0 keeps the result in the graph, so that the inputs get gradients of zero.
    return Translation(inputs, options | more, (lambda out: finish(out * 0)) if dropout_p == 1 else finish)


def _check_types(query: Tensor, key: Tensor, value: Tensor, is_causal: bool, enable_gqa: bool) -> None:
    for name, flag in ("is_causal", is_causal), ("enable_gqa", enable_gqa):
        if not isinstance(flag, bool):
            raise TypeError(f"{name} is a {type(flag).__name__}; it must be a bool")
    least = 3 if enable_gqa else 2
    for name, x in ("query", query), ("key", key), ("value", value):
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} is a {type(x).__name__}; it must be a tensor")
        if x.ndim < least:
            raise ValueError(f"{name} is {x.ndim}-D; with enable_gqa={enable_gqa} it must be at least {least}-D")


def _check_mask(mask: Tensor, query: Tensor) -> None:
    if not isinstance(mask, Tensor):
        raise TypeError(f"attn_mask is a {type(mask).__name__}; it must be a tensor or None")
    if mask.is_nested:
        raise ValueError("attn_mask is a nested tensor; it must be a dense one")
    if mask.dtype in (torch.bool, torch.float32, query.dtype):
        return
    castable = mask.dtype in (torch.float16, torch.bfloat16) and query.dtype != torch.float64
    if not (castable and torch.is_autocast_enabled(query.device.type)):
        raise TypeError(f"attn_mask has dtype {mask.dtype}; it must be bool, float32 or query's {query.dtype}")


def _alignment(bias: Any, query: Tensor, key: Tensor, is_causal: bool) -> str:
    if is_causal:
        raise ValueError("attn_mask is a CausalBias; is_causal must then be False")
    if bias.variant.name == "UPPER_LEFT" or bias.seq_len_q == bias.seq_len_kv:
        return "top_left"
    made_for, lengths = (bias.seq_len_q, bias.seq_len_kv), (query.shape[-2], key.shape[-2])
    if made_for != lengths:
        raise ValueError(f"attn_mask is a CausalBias for {made_for} queries and keys; the call has {lengths}")
    return "bottom_right"


def _dense(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, enable_gqa: bool) -> Translation:
    rank, value_dim = max(q.ndim, k.ndim, v.ndim), v.shape[-1]
    batch: Sequence[int] = q.shape[:-3]
    is_plain = q.ndim == k.ndim == v.ndim == 4 and q.shape[0] == k.shape[0] == v.shape[0]
    if not is_plain:
        if mask is not None and mask.ndim > max(q.ndim, k.ndim, 4):
            raise ValueError(f"attn_mask has shape {tuple(mask.shape)}; it has more dimensions than query and key")
        q, k, v = (x[(None,) * (max(rank, 4) - x.ndim)] for x in (q, k, v))
        scores = _broadcast("key", k.shape[:-3], q.shape[:-3])
        batch = _broadcast("value", v.shape[:-3], scores)
        q, k, v = (_one_batch(x, batch) for x in (q, k, v))
        if mask is not None and mask.ndim > 3:
            mask = _batched_mask(mask[(None,) * (rank - mask.ndim)], scores, batch)
    q, k, v = _match_heads(q, k, v, enable_gqa)
    # The ops take no empty heads, and a channel of zeros changes nothing.
    if q.shape[3] == 0 and k.shape[3] == 0:
        q, k = pad(q, (0, 1)), pad(k, (0, 1))
    if value_dim == 0:
        v = pad(v, (0, 1))
    options: dict[str, Any] = {} if mask is None else {"attn_mask": mask}
    # SDPA's result lies in memory as q does, and models count on that when they view it.
    tokens_first = 0 < q.stride(1) < q.stride(2)
    if tokens_first:
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        options["tensor_layout"] = "NHD"

    def finish(out: Tensor) -> Tensor:
        out = out.transpose(1, 2) if tokens_first else out
        out = out[..., :0] if value_dim == 0 else out
        return out if is_plain else out.view((*batch, *out.shape[1:])[-rank:])

    return Translation((q, k, v), options, finish)


def _broadcast(name: str, sizes: Sequence[int], others: Sequence[int]) -> list[int]:
    if any(size != other and size != 1 and other != 1 for size, other in zip(sizes, others, strict=True)):
        raise ValueError(f"{name} has batch sizes {tuple(sizes)}; they must broadcast with {tuple(others)}")
    return [other if size == 1 else size for size, other in zip(sizes, others, strict=True)]


def _one_batch(x: Tensor, batch: Sequence[int]) -> Tensor:
    return x.expand(*batch, *x.shape[-3:]).flatten(0, -4)


def _batched_mask(mask: Tensor, scores: Sequence[int], batch: Sequence[int]) -> Tensor:
    sizes = mask.shape[:-3]
    if any(size != 1 and size != other for size, other in zip(sizes, scores, strict=True)):
        raise ValueError(f"attn_mask has batch sizes {tuple(sizes)}; they must broadcast to {tuple(scores)}")
    if all(size == 1 for size in sizes):
        return mask.flatten(0, -4)
    if not mask.requires_grad:  # flattening may copy, which must not fill in an expanded key mask
        mask = mask[(..., *(slice(1 if stride == 0 else None) for stride in mask.stride()[-3:]))]
    return _one_batch(mask, batch)


def _match_heads(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Of dense or packed tensors: k and v get one number of heads, which divides q's."""
    heads, key_heads, value_heads = counts = q.shape[1], k.shape[1], v.shape[1]
    if heads == key_heads == value_heads:
        return q, k, v
    if enable_gqa and any(count == 0 or heads % count for count in counts[1:]):
        raise ValueError(f"query, key and value have {counts} heads; the last two must divide the first")
    if not enable_gqa:
        heads = heads if heads != 1 else key_heads if key_heads != 1 else value_heads
        if any(count != 1 and count != heads for count in counts):
            raise ValueError(f"query, key and value have {counts} heads; they must broadcast, or enable_gqa be True")
    if key_heads != value_heads:
        shared = math.lcm(int(key_heads), int(value_heads))
        k, v = _with_heads(k, shared), _with_heads(v, shared)
    return _with_heads(q, heads), k, v


def _with_heads(x: Tensor, heads: int) -> Tensor:
    if x.shape[1] == heads:
        return x
    return x.expand(-1, heads, *x.shape[2:]) if x.shape[1] == 1 else x.repeat_interleave(heads // x.shape[1], 1)


def _jagged(q: Any, k: Any, v: Any, mask: Tensor | None, enable_gqa: bool) -> Translation:
    """Jagged tensors are packed sequences."""
    for name, x in ("query", q), ("key", k), ("value", v):
        if x.layout != torch.jagged or x.ndim != 4 or x.values().shape[0] != x.shape[1]:
            raise ValueError(
                f"{name} cannot be served; if one input is nested, all must have layout torch.jagged and the shape "
                "(batch, heads, ragged tokens, dim)"
            )
    if mask is not None:
        raise ValueError("attn_mask is given; it must be None with nested tensors")
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    options = {"cu_seqlens_q": q.offsets(), "cu_seqlens_k": k.offsets()}
    options |= {name: x.lengths() for name, x in (("seqused_q", q), ("seqused_k", k)) if x.lengths() is not None}
    inputs = _match_heads(q.values(), k.values(), v.values(), enable_gqa)
    return Translation(inputs, options, lambda out: jagged_like(q, out).transpose(1, 2))
