"""What the backward kernel is given, and where in it a head of a sequence lies."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..bounds import Bounds, bounds_of
from ..config import Scales
from ..formats import KEY_BLOCK
from ..memory import Channels, Head, Strided
from ..sequences import Lengths, nearest, span_of
from ..terms import Terms
from .tables import Tables

ROWS, KEYS, QUERIES, MASK = (tl.constexpr(number) for number in range(4))


class Role(NamedTuple):
    """What the kernel is compiled for, beyond the forward's Config."""

    qk: Channels  # one slice's
    v: Channels
    OWNS: tl.constexpr
    SLICES: tl.constexpr  # how many programs share out the channels of a tile's gradients
    SHORTCUT: tl.constexpr  # unless a head is extreme, its whole tiles take their exponents in one FMA
    KEEPS_ROWS: tl.constexpr  # the mask's gradient is not summed over them
    KEEPS_KEYS: tl.constexpr


class Operands(NamedTuple):
    q: Any
    k: Any
    v: Any
    grad_out: Any = None


class Results(NamedTuple):
    """Those of meta/backward.py, as a kernel addresses them."""

    out: Strided
    grad_out: Strided
    lse: Any
    remainder: Any
    grad_lse: Any


class Inputs(NamedTuple):
    """The kernel's arguments that a step reads."""

    tensors: Operands
    factors: Operands  # of the products that sum over channels: the tensors again, or in fp8 their codes
    streams: Any  # the two factors whose tiles this role visits
    tables: Tables
    extreme: Any  # a flag for each head of each sequence
    scales: Scales
    terms: Terms
    mask: Any
    dropout: Any
    scale: tl.tensor


class Problem(NamedTuple):
    q_lengths: Lengths
    k_lengths: Lengths
    batch: tl.tensor
    heads: tl.tensor
    kv_heads: tl.tensor
    q_len: tl.tensor
    k_len: tl.tensor
    blocks: tl.tensor
    left: Any
    right: tl.tensor
    bottom_right: tl.tensor


class Place(NamedTuple):
    """One query head of one sequence. Indices that count over all heads are 64-bit."""

    sequence: tl.tensor  # one that exists
    head: Head
    k_head: Head
    factor_head: Head  # in the factors of K and V
    q_room: tl.tensor
    k_room: tl.tensor
    flat_head: tl.tensor  # sequence * heads + head
    flat_row: tl.tensor  # the first row's place in lse
    channel_row: tl.tensor  # sequence * kv_heads + KV head
    form_block: tl.tensor  # the sequence's first block in the forms
    bounds: Bounds


@triton.jit
def place_of(problem: Problem, sequence: tl.tensor, head: tl.tensor, QUANTIZED: tl.constexpr) -> Place:
    queries = span_of(problem.q_lengths, sequence, problem.batch, problem.q_len)
    keys = span_of(problem.k_lengths, sequence, problem.batch, problem.k_len)
    sequence, kv_head = nearest(sequence, problem.batch), head // (problem.heads // problem.kv_heads)
    first_block = 0
    if problem.k_lengths.edges is not None:
        first_block = keys.start // KEY_BLOCK + sequence
    return Place(
        sequence,
        Head(queries.batch, head, queries.start),
        Head(keys.batch, kv_head, keys.start),
        Head(keys.batch, kv_head, first_block * KEY_BLOCK if QUANTIZED else keys.start),
        queries.room,
        keys.room,
        sequence.to(tl.int64) * problem.heads + head,
        (queries.batch.to(tl.int64) * problem.heads + head) * problem.q_len + queries.start,
        sequence.to(tl.int64) * problem.kv_heads + kv_head,
        (keys.batch.to(tl.int64) * problem.kv_heads + kv_head) * problem.blocks + first_block,
        bounds_of(queries.length, keys.length, problem.left, problem.right, problem.bottom_right),
    )
