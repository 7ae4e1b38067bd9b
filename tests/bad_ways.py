"""The ways to spoil one argument of a valid call. Each gives a call that is wrong whatever else was drawn."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from .bad_calls import CAPACITY, E4M3, FLOATS, POSITIONS


class Way(NamedTuple):
    spoil: Callable  # given the call and an argument's name: the arguments to change, or None if it does not apply
    relative: bool = False  # it only disagrees with another argument, so the message may start with that one
    real: bool = False  # it takes a real tensor, or a device, to show
    says: str = ""  # what else the message must hold


WAYS = {}


def way(*names, **traits):
    """For the arguments with these names, or else for any."""

    def register(spoil):
        WAYS[spoil.__name__] = Way(
            lambda call, name: spoil(call, name) if name in names or not names else None, **traits
        )

    return register


def tensor_way(*names, **traits):
    """For a tensor that the call has, or one in a list. The function returns another to take its place, or None."""

    def register(spoil):
        def replace(call, name):
            given = call.arguments.get(name)
            if not isinstance(given, torch.Tensor | list):
                return None
            if not isinstance(given, list):
                return None if (x := spoil(call, name, given)) is None else {name: x}
            at = call.rng.randrange(len(given))
            x = spoil(call, name, given[at])
            return None if x is None else {name: [*given[:at], x, *given[at + 1 :]]}

        replace.__name__ = spoil.__name__
        way(*names, **traits)(replace)

    return register


@functools.cache
def schema(op):
    return {argument.name: argument for argument in getattr(torch.ops.attn, op).default._schema.arguments}


def _resized(x, at, size):
    return x.new_zeros([size if dim == at % x.ndim else old for dim, old in enumerate(x.shape)])


def _bound_dimensions(call, name, x):
    free = [at % x.ndim for at in call.free.get(name, ()) if at < x.ndim]
    return [at for at in range(x.ndim) if at not in free]


# Shapes

_RANKS = {"attn_mask": range(5), "alibi_slopes": (1, 2), "norm_weight": (1, 2), "offsets": (0, 1), "outs": (3, 4)}


@tensor_way()
def wrong_rank(call, name, x):
    allowed = (2, 3) if name == "cos" and call.op != "rotary" else _RANKS.get(name, [x.ndim])
    rank = call.rng.choice([rank for rank in range(7) if rank not in allowed])
    return x.new_zeros((1, 1, 1, 1, 1, 1, *x.shape)[x.ndim + 6 - rank :])


@tensor_way("outs", relative=True)
def packed_beside_dense(call, name, x):
    return x[None] if x.ndim == 3 else x[0]


@tensor_way(relative=True)
def too_large(call, name, x):
    dimensions = _bound_dimensions(call, name, x)
    return _resized(x, call.rng.choice(dimensions), 37) if dimensions else None


@tensor_way(relative=True)
def one_short(call, name, x):
    dimensions = [at for at in _bound_dimensions(call, name, x) if x.shape[at] > 2]
    if not dimensions:
        return None
    at = call.rng.choice(dimensions)
    return x.narrow(at, 0, x.shape[at] - 1)


@tensor_way("q", "k", "v", "x", "k_cache", "v_cache")
def head_size_out_of_range(call, name, x):
    return _resized(x, -1, call.rng.choice([0, 577])) if x.numel() else None


@tensor_way("cu_seqlens", "cu_seqlens_q", "cu_seqlens_k", "cu_seqlens_k_new", "cache_seqlens", "seqused_k", "sinks")
def no_entries(call, name, x):
    return x[:0]


@way("cos", "rotary_cos")
def more_pairs_than_channels(call, name):
    if name in call.arguments:
        return dict.fromkeys((name, name.replace("cos", "sin")), _resized(call.arguments[name], -1, call.dim // 2 + 1))
    return None


@way("page_table", "k_cache")
def too_few_rows(call, name):
    if name == ("page_table" if "page_table" in call.arguments else "k_cache"):
        names = [name] if name == "page_table" else ["k_cache", "v_cache"]
        return {name: call.arguments[name][:1] for name in names} | {"cache_batch_idx": None}
    return None


@way("attn_mask")
def mask_of_queries_for_a_form(call, name):
    return {name: call.floats(7, 7)} if call.op.startswith("quantize") else None


# Dtypes, devices and layouts


def _empty(x, dtype):
    return torch.zeros((*x.shape, dtype.itemsize), dtype=torch.uint8, device=x.device).view(dtype)[..., 0]


@tensor_way()
def wrong_kind_of_dtype(call, name, x):
    if x.dtype in (torch.int32, torch.int64):
        return _empty(x, call.rng.choice([torch.float32, torch.bool, torch.int16, torch.uint8, torch.uint32]))
    return _empty(x, call.rng.choice([torch.int32, torch.uint8, torch.complex64]))


@tensor_way()
def two_floats_an_element(call, name, x):
    return _empty(x, torch.float4_e2m1fn_x2)


@tensor_way("q", "k", "v", "x", "out", "outs", "lses", "k_cache", "v_cache", "qv", "attn_mask", "sinks", "alibi_slopes")
def other_fp8(call, name, x):
    return _empty(x, torch.float8_e5m2)


@tensor_way("q", "k", "v", "out", "k_cache", "v_cache", "qv", "q_descale", "k_descale", "v_descale", relative=True)
def other_float(call, name, x):
    """To or from fp64, which autocast leaves alone."""
    if call.op.startswith("quantize"):
        return None
    return _empty(x, torch.float32 if x.dtype == torch.float64 else torch.float64)


def _is_alone(call):
    return sum(isinstance(x, torch.Tensor | list) for x in call.arguments.values()) == 1


@tensor_way(relative=True, says="meta")
def on_meta(call, name, x):
    return None if _is_alone(call) else x.to("meta")


@tensor_way(relative=True, says="cpu")
def on_the_host(call, name, x):
    return None if _is_alone(call) or x.is_cpu else x.cpu()


@tensor_way()
def sparse(call, name, x):
    layout = call.rng.choice([torch.sparse_coo, torch.sparse_csr]) if x.ndim == 2 else torch.sparse_coo
    return torch.empty(x.shape, dtype=x.dtype, device=x.device, layout=layout) if x.dtype != E4M3 else None


@tensor_way(real=True)
def nested(call, name, x):
    return torch.nested.as_nested_tensor(x) if x.ndim > 1 and x.numel() and x.dtype != E4M3 else None


@tensor_way(real=True)
def jagged(call, name, x):
    if x.ndim > 1 and x.numel():
        return torch.nested.nested_tensor_from_jagged(x.flatten(0, 1), call.bounds(x.shape[1]))
    return None


@tensor_way(real=True)
def opaque(call, name, x):
    is_possible = x.is_cpu and x.dtype == torch.float32 and x.ndim and x.numel()
    return x.to_mkldnn() if is_possible and torch.backends.mkldnn.is_available() else None


# Numbers and words

_NOT_FINITE = [math.nan, math.inf, -math.inf, 1e39, -1e39]
_BAD_VALUES = {
    "dropout_p": [*_NOT_FINITE, -1e-9, 1.0],
    "scale": _NOT_FINITE,
    "softcap": [*_NOT_FINITE, -1.0, 1e-50],
    "norm_eps": [*_NOT_FINITE, -1e-9],
    "num_splits": [-1, -(2**62)],
    "window_size": [(), (3,), (1, 2, 3), (-2, 0), (0, -2), (-(2**62), -1)],
    "tensor_layout": ["", "hnd", "BHSD", "packed"],
    "align": ["", "top-left", "bottom_left"],
    "precision": ["", "INT8", "int4", "fp8"],
    "backend": ["", "Torch", "cudnn"],
}


@way(*_BAD_VALUES)
def out_of_range(call, name):
    return {name: call.rng.choice(_BAD_VALUES[name])}


@way("backend", real=True)
def cannot_serve_fp64(call, name):
    if call.arguments.get("q_descale") is not None or "staged" in call.op:
        return None
    names = {"q", "k", "v", "x", "out", "k_cache", "v_cache", "qv"} & call.arguments.keys()
    return {x: call.arguments[x].double() for x in names} | {name: call.rng.choice(["cuda", "triton"])}


@way("backend", real=True)
def cannot_serve_so_many_keys(call, name):
    if "cu_seqlens_k" not in call.arguments or torch.is_autocast_enabled(call.device.type):  # a cast would copy them
        return None
    return {x: call.arguments[x][:1].expand(2**30 + 1, -1, -1) for x in "kv"} | {name: "triton"}


@way("backend", real=True)
def cannot_serve_the_device(call, name):
    return {name: "cuda"} if call.device.type == "cpu" else None


# Missing and unwanted arguments


@way()
def none_for_a_tensor(call, name):
    return {name: None} if str(schema(call.op)[name].type) == "Tensor" else None


@way("k", "v", "cos", "sin", "rotary_cos", "rotary_sin", "norm_eps", "cu_seqlens_k")
def missing_partner(call, name):
    return {name: None} if name in call.arguments and schema(call.op)[name].kwarg_only else None


@way("cu_seqlens", "cu_seqlens_q", "cu_seqlens_k_new", relative=True)
def packed_without_bounds(call, name):
    return {name: None} if name in call.arguments else None


@way("cu_seqlens", "cu_seqlens_q", "cu_seqlens_k", "cu_seqlens_k_new", relative=True)
def bounds_of_dense_tensors(call, name):
    return None if name in call.arguments else {name: call.bounds(1)}


@way("cu_seqlens_k_new")
def bounds_of_no_keys(call, name):
    return {name: call.bounds(1), "k": None, "v": None}


@way("attn_mask")
def mask_of_packed_sequences(call, name):
    return {name: call.floats(1)} if call.packed else None


@way("q_descale", "k_descale", "v_descale")
def descale_without_fp8(call, name):
    return None if name in call.arguments else {name: call.floats(call.batch, call.kv_heads)}


# Lists


def _list_way(spoil):
    def replace(call, name):
        given = call.arguments.get(name)
        return {name: spoil(call, given)} if isinstance(given, list) else None

    WAYS[spoil.__name__] = Way(replace, relative=True)


@_list_way
def empty_list(call, given):
    return []


@_list_way
def one_missing(call, given):
    at = call.rng.randrange(len(given))
    return given[:at] + given[at + 1 :]


@_list_way
def one_too_many(call, given):
    return [*given, call.rng.choice(given)]


@way("q", "v")
def form_of_another_input(call, name):
    return {name: call.arguments["k"]} if "staged" in call.op else None


@way("k")
def form_of_another_version(call, name):
    return (
        {name: [*call.arguments[name][:-1], _resized(call.arguments[name][-1], -2, 2)]} if "staged" in call.op else None
    )


# Tensors that are written, and gradients


@tensor_way("out", "k_cache", "v_cache")
def stride_of_zero(call, name, x):
    return x.narrow(call.rng.choice([at for at in range(x.ndim) if x.shape[at] > 1]), 0, 1).expand(x.shape)


@tensor_way("out", "k_cache", "v_cache")
def rows_that_overlap(call, name, x):
    return x.as_strided(x.shape, [max(1, stride // 2) for stride in x.stride()])


@way("out", "v_cache")
def overlaps_another(call, name):
    others = ["k_cache"] if name == "v_cache" else ["k", "v", "attn_mask", "sinks", "alibi_slopes", "seqused_k"]
    others = [x for x in others if isinstance(call.arguments.get(x), torch.Tensor)]
    if not others:
        return None
    pair = {x: call.arguments[x] for x in (name, call.rng.choice(others))}
    buffer = torch.zeros(8 * max(x.numel() for x in pair.values()), dtype=torch.uint8, device=call.device)
    return {name: buffer.view(x.dtype)[: x.numel()].view(x.shape) for name, x in pair.items()}


@tensor_way()
def requires_grad(call, name, x):
    refused = {"out", "k_cache", "v_cache"}
    if call.op == "sage_out":
        refused = {name}
    elif call.op == "rotary":
        refused = {"cos", "sin"}
    elif call.op.startswith(("flash", "fp8", "sage")) and "staged" not in call.op:
        refused = {"alibi_slopes"}
    return x.detach().requires_grad_() if name in refused and x.dtype in FLOATS and torch.is_grad_enabled() else None


# Lengths and indices

_TOO_HIGH = {
    **dict.fromkeys(("cu_seqlens", "cu_seqlens_q", "cu_seqlens_k", "cu_seqlens_k_new"), lambda call, x: x[-1] + 1),
    "seqused_q": lambda call, x: 6,
    "seqused_k": lambda call, x: 8,
    "cache_seqlens": lambda call, x: CAPACITY - 2,
    "cache_leftpad": lambda call, x: CAPACITY + 1,
    "cache_batch_idx": lambda call, x: call.batch,
    "rotary_seqlens": lambda call, x: POSITIONS - 2,
    "page_table": lambda call, x: x.numel(),
}


def _with_entry(call, name, x, value):
    """Of a page table it takes a whole row, since only some of that is in use."""
    x = x.clone()
    x[call.rng.randrange(len(x))] = value
    return x


@tensor_way(*_TOO_HIGH, real=True)
def negative_entry(call, name, x):
    return _with_entry(call, name, x, call.rng.choice([-1, torch.iinfo(x.dtype).min]))


@tensor_way(*_TOO_HIGH, real=True)
def entry_just_too_high(call, name, x):
    return _with_entry(call, name, x, _TOO_HIGH[name](call, x))


@tensor_way(*_TOO_HIGH, real=True)
def entry_that_wraps_around(call, name, x):
    return _with_entry(call, name, x.long(), call.rng.choice([2**32 + 1, 2**63 - 1]))


@tensor_way("cu_seqlens", "cu_seqlens_q", "cu_seqlens_k", "cu_seqlens_k_new", real=True)
def falling_bounds(call, name, x):
    return x.flip(0)
