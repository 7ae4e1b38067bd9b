"""Sizes the order of work that csrc/attention/schedule.cuh follows."""

from typing import NamedTuple

from ...meta.cache import CacheCall
from ...meta.call import Call
from ...meta.device import Capabilities
from ...meta.quantized import KEY_BLOCK
from .tiles import GROUP_ROWS
from .variants import Backward, Forward, bytes_of

_FEW_WAVES = 8


class Schedule(NamedTuple):
    jobs: int
    ranks: int = 0
    section_heads: int = 0
    first_section_heads: int = 0
    first_shared: int = 0
    sharers: int = 0
    cached_keys: int = 0


def schedule(call: Call, device: Capabilities, variant: Forward) -> Schedule:
    tile_queries = variant.groups * GROUP_ROWS
    key_bytes = call.head_dim * bytes_of(variant.score_type) + call.value_dim * bytes_of(variant.value_type)
    # Each half of L2 keeps its own copy of what its multiprocessors read, and q and out pass through as well.
    cached_keys = device.l2_cache // 3 // key_bytes
    if call.layout == "packed":
        return Schedule(call.heads * (call.q_len // tile_queries + call.batch + 2), cached_keys=cached_keys)

    heads = call.batch * call.heads
    ranks = -(-call.q_len // tile_queries)
    tiles = heads * ranks
    section = min(heads, max(1, cached_keys // call.k_len) * (call.heads // call.kv_heads))

    last_wave = (tiles - 1) % device.multiprocessors + 1
    sharers = min(variant.groups, device.multiprocessors // last_wave)
    # If tiles differ in length, then after the first wave there are no waves.
    shared = last_wave if sharers > 1 and (tiles == last_wave or not _uneven(call)) else 0
    return Schedule(tiles + shared * (sharers - 1), ranks, section, (heads - 1) % section + 1, tiles - shared, sharers)


def backward_schedule(call: Call, device: Capabilities, variant: Backward) -> Schedule:
    """Its ranks are tiles of keys. Those of one head start soon after each other, and so share its queries in L2."""
    slices = variant.slices
    if call.layout == "packed":
        return Schedule(call.heads * (call.k_len // KEY_BLOCK + call.batch + 2) * slices)
    heads, ranks = call.batch * call.heads, -(-call.k_len // KEY_BLOCK)
    section = min(heads, max(1, 2 * device.multiprocessors // (ranks * slices)))
    return Schedule(heads * ranks * slices, ranks, section, (heads - 1) % section + 1)


def needs_counter(call: Call, device: Capabilities, order: Schedule) -> bool:
    """Whether blocks should take jobs as they come free. Clearing the counter costs more than a few even waves gain."""
    return order.jobs > device.multiprocessors * (1 if _uneven(call) else _FEW_WAVES)


def _uneven(call: Call) -> bool:
    hiding = {"attn_mask", "window_size", "cu_seqlens_q", "seqused_q", "seqused_k"}
    return call.is_causal or isinstance(call, CacheCall) or not hiding.isdisjoint(call.options)
