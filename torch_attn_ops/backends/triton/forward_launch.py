"""The host's side of a forward call: the passes that come before the attention kernel, and that kernel's arguments."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...meta.call import Call, Tensors
from ...meta.device import Capabilities
from ...meta.quantized import stored_width
from ...meta.symbols import RECORDER, cached
from .attention import attention_forward
from .bounds import window
from .config import Config, Scales, Traits, configure, traits_of, weight_shift
from .dropout import dropout_of
from .launch import launch
from .mask_survey import survey
from .memory import streamed, strided
from .quantize import quantize
from .sequences import Lengths, tile_slots
from .terms import terms_of
from .tiles import Tiles, forward_tiles


class _Plan(NamedTuple):
    """All of a launch that does not depend on pointers and strides."""

    tiles: Tiles
    config: Config
    programs: int
    numbers: tuple[float | None, ...]  # the kernel's arguments from `batch` to `shift`


@cached
def _plan(call: Call, device: Capabilities, traits: Traits) -> _Plan:
    tiles = forward_tiles(call, device, traits.additive and not traits.key_mask)
    config = configure(call, tiles, traits)
    batch, _, blocks = call.key_extent.blocks
    slots = tile_slots(call, call.q_len, tiles.queries)
    sizes = call.batch, call.heads, call.kv_heads, call.q_len, call.k_len, slots, blocks
    numbers = *sizes, *window(call), float(call.softmax_scale), weight_shift(call, call.k_len)
    return _Plan(tiles, config, batch * call.heads * slots * config.SLICES.value, numbers)


def attend(
    call: Call, device: Capabilities, tensors: Tensors, out: Tensor, lse: Tensor | None, remainder: Tensor | None
) -> None:
    mask = tensors.attn_mask
    tiles, config, programs, numbers = _plan(call, device, traits_of(tensors, remainder is not None))
    queries, keys, values = tensors.staged or (None, None, None)
    if tensors.staged is None and call.precision != "exact":
        keys, values = quantize(call, device, tensors)

    q = call.heads_first(tensors.q) if queries is None else queries.data
    if config.SLICES.value > 1 and not RECORDER.get() and q.data_ptr() == out.data_ptr():
        # One slice would overwrite what the next reads.
        q = q.new_empty((*q.shape[:3], stored_width(call.head_dim)))[..., : call.head_dim].copy_(q)
    k = streamed(call.heads_first(tensors.k) if keys is None else keys.data, device, tiles.keys, config.qk.WIDTH.value)
    if values is None:
        v = streamed(call.heads_first(tensors.v), device, tiles.keys, config.v.WIDTH.value)
    else:
        v = streamed(values.data.flatten(2, 3), device, config.v.WIDTH.value, tiles.keys)
    if call.dtype == torch.float8_e4m3fn:
        scales = Scales(q_descale=tensors.q_descale, k_descale=tensors.k_descale, v_descale=tensors.v_descale)
    else:
        scales = Scales(
            queries.scale if queries else None, *(keys[1:] if keys else ()), *(values[1:] if values else ())
        )

    launch(
        attention_forward,
        device,
        programs,
        strided(q),
        k,
        v,
        scales,
        strided(call.heads_first(out)),
        lse,
        remainder,
        Lengths(tensors.cu_seqlens_q, tensors.seqused_q),
        Lengths(tensors.cu_seqlens_k, tensors.seqused_k),
        terms_of(call, tensors),
        None if mask is None else survey(call, device, mask, tiles),
        dropout_of(call, tensors),
        *numbers,
        config,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
    )
