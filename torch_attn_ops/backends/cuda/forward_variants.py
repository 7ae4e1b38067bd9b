"""The compile-time choices of the two families of forward kernels."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from ...meta.cache import CacheCall
from ...meta.call import Call
from ...meta.device import EMULATING_FP8
from ...meta.quantized import stored_width
from .sm80_tiles import GEFORCE, sm80_tiles
from .tiles import GROUP_ROWS, HOPPER, SHARED_BYTES, Operands, forward_tiles, tile_dim
from .variants import DTYPES, Dtype, Variant, bytes_of, code_type, dims_label

_Tiles = TypeVar("_Tiles")


class MaskKind(NamedTuple):
    mask_type: Dtype = "none"
    key_mask: bool = False  # it has one row
    mask_is_added: bool = False  # the kernel may need its entries, and not only its summary
    mask_copy_bytes: int = 0  # that one copy to shared memory moves; 0 if its entries are read where they lie


@dataclass(frozen=True)
class Forward(Variant):
    """Causality, windows, lengths and sinks cost the inner loop nothing, so every variant takes them."""

    dtype: Dtype  # of the output
    query_type: Dtype  # of Q in memory
    score_type: Dtype  # of Q and K in their product
    value_type: Dtype  # of P and V in theirs
    quantized_keys: bool  # K is read in its quantized form
    head_dim: int
    value_dim: int
    packed: bool
    softcap: bool
    alibi: bool
    dropout: bool
    cache_type: Dtype  # of K and V in memory, if they lie in a KV cache
    unrounded_sums: bool  # of FP8 weights, for the remainder
    # The fields of MaskKind.
    mask_type: Dtype
    key_mask: bool
    mask_is_added: bool
    mask_copy_bytes: int

    @property
    def operands(self) -> Operands:
        sizes = bytes_of(self.query_type), bytes_of(self.score_type), bytes_of(self.value_type)
        return Operands(*sizes, self.head_dim, self.value_dim)

    @property
    def has_terms(self) -> bool:
        return self.softcap or self.alibi or self.dropout

    @property
    def label(self) -> tuple[str, ...]:
        dims = dims_label(self.head_dim, self.value_dim)
        if self.cache_type != "none":
            return "exact", self.dtype, *dims, "cache", self.cache_type
        quantized = {"int8": "int8_fp8" if self.value_type == "e4m3" else "int8", "e4m3": "fp8"}
        return quantized.get(self.score_type, "exact"), self.dtype, *dims


@dataclass(frozen=True)
class TiledForward(Forward):
    groups: int  # of 64 queries, in a tile
    keys: int
    stages: int  # key and value tiles in shared memory
    queries_in_registers: bool
    shared_bytes: int


@dataclass(frozen=True)
class Sm90Forward(TiledForward):
    file = "sm90/forward.cu"

    # The other fields of Tiles.
    query_stages: int
    late_steps: int
    totals_replace_queries: bool
    stages_output: bool  # in the queries' room, for the copy engine
    hasty: bool  # the softmax checks its weights afterwards, instead of looking for the largest score


@dataclass(frozen=True)
class Sm80Forward(TiledForward):
    file = "sm80/forward.cu"

    # The other fields of Sm80Tiles.
    bands: int
    blocks: int
    fp16_sums: bool  # of each tile's values


def forward_variant(call: Call, arch: int, mask: MaskKind, with_remainder: bool = False) -> Sm90Forward | Sm80Forward:
    out = DTYPES[call.out_dtype]
    given, cache_type = (out, DTYPES[call.cache_dtype]) if isinstance(call, CacheCall) else (DTYPES[call.dtype], "none")
    score_type = given if call.precision == "exact" else code_type(call)
    quantized_keys = score_type != given
    work = Forward(
        dtype=out,
        query_type="int8" if "q" in call.staged else given,
        score_type=score_type,
        value_type="e4m3" if call.fp8_values else given,
        quantized_keys=quantized_keys,
        head_dim=stored_width(call.head_dim) if quantized_keys else tile_dim(call.head_dim),
        value_dim=tile_dim(call.value_dim),
        packed=call.layout == "packed",
        softcap=call.softcap > 0,
        alibi="alibi_slopes" in call.options,
        dropout=call.dropout_p > 0,
        cache_type=cache_type,
        unrounded_sums=with_remainder and call.fp8_values,
        **mask._asdict(),
    )
    return _for_sm90(work) if arch == HOPPER else _for_sm80(work, arch)


def _for_sm90(work: Forward) -> Sm90Forward:
    crowded, rows = work.mask_type != "none" and work.has_terms, 4 if work.key_mask else GROUP_ROWS  # 4 warps
    tiles, fields = _fitted(work, lambda entry_bytes: forward_tiles(work.operands, entry_bytes * rows, crowded))
    masks_dearly = work.mask_type not in ("none", "boolean") or (work.quantized_keys and work.mask_type == "boolean")
    lacks_registers = work.has_terms or masks_dearly or work.cache_type == "e4m3"
    output_fits = 2 * work.value_dim <= bytes_of(work.query_type) * work.head_dim
    return Sm90Forward(
        **fields,
        **tiles._asdict(),
        shared_bytes=SHARED_BYTES,
        # FP8 weights outgrow their range too often, and two warpgroups gain nothing.
        hasty=work.value_type != "e4m3" and tiles.groups == 3 and not lacks_registers,
        # With one stage the next queries would have to wait, and a packed sequence's end is not the tensor's.
        stages_output=tiles.query_stages > 1 and output_fits and not work.packed and work.cache_type == "none",
    )


def _for_sm80(work: Forward, arch: int) -> Sm80Forward:
    widens = arch in EMULATING_FP8 and work.value_type == "e4m3"
    crowded = work.has_terms or work.mask_type != "none" or widens
    tiles, fields = _fitted(work, lambda size: sm80_tiles(arch, work.operands, size, work.key_mask, crowded))
    fp16_sums = work.value_type == "e4m3" or (work.score_type == "int8" and arch in GEFORCE)
    return Sm80Forward(**fields, **tiles._asdict(), fp16_sums=fp16_sums)


def _fitted(work: Forward, choose: Callable[[int], _Tiles | None]) -> tuple[_Tiles, dict[str, Any]]:
    """Tiles with room for the mask's entries, of so many bytes, or else with none; and the fields to go with them.

    Tiles affect the rounding, so they depend on the mask's dtype but not on its strides.
    """
    tiles = choose(bytes_of(work.mask_type) if work.mask_type in ("fp16", "bf16", "fp32") else 0)
    if tiles is None:
        tiles, work = choose(0), dataclasses.replace(work, mask_copy_bytes=0)
    assert tiles is not None
    return tiles, vars(work)
