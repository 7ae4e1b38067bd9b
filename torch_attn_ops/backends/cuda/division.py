"""How Hopper's multiprocessors divide a dense forward call: whichever way a small model of its time favours.

Times are in periods. In one, each of a block's warpgroups takes a tile of keys. They were measured on an H100.
"""

from collections.abc import Iterator
from typing import NamedTuple

from ...meta.cache import CacheCall
from ...meta.call import Call
from .forward_variants import Sm90Forward
from .tiles import GROUP_ROWS

_TILE = 1.7  # to begin and end a tile of queries, or a piece of one
_CUT = 2.5  # to clear the flags, and to hand a piece over
_JOIN = 0.6  # for each piece
_PARTS = (2, 3, 4, 5, 6, 8, 11, 16, 24)  # that are tried
_MANY_WAVES = 16  # beyond which the last one matters too little
_WORTH = 0.98  # of the plainest way's time, that another has to beat


class Cuts(NamedTuple):
    """Of the last wave's tiles. See csrc/attention/cuts.cuh."""

    tiles: int = 0
    parts: int = 1
    parts_a_job: int = 1

    @property
    def jobs(self) -> int:
        return -(-self.tiles * self.parts // self.parts_a_job)


class Division(NamedTuple):
    groups: int  # of 64 queries in a tile
    cuts: Cuts = Cuts()


def divide(call: Call, variant: Sm90Forward, blocks: int, cached_keys: int) -> Division:
    if call.layout == "packed":
        return Division(variant.groups)
    ranks = _ranks(call, variant.groups)
    plain = Division(-(-call.q_len // (ranks * GROUP_ROWS)))  # four groups are better as two and two
    if call.batch * call.heads * ranks > _MANY_WAVES * blocks:
        return plain
    times = {
        Division(groups, cuts): time
        for groups in range(plain.groups, 0, -1)
        for cuts, time in _ways(call, variant, groups, blocks, cached_keys)
    }
    return min(times, key=lambda way: times[way] * (_WORTH if way == plain else 1))


def is_uneven(call: Call) -> bool:
    """Whether tiles may differ in length."""
    hiding = {"attn_mask", "window_size", "cu_seqlens_q", "seqused_q", "seqused_k"}
    return call.is_causal or isinstance(call, CacheCall) or not hiding.isdisjoint(call.options)


def _pace(variant: Sm90Forward) -> tuple[float, ...]:
    """The time for a tile of keys with one warpgroup at work, with two, and with three."""
    return (0.75, 1) if variant.groups == 2 else (0.65, 0.85, 1) if variant.head_dim == 64 else (0.6, 0.75, 1)


def _ranks(call: Call, groups: int) -> int:
    return -(-call.q_len // (groups * GROUP_ROWS))


def _ways(call: Call, variant: Sm90Forward, groups: int, blocks: int, cached_keys: int) -> Iterator[tuple[Cuts, float]]:
    heads, ranks, pace = call.batch * call.heads, _ranks(call, groups), _pace(variant)
    rows = -(-call.q_len // GROUP_ROWS)
    full, least = pace[min(groups, rows) - 1], pace[(rows - 1) % groups]  # a head's last tile has what is left
    longest, shortest = (keys / variant.keys for keys in _keys_seen(call, groups * GROUP_ROWS))
    first, last = full * longest + _TILE, least * shortest + _TILE
    mean = ((ranks - 1) * (full * (longest + shortest) / 2 + _TILE) + last) / ranks
    waves, rest = divmod(heads * ranks - 1, blocks)
    rest += 1
    if waves and is_uneven(call):  # the longest go first, and the others fill the gaps
        yield Cuts(), max(first, heads * ranks * mean / blocks + last / 2)
        return
    yield Cuts(), waves * mean + (last if waves and rest <= heads else first)

    # Pieces that start at different keys share no loads, so they have to find their keys in L2.
    spread = rest * call.k_len * call.kv_heads <= 2 * cached_keys * ranks * call.heads
    # Cuts change the order of a row's sums, so with them its bits depend on the rest of the call.
    for parts in () if call.deterministic or isinstance(call, CacheCall) else _PARTS:
        taken = -(-rest * parts // blocks)
        if taken < parts <= longest / 2 and (taken == 1 or spread):
            periods = full * (-(-longest * taken // parts) + _JOIN * ((parts - 1) // taken))
            yield Cuts(rest, parts, taken), waves * mean + periods + _CUT + _TILE * (1 + (parts % taken > 0))


def _keys_seen(call: Call, queries: int) -> tuple[int, int]:
    """By a head's last so many queries, and by its first. Masks and lengths on the device count as hiding nothing."""
    left, right = (call.k_len + call.q_len if side is None else side for side in call.reach)
    diagonal = call.k_len - call.q_len if call.align == "bottom_right" else 0

    def seen(start: int) -> int:
        return max(0, min(call.k_len, start + queries + diagonal + right) - max(0, start + diagonal - left))

    return max(seen(call.q_len - queries), seen(0)), min(seen(call.q_len - queries), seen(0))
