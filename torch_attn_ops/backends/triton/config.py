"""What the attention kernel is compiled for, and the arguments that only some variants have."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ...meta.call import Call, Tensors
from ...meta.quantized import FP8_MAX, INT8_MAX, stored_width
from ..limits import MAX_LENGTH
from .bounds import window
from .memory import Channels, channels
from .softmax import Products, products_of
from .tiles import Tiles


class Config(NamedTuple):
    QUERIES: tl.constexpr
    KEYS: tl.constexpr
    HOLDS_QUERIES: tl.constexpr
    SLICES: tl.constexpr  # how many programs share out V's channels
    VALUE_WIDTH: tl.constexpr  # all of them, padded
    QUANTIZED: tl.constexpr  # Q·K multiplies the rotated codes of meta/quantized.py
    FP8_CODES: tl.constexpr
    FP8_VALUES: tl.constexpr
    FP32: tl.constexpr  # exact, from fp32 inputs
    POSITIVE_SCALE: tl.constexpr
    TRUE_SCORES: tl.constexpr  # a term is applied to the scores, so the softmax cannot work on the bare products
    LEFT: tl.constexpr  # the window has a left side
    RAGGED: tl.constexpr  # rows that are not the sequence's may follow its last key
    KEY_MASK: tl.constexpr
    ADDITIVE: tl.constexpr
    UNROUNDED: tl.constexpr  # FP8 weights are also summed before they are rounded, for the remainder
    OUT_MAX: tl.constexpr
    qk: Channels
    v: Channels  # its parts are one slice's
    products: Products


class Scales(NamedTuple):
    """The quantized forms without their data, and the descales of e4m3 inputs. None where the call has none."""

    query_scale: Any = None
    key_scale: Any = None
    key_mean: Any = None
    value_scale: Any = None
    value_center: Any = None
    q_descale: Any = None
    k_descale: Any = None
    v_descale: Any = None


class Traits(NamedTuple):
    """What a variant depends on, and a Call does not say."""

    key_mask: bool
    additive: bool
    alibi: bool
    has_used: bool
    remainder: bool


def traits_of(tensors: Tensors, remainder: bool = False) -> Traits:
    mask = tensors.attn_mask
    key_mask, additive = (False, False) if mask is None else (mask.shape[2] == 1, mask.dtype != torch.bool)
    return Traits(key_mask, additive, tensors.alibi_slopes is not None, tensors.seqused_k is not None, remainder)


def configure(call: Call, tiles: Tiles, traits: Traits) -> Config:
    exact, from_e4m3 = call.precision == "exact", call.dtype == torch.float8_e4m3fn
    qk_width, value_width = (
        max(triton.next_power_of_2(dim), 16) if exact and dim <= 32 else stored_width(dim)
        for dim in (call.head_dim, call.value_dim)
    )
    slices = -(-value_width // tiles.values)
    constants = {
        "QUERIES": tiles.queries,
        "KEYS": tiles.keys,
        "HOLDS_QUERIES": tiles.holds_queries,
        "SLICES": slices,
        "VALUE_WIDTH": value_width,
        "QUANTIZED": not exact and not from_e4m3,
        "FP8_CODES": call.precision == "fp8",
        "FP8_VALUES": call.fp8_values,
        "FP32": exact and call.dtype == torch.float32,
        "POSITIVE_SCALE": call.softmax_scale > 0 and not from_e4m3,  # only the device knows a descale's sign
        "TRUE_SCORES": bool(call.softcap) or traits.alibi or traits.additive,
        "LEFT": window(call)[0] is not None,
        "RAGGED": call.layout == "packed" or traits.has_used,
        "KEY_MASK": traits.key_mask,
        "ADDITIVE": traits.additive,
        "UNROUNDED": call.fp8_values and traits.remainder,
        "OUT_MAX": torch.finfo(call.out_dtype).max,
    }
    return Config(
        **{name: tl.constexpr(value) for name, value in constants.items()},
        qk=channels(call.head_dim, qk_width),
        v=channels(call.value_dim, value_width if slices == 1 else stored_width(value_width // slices)),
        products=products_of(FP8_MAX if call.precision == "fp8" else INT8_MAX, qk_width),
    )


def weight_shift(call: Call, keys: int) -> float:
    """The log2 of a row's largest weight, if it has up to so many keys."""
    if call.fp8_values or call.dtype == torch.float16:
        return 8.0  # keeps small weights from underflowing
    keys = keys if isinstance(keys, int) else MAX_LENGTH
    return -1.0 - keys.bit_length()  # the weights sum to under 1, so the largest bf16 values cannot overflow
