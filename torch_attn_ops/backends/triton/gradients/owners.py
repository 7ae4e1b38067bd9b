"""The roles that own a sum: which tiles each visits, and how it writes its gradients."""

import triton
import triton.language as tl

from ..bounds import KeyTiles, key_tiles, sees_a_key, transposed
from ..config import Config
from ..masks import list_of, listed_before, listed_tile
from ..memory import Channels, load_channels, store_tile
from ..queries import Parts
from .problem import KEYS, Inputs, Operands, Place, Problem, Role, place_of
from .step import slice_start, step
from .tables import load_softmax
from .tokens import Tokens, load_parts


@triton.jit
def sum_for_queries(
    inputs: Inputs, gradients: Operands, place: Place, first_row: tl.tensor, config: Config, role: Role
) -> None:
    rows = first_row + tl.arange(0, config.QUERIES)
    held = None
    if config.HOLDS_QUERIES:
        own = Tokens(place.head, first_row, tl.arange(0, config.QUERIES), sees_a_key(place.bounds, rows))
        held = (
            load_parts(inputs.factors.q, own, config.qk, config.QUANTIZED),
            load_parts(inputs.factors.grad_out, own, config.v, config.QUANTIZED),
        )
    tiles = key_tiles(place.bounds, first_row, config.QUERIES, config.KEYS, config.LEFT)
    sums = _visit(_zeros(config.QUERIES, role.qk), inputs, place, held, first_row, tiles, config, role)

    softmax = load_softmax(inputs.tables, place.flat_row + first_row, rows < place.q_room, config.QUERIES)
    live = (rows < place.q_room) & (softmax.lse != float("inf"))
    for part in tl.static_range(role.qk.PARTS):
        column, result = slice_start(config.qk, role.qk, role) + part * role.qk.WIDTH, sums[part]
        if config.QUANTIZED and inputs.terms.softcap is None:
            mean = load_channels(inputs.scales.key_mean, place.channel_row, column, config.qk)
            result = tl.fma(
                tl.load(inputs.tables.totals + place.flat_row + rows, live, other=0.0)[:, None], mean[None, :], result
            )
        result = tl.where(live[:, None], result * inputs.scale, 0.0)
        store_tile(gradients.q, place.head, first_row, place.q_room, column, role.qk.SIZE, result)


@triton.jit
def sum_for_keys(
    inputs: Inputs,
    gradients: Operands,
    problem: Problem,
    sequence: tl.tensor,
    place: Place,
    first_key: tl.tensor,
    config: Config,
    role: Role,
) -> None:
    """`place` is that of the first of the query heads that share these keys."""
    exists = first_key + tl.arange(0, config.KEYS) < place.bounds.k_len
    held = None
    if config.HOLDS_QUERIES:
        own = Tokens(place.factor_head, first_key, tl.arange(0, config.KEYS), exists)
        held = (
            load_parts(inputs.factors.k, own, config.qk, config.QUANTIZED),
            load_parts(inputs.factors.v, own, config.v, config.QUANTIZED),
        )
    tiles = _query_tiles(place, first_key, config)
    sums = _zeros(config.KEYS, role.qk) + _zeros(config.KEYS, role.v)
    for head in range(place.head.index, place.head.index + problem.heads // problem.kv_heads):
        member = place_of(problem, sequence, tl.cast(head, tl.int32), config.QUANTIZED)
        sums = _visit(sums, inputs, member, held, first_key, tiles, config, role)

    for part in tl.static_range(role.qk.PARTS):
        column = slice_start(config.qk, role.qk, role) + part * role.qk.WIDTH
        result = tl.where(exists[:, None], sums[part] * inputs.scale, 0.0)
        store_tile(gradients.k, place.k_head, first_key, place.k_room, column, role.qk.SIZE, result)
    for part in tl.static_range(role.v.PARTS):
        column = slice_start(config.v, role.v, role) + part * role.v.WIDTH
        result = tl.where(exists[:, None], sums[role.qk.PARTS + part], 0.0)
        if inputs.dropout is not None:
            result *= inputs.dropout.gain
        store_tile(gradients.v, place.k_head, first_key, place.k_room, column, role.v.SIZE, result)


@triton.jit
def sum_for_mask(
    inputs: Inputs,
    gradient: tl.tensor,
    problem: Problem,
    batch: tl.tensor,
    heads: tl.tensor,
    config: Config,
    role: Role,
) -> None:
    """`gradient` is contiguous. Its `batch` and `heads` are the call's, or 1."""
    height, width = problem.q_len if role.KEEPS_ROWS else 1, problem.k_len if role.KEEPS_KEYS else 1
    q_tiles, k_tiles = tl.cdiv(height, config.QUERIES), tl.cdiv(width, config.KEYS)
    flat_head, key_tile = tl.program_id(0) // k_tiles // q_tiles, tl.program_id(0) % k_tiles
    first_row, first_key = tl.program_id(0) // k_tiles % q_tiles * config.QUERIES, key_tile * config.KEYS
    sums = (tl.zeros((config.QUERIES, config.KEYS), tl.float32),)
    shared_heads = problem.heads // heads
    for member in range(problem.batch // batch * shared_heads):
        sequence, head = flat_head // heads + member // shared_heads, flat_head % heads + member % shared_heads
        place = place_of(problem, sequence, head, config.QUANTIZED)
        if role.KEEPS_ROWS:
            tiles = key_tiles(place.bounds, first_row, config.QUERIES, config.KEYS, config.LEFT)
            first, end = tiles.first, tiles.end
            if role.KEEPS_KEYS:
                first, end = tl.maximum(first, key_tile), tl.minimum(end, key_tile + 1)
        else:
            tiles = _query_tiles(place, first_key, config)
            first, end = tiles.first, tiles.end
        for index in range(end - first):
            row = first_row if role.KEEPS_ROWS else (end - 1 - index) * config.QUERIES
            key = (end - 1 - index) * config.KEYS if role.KEEPS_ROWS else first_key
            sums = step(sums, inputs, place, None, row, key, None, config, role, EDGE=True)

    result = sums[0]
    if not role.KEEPS_ROWS:
        result = tl.sum(result, 0, keep_dims=True)
    if not role.KEEPS_KEYS:
        result = tl.sum(result, 1, keep_dims=True)
    rows, keys = first_row + tl.arange(0, result.shape[0])[:, None], first_key + tl.arange(0, result.shape[1])[None, :]
    tl.store(
        gradient + (flat_head.to(tl.int64) * height + rows) * width + keys, result, (rows < height) & (keys < width)
    )


@triton.jit
def _zeros(TOKENS: tl.constexpr, cut: Channels) -> Parts:
    parts: Parts = ()
    for _ in tl.static_range(cut.PARTS):
        parts += (tl.zeros((TOKENS, cut.WIDTH), tl.float32),)
    return parts


@triton.jit
def _query_tiles(place: Place, first_key: tl.tensor, config: Config) -> KeyTiles:
    tiles: KeyTiles = key_tiles(transposed(place.bounds), first_key, config.KEYS, config.QUERIES, True)
    return tiles


@triton.jit
def _visit(
    sums: Parts,
    inputs: Inputs,
    place: Place,
    held: "tuple[Parts, Parts] | None",
    own: tl.tensor,
    tiles: KeyTiles,
    config: Config,
    role: Role,
) -> Parts:
    """The loop of one head, for the tile that begins at token `own`."""
    first_whole, end_whole, end = tiles.first_whole, tiles.end_whole, tiles.end
    if role.SHORTCUT:
        end_whole = tl.where(tl.load(inputs.extreme + place.flat_head) != 0, first_whole, end_whole)
    if config.KEY_MASK and role.OWNS == KEYS:
        listing, own_tile = list_of(inputs.mask, place.head, own // config.KEYS), own // config.KEYS
        shown = listed_before(listing, own_tile + 1) > listed_before(listing, own_tile)
        first_whole = tl.where(shown, first_whole, tiles.first)
        end_whole, end = tl.where(shown, end_whole, tiles.first), tl.where(shown, end, tiles.first)

    before = first_whole - tiles.first
    for index in tl.range(before + end - end_whole, num_stages=1):
        tile = tl.where(index < before, tiles.first + index, end_whole - before + index)
        sums = _meet(sums, inputs, place, held, own, tile, None, config, role, EDGE=True)
    # The tests around the loops, and the entry that is loaded a step early, are for the same reasons as the forward's.
    if inputs.mask is None or (config.KEY_MASK and role.OWNS == KEYS):
        if end_whole > first_whole:
            for index in range(end_whole - first_whole):
                sums = _meet(sums, inputs, place, held, own, end_whole - 1 - index, None, config, role, EDGE=False)
    else:
        listing = list_of(inputs.mask, place.head, own // (config.KEYS if role.OWNS == KEYS else config.QUERIES))
        low, high = listed_before(listing, first_whole), listed_before(listing, end_whole)
        if high > low:
            entry = listed_tile(listing, high - 1)
            for index in range(high - low):
                following = listed_tile(listing, high - 2 - index)
                sums = _meet(sums, inputs, place, held, own, entry >> 1, (entry & 1) != 0, config, role, EDGE=False)
                entry = following
    return sums


@triton.jit
def _meet(
    sums: Parts,
    inputs: Inputs,
    place: Place,
    held: "tuple[Parts, Parts] | None",
    own: tl.tensor,
    tile: tl.tensor,
    mixed: "tl.tensor | None",
    config: Config,
    role: Role,
    EDGE: tl.constexpr,
) -> Parts:
    first_row = tile * config.QUERIES if role.OWNS == KEYS else own
    first_key = own if role.OWNS == KEYS else tile * config.KEYS
    return step(sums, inputs, place, held, first_row, first_key, mixed, config, role, EDGE)
