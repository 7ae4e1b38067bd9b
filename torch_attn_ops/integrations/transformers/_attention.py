"""The attention function: a model's keywords and mask, as a call of the ops."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ... import ops
from .._route import attend
from ._mask import Mask
from ._plans import Attend, Band, Plan, Step, combine, reach

# Models pass on whatever their caller gave them, so a keyword that is not known cannot be an error. These change the
# result.
_REFUSED = {
    "output_attentions": "the attention weights are never formed",
    "head_mask": "heads cannot be masked",
    "layer_head_mask": "heads cannot be masked",
    "indices": "keys cannot be chosen by index",
    "block_indices": "keys cannot be chosen by index",
    "sinks": "a sink belongs to a head, and not to a token",
    "block_table": "the paged cache of continuous batching is not supported",
    "read_index": "the paged cache of continuous batching is not supported",
}


def attention_function(op: str, options: Mapping[str, Any]) -> Callable[..., tuple[Tensor, None]]:
    """What `AttentionInterface` takes."""
    # Quantizing all of a cache for one query is slower than reading it, so "auto" would be exact too.
    decodes_exactly = op != "fp8" and options.get("precision", "auto") in ("auto", "exact")
    backend, deterministic = options.get("backend", "auto"), options.get("deterministic", False)

    def attention(
        module: torch.nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Mask | Tensor | None = None,
        dropout: float = 0.0,
        scaling: float | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, None]:
        _refuse(attention_mask, kwargs)
        q, k, v = _operands(query, key, value)
        bias, sinks, bounds = kwargs.get("position_bias"), kwargs.get("s_aux"), _bounds(kwargs)
        softcap = kwargs.get("softcap") or 0.0
        scores: dict[str, Any] = {"scale": scaling, "softcap": softcap, "sinks": sinks, "tensor_layout": "NHD"}
        running = {**options, "deterministic": bool(deterministic or kwargs.get("deterministic"))}
        call = functools.partial(attend, op, dropout_p=dropout, **scores, **running)
        plan, packed = _plan(module, attention_mask, q, k, kwargs)
        if bounds:
            _refuse_strange_bounds(attention_mask is not None or _is_causal(module, kwargs), q, k)

        if bounds and packed is not None and bias is None:
            out = call(*[x.flatten(0, 1) for x in (q, k, v)], **bounds, **packed)
            return out.view(*q.shape[:3], v.shape[3]), None
        if bounds or bias is not None:
            if not isinstance(plan, Band):
                assert isinstance(attention_mask, Mask)
                plan = Band(attention_mask.dense())
            return plan.run(call, q, k, v, _extra_mask(bias, bounds, q, k)), None

        if decodes_exactly and q.shape[1] == 1 and not dropout and not _wants_gradient(q, k, v, sinks):
            kvcache: Attend = functools.partial(ops.kvcache, backend=backend, **scores)
            if isinstance(plan, Step) and plan.visible.shape == k.shape[:2]:
                return plan.decode(kvcache, q, k, v), None
            if isinstance(plan, Band) and plan.mask is None and packed is not None:
                lengths = torch.full((q.shape[0],), k.shape[1], dtype=torch.int32, device=q.device)
                return kvcache(q, k, v, lengths, **packed), None
        return plan.run(call, q, k, v), None

    return attention


def _refuse(mask: object, kwargs: Mapping[str, Any]) -> None:
    for name, reason in _REFUSED.items():
        if kwargs.get(name) is not None and kwargs[name] is not False:
            raise ValueError(f'{name} cannot be honoured, because {reason}; use attn_implementation="eager"')
    if mask is not None and not isinstance(mask, (Mask, Tensor)):
        raise TypeError(f"attention_mask is a {type(mask).__name__}; it must be a tensor or None")


def _operands(query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    """As (B, S, H, D), which makes the output what the model wants. Learned queries come with a batch of 1."""
    inputs, kind = [query, key, value], query.device.type
    if query.shape[0] != key.shape[0]:
        batch = key.shape[0] if query.shape[0] == 1 else query.shape[0]
        inputs = [x.expand(batch, -1, -1, -1) for x in inputs]
    if kind != "meta" and torch.is_autocast_enabled(kind):  # here, because `kvcache` does not cast a cache
        inputs = [x if x.dtype == torch.float64 else x.to(torch.get_autocast_dtype(kind)) for x in inputs]
    return [x.transpose(1, 2) for x in inputs]


def _bounds(kwargs: Mapping[str, Any]) -> dict[str, Tensor]:
    q, k = kwargs.get("cu_seq_lens_q"), kwargs.get("cu_seq_lens_k")
    if (q is None) != (k is None):
        raise ValueError("only one of cu_seq_lens_q and cu_seq_lens_k is given; give both or neither")
    return {} if q is None or k is None else {"cu_seqlens_q": q, "cu_seqlens_k": k}


def _refuse_strange_bounds(is_text: bool, q: Tensor, k: Tensor) -> None:
    """Models hand their caller's keywords to every layer and step, also to those that the bounds do not describe."""
    if not is_text:
        raise ValueError(
            "cu_seq_lens_q reached a layer that has no mask and is not causal, such as a vision tower's; give that "
            'part of the model another implementation, as in attn_implementation={"vision_config": "sdpa", ...}'
        )
    if q.shape[1] == 1 and k.shape[1] > 1:
        raise ValueError("cu_seq_lens_q reached a step of decoding; a packed batch cannot be generated from")


def _is_causal(module: torch.nn.Module, kwargs: Mapping[str, Any]) -> bool:
    if kwargs.get("is_causal") is not None:
        return bool(kwargs["is_causal"])
    # BridgeTower marks its bidirectional layers as causal. That goes unnoticed, because it does not allow SDPA.
    return getattr(module, "is_causal", False) and not type(module).__name__.startswith("BridgeTower")


def _plan(
    module: torch.nn.Module, mask: Mask | Tensor | None, q: Tensor, k: Tensor, kwargs: Mapping[str, Any]
) -> tuple[Plan, dict[str, Any] | None]:
    """The plan, and the mask's `packed`. `is_causal` and `sliding_window` count only where there is no mask."""
    if isinstance(mask, Tensor):
        return Band(mask), None
    if mask is not None:
        if mask.plan is None:
            return Band(mask.additive()), None
        if mask.is_sized and mask.sizes != (q.shape[0], 1, q.shape[1], k.shape[1]):
            return Band(mask.dense()), None  # it broadcasts, or the op says that it does not
        return mask.plan, mask.packed

    is_causal, window = _is_causal(module, kwargs), kwargs.get("sliding_window")
    left, right = (-1, -1) if window is None else (window - 1, window - 1) if isinstance(window, int) else window
    options = reach(left, 0 if is_causal else right)
    if is_causal and q.shape[1] > 1:  # as in SDPA. More keys than queries are the empty slots of a static cache.
        return Band(keys=q.shape[1] if k.shape[1] > q.shape[1] else None, align="top_left", **options), options
    return Band(**options), options


def _extra_mask(bias: Tensor | None, bounds: Mapping[str, Tensor], q: Tensor, k: Tensor) -> Tensor | None:
    """The position bias, and packed sequences that cannot be given as bounds because there is a mask too."""
    if bias is not None and bias.stride(-1) != 1:
        bias = bias.contiguous()  # the kernels fetch whole rows
    if not bounds:
        return bias
    rows, columns = (
        torch.bucketize(torch.arange(x.shape[0] * x.shape[1], device=x.device), ends, right=True).view(x.shape[:2])
        for x, ends in ((q, bounds["cu_seqlens_q"]), (k, bounds["cu_seqlens_k"]))
    )
    together = rows[:, None, :, None] == columns[:, None, None, :]
    return together if bias is None else combine(bias, together)


def _wants_gradient(*inputs: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs)
