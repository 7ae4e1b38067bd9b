"""Sizes the order of work that csrc/attention/schedule.cuh follows."""

from typing import NamedTuple

from ...meta.call import Call
from ...meta.device import Capabilities
from .variants import GROUP_ROWS, Forward

_FEW_WAVES = 8


class Schedule(NamedTuple):
    jobs: int
    ranks: int
    section_heads: int
    first_section_heads: int
    first_shared: int
    sharers: int


def schedule(call: Call, device: Capabilities, variant: Forward) -> Schedule:
    heads = call.batch * call.heads
    ranks = -(-call.q_len // (variant.groups * GROUP_ROWS))
    tiles = heads * ranks

    item_bytes = sum(1 if dtype in ("int8", "e4m3") else 2 for dtype in (variant.score_type, variant.value_type))
    # Each half of L2 keeps its own copy of what its multiprocessors read, and q and out pass through as well.
    kv_heads = max(1, device.l2_cache // 3 // (call.k_len * call.head_dim * item_bytes))
    section = min(heads, kv_heads * (call.heads // call.kv_heads))

    last_wave = (tiles - 1) % device.multiprocessors + 1
    sharers = min(variant.groups, device.multiprocessors // last_wave)
    # Causal tiles differ in length, so after the first wave there are no waves.
    shared = last_wave if sharers > 1 and (tiles == last_wave or not call.is_causal) else 0
    return Schedule(tiles + shared * (sharers - 1), ranks, section, (heads - 1) % section + 1, tiles - shared, sharers)


def needs_counter(call: Call, device: Capabilities, order: Schedule) -> bool:
    """Whether blocks should take jobs as they come free. Clearing the counter costs more than a few even waves gain."""
    return order.jobs > device.multiprocessors * (1 if call.is_causal else _FEW_WAVES)
