"""Turns a call's arguments into its checked description. Real and fake ops both start here."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .call import TENSOR_OPTIONS, Call, Tensors
from .checks import (
    DESCALES,
    FLOATS,
    INTEGERS,
    Shapes,
    Sizes,
    Spec,
    check_device,
    check_divides,
    check_dtype,
    check_like_q,
    check_shapes,
    check_sizes,
    check_together,
    check_values,
    count_sequences,
    read_sizes,
    read_window,
    term_shapes,
)
from .symbols import surely


class Arguments(NamedTuple):
    """What every inner op takes after its own arguments, in this order.

    Stored programs hold these by position: a new one goes at the end, with a default. The dispatcher leaves out
    trailing defaults, which makes a call cheaper, so the common ones come first.
    """

    precision: str = "auto"
    is_causal: bool = False
    scale: float | None = None
    tensor_layout: str = "HND"
    align: str = "bottom_right"
    backend: str = "auto"
    attn_mask: Tensor | None = None
    window_size: Sequence[int] | None = None
    softcap: float = 0.0
    alibi_slopes: Tensor | None = None
    sinks: Tensor | None = None
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    seqused_q: Tensor | None = None
    seqused_k: Tensor | None = None
    dropout_p: float = 0.0
    seed: Tensor | None = None
    deterministic: bool = False
    q_descale: Tensor | None = None
    k_descale: Tensor | None = None
    v_descale: Tensor | None = None


_PLAIN = frozenset(Arguments._fields[: Arguments._fields.index("attn_mask")])  # these are hashable as they are
_DTYPES = {
    "attn_mask": (torch.bool, *FLOATS),
    "alibi_slopes": FLOATS,
    "sinks": FLOATS,
    "seed": (torch.int64,),
    **dict.fromkeys(DESCALES, (torch.float32,)),
}


def positional(options: Mapping[str, Any]) -> tuple[Any, ...]:
    """Leading `Arguments`, enough to hold those that are given by name."""
    arguments = Arguments(**options)
    return arguments[: len(_PLAIN)] if _PLAIN.issuperset(options) else arguments


def describe(q: Tensor, k: Tensor, v: Tensor, values: tuple[Any, ...], traced: bool = False) -> tuple[Call, Tensors]:
    """Check a call whose leading `Arguments` are `values`. Equal calls share one Call, unless they are traced."""
    options, values = separate(values)
    call = (build if traced else _cached)(
        (q.shape, q.dtype, q.device), (k.shape, k.dtype, k.device), (v.shape, v.dtype, v.device), values
    )
    return call, Tensors(q, k, v, *options)


def separate(values: tuple[Any, ...]) -> tuple[Sequence[Any], tuple[Any, ...]]:
    """Of leading `Arguments`: the leading TENSOR_OPTIONS, and the values with a spec in place of each tensor."""
    if len(values) <= len(_PLAIN):
        return (), values
    arguments = Arguments(*values)
    return [getattr(arguments, name) for name in TENSOR_OPTIONS], tuple([hashable(value) for value in values])


def spec_of(tensor: Tensor) -> Spec:
    return tensor.shape, tensor.dtype, tensor.device


def hashable(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.dtype, value.device
    return tuple(value) if isinstance(value, list) else value


def build(q: Spec, k: Spec, v: Spec, values: tuple[Any, ...]) -> Call:
    given = Arguments(*values)._asdict()
    check_values(given)
    specs = {name: given[name] for name in TENSOR_OPTIONS if given[name] is not None}
    layout = "packed" if "cu_seqlens_q" in specs or "cu_seqlens_k" in specs else given["tensor_layout"]
    queries, keys, value_dim = _check_inputs(q, k, v, layout, given["precision"])
    batch = _check_tensor_options(specs, q, queries, keys)
    window, options = read_window(given)
    options |= specs.keys() - {"seed"} | {name for name in ("softcap", "dropout_p") if given[name]}
    return Call(
        device=q[2],
        dtype=q[1],
        layout=layout,
        batch=batch,
        heads=queries.heads,
        kv_heads=keys.heads,
        q_len=queries.tokens,
        k_len=keys.tokens,
        head_dim=queries.dim,
        value_dim=value_dim,
        scale=given["scale"],
        is_causal=given["is_causal"],
        align=given["align"],
        window=window,
        softcap=given["softcap"],
        dropout_p=given["dropout_p"],
        deterministic=given["deterministic"],
        options=frozenset(options),
        precision=given["precision"],
        backend=given["backend"],
        dense_bias=_is_dense_bias(specs.get("attn_mask")),
    )


def _check_inputs(q: Spec, k: Spec, v: Spec, layout: str, precision: str) -> tuple[Sizes, Sizes, int]:
    """The sizes of q, those of k, and v's last."""
    check_dtype("q", q, (*FLOATS, torch.float8_e4m3fn) if precision == "fp8" else FLOATS)
    sizes, packed_by = [], "cu_seqlens_q and cu_seqlens_k" if layout == "packed" else None
    for name, spec in ("q", q), ("k", k), ("v", v):
        check_like_q(name, spec, q[1], q[2])
        sizes.append(read_sizes(name, spec, layout, packed_by))
    queries, keys, values = sizes
    check_sizes("k", k, layout, "q", batch=queries.batch, dim=queries.dim)
    check_sizes("v", v, layout, "k", batch=keys.batch, heads=keys.heads, tokens=keys.tokens)
    check_divides("k", k, layout, keys.heads, queries.heads)
    return queries, keys, values.dim


def _check_tensor_options(specs: Mapping[str, Spec], q: Spec, queries: Sizes, keys: Sizes) -> int:
    """The number of sequences."""
    for name, spec in specs.items():
        check_dtype(name, spec, _DTYPES.get(name, INTEGERS))
        check_device(name, spec, q[2])
        if name in DESCALES and q[1] != torch.float8_e4m3fn:
            raise ValueError(f"{name} is given with {q[1]} inputs; it must be None unless they are torch.float8_e4m3fn")
    batch = _count_packed(specs) if "cu_seqlens_q" in specs or "cu_seqlens_k" in specs else queries.batch
    allowed: dict[str, Shapes] = {
        "cu_seqlens_k": {"that of cu_seqlens_q": (batch + 1,)},  # first, since the others trust the batch
        **term_shapes(batch, queries.heads),
        "seqused_q": {"(batch,)": (batch,)},
        "seqused_k": {"(batch,)": (batch,)},
        "seed": {"one element": (1,)},
        **{name: {"(batch, k's heads)": (batch, keys.heads)} for name in DESCALES},
    }
    check_shapes(specs, allowed)
    if "attn_mask" in specs:
        shape, full = tuple(specs["attn_mask"][0]), (batch, queries.heads, queries.tokens, keys.tokens)
        pairs = zip(reversed(shape), reversed(full), strict=False)
        if len(shape) > 4 or any(surely(size != 1) and surely(size != target) for size, target in pairs):
            raise ValueError(
                f"attn_mask has shape {shape}; it must broadcast to (batch, heads, q's tokens, k's tokens) = {full}"
            )
    return batch


def _count_packed(specs: Mapping[str, Spec]) -> int:
    check_together(specs, "cu_seqlens_q", "cu_seqlens_k")
    if "attn_mask" in specs:
        raise ValueError("attn_mask is given; it must be None with packed sequences (cu_seqlens_q and cu_seqlens_k)")
    return count_sequences("cu_seqlens_q", specs["cu_seqlens_q"])


def _is_dense_bias(mask: Spec | None) -> bool:
    return mask is not None and mask[1].is_floating_point and len(mask[0]) > 1 and not surely(mask[0][-2] == 1)


_cached = functools.lru_cache(maxsize=1024)(build)
