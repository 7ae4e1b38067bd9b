"""The first pass: what each sequence uses, whether it is faulty, and how its work is cut into jobs.

Its records are all that the other kernels know of the lengths. A sequence's query rows, counted by token and then by
the query heads of one KV head, are cut into tiles, and its keys into pieces. A job is one tile and one piece, for every
KV head. Each sequence has at least one job, so that `find_sequence` can search them.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..launch import writes
from ..names import named
from ..sequences import Lengths, nearest, span_of

# The records are int32 (FIELDS, batch + 1). meta/cache.py defines the terms.
EXTRA_JOBS = tl.constexpr(0)  # how many jobs the sequences before this one have beyond their first
SOUND = tl.constexpr(1)  # not faulty
ROW = tl.constexpr(2)
BEGIN = tl.constexpr(3)
END = tl.constexpr(4)
FIRST_QUERY = tl.constexpr(5)
QUERIES = tl.constexpr(6)
PIECES = tl.constexpr(7)
FIRST_PARTIAL = tl.constexpr(8)  # with several pieces, their sums take `pieces * queries` tokens from this one on
FIELDS = 9

MAX_PIECES = tl.constexpr(256)
SEQUENCE_BLOCK = tl.constexpr(256)
PAGE_BLOCK = tl.constexpr(4096)


class Given(NamedTuple):
    """The tensors with a number for each sequence. All but the first may be None."""

    seqlens: Any
    batch_idx: Any
    leftpad: Any
    rotary_seqlens: Any


class Sizes(NamedTuple):
    batch: Any
    q_len: Any
    new_len: Any
    capacity: Any
    rows: Any
    positions: Any  # of the rotary's tables
    advance: Any  # 1 if queries turn at consecutive positions
    left: Any


class Usage(NamedTuple):
    sound: tl.tensor  # as far as can be told without the page table
    row: tl.tensor
    first_new: tl.tensor
    begin: tl.tensor
    end: tl.tensor
    first_query: tl.tensor
    queries: tl.tensor


class Cutting(NamedTuple):
    group: Any  # query heads for each KV head
    tile_rows: Any
    tile_keys: Any
    reach: Any  # the most keys that the rows of one tile see
    splits: Any  # the number of pieces, or 0 to give each sequence its share of `wanted_jobs`
    wanted_jobs: Any
    least_tiles: Any  # of keys, in such a share
    jobs: Any  # the most that are launched
    partials: Any  # the tokens that there is room for


@triton.jit
def field(records: tl.tensor, FIELD: tl.constexpr, sequence: tl.tensor, batch: tl.tensor) -> tl.tensor:
    return records + FIELD * (batch.to(tl.int64) + 1) + sequence


@triton.jit
def recorded(records: tl.tensor, FIELD: tl.constexpr, sequence: tl.tensor, batch: tl.tensor) -> tl.tensor:
    return tl.load(field(records, FIELD, sequence, batch))


@writes("records")
@triton.jit(
    do_not_specialize=(*Sizes._fields, *Cutting._fields, "table_stride", "pages", "page_size"),
    repr=named("survey_cache"),
)
def survey(
    records: tl.tensor,
    given: Given,
    q_lengths: Lengths,
    new_lengths: Lengths,
    table: "tl.tensor | None",
    table_stride: tl.tensor,
    pages: tl.tensor,
    page_size: tl.tensor,
    batch: tl.tensor,
    q_len: tl.tensor,
    new_len: tl.tensor,
    capacity: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    advance: tl.tensor,
    left: tl.tensor,
    group: tl.tensor,
    tile_rows: tl.tensor,
    tile_keys: tl.tensor,
    reach: tl.tensor,
    splits: tl.tensor,
    wanted_jobs: tl.tensor,
    least_tiles: tl.tensor,
    jobs: tl.tensor,
    partials: tl.tensor,
) -> None:
    """Program 0 surveys the whole batch. With a page table, one more for each sequence checks its page ids."""
    sizes = Sizes(batch, q_len, new_len, capacity, rows, positions, advance, left)
    if tl.program_id(0) == 0:
        cutting = Cutting(group, tile_rows, tile_keys, reach, splits, wanted_jobs, least_tiles, jobs, partials)
        _record(records, given, q_lengths, new_lengths, sizes, cutting, table is None)
    elif table is not None:
        sequence = tl.program_id(0) - 1
        usage = _usage(given, q_lengths, new_lengths, sizes, sequence)
        sound = usage.sound & _has_its_pages(usage, table + usage.row.to(tl.int64) * table_stride, pages, page_size)
        tl.store(field(records, SOUND, sequence, batch), sound.to(tl.int32))


@triton.jit
def _usage(given: Given, q_lengths: Lengths, new_lengths: Lengths, sizes: Sizes, sequence: tl.tensor) -> Usage:
    """Of one sequence, or of a vector of them. A faulty one uses no position."""
    queries = span_of(q_lengths, sequence, sizes.batch, sizes.q_len)
    new = span_of(new_lengths, sequence, sizes.batch, sizes.new_len).length
    row, padding, first_new = sequence, tl.zeros_like(sequence), tl.load(given.seqlens + sequence)
    if given.batch_idx is not None:
        row = tl.load(given.batch_idx + sequence)
    if given.leftpad is not None:
        padding = tl.load(given.leftpad + sequence)
    sound = (row >= 0) & (row < sizes.rows) & (first_new >= 0) & (first_new <= sizes.capacity - new)
    sound &= (padding >= 0) & (padding <= sizes.capacity)
    if given.rotary_seqlens is not None:
        first = tl.load(given.rotary_seqlens + sequence)
        turns = tl.maximum(new, tl.where(sizes.advance != 0, queries.length, tl.minimum(queries.length, 1)))
        sound &= (turns == 0) | ((first >= 0) & (first <= sizes.positions - turns))
    end = tl.where(sound, first_new + new, 0)
    begin = tl.minimum(end, tl.maximum(tl.where(sound, padding, 0), end - queries.length - sizes.left))
    return Usage(sound, row, tl.where(sound, first_new, 0), begin, end, queries.start, queries.length)


@triton.jit
def _has_its_pages(usage: Usage, ids: tl.tensor, pages: tl.tensor, page_size: tl.tensor) -> tl.tensor:
    first = tl.minimum(usage.first_new, usage.begin)
    end_page = tl.where(first < usage.end, tl.cdiv(usage.end, page_size), 0)
    bad = tl.zeros((PAGE_BLOCK,), tl.int32)
    for first_page in range(first // page_size, end_page, PAGE_BLOCK):
        numbers = first_page + tl.arange(0, PAGE_BLOCK)
        page = tl.load(ids + numbers, numbers < end_page, other=0)
        bad |= ((page < 0) | (page >= pages)).to(tl.int32)
    return tl.max(bad) == 0


@triton.jit
def _tiles(usage: Usage, exists: tl.tensor, cutting: Cutting) -> tuple[tl.tensor, tl.tensor]:
    """A sequence's tiles of rows, and about how many tiles of keys each of them sees."""
    row_tiles = tl.where(exists, tl.cdiv(usage.queries.to(tl.int64) * cutting.group, cutting.tile_rows), 0)
    return row_tiles, tl.cdiv(tl.minimum(usage.end - usage.begin, cutting.reach), cutting.tile_keys).to(tl.int64)


@triton.jit
def _record(
    records: tl.tensor,
    given: Given,
    q_lengths: Lengths,
    new_lengths: Lengths,
    sizes: Sizes,
    cutting: Cutting,
    FLAT: tl.constexpr,
) -> None:
    batch, work = sizes.batch, tl.zeros((), tl.int64)
    for first in range(0, batch, SEQUENCE_BLOCK):
        sequence = first + tl.arange(0, SEQUENCE_BLOCK)
        usage = _usage(given, q_lengths, new_lengths, sizes, nearest(sequence, batch))
        row_tiles, key_tiles = _tiles(usage, sequence < batch, cutting)
        work += tl.sum(row_tiles * key_tiles)

    tl.store(field(records, EXTRA_JOBS, 0, batch), 0)
    jobs_before, partials_before = tl.zeros((), tl.int64), tl.zeros((), tl.int64)
    for first in range(0, batch, SEQUENCE_BLOCK):
        sequence = first + tl.arange(0, SEQUENCE_BLOCK)
        exists = sequence < batch
        usage = _usage(given, q_lengths, new_lengths, sizes, nearest(sequence, batch))
        row_tiles, key_tiles = _tiles(usage, exists, cutting)
        share = tl.minimum(key_tiles * cutting.wanted_jobs // tl.maximum(work, 1), key_tiles // cutting.least_tiles)
        pieces = tl.minimum(tl.where(cutting.splits > 0, tl.minimum(key_tiles, cutting.splits), share), MAX_PIECES)
        partials = tl.where(exists & (pieces > 1), pieces * usage.queries, 0)
        partials_end = partials_before + tl.cumsum(partials)
        # Only sequences that overlap, from a bad cu_seqlens, can ask for more partials or jobs than there are.
        pieces = tl.where((partials > 0) & (partials_end <= cutting.partials), pieces, 1)
        extra_jobs = tl.maximum(row_tiles * pieces - 1, 0)
        jobs_end = tl.minimum(jobs_before + tl.cumsum(extra_jobs), cutting.jobs)
        jobs_before += tl.sum(extra_jobs)
        partials_before += tl.sum(partials)

        tl.store(field(records, EXTRA_JOBS, sequence + 1, batch), jobs_end, exists)
        tl.store(field(records, ROW, sequence, batch), usage.row, exists)
        tl.store(field(records, BEGIN, sequence, batch), usage.begin, exists)
        tl.store(field(records, END, sequence, batch), usage.end, exists)
        tl.store(field(records, FIRST_QUERY, sequence, batch), usage.first_query, exists)
        tl.store(field(records, QUERIES, sequence, batch), usage.queries, exists)
        tl.store(field(records, PIECES, sequence, batch), pieces, exists)
        tl.store(field(records, FIRST_PARTIAL, sequence, batch), partials_end - partials, exists)
        if FLAT:
            tl.store(field(records, SOUND, sequence, batch), usage.sound.to(tl.int32), exists)
