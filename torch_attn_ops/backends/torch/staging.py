"""Makes a staged form, a few heads at a time, so that its fp32 temporaries stay small."""

import itertools

from ...meta.device import Capabilities
from ...meta.quantized import KEY_BLOCK, stored_width
from ...meta.staging import Form, Sources, Staging
from . import quantize
from .parts import slices, tile_elements
from .rotary import turned


def stage(staging: Staging, device: Capabilities, sources: Sources, form: Form) -> None:
    if staging.batch == 0 or staging.heads == 0:
        return
    pairs = max(1, tile_elements(staging.device) // (max(staging.tokens, KEY_BLOCK) * stored_width(staging.dim)))
    for at in itertools.product(slices(staging.batch, max(1, pairs // staging.heads)), slices(staging.heads, pairs)):
        for whole, piece in zip(form, _quantized(staging, sources, *at), strict=True):
            whole[at] = piece


def _quantized(staging: Staging, sources: Sources, batch: slice, heads: slice) -> Form:
    x = sources.x[batch, heads].float().contiguous()
    if staging.norm_eps is not None:
        x = x * (x.square().mean(-1, keepdim=True) + staging.norm_eps).rsqrt()
    if sources.norm_weight is not None:
        x = x * sources.norm_weight[heads, None]
    if sources.cos is not None and sources.sin is not None:
        x = turned(x, sources.cos[batch, None], sources.sin[batch, None], staging.interleaved)
    x = x.to(staging.dtype)
    counted = None if sources.shares is None else sources.shares[batch, heads, :, None] > 0
    if staging.role == "q":
        return quantize.quantize_queries(x)
    if staging.role == "k":
        return quantize.quantize_keys(x, counted, mean=None if sources.mean is None else sources.mean[batch, heads])
    return quantize.quantize_values(x, counted)
