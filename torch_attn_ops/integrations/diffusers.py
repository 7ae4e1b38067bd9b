"""An attention back end for diffusers' transformers."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from ._hosts import require
from ._route import attend, check_route

__all__ = ["register"]

_DECIDED = ("attn_mask", "dropout_p", "is_causal", "scale", "tensor_layout", "align", "cu_seqlens_q", "cu_seqlens_k")


def register(name: str = "attn_ops", op: str = "sage", **options: Any) -> None:
    """Make `name` an attention back end, for `model.set_attention_backend(name)` and `attention_backend(name)`.

    `op` is "sage", "flash" or "fp8", and `options` go to it. Registering a name again replaces its op and options, also
    for models that already use it.
    """
    check_route(op, options, _DECIDED)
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
            check_route(op, attention_kwargs, _DECIDED)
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
        if _parallel_config is not None:
            raise ValueError("context parallelism is not supported")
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


# What follows rests on diffusers' private registry, and on the layout of an Enum: back ends' names are a closed one.


class _EveryKeyword:
    """The dispatcher drops each keyword that is not in a back end's set. With this for a set, none is."""

    def __contains__(self, keyword: str) -> bool:
        return True

    def __iter__(self) -> Iterator[str]:
        """What DIFFUSERS_ATTN_CHECKS does not warn of."""
        return iter(("query", "key", "value", "enable_gqa", "return_lse", "_parallel_config", *_DECIDED))


def _add_backend(name: str, function: Callable[..., Any]) -> None:
    dispatch = require("diffusers.models.attention_dispatch")
    names, registry = dispatch.AttentionBackendName, dispatch._AttentionBackendRegistry
    label = f"ATTN_OPS_{name.encode().hex()}"  # an identifier, whatever the name
    if label not in names.__members__:
        if any(member.value == name for member in names):
            raise ValueError(f"diffusers already has a back end named {name!r}; choose another name")
        member: Any = str.__new__(names, name)
        member._name_, member._value_ = label, name
        setattr(names, label, member)  # an Enum refuses this once the label is in its map
        names._member_map_[label] = names._value2member_map_[name] = member
        names._member_names_.append(label)
    registry.register(names(name), supports_context_parallel=True)(function)
    registry._supported_arg_names[names(name)] = _EveryKeyword()
