"""Launches csrc/sm90/backward/main.cu, and the passes of csrc/gradient/ around it."""

import functools
import itertools
import struct
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ...jit import driver
from ...jit.tensor_map import tensor_map
from ...meta.backward import BackwardCall, Results
from ...meta.call import Tensors
from ...meta.device import Capabilities
from ...meta.outputs import Gradients
from ...meta.quantized import KEY_BLOCK, values_by_key
from . import arguments
from .arguments import NO_FORM, QUANTIZED, ROWS, pointer, rows_in
from .layouts import tiled
from .masks import NO_MASK, summarize
from .quantize import quantize
from .schedule import BackwardOrder, backward_bundles, backward_order
from .variants import Backward, Dtype, backward_variants, load

_RUN_ROWS, _PASS_WARPS = 16, 4
_FACT_WORDS = {"exact": 3 * _RUN_ROWS + 4, "fp8": 8 * _RUN_ROWS + 4}  # of RunFacts
_RUNS = struct.Struct("=3Q2q")
_PASS = struct.Struct(f"={4 * ROWS}5Q{2 * QUANTIZED}2Q")  # the rest of PassParams
_MAPS = struct.Struct(f"={7 * '128s'}{2 * ROWS}{QUANTIZED}")  # the start of BackwardParams
_ORDER = struct.Struct("=Q5i4x3i4x")  # and the three numbers after it
_JOIN = struct.Struct(f"={4 * ROWS}5i4x")


class _Plan(NamedTuple):
    """All of the launches that does not depend on addresses."""

    variant: Backward
    prepare: driver.Kernel
    main: driver.Kernel
    finish: driver.Kernel
    join: driver.Kernel
    planes: tuple[int, int]  # the batch and the heads, as the tensors have them
    slots: int  # for runs of queries, in each plane
    bundles: int  # of query heads; one job adds up a bundle's dK and dV
    order: BackwardOrder


def backward(
    call: BackwardCall, device: Capabilities, tensors: Tensors, results: Results, gradients: Gradients
) -> None:
    stream, q = arguments.current_stream(call.device), tensors.q
    with driver.context(call.device.index):
        mask = NO_MASK if tensors.attn_mask is None else summarize(tensors.attn_mask, device, stream)
        plan = _plan(call, device, mask.kind.mask_type)
        variant, count = plan.variant, plan.planes[0] * plan.planes[1] * plan.slots
        # A mask may hide a tile from the key tile that would write its sums first, so then they are cleared.
        has_turns = call.deterministic or mask is NO_MASK
        # The sums come first, where they are aligned best. Then the facts, the count of jobs taken, and the turns.
        words = _RUN_ROWS * variant.width, _FACT_WORDS[call.precision], has_turns * variant.slices
        workspace = q.new_empty(count * sum(words) + 1, dtype=torch.float32)
        sums = workspace.data_ptr()
        facts, taken = sums + 4 * count * words[0], sums + 4 * count * (words[0] + words[1])
        runs = _RUNS.pack(facts, sums, taken + 4 if has_turns else 0, count, plan.slots)

        operands = [call.heads_first(x) for x in (q, tensors.k, results.grad_out, tensors.v)]
        keys, values, codes = NO_FORM, NO_FORM, []
        if variant.fp8:
            forms = quantize(call, device, tensors, zeroed=call.has_unused_keys)  # all of V's codes are copied
            keys, values, (key_codes, value_codes) = forms.keys, forms.values, forms.codes(call)
            shape = *plan.planes, plan.slots * _RUN_ROWS
            codes = [q.new_empty((*shape, dim), dtype=torch.uint8) for dim in (variant.head_dim, variant.value_dim)]
            operands[3:] = values_by_key(value_codes), codes[0], key_codes, codes[1]

        scores = arguments.scores(call, tensors)
        passes = _PASS.pack(
            *(n for x in (q, results.out, results.grad_out, gradients.q) for n in rows_in(call.layout, x)),
            *map(pointer, (results.lse, results.remainder, results.grad_lse, gradients.sinks)),
            taken,
            *(*keys, *values, *map(pointer, codes or (None, None))),
        )
        grad_k, grad_v = (_for_each_bundle(call, plan.bundles, x) for x in (gradients.k, gradients.v))
        maps = _MAPS.pack(
            *(*_tensor_maps(variant, operands), b"", b"", b"")[:7],
            *(*rows_in("HND", grad_k), *rows_in("HND", grad_v), *keys),
        )
        order = _ORDER.pack(taken, *plan.order, plan.bundles, call.heads // plan.bundles, call.deterministic)
        params = maps + runs + order + scores + arguments.dropout(call, tensors) + mask.packed
        plan.prepare.launch(-(-count // _PASS_WARPS), scores + runs + passes, stream)
        plan.main.launch(min(plan.order.jobs, device.multiprocessors), params, stream, dependent=True)
        plan.finish.launch(-(-count // _PASS_WARPS), scores + runs + passes, stream, dependent=True)
        if plan.bundles > call.kv_heads:
            join = _JOIN.pack(
                *(*rows_in("HND", grad_k), *rows_in("HND", grad_v)),
                *(*rows_in(call.layout, gradients.k), *rows_in(call.layout, gradients.v)),
                *(call.head_dim, call.value_dim, call.k_len, call.kv_heads, plan.bundles // call.kv_heads),
            )
            blocks = plan.planes[0] * call.kv_heads * -(-call.k_len // _RUN_ROWS)
            plan.join.launch(blocks, join, stream, dependent=True)


def _tensor_maps(variant: Backward, operands: list[Tensor]) -> Iterator[bytes]:
    """In the order of BackwardParams, where the queries' side and the keys' alternate."""
    for x, rows in zip(operands, itertools.cycle((variant.queries, KEY_BLOCK))):
        yield tensor_map(tiled(x.itemsize, x.shape, x.stride()[:3], (rows, variant.width)), x.data_ptr())


def _for_each_bundle(call: BackwardCall, bundles: int, gradient: Tensor | None) -> Tensor:
    """Where the kernel writes dK or dV, heads first. The bundles that share a KV head are added up afterwards."""
    assert gradient is not None
    gradient = call.heads_first(gradient)
    if bundles == call.kv_heads:
        return gradient
    return gradient.new_empty((len(gradient), bundles, *gradient.shape[2:]))


@functools.lru_cache(maxsize=1024)
def _plan(call: BackwardCall, device: Capabilities, mask_type: Dtype) -> _Plan:
    passes, variant = backward_variants(call, mask_type)
    packed, bundles = call.layout == "packed", backward_bundles(call, device, variant)
    return _Plan(
        variant,
        load(passes, "attn_backward_prepare", device, 32 * _PASS_WARPS),
        load(variant, "attn_backward", device, 384, variant.shared_bytes),
        load(passes, "attn_backward_finish", device, 32 * _PASS_WARPS),
        load(passes, "attn_backward_join", device, 32 * _PASS_WARPS),
        (1 if packed else call.batch, call.heads),
        call.q_len // _RUN_ROWS + call.batch + 2 if packed else -(-call.q_len // _RUN_ROWS),
        bundles,
        backward_order(call, device, variant, bundles),
    )
