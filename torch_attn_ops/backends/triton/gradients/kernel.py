"""The backward kernel's entry: it finds a program's tile, and hands it to the role."""

import triton
import triton.language as tl

from ..config import Config, Scales
from ..dropout import Dropout
from ..masks import Mask
from ..memory import Stream, Strided
from ..names import backward_name
from ..sequences import Lengths, tile_in_slot
from ..terms import Terms
from .owners import sum_for_keys, sum_for_mask, sum_for_queries
from .prepare import prepare_rows
from .problem import KEYS, MASK, QUERIES, Inputs, Operands, Problem, Results, Role, place_of
from .tables import Tables

SIZES = (*Problem._fields[2:], "own_batch", "own_heads", "slots", "last_heads")


@triton.jit(do_not_specialize=SIZES, repr=backward_name)
def attention_backward(
    target: "Operands | Strided | tl.tensor | None",
    results: "Results | None",
    first_stream: "Stream | None",
    second_stream: "Stream | None",
    mask: "Mask | None",
    tensors: Operands,
    codes: "Operands | None",
    tables: Tables,
    extreme: "tl.tensor | None",
    scales: Scales,
    terms: Terms,
    dropout: "Dropout | None",
    q_lengths: Lengths,
    k_lengths: Lengths,
    batch: tl.tensor,
    heads: tl.tensor,
    kv_heads: tl.tensor,
    q_len: tl.tensor,
    k_len: tl.tensor,
    blocks: tl.tensor,
    left: "tl.tensor | None",
    right: tl.tensor,
    bottom_right: tl.tensor,
    scale: tl.tensor,
    own_batch: tl.tensor,
    own_heads: tl.tensor,
    slots: tl.tensor,
    last_heads: tl.tensor,
    config: Config,
    role: Role,
) -> None:
    """The role writes `target`, which has `own_batch` times `own_heads` heads, with `slots` tiles in each."""
    factors = tensors if codes is None else codes
    inputs = Inputs(
        tensors, factors, (first_stream, second_stream), tables, extreme, scales, terms, mask, dropout, scale
    )
    problem = Problem(q_lengths, k_lengths, batch, heads, kv_heads, q_len, k_len, blocks, left, right, bottom_right)
    if role.OWNS == MASK:
        sum_for_mask(inputs, target, problem, own_batch, own_heads, config, role)
    else:
        flat_head, slot = _own_slot(tl.program_id(0) // role.SLICES, own_batch * own_heads, slots, last_heads)
        # Under a causal mask the first keys and the last queries have the most work.
        if role.OWNS == KEYS:
            sequence, first = tile_in_slot(k_lengths, flat_head // own_heads, slot, config.KEYS, batch, k_len)
            place = place_of(problem, sequence, flat_head % own_heads * (heads // kv_heads), config.QUANTIZED)
            if first < place.k_room:
                sum_for_keys(inputs, target, problem, sequence, place, first, config, role)
        else:
            slot = slots - 1 - slot
            sequence, first = tile_in_slot(q_lengths, flat_head // own_heads, slot, config.QUERIES, batch, q_len)
            place = place_of(problem, sequence, flat_head % own_heads, config.QUANTIZED)
            if first < place.q_room:
                if role.OWNS == QUERIES:
                    sum_for_queries(inputs, target, place, first, config, role)
                else:
                    prepare_rows(inputs, results, target, place, first, config, role)


@triton.jit
def _own_slot(
    program: tl.tensor, flat_heads: tl.tensor, slots: tl.tensor, last_heads: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Heads go one by one, to stay in L2. The last few go together, or the card would wait for one long tile."""
    early = flat_heads - last_heads
    late = program - early * slots
    return tl.where(late < 0, program // slots, early + late % last_heads), tl.where(
        late < 0, program % slots, late // last_heads
    )
