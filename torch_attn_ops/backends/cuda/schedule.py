"""Sizes the order of work that csrc/attention/schedule.cuh follows."""

from typing import NamedTuple

from ...meta.call import Call
from ...meta.device import Capabilities
from ...meta.quantized import KEY_BLOCK
from .arguments import UNBOUNDED
from .division import Cuts, Division, divide, is_uneven
from .forward_variants import Sm90Forward, TiledForward
from .tiles import GROUP_ROWS
from .variants import Backward, bytes_of

_FEW_WAVES = 8
_BUNDLED_WAVES = 6
_LATE_TILES = 8


class Schedule(NamedTuple):
    jobs: int
    ranks: int = 0
    section_heads: int = 0
    first_section_heads: int = 0
    groups: int = 0
    mirrored: int = UNBOUNDED
    cached_keys: int = 0


def schedule(call: Call, device: Capabilities, variant: TiledForward) -> tuple[Schedule, Cuts]:
    key_bytes = call.head_dim * bytes_of(variant.score_type) + call.value_dim * bytes_of(variant.value_type)
    # Each half of L2 keeps its own copy of what its multiprocessors read, and q and out pass through as well.
    cached_keys = device.l2_cache // 3 // key_bytes
    groups, cuts = Division(variant.groups)
    if isinstance(variant, Sm90Forward):  # whose blocks stay resident; other cards deal the jobs out themselves
        groups, cuts = divide(call, variant, device.multiprocessors, cached_keys)
    if call.layout == "packed":
        slots = call.q_len // (groups * GROUP_ROWS) + call.batch + 2
        return Schedule(call.heads * slots, cached_keys=cached_keys), cuts

    heads, ranks = call.batch * call.heads, -(-call.q_len // (groups * GROUP_ROWS))
    # Tiles that are alike need no ranking. A head's then run together, and every wave draws as much from memory.
    alike = not is_uneven(call) and -(-call.q_len // GROUP_ROWS) % groups == 0
    section = min(heads, (1 if alike else max(1, cached_keys // call.k_len)) * (call.heads // call.kv_heads))
    order = Schedule(heads * ranks - cuts.tiles + cuts.jobs, ranks, section, (heads - 1) % section + 1, groups)
    waves = (order.jobs - 1) // device.multiprocessors
    if isinstance(variant, Sm90Forward) and waves and not cuts.tiles and not needs_counter(call, device, order):
        # The last wave then goes to the blocks that had the end of the one before, where the tiles are smallest.
        order = order._replace(mirrored=(waves - 1) * device.multiprocessors)
    return order, cuts


class BackwardOrder(NamedTuple):
    """The `Order` of csrc/sm90/backward/storage.cuh."""

    jobs: int
    key_tiles: int = 0
    late: int = 0
    section_bundles: int = 0
    first_bundle: int = 0


def backward_bundles(call: Call, device: Capabilities, variant: Backward) -> int:
    """Into how many bundles the query heads are divided: the fewest that fit in L2 and allow an even finish."""
    group = call.heads // call.kv_heads
    tiles = -(-call.k_len // KEY_BLOCK) * variant.slices * (1 if call.layout == "packed" else call.batch)
    most = min(group, _cached_heads(call, device) // 2, call.heads * tiles // (_BUNDLED_WAVES * device.multiprocessors))
    return call.heads // next((heads for heads in range(most, 1, -1) if group % heads == 0), 1)


def backward_order(call: Call, device: Capabilities, variant: Backward, bundles: int) -> BackwardOrder:
    """A bundle's key tiles start close together, and so share its queries and the sums of their dQ in L2."""
    slices = variant.slices
    if call.layout == "packed":
        return BackwardOrder(bundles * (call.k_len // KEY_BLOCK + call.batch + 2) * slices)
    total, key_tiles = call.batch * bundles, -(-call.k_len // KEY_BLOCK)
    cached = _cached_heads(call, device) // (call.heads // bundles)
    section = max(1, min(total, cached, 2 * device.multiprocessors // (key_tiles * slices)))
    sections = -(-total // section)
    late = min(key_tiles // 2, _LATE_TILES) if sections > 1 else 0
    rounds = sections * key_tiles + (late and late + 1)
    return BackwardOrder(rounds * section * slices, key_tiles, late, section, total - sections * section)


def _cached_heads(call: Call, device: Capabilities) -> int:
    """How many heads' q, dO and fp32 sums of dQ may be in use at once."""
    queries = -(-call.q_len // call.batch) if call.layout == "packed" else call.q_len
    return 2 * device.l2_cache // 3 // (queries * (6 * call.head_dim + 2 * call.value_dim))


def needs_counter(call: Call, device: Capabilities, order: Schedule) -> bool:
    """Whether blocks should take jobs as they come free. Clearing the counter costs more than a few even waves gain."""
    return order.jobs > device.multiprocessors * (1 if is_uneven(call) else _FEW_WAVES)
