"""Launches the kernel of csrc/quantize/."""

import functools
import math
import struct
from typing import NamedTuple

import torch
from torch import Tensor

from ...jit import JitError, driver
from ...meta.call import Call, Tensors
from ...meta.device import Capabilities
from ...meta.quantized import KEY_BLOCK, Extent, QuantizedQueries, stored_fields
from ...meta.staging import Form, Sources, Staging
from ..masks import key_shares
from . import arguments
from .arguments import DIVISOR, NO_FORM, QUANTIZED, ROWS, TOKENS, Addresses, divisor, pointer, rows_in, table
from .tiles import HOPPER
from .variants import Quantize, arch_of, load, quantize_variant, staging_variant

_THREADS = 256
_ALIGNMENT = 512  # of each field, as torch's allocator would give it
_PARAMS = struct.Struct(f"={2 * ROWS}{2 * QUANTIZED}3Q{4 * 'Q2q'}{TOKENS}3ifQq")  # the start of QuantizeParams
_SIZES = struct.Struct(f"={2 * DIVISOR}3i2?")  # the rest
_NO_TABLE = table(None)


class _Plan(NamedTuple):
    """All of a launch that does not depend on addresses."""

    kernel: driver.Kernel
    blocks: int
    cluster: int  # 0 for none
    in_cluster: bytes  # the sizes for the one launch of a cluster
    in_turn: list[bytes]  # and for each of those that take its place
    tallies: int  # words

    def launch(self, params: bytes, stream: int) -> None:
        if self.cluster:
            try:
                self.kernel.launch(self.blocks, params + self.in_cluster, stream, cluster=self.cluster)
                return
            except JitError:  # the stream has only a part of the card, which is too small for such a cluster
                pass
        for earlier, sizes in enumerate(self.in_turn):
            self.kernel.launch(self.blocks, params + sizes, stream, dependent=earlier > 0)


class _Places(NamedTuple):
    """Where a call's fields begin in one allocation, in bytes. A form that the call does not use has none."""

    keys: list[int]
    values: list[int]
    tallies: int
    size: int


class Forms(NamedTuple):
    """K's and V's, in one allocation: one for each field would take the host longer than the launches do."""

    memory: Tensor
    keys: Addresses
    values: Addresses

    def codes(self, call: Call) -> list[Tensor]:
        """The `data` of both forms, as bytes."""
        views = []
        for role, dim, form in ("k", call.head_dim, self.keys), ("v", call.value_dim, self.values):
            shape = stored_fields(role, call.key_extent, dim)[0][0]
            views.append(self.memory.narrow(0, form[0] - self.memory.data_ptr(), math.prod(shape)).view(shape))
        return views


def quantize(
    call: Call, device: Capabilities, tensors: Tensors, cleared: tuple[int, int] = (0, 0), *, zeroed: bool = False
) -> Forms:
    """The forms that the call's precision uses. The device's context must be current.

    `cleared` is an address and a count of words that are set to zero on the way, which saves the caller a launch.
    Unused blocks are left unwritten, unless `zeroed`.
    """
    shares = key_shares(tensors.attn_mask, tensors.seqused_k, call.batch, call.kv_heads, call.k_len)
    plan, places = _call_plan(call, device, shares is not None)
    memory = (tensors.k.new_zeros if zeroed else tensors.k.new_empty)(places.size, dtype=torch.uint8)
    start = memory.data_ptr()
    keys, values = [start + at for at in places.keys] or NO_FORM, [start + at for at in places.values] or NO_FORM
    params = _PARAMS.pack(
        *rows_in(call.layout, tensors.k),
        *rows_in(call.layout, tensors.v),
        *keys,
        *values,
        *(start + places.tallies if plan.tallies else 0, 0, pointer(tensors.v_descale), *table(shares), *3 * _NO_TABLE),
        *(pointer(tensors.cu_seqlens_k), pointer(tensors.seqused_k), call.batch, call.k_len),
        *(call.head_dim, call.value_dim, 0, 0.0, *cleared),
    )
    plan.launch(params, arguments.current_stream(call.device))
    return Forms(memory, keys, values)


def stage(staging: Staging, device: Capabilities, sources: Sources, form: Form) -> None:
    with_statistics = staging.role != "q" and sources.mean is None
    variant = staging_variant(staging, arch_of(device), sources.shares is not None)
    plan = _plan(variant, staging.extent, device, with_statistics)
    tallies = staging.extent.empty(plan.tallies) if with_statistics else None
    weight = None if sources.norm_weight is None else sources.norm_weight[None]
    params = _PARAMS.pack(
        *2 * arguments.rows(sources.x, sources.x.stride()),
        *2 * ([*arguments.quantized(form), 0] if isinstance(form, QuantizedQueries) else arguments.quantized(form)),
        *(pointer(tallies), pointer(sources.mean), 0, *table(sources.shares)),
        *(*table(weight), *table(sources.cos), *table(sources.sin)),
        *(0, 0, staging.batch, staging.tokens),
        *(staging.dim, staging.dim, staging.rotary_dim, staging.norm_eps or 0.0, 0, 0),
    )
    with driver.context(staging.device.index):
        plan.launch(params, arguments.current_stream(staging.device))


@functools.lru_cache(maxsize=1024)
def _call_plan(call: Call, device: Capabilities, shares: bool) -> tuple[_Plan, _Places]:
    extent, from_floats = call.key_extent, call.dtype != torch.float8_e4m3fn
    plan = _plan(quantize_variant(call, arch_of(device), shares), extent, device, from_floats)
    keys = stored_fields("k", extent, call.head_dim) if from_floats else []
    values = stored_fields("v", extent, call.value_dim) if call.fp8_values else []
    starts = [0]
    for shape, dtype in [*keys, *values, ((plan.tallies,), torch.int32)]:
        starts.append(starts[-1] + -(-math.prod(shape) * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT)
    end = len(keys + values)
    return plan, _Places(starts[: len(keys)], starts[len(keys) : end], starts[end], starts[-1])


@functools.lru_cache(maxsize=1024)
def _plan(variant: Quantize, extent: Extent, device: Capabilities, with_statistics: bool) -> _Plan:
    kernel, clusters = _kernel(variant, device)
    batch, heads, tile_slots = extent.blocks
    wholes = ((variant.key_width > 0) + (variant.value_width > 0)) * batch * heads
    if extent.packed:  # a cluster's size would have to suit the longest sequence, which only the device knows
        parts, clustered = extent.tokens // (variant.stages * KEY_BLOCK) + extent.batch, False
        chunk_slots = tile_slots
    else:
        parts, clustered = _division(variant, device, wholes, tile_slots, with_statistics)
        chunk_slots = min(variant.most_chunks, tile_slots)
    resident = parts * clusters[parts] if clustered else clusters[1]
    sizes = *divisor(heads), *divisor(parts), chunk_slots, tile_slots, resident
    tallies = wholes * chunk_slots * variant.width * with_statistics
    in_turn = [_SIZES.pack(*sizes, True, False)] * with_statistics + [_SIZES.pack(*sizes, False, True)]
    return _Plan(kernel, wholes * parts, parts * clustered, _SIZES.pack(*sizes, True, True), in_turn, tallies)


@functools.lru_cache(maxsize=1024)
def _division(variant: Quantize, device: Capabilities, wholes: int, tiles: int, may_cluster: bool) -> tuple[int, bool]:
    """Into how many parts to cut each head's keys or values, and whether those form a cluster.

    Without clusters the passes are two launches, and every tile is read twice. But more blocks can share a head.
    """
    _, clusters = _kernel(variant, device)
    size = variant.width / 128

    def microseconds(choice: tuple[int, bool]) -> float:  # of what differs between choices, fitted on an H100
        parts, clustered = choice
        own, at_once = -(-tiles // parts), clusters[parts] if clustered else clusters[1] // parts
        read_again = max(1 - variant.stages / own, 0) if clustered else 1
        waves, each_multiprocessor = -(-wholes // at_once), wholes * tiles / device.multiprocessors
        return waves * (0.4 + 1.1 * size * own) + 0.9 * size * each_multiprocessor * read_again

    choices = [(parts, True) for parts in clusters if may_cluster and device.arch == HOPPER]
    choices += [(parts, False) for parts in range(1, min(variant.most_chunks, clusters[1]) + 1)]
    return min(choices, key=microseconds)


@functools.cache
def _kernel(variant: Quantize, device: Capabilities) -> tuple[driver.Kernel, dict[int, int]]:
    """With how many clusters of each size the card runs at a time. Single blocks count as clusters of one."""
    kernel = load(variant, "attn_quantize", device, _THREADS, variant.shared_bytes)
    if device.arch != HOPPER:
        return kernel, {1: variant.blocks * device.multiprocessors}
    with driver.primary(device.device.index):
        return kernel, kernel.resident_clusters()
