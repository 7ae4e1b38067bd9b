"""What the FlashAttention interfaces share: their arguments as the ops' options, and their results."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import ops
from ..meta.checks import MAX_HEAD_DIM
from ..ops.probabilities import with_probabilities
from ._cache import attend_to_cache

Window = Sequence[int] | Tensor
Options = dict[str, Any]


def common(softmax_scale: float | None, causal: bool, window_size: Window, softcap: float) -> Options:
    return {
        "tensor_layout": "NHD",
        "scale": softmax_scale,
        "is_causal": causal,
        "window_size": _window(window_size),
        "softcap": softcap,
    }


def _window(window_size: Window) -> list[int] | None:
    """Any negative side is unbounded there. Leaving the default out keeps a call on the ops' short path."""
    sides: Any = window_size.tolist() if isinstance(window_size, Tensor) else window_size
    if not hasattr(sides, "__len__") or len(sides) != 2 or any(x is None or isinstance(x, float) for x in sides):
        raise ValueError(f"window_size is {window_size}; it must be two integers, (left, right), with -1 for unbounded")
    if not isinstance(window_size, Tensor) and all(isinstance(side, int) and side < 0 for side in sides):
        return None
    return [max(_integer(side), -1) for side in sides]


def _integer(number: Any) -> Any:
    """Unlike int(), it leaves a traced number symbolic."""
    return torch.sym_int(number.item() if isinstance(number, Tensor) else number)


def unstack(name: str, stacked: Tensor, packed: bool = False) -> tuple[Tensor, ...]:
    """The views of "qkv" or "kv", which has one entry for each letter on the dimension before the heads."""
    if stacked.ndim != (4 if packed else 5) or stacked.shape[-3] != len(name):
        form = f"({'total' if packed else 'batch, tokens'}, {len(name)}, heads, dim)"
        raise ValueError(f"{name} has shape {tuple(stacked.shape)}; it must be {form}")
    return stacked.unbind(-3)


def descales_for(q: Tensor, **descales: Tensor | None) -> Options:
    """The options for q's, k's and v's descales, given in that order under the caller's names."""
    if q.dtype == torch.float8_e4m3fn:
        return dict(zip(("q_descale", "k_descale", "v_descale"), descales.values(), strict=True))
    for name, descale in descales.items():
        if descale is not None:
            raise ValueError(f"{name} is given, but q has dtype {q.dtype}; descales go with torch.float8_e4m3fn only")
    return {}


def attend(fp8: bool, inputs: Sequence[Tensor], options: Options, with_lse: bool) -> Any:
    if with_lse:
        return (ops.fp8_with_lse if fp8 else ops.flash_with_lse)(*inputs, **options)
    return (ops.fp8 if fp8 else ops.flash)(*inputs, **options)


def version_2(
    inputs: Sequence[Tensor],
    tail: tuple[float, float | None, bool, Window, float, Tensor | None, bool],
    return_attn_probs: bool,
    *,
    packing: tuple[Tensor, Tensor, int, int] | None = None,
    block_table: Tensor | None = None,
    fp8: Options | None = None,
) -> Any:
    """A FlashAttention 2 call. `tail` runs from dropout_p to deterministic; `fp8` picks that family, with descales."""
    dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic = tail
    options = common(softmax_scale, causal, window_size, softcap)
    if block_table is not None and packing is not None:
        if dropout_p:
            raise ValueError(f"dropout_p is {dropout_p}; it must be 0 with block_table, which is for inference")
        return _paged(
            inputs, packing[0], packing[1], block_table, return_attn_probs, alibi_slopes=alibi_slopes, **options
        )
    options.update(fp8 or {}, dropout_p=dropout_p, alibi_slopes=alibi_slopes, deterministic=deterministic)
    if packing is not None:
        options.update(cu_seqlens_q=packing[0], cu_seqlens_k=packing[1])
    if not return_attn_probs:
        return attend(fp8 is not None, inputs, options, with_lse=False)
    if dropout_p:
        longest = None if packing is None else (_size("max_seqlen_q", packing[2]), _size("max_seqlen_k", packing[3]))
        if not torch.compiler.is_compiling():  # so that a bad call leaves the generator alone
            ops.explain(ops.flash if fp8 is None else ops.fp8, *inputs, **options)
        out, lse, probs = with_probabilities(inputs, longest, precision="exact" if fp8 is None else "fp8", **options)
    else:
        out, lse = attend(fp8 is not None, inputs, options, with_lse=True)
        probs = out.new_empty(0)
    return out, empty_rows_positive(lse), probs


def _paged(
    inputs: Sequence[Tensor], cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, table: Tensor, with_lse: bool, **options: Any
) -> Any:
    """Packed queries on pages of k and v. Only the differences of `cu_seqlens_k` mean anything."""
    if cu_seqlens_k.shape != cu_seqlens_q.shape or cu_seqlens_k.ndim != 1:
        raise ValueError(
            f"cu_seqlens_k has shape {tuple(cu_seqlens_k.shape)} and cu_seqlens_q {tuple(cu_seqlens_q.shape)}; "
            "both must be (batch + 1,)"
        )
    q, k, v = inputs
    result = attend_to_cache(
        q, k, v, cu_seqlens_k.diff(), with_lse, page_table=table, cu_seqlens_q=cu_seqlens_q, **options
    )
    return (result[0], empty_rows_positive(result[1]), result[0].new_empty(0)) if with_lse else result


def empty_rows_positive(lse: Tensor) -> Tensor:
    """In FlashAttention 2, the lse of a row that sees no key is +inf."""
    return lse.masked_fill(lse == -torch.inf, torch.inf)


def _size(name: str, size: int | Tensor | None) -> Any:
    if size is None:
        raise TypeError(f"{name} is None; with dropout and return_attn_probs it sizes the probabilities")
    return _integer(size)


def version_3(
    inputs: tuple[Tensor, Tensor, Tensor],
    qv: Tensor | None,
    descales: tuple[Tensor | None, Tensor | None, Tensor | None],
    options: Options,
    with_lse: bool,
) -> Any:
    """A FlashAttention 3 call, whose family follows q's dtype."""
    q, k, v = inputs
    options = options | descales_for(q, q_descale=descales[0], k_descale=descales[1], v_descale=descales[2])
    if qv is not None:
        _check_qv(q, k, v, qv)
        if descales[1] is not None or descales[2] is not None:
            raise ValueError("qv is given, so k_descale and v_descale must be None: k and v are then one operand")
        # q·k + qv·v is one product of longer rows, whose default scale is the right one too.
        q, k = torch.cat([q, qv], -1), torch.cat([k, v], -1)
    return attend(q.dtype == torch.float8_e4m3fn, (q, k, v), options, with_lse)


def _check_qv(q: Tensor, k: Tensor, v: Tensor, qv: Tensor) -> None:
    """What joining the tensors would hide from the op, or report under another name."""
    wanted = (*q.shape[:-1], v.shape[-1])
    if qv.shape != wanted:
        raise ValueError(f"qv has shape {tuple(qv.shape)}; it must be {wanted}: q's shape with v's last size")
    if k.shape[:-1] != v.shape[:-1]:
        raise ValueError(f"v has shape {tuple(v.shape)}; but for its last size it must have k's, {tuple(k.shape)}")
    if q.shape[-1] + v.shape[-1] > MAX_HEAD_DIM:
        raise ValueError(
            f"qv is given, so the last sizes of q and v, {q.shape[-1]} and {v.shape[-1]}, "
            f"must add up to at most {MAX_HEAD_DIM}"
        )
    for name, x in ("k", k), ("v", v), ("qv", qv):
        if x.dtype != q.dtype and not torch.is_autocast_enabled(q.device.type):
            raise TypeError(f"{name} has dtype {x.dtype}; it must have q's dtype, {q.dtype}")


def lengths(
    cu_seqlens_q: Tensor | None, cu_seqlens_k: Tensor | None, seqused_q: Tensor | None, seqused_k: Tensor | None
) -> Options:
    return {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k, "seqused_q": seqused_q, "seqused_k": seqused_k}
