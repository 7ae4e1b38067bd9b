"""An attention back end for diffusers' transformers."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from .. import ops
from ..ops.options import Fp8Options, SageOptions
from ..private.diffusers import ranks_of, register_backend
from ..private.python import add_member
from . import context_parallel
from ._hosts import require
from ._route import attend, check_route
from ._sdpa_arguments import DECIDED

__all__ = ["register"]


def register(name: str = "attn_ops", op: str = "sage", **options: Any) -> None:
    """Make `name` an attention back end, for `model.set_attention_backend(name)` and `attention_backend(name)`.

    `op` is "sage", "flash" or "fp8", and `options` go to it. Registering a name again replaces its op and options, also
    for models that already use it.
    """
    check_route(op, options, DECIDED)
    if not isinstance(name, str) or not name or name != name.lower():
        raise ValueError(f"name is {name!r}; it must be text in lower case, which is how diffusers looks it up")
    _add_backend(name, _backend(op, options))


def _backend(op: str, options: dict[str, Any]) -> Callable[..., Tensor | tuple[Tensor, Tensor]]:
    def attention(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,  # the ops see grouped heads in the shapes
        return_lse: bool = False,
        _parallel_config: Any = None,
        **attention_kwargs: Any,
    ) -> Tensor | tuple[Tensor, Tensor]:
        if attention_kwargs:
            check_route(op, attention_kwargs, DECIDED)
        if key.shape[0] == 1 and value.shape[0] == 1:  # as in SDPA, one context serves a batch
            key, value = (x.expand(query.shape[0], -1, -1, -1) for x in (key, value))
        call = {
            **options,
            **attention_kwargs,
            "attn_mask": _mask(attn_mask, query, key),
            "dropout_p": dropout_p,
            "is_causal": is_causal,
            "scale": scale,
            "tensor_layout": "NHD",
            # diffusers takes causality from SDPA, and windows from FlashAttention.
            "align": "top_left" if is_causal else "bottom_right",
        }
        if _parallel_config is not None and _parallel_config.context_parallel_config is not None:
            if return_lse:
                raise ValueError("return_lse is True, but context parallelism gives no lse")
            return _across_ranks(_parallel_config.context_parallel_config, op, query, key, value, call)
        if return_lse:
            out, lse = getattr(ops, f"{op}_with_lse")(query, key, value, **call)
            return out, lse.transpose(1, 2)
        return attend(op, query, key, value, **call)

    return attention


def _mask(mask: Any, query: Tensor, key: Tensor) -> Tensor | None:
    """diffusers reads a mask as SDPA does, but for one of shape (B, Sk), which hides keys."""
    if mask is None:
        return None
    if not isinstance(mask, Tensor):
        raise TypeError(f"attn_mask is a {type(mask).__name__}; it must be a tensor. A BlockMask needs 'flex'")
    if mask.ndim == 2 and mask.shape[0] == query.shape[0] and mask.shape[1] == key.shape[1]:
        return mask[:, None, None]
    return mask


def _across_ranks(config: Any, op: str, query: Tensor, key: Tensor, value: Tensor, call: dict[str, Any]) -> Tensor:
    group = ranks_of(config)
    runs_q, runs_k = [query.shape[1]] * group.size(), [key.shape[1]] * group.size()
    if config.ring_anything or config.ulysses_anything:  # only these allow runs of different lengths
        lengths: list[Any] = [None] * group.size()
        dist.all_gather_object(lengths, (query.shape[1], key.shape[1]), group)
        runs_q, runs_k = (list(runs) for runs in zip(*lengths, strict=True))
    mask = call["attn_mask"]
    if mask is not None and mask.shape[-1] == key.shape[1]:
        call["attn_mask"] = _whole_mask(mask, runs_k, group)
    method = context_parallel.ring if config.ring_degree > 1 else context_parallel.ulysses
    return method(query, key, value, group=group, op=op, runs_q=runs_q, runs_k=runs_k, **call)


def _whole_mask(mask: Tensor, runs: list[int], group: "dist.ProcessGroup") -> Tensor:
    """Models divide a padding mask among the ranks along with its keys."""
    if mask.requires_grad or (mask.ndim > 1 and mask.shape[-2] != 1):
        raise ValueError(
            f"attn_mask has shape {tuple(mask.shape)}, which covers this rank's keys alone; it must then be the same "
            "for every query, and need no gradient"
        )
    padded = pad(mask, (0, max(runs) - mask.shape[-1])).contiguous()
    parts = [torch.empty_like(padded) for _ in runs]
    dist.all_gather(parts, padded, group)
    return torch.cat([part[..., :run] for part, run in zip(parts, runs, strict=True)], -1)


def _add_backend(name: str, function: Callable[..., Any]) -> None:
    dispatch = require("diffusers.models.attention_dispatch")
    names = dispatch.AttentionBackendName
    label = f"ATTN_OPS_{name.encode().hex()}"  # an identifier, whatever the name
    if label not in names.__members__:
        if any(member.value == name for member in names):
            raise ValueError(f"diffusers already has a back end named {name!r}; choose another name")
        add_member(names, label, name)
    options = SageOptions.__annotations__ | Fp8Options.__annotations__
    register_backend(dispatch, names(name), function, ("query", "key", "value", "enable_gqa", "return_lse", *options))
