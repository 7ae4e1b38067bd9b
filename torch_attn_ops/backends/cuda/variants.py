"""The kernels in csrc/, and the compile-time choices that make one variant of each."""

import dataclasses
import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

import torch

from ... import meta
from ...jit import cache
from ...jit.driver import Kernel, context
from ...jit.nvrtc import Program
from ...meta.cache import CacheCall
from ...meta.call import Call
from ...meta.device import Capabilities
from ...meta.quantized import stored_width
from ...meta.staging import Staging
from .decode_tiles import decode_tiles
from .tiles import GROUP_ROWS, SHARED_BYTES, Operands, backward_tiles, forward_tiles, tile_dim

Dtype = Literal["none", "boolean", "int8", "e4m3", "e5m2", "fp16", "bf16", "fp32", "fp64"]
DTYPES: dict[torch.dtype, Dtype] = {
    torch.bool: "boolean",
    torch.int8: "int8",
    torch.float8_e4m3fn: "e4m3",
    torch.float8_e5m2: "e5m2",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
}


@dataclass(frozen=True)
class Variant:
    """Its fields reach the device code as the constants of `struct Config`."""

    file: ClassVar[str]

    @property
    def label(self) -> tuple[str, ...]:
        """What tells this variant's kernels from another's in a profile."""
        return ()

    def suffix(self, arch: int) -> str:
        """What `NAMED` in csrc/ adds to a kernel's job."""
        return "_".join(("", f"sm{arch}", *self.label))

    def program(self, arch: int) -> Program:
        constants = "".join(
            f"  static constexpr auto {name} = {f'Dtype::{value}' if isinstance(value, str) else str(value).lower()};\n"
            for name, value in dataclasses.asdict(self).items()
        )
        naming = f"#define NAMED(job) job##{self.suffix(arch)}\n"
        source = f'#include "ptx/types.cuh"\n{naming}struct Config {{\n{constants}}};\n#include "{self.file}"\n'
        return Program(Path(self.file).stem, source, _sources(), f"sm_{arch}{'a' if arch == 90 else ''}")


@dataclass(frozen=True)
class Probe(Variant):
    file = "probe.cu"


@dataclass(frozen=True)
class Summarize(Variant):
    file = "attention/summarize.cu"

    mask_type: Dtype

    @property
    def label(self) -> tuple[str, ...]:
        return (self.mask_type,)


@dataclass(frozen=True)
class Quantize(Variant):
    file = "quantize/passes.cu"

    dtype: Dtype
    key_width: int  # 0 if there are only values
    value_width: int  # 0 if there are only keys
    stages: int  # tiles that a block keeps in shared memory
    shares: bool  # a tensor says which keys count
    code_type: Dtype = "int8"  # of the keys
    packed: bool = False
    queries: bool = False  # stand in for the keys
    norm: bool = False
    rotary: bool = False
    interleaved: bool = False
    most_chunks: int = 64  # that a head is tallied in; each of its blocks reads them all

    @property
    def label(self) -> tuple[str, ...]:
        keys = ("q" if self.queries else "k", self.code_type) if self.key_width else ()
        return *keys, *(("v", "e4m3") if self.value_width else ()), self.dtype


class MaskKind(NamedTuple):
    mask_type: Dtype = "none"
    key_mask: bool = False  # it has one row
    mask_is_added: bool = False  # the kernel may need its entries, and not only its summary
    mask_copy_bytes: int = 0  # that one copy to shared memory moves; 0 if its entries are read where they lie


@dataclass(frozen=True)
class Forward(Variant):
    """Causality, windows, lengths and sinks cost the inner loop nothing, so every variant takes them."""

    file = "sm90/forward.cu"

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
    # The fields of MaskKind, and those of Tiles.
    mask_type: Dtype
    key_mask: bool
    mask_is_added: bool
    mask_copy_bytes: int
    stages: int
    query_stages: int
    queries_in_registers: bool
    late_steps: int
    groups: int
    keys: int
    totals_replace_queries: bool
    cache_type: Dtype = "none"  # of K and V in memory, if they lie in a KV cache
    unrounded_sums: bool = False  # of FP8 weights, for the remainder
    hasty: bool = False  # the softmax checks its weights afterwards, instead of looking for the largest score
    stages_output: bool = False  # in the queries' room, for the copy engine
    flush_keys: int = 512  # that the FP8 accumulator adds before it moves to fp32
    shared_bytes: int = SHARED_BYTES

    @property
    def label(self) -> tuple[str, ...]:
        dims = _dims(self.head_dim, self.value_dim)
        if self.cache_type != "none":
            return "exact", self.dtype, *dims, "cache", self.cache_type
        quantized = {"int8": "int8_fp8" if self.value_type == "e4m3" else "int8", "e4m3": "fp8"}
        return quantized.get(self.score_type, "exact"), self.dtype, *dims


@dataclass(frozen=True)
class GradientPasses(Variant):
    file = "gradient/passes.cu"

    dtype: Dtype
    fp8: bool
    head_dim: int
    value_dim: int
    width: int
    packed: bool
    softcap: bool
    dropout: bool

    @property
    def label(self) -> tuple[str, ...]:
        return "fp8" if self.fp8 else "exact", self.dtype, *_dims(self.head_dim, self.value_dim)


@dataclass(frozen=True)
class Backward(GradientPasses):
    file = "sm90/backward/main.cu"

    alibi: bool
    mask_type: Dtype
    # The fields of BackwardTiles.
    queries: int
    stages: int
    key_stages: int
    sum_stages: int
    shared_bytes: int = SHARED_BYTES

    @property
    def slices(self) -> int:
        return -(-self.width // 128)


@dataclass(frozen=True)
class Decode(Variant):
    file = "cache/decode.cu"

    dtype: Dtype  # of the queries and the output
    cache_type: Dtype
    qv: bool
    softcap: bool
    alibi: bool
    head_dim: int
    value_dim: int
    # The fields of DecodeTiles.
    row_warps: int
    slices: int
    stages: int
    blocks: int
    shared_bytes: int

    @property
    def label(self) -> tuple[str, ...]:
        return "exact", self.dtype, *_dims(self.head_dim, self.value_dim), "cache", self.cache_type


@dataclass(frozen=True)
class Append(Variant):
    file = "cache/append.cu"

    dtype: Dtype  # of the queries
    new_type: Dtype
    cache_type: Dtype
    table_type: Dtype  # of cos and sin; "none" without a rotary
    interleaved: bool

    @property
    def label(self) -> tuple[str, ...]:
        return (self.dtype,)


def _dims(head_dim: int, value_dim: int) -> tuple[str, ...]:
    return (f"d{head_dim}",) if head_dim == value_dim else (f"d{head_dim}", f"dv{value_dim}")


def bytes_of(dtype: Dtype) -> int:
    return next(known.itemsize for known, name in DTYPES.items() if name == dtype)


def forward_variant(call: Call, mask: MaskKind, with_remainder: bool = False) -> Forward:
    out = DTYPES[call.out_dtype]
    given, cache_type = (out, DTYPES[call.cache_dtype]) if isinstance(call, CacheCall) else (DTYPES[call.dtype], "none")
    score_type = given if call.precision == "exact" else _code_type(call)
    value_type = "e4m3" if call.fp8_values else given
    quantized_keys = score_type != given
    head_dim = stored_width(call.head_dim) if quantized_keys else tile_dim(call.head_dim)
    value_dim = tile_dim(call.value_dim)
    query_type = "int8" if "q" in call.staged else given
    operands = Operands(bytes_of(query_type), bytes_of(score_type), bytes_of(value_type), head_dim, value_dim)
    terms: dict[str, Any] = {
        "softcap": call.softcap > 0,
        "alibi": "alibi_slopes" in call.options,
        "dropout": call.dropout_p > 0,
    }
    crowded = mask.mask_type != "none" and any(terms.values())
    # Tiles affect the rounding, so they depend on the mask's dtype but not on its strides.
    entry_bytes = bytes_of(mask.mask_type) if mask.mask_type in ("fp16", "bf16", "fp32") else 0
    tiles = forward_tiles(operands, entry_bytes * (4 if mask.key_mask else GROUP_ROWS), crowded)  # 4 warps
    if tiles is None:
        tiles, mask = forward_tiles(operands, 0, crowded), mask._replace(mask_copy_bytes=0)
    assert tiles is not None
    masks_dearly = mask.mask_type not in ("none", "boolean") or (quantized_keys and mask.mask_type == "boolean")
    lacks_registers = any(terms.values()) or masks_dearly or cache_type == "e4m3"
    output_fits = 2 * value_dim <= operands.query_bytes * head_dim
    return Forward(
        dtype=out,
        query_type=query_type,
        score_type=score_type,
        value_type=value_type,
        quantized_keys=quantized_keys,
        head_dim=head_dim,
        value_dim=value_dim,
        packed=call.layout == "packed",
        **terms,
        **mask._asdict(),
        **tiles._asdict(),
        cache_type=cache_type,
        unrounded_sums=with_remainder and call.fp8_values,
        # FP8 weights outgrow their range too often, and two warpgroups gain nothing.
        hasty=not call.fp8_values and tiles.groups == 3 and not lacks_registers,
        # With one stage the next queries would have to wait, and a packed sequence's end is not the tensor's.
        stages_output=tiles.query_stages > 1 and output_fits and call.layout != "packed" and cache_type == "none",
    )


def backward_variants(call: Call, mask_type: Dtype) -> tuple[GradientPasses, Backward]:
    fp8, dims = call.precision == "fp8", (stored_width(call.head_dim), stored_width(call.value_dim))
    width, softcap, dropout = 1 << (max(dims) - 1).bit_length(), call.softcap > 0, call.dropout_p > 0
    common = DTYPES[call.dtype], fp8, *dims, width, call.layout == "packed", softcap, dropout
    alibi = "alibi_slopes" in call.options
    tiles = backward_tiles(width, fp8, softcap, crowded=alibi or dropout or mask_type != "none")
    return GradientPasses(*common), Backward(*common, alibi, mask_type, *tiles)


def decode_variant(call: CacheCall) -> Decode:
    queries = -(-call.q_len // call.batch) if call.layout == "packed" else call.q_len
    qv, rows = "qv" in call.options, queries * (call.heads // call.kv_heads)
    tiles = decode_tiles(call.head_dim, call.value_dim, call.cache_dtype.itemsize, rows, qv)
    terms = call.softcap > 0, "alibi_slopes" in call.options
    return Decode(DTYPES[call.out_dtype], DTYPES[call.cache_dtype], qv, *terms, call.head_dim, call.value_dim, *tiles)


def quantize_variant(call: Call, shares: bool) -> Quantize:
    key_width = 0 if call.dtype == torch.float8_e4m3fn else stored_width(call.head_dim)
    value_width = stored_width(call.value_dim) if call.fp8_values else 0
    sizes = key_width, value_width, _quantize_stages(max(key_width, value_width))
    return Quantize(DTYPES[call.dtype], *sizes, shares, _code_type(call), call.layout == "packed")


def staging_variant(staging: Staging, shares: bool) -> Quantize:
    width = stored_width(staging.dim)
    return Quantize(
        DTYPES[staging.dtype],
        key_width=0 if staging.role == "v" else width,
        value_width=width if staging.role == "v" else 0,
        stages=_quantize_stages(width),
        shares=shares,
        queries=staging.role == "q",
        norm=staging.norm_eps is not None,
        rotary=staging.rotary_dim > 0,
        interleaved=staging.rotary_dim > 0 and staging.interleaved,
    )


def _quantize_stages(width: int) -> int:
    return 4 if width == 64 else 3


def _code_type(call: Call) -> Dtype:
    return "e4m3" if call.precision == "fp8" else "int8"


@functools.cache
def load(variant: Variant, name: str, device: Capabilities, threads: int, shared_bytes: int = 0) -> Kernel:
    """One of a variant's kernels, ready to launch on the device."""
    assert device.arch is not None
    cubin = _cubin(variant, device.arch)
    with context(device.device.index):
        return Kernel(cubin, name + variant.suffix(device.arch), threads, shared_bytes)


@functools.cache
def _cubin(variant: Variant, arch: int) -> bytes:
    return cache.cubin(variant.program(arch))


@functools.cache
def _sources() -> dict[str, str]:
    root = Path(meta.__file__).parents[1] / "csrc"  # beside meta/, whether installed or not
    return {path.relative_to(root).as_posix(): path.read_text(encoding="utf-8") for path in root.rglob("*.cu*")}
