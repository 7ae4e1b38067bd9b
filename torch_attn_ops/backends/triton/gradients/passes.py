"""The host's side of a backward call: its scratch memory, and a launch for each role."""

from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from ....meta.backward import BackwardCall, Results
from ....meta.call import Tensors
from ....meta.device import Capabilities
from ....meta.outputs import Gradients
from ....meta.quantized import stored_width, values_by_key
from ....meta.symbols import cached
from ..bounds import window
from ..config import Config, Scales, Traits, configure, traits_of
from ..dropout import dropout_of
from ..launch import launch
from ..mask_survey import survey, survey_by_keys
from ..masks import Mask
from ..memory import Channels, streamed, strided
from ..quantize import quantize
from ..sequences import Lengths, tile_slots
from ..terms import terms_of
from ..tiles import Tiles
from . import problem
from .kernel import attention_backward
from .problem import KEYS, MASK, QUERIES, ROWS, Operands, Role
from .tables import Tables
from .tiles import ROW_TILES, backward_tiles

_WAVES = 4  # of programs, in the heads that are scheduled together at the end


class _Plan(NamedTuple):
    """All of a launch that does not depend on pointers and strides."""

    tiles: Tiles
    config: Config
    role: Role
    programs: int
    numbers: tuple[float | None, ...]  # the kernel's arguments from `batch` to `last_heads`


def _slice(cut: Channels, most: int) -> Channels:
    return cut._replace(PARTS=tl.constexpr(min(cut.PARTS.value, most // cut.WIDTH.value)))


@cached
def _plan(
    call: BackwardCall, device: Capabilities, traits: Traits, owns: int, mask_shape: tuple[int, ...] = ()
) -> _Plan:
    pair = backward_tiles(call, device)
    tiles = ROW_TILES if owns == ROWS.value else pair.for_keys if owns == KEYS.value else pair.for_queries
    if owns == MASK.value:
        tiles = tiles._replace(stages=1)
    config = configure(call, tiles._replace(values=stored_width(call.value_dim)), traits)
    qk, v = _slice(config.qk, tiles.values), _slice(config.v, tiles.values)
    qk_slices, v_slices = (-(-cut.PARTS.value // own.PARTS.value) for cut, own in ((config.qk, qk), (config.v, v)))
    slices = {KEYS.value: max(qk_slices, v_slices), QUERIES.value: qk_slices}.get(owns, 1)

    batch, _, blocks = call.key_extent.blocks
    keeps = True, True
    if owns == MASK.value:
        batch, heads, rows, keys = mask_shape
        slots, keeps = -(-rows // tiles.queries) * -(-keys // tiles.keys), (rows == call.q_len, keys == call.k_len)
    elif owns == KEYS.value:
        heads, slots = call.kv_heads, tile_slots(call, call.k_len, tiles.keys)
    else:
        heads, slots = call.heads, tile_slots(call, call.q_len, tiles.queries)
    uneven = call.reach[1] is not None
    last_heads = min(_WAVES * device.multiprocessors // slots + 2, batch * heads) if uneven else 1
    shortcut = not config.TRUE_SCORES.value and not config.FP32.value
    role = Role(qk, v, *map(tl.constexpr, (owns, slices, shortcut, *keeps)))
    sizes = call.batch, call.heads, call.kv_heads, call.q_len, call.k_len, blocks
    numbers = *sizes, *window(call), float(call.softmax_scale), batch, heads, slots, last_heads
    return _Plan(tiles, config, role, batch * heads * slots * slices, numbers)


def _tables(call: BackwardCall, lse: Tensor, deltas: Tensor | None) -> Tables:
    rows, fp8 = lse.numel(), call.precision == "fp8"
    rounding, totals = (lse.new_empty(rows, 4), lse.new_empty(rows)) if fp8 else (None, None)
    return Tables(lse.new_empty(rows, 4), rounding, totals, deltas)


def _fp8_factors(call: BackwardCall, device: Capabilities, tensors: Tensors, q: Tensor) -> tuple[Operands, Scales]:
    """The codes of K and V, and room for those of Q and dO."""
    keys, values = quantize(call, device, tensors, zeroed=call.has_unused_keys)  # all of V's codes are copied
    assert keys is not None
    assert values is not None
    queries, grads = (keys.data.new_empty(*q.shape[:3], stored_width(dim)) for dim in (call.head_dim, call.value_dim))
    return Operands(queries, keys.data, values_by_key(values.data), grads), Scales(None, *keys[1:], *values[1:])


def _mask_sums(call: BackwardCall, gradient: Tensor) -> Tensor:
    """Where the kernel sums. A single row or column would have too few owners, so each head gets its own."""
    rows, keys = gradient.shape[2:]
    if (rows, keys) == (call.q_len, call.k_len):
        return gradient
    return gradient.new_empty(call.batch, call.heads, *((rows, 1) if rows == call.q_len else (1, call.k_len)))


def differentiate(
    call: BackwardCall, device: Capabilities, tensors: Tensors, results: Results, gradients: Gradients
) -> None:
    traits, mask = traits_of(tensors), tensors.attn_mask
    q, k, v, out, given = map(call.heads_first, (*tensors[:3], results.out, results.grad_out))
    grad_out = given if mask is None else given.new_empty(*given.shape[:3], -(-call.value_dim // 16) * 16)
    operands = Operands(q, k, v, grad_out[..., : call.value_dim])
    factors, scales = _fp8_factors(call, device, tensors, q) if call.precision == "fp8" else (operands, Scales())
    for_rows = _plan(call, device, traits, ROWS.value)
    shared = (
        Operands(*map(strided, operands)),
        None if factors is operands else Operands(*map(strided, factors)),
        _tables(call, results.lse, gradients.sinks),
        q.new_zeros(call.batch, call.heads, dtype=torch.int32) if for_rows.role.SHORTCUT.value else None,
        scales,
        terms_of(call, tensors),
        dropout_of(call, tensors),
        Lengths(tensors.cu_seqlens_q, tensors.seqused_q),
        Lengths(tensors.cu_seqlens_k, tensors.seqused_k),
    )

    def run(plan: _Plan, *own: Any) -> None:
        options = {"num_warps": plan.tiles.warps, "num_stages": plan.tiles.stages, "maxnreg": plan.tiles.registers}
        launch(
            attention_backward, device, plan.programs, *own, *shared, *plan.numbers, plan.config, plan.role, **options
        )

    def streams(plan: _Plan, first: Tensor, second: Tensor, tokens: int) -> tuple[Any, Any]:
        cuts = plan.config.qk.WIDTH.value, plan.config.v.WIDTH.value
        return streamed(first, device, tokens, cuts[0]), streamed(second, device, tokens, cuts[1])

    cleaned = None if mask is None else strided(grad_out)
    addressed = problem.Results(strided(out), strided(given), results.lse, results.remainder, results.grad_lse)
    run(for_rows, cleaned, addressed, None, None, None)

    targets = Operands(*[strided(call.heads_first(x)) for x in gradients[:3] if x is not None])
    plan = _plan(call, device, traits, KEYS.value)
    listed: Mask | None = None
    if mask is not None:
        listed = (survey if traits.key_mask else survey_by_keys)(call, device, mask, plan.tiles)
    run(plan, targets, None, *streams(plan, factors.q, factors.grad_out, plan.tiles.queries), listed)

    plan = _plan(call, device, traits, QUERIES.value)
    listed = None if mask is None else survey(call, device, mask, plan.tiles)
    run(plan, targets, None, *streams(plan, factors.k, factors.v, plan.tiles.keys), listed)

    if gradients.attn_mask is not None:
        sums = _mask_sums(call, gradients.attn_mask)
        run(_plan(call, device, traits, MASK.value, sums.shape), sums, None, None, None, listed)
        if sums is not gradients.attn_mask:
            gradients.attn_mask.copy_(sums.sum_to_size(gradients.attn_mask.shape))
