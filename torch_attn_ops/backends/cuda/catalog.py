"""The variants that calls of a given kind look up, so that they can be compiled ahead of time."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ...meta.backward import backward_of
from ...meta.cache import CacheCall, query_rotary
from ...meta.call import Call
from ...meta.device import Capabilities
from ...meta.staging import Staging
from . import cache_refusals, refusals
from .append import append_variant
from .decode_tiles import WARP_ROWS
from .forward_variants import MaskKind, forward_variant
from .tiles import HOPPER, WIDEST_HEAD
from .variants import (
    DTYPES,
    Probe,
    Summarize,
    Variant,
    backward_variants,
    decode_variant,
    quantize_variant,
    staging_variant,
)

PASSES = ("forward", "backward", "decode", "staged")
_E4M3 = torch.float8_e4m3fn
# Whether each mask has one row, and its dtype; None stands for the output's.
_MASKS = {
    "key_mask": (True, torch.bool),
    "mask": (False, torch.bool),
    "key_bias": (True, None),
    "bias": (False, None),
    "fp32_key_bias": (True, torch.float32),
    "fp32_bias": (False, torch.float32),
}
_CACHE_ONLY = frozenset({"fp8_cache", "qv"})
OPTIONS = ("packed", *_MASKS, "softcap", "alibi", "dropout", *sorted(_CACHE_ONLY))


class Selection(NamedTuple):
    """Stands for a call of every combination of these that the ops take, at every length."""

    dtypes: Sequence[torch.dtype]
    head_sizes: Sequence[tuple[int, int]]  # of q and of v
    precisions: Sequence[str]  # decoding is exact whatever these are
    passes: Sequence[str]
    options: Sequence[frozenset[str]]  # each set is what one call uses together


def variants(selection: Selection, arch: int) -> list[Variant]:
    """Each once. Raises ValueError for options that exclude each other, and for a head size that gets no kernel."""
    for options in selection.options:
        if len(rivals := sorted(options & {"packed", *_MASKS})) > 1:
            raise ValueError(f"no call has both {rivals[0]} and {rivals[1]}")
    device = Capabilities(torch.device("cuda", 0), f"sm{arch}", arch, nvrtc_fault=None)
    found: list[Variant] = [Probe()]
    for dims in selection.head_sizes:
        count, reasons = len(found), []
        for dtype, options in itertools.product(selection.dtypes, selection.options):
            for name, call in _calls(selection, _call(device, dtype, dims, options), options):
                refused = cache_refusals(call, device) if isinstance(call, CacheCall) else refusals(call, device)
                reasons += refused
                if refused:
                    continue
                found += _decoding(call, arch) if isinstance(call, CacheCall) else _attending(name, call, arch, options)
        if len(found) == count:
            raise ValueError(reasons[0] if reasons else "no call combines these dtypes, precisions, passes and options")
    return list(dict.fromkeys(found))


def _call(device: Capabilities, dtype: torch.dtype, dims: tuple[int, int], options: frozenset[str]) -> Call:
    names = {"alibi": "alibi_slopes", "qv": "qv"}
    return Call(
        device.device,
        dtype,
        "packed" if "packed" in options else "HND",
        batch=1,
        heads=1,
        kv_heads=1,
        q_len=1,
        k_len=1,
        head_dim=dims[0],
        value_dim=dims[1],
        scale=None,
        is_causal=False,
        align="bottom_right",
        window=(-1, -1),
        softcap=float("softcap" in options),
        dropout_p=0.5 * ("dropout" in options),
        deterministic=False,
        options=frozenset(argument for option, argument in names.items() if option in options),
        precision="exact",
        backend="cuda",
    )


def _calls(selection: Selection, call: Call, options: frozenset[str]) -> Iterator[tuple[str, Call]]:
    """Each pass that takes the call's dtype and options, with the call at each of its precisions."""
    floats = call.dtype != _E4M3
    takes = {
        "forward": selection.precisions if floats else {"fp8"} & {*selection.precisions},
        "backward": selection.precisions if floats else (),
        "staged": {"int8", "int8_fp8"} & {*selection.precisions} if floats and "packed" not in options else (),
    }
    for name in selection.passes:
        if name == "decode" and not options & {"dropout", *_MASKS}:
            yield name, _on_a_cache(call, _E4M3 if "fp8_cache" in options else call.dtype)
        if name != "decode" and not options & _CACHE_ONLY:
            yield from ((name, dataclasses.replace(call, precision=precision)) for precision in sorted(takes[name]))


def _attending(name: str, call: Call, arch: int, options: frozenset[str]) -> Iterator[Variant]:
    for mask in _mask_kinds(call, options):
        if mask.mask_type != "none":
            yield Summarize(mask.mask_type)
        if name == "staged":
            yield from (forward_variant(dataclasses.replace(call, staged=forms), arch, mask) for forms in ("k", "qk"))
            yield from _stagings(call, arch, mask.key_mask)
            continue
        yield forward_variant(call, arch, mask, with_remainder=name == "backward")
        if call.precision != "exact":
            yield quantize_variant(call, arch, mask.key_mask)
        if name == "backward" and arch == HOPPER:
            job = backward_of(call, False)
            yield forward_variant(job, arch, mask, with_remainder=True)  # which a quantized `sage` runs first
            yield from backward_variants(job, mask.mask_type)


def _mask_kinds(call: Call, options: frozenset[str]) -> list[MaskKind]:
    """An additive mask has one for each alignment of its rows, which follows from the length."""
    for one_row, dtype in (_MASKS[name] for name in options & _MASKS.keys()):
        dtype = dtype or call.out_dtype
        copies = {1: [0], 2: [16, 4, 0], 4: [16, 4]}[dtype.itemsize]
        return [MaskKind(DTYPES[dtype], one_row, dtype != torch.bool, copy) for copy in copies]
    return [MaskKind()]


def _stagings(call: Call, arch: int, shares: bool) -> Iterator[Variant]:
    sizes = call.device, call.dtype, call.batch, call.heads, call.k_len
    for role, eps, turned, interleaved in itertools.product("qk", (None, 1.0), (0, 16), (False, True)):
        staging = Staging(role, *sizes, call.head_dim, eps, turned, interleaved, "cuda")
        yield staging_variant(staging, arch, shares and role == "k")
    if call.fp8_values:
        yield staging_variant(Staging("v", *sizes, call.value_dim, None, 0, False, "cuda"), arch, shares)


def _on_a_cache(call: Call, dtype: torch.dtype) -> CacheCall:
    sizes: dict[str, Any] = dict.fromkeys(("pages", "page_size", "rows", "new_len", "rotary_positions"), 1)
    return CacheCall(
        **vars(call),
        **sizes,
        cache_dtype=dtype,
        cache_layout="HND",
        aligned_caches=True,
        new_dtype=call.dtype,
        new_layout="HND",
        rotary_dim=0,
        rotary_interleaved=False,
        num_splits=0,
    )


def _decoding(call: CacheCall, arch: int) -> Iterator[Variant]:
    for warps in 1, 2, 4:
        yield decode_variant(dataclasses.replace(call, q_len=warps * WARP_ROWS), arch)
    if "qv" not in call.options and max(call.head_dim, call.value_dim) <= WIDEST_HEAD:
        yield forward_variant(call, arch, MaskKind())
    tables = None, call.out_dtype, torch.float32
    for new, table, interleaved in itertools.product((call.out_dtype, call.cache_dtype), tables, (False, True)):
        rotary = dataclasses.replace(query_rotary(call), interleaved=interleaved)
        yield append_variant(rotary, table, new, call.cache_dtype)
