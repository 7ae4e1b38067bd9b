"""One draw of an attention call: its sizes, values, strides and options."""

from typing import NamedTuple

import torch

from . import random_shapes as shapes
from .cache_oracle import E4M3, token_major
from .ops_helpers import bounds
from .random_cases import MASKS
from .random_values import Ranges, draw_ranges, may_be_flat


class Sizes(NamedTuple):
    heads: int
    kv_heads: int
    q_lens: list  # of each sequence, or of the room that it has
    k_lens: list


class Drawn(NamedTuple):
    inputs: list
    options: dict
    ranges: Ranges
    growth: float  # of the scores' rounding errors, over those of normal inputs


def draw_attention(draw):
    rng, variant = draw.rng, draw.variant
    sizes, ranges = _draw_sizes(draw), draw_ranges(rng, variant)
    packed, batch = variant.has("packed"), len(sizes.q_lens)
    layout = "NHD" if packed else rng.choice(["HND", "NHD"])
    options, used = {} if packed else {"tensor_layout": layout}, {}
    for side, lengths in ("q", sizes.q_lens), ("k", sizes.k_lens):
        used[side] = _draw_lengths(draw, side, lengths, options)

    normals = [
        draw.normal(*used[side].shape, heads, dim)
        for side, heads, dim in zip(
            "qkk",
            (sizes.heads, sizes.kv_heads, sizes.kv_heads),
            (variant.dim, variant.dim, variant.value_dim),
            strict=True,
        )
    ]
    inputs = [shaped(x) for shaped, x in zip(ranges[:3], normals, strict=True)]
    growth = 1 if variant.has("e4m3") else max(1, ranges.q.growth(normals[0]) * ranges.k.growth(normals[1]))
    for at, name in enumerate("qkv"):
        if variant.has("e4m3"):
            descale = max(inputs[at].abs().max().item(), 1e-20) / 440
            inputs[at] = inputs[at] / descale
            options[f"{name}_descale"] = descale * (1 - draw.uniform(batch, sizes.kv_heads) / 2)
        # The oracle's gradients multiply unused tokens by zero, and another sequence may use a shared one.
        if variant.op != "backward" and not (at and variant.has("shared_kv")):
            inputs[at] = inputs[at].where(used["k" if at else "q"][..., None, None], torch.nan)
    inputs = _laid_out(draw, [x.to(E4M3 if variant.has("e4m3") else variant.dtype) for x in inputs], layout)

    totals = [x.shape[-1] for x in used.values()]
    options |= _draw_options(draw, batch, sizes.heads, max(totals))
    if variant.has(*MASKS):
        options["attn_mask"] = _draw_mask(draw, batch, sizes.heads, *totals)
    draw.note(ranges=ranges, **dict(zip("qkv", inputs, strict=True)), **options)
    return Drawn(inputs, options, ranges, growth)


def _draw_sizes(draw):
    rng, variant = draw.rng, draw.variant
    while True:
        batch, (heads, kv_heads) = shapes.draw_batch(rng), shapes.draw_heads(rng, variant.odd)
        if variant.has("packed"):
            q_lens, k_lens = ([shapes.draw_length(rng, draw.longest) for _ in range(batch)] for _ in "qk")
        else:  # a mask with one row or one column is another kind of mask
            least = 1 + variant.has(*MASKS)
            q_lens, k_lens = ([shapes.draw_length(rng, draw.longest, least) | variant.odd] * batch for _ in "qk")
        k_lens = q_lens if rng.random() < 0.25 else k_lens
        elements = heads * max(sum(q_lens), sum(k_lens)) * max(variant.dim, variant.value_dim)
        rows = max(q_lens + k_lens if variant.has("mask_gradient") else q_lens)  # that oracle has a row for each key
        scores = batch * heads * rows * max(k_lens) * (1 + (variant.op == "backward" or variant.has("dropout")))
        shareable = kv_heads > 1 or (batch > 1 and not variant.has("packed") and not variant.odd)
        if (
            min(sum(q_lens), sum(k_lens))
            and (shareable or not variant.has("shared_kv", "shared_gradient"))
            and shapes.is_affordable(draw.longest, batch * heads, elements, scores)
        ):
            return Sizes(heads, kv_heads, q_lens, k_lens)


def _draw_lengths(draw, side, lengths, options):
    """Adds one side's cu_seqlens and seqused to the options, and returns which of its tokens are used."""
    rng, variant, counts = draw.rng, draw.variant, lengths
    dtype = rng.choice([torch.int32, torch.int64])
    if variant.has(f"seqused_{side}"):
        counts = [rng.choice([n, rng.randint(0, n), min(n, shapes.draw_length(rng, n + 1))]) for n in lengths]
        options[f"seqused_{side}"] = torch.tensor(counts, dtype=dtype, device=draw.device)
    used = torch.cat([torch.arange(n) < count for n, count in zip(lengths, counts, strict=True)])
    if not variant.has("packed"):
        return used.view(len(lengths), -1).to(draw.device)
    options[f"cu_seqlens_{side}"] = bounds(lengths, draw.device, dtype)
    total = len(used) + rng.choice([0, 0, 3]) | variant.odd
    return torch.cat([used, used.new_zeros(total - len(used))]).to(draw.device)


def _laid_out(draw, inputs, layout):
    """From tensors with the tokens before the heads."""
    rng, variant = draw.rng, draw.variant
    if len({(*x.shape[:-2], x.shape[-1]) for x in inputs}) == 1 and rng.random() < 0.6:
        inputs = [token_major(x, layout) for x in shapes.fused(inputs, -2)]
    else:
        inputs = [shapes.draw_view(rng, token_major(x, layout), variant.odd) for x in inputs]
    if variant.has("shared_kv"):
        inputs[1:] = (shapes.repeated(x, draw_shared_axes(draw, x, layout)) for x in inputs[1:])
    return inputs


def draw_shared_axes(draw, x, layout):
    """The batch's or the heads', whichever are several."""
    heads = 1 if x.ndim == 3 else layout.index("H") + 1
    axes = [axis for axis in [heads, *[0] * (x.ndim == 4 and not draw.variant.odd)] if x.shape[axis] > 1]
    return draw.rng.sample(axes, draw.rng.randint(1, len(axes)))


def draw_scale(draw, dim):
    rng = draw.rng
    if draw.variant.has("unpositive_scale"):
        return {"scale": rng.choice([0.0 if may_be_flat(draw.variant) else -0.6, -0.8, -1.0, -0.5]) * dim**-0.5}
    return {"scale": rng.uniform(0.3, 1) * dim**-0.5} if rng.random() < 0.3 else {}


def _draw_options(draw, batch, heads, tokens):
    rng, variant = draw.rng, draw.variant
    options = draw_scale(draw, variant.dim)
    if variant.op != "merge":  # whose parts would each place these by their own lengths
        left = shapes.draw_window(rng, tokens) if variant.has("left") else rng.choice([-1, -1, tokens, 2**62])
        right = rng.choice([-1, -1, shapes.draw_window(rng, tokens)])
        options |= {"is_causal": rng.random() < 0.4, "align": rng.choice(["bottom_right", "top_left"])}
        options |= {"window_size": (left, right)} if (left, right) != (-1, -1) else {}
    if variant.has("softcap"):
        options["softcap"] = rng.choice([0.5, 5.0, 20.0])
    if variant.has("alibi"):  # steeper ones would let a sink or dropout leave only weights that underflow
        slopes = shapes.with_round_strides(draw.uniform(batch, heads) * 3 / max(tokens, 16))
        options["alibi_slopes"] = slopes[0] if batch > 1 and rng.random() < 0.5 else slopes
    if variant.has("sinks"):
        options["sinks"] = (draw.uniform(heads) * 4 - 2).to(rng.choice([torch.float32, variant.dtype]))
    if variant.has("dropout"):
        options["dropout_p"] = rng.choice([0.05, 0.25, 0.5])
    if variant.has("deterministic") or (variant.op != "backward" and rng.random() < 0.2):
        options["deterministic"] = True
    return options


def _draw_mask(draw, batch, heads, q_len, k_len):
    rng, variant = draw.rng, draw.variant
    rows = 1 if variant.has("bool_key_mask", "key_bias") else q_len
    shape = rng.choice([1, batch]), rng.choice([1, heads]), rows, 1 if variant.has("column_mask") else k_len
    # Blocks hide some tiles and leave others whole. Specks leave none whole.
    block = rng.choice([1, 1, 24, 64, 128, 200])
    coarse = draw.uniform(*shape[:2], *(-(-size // block) for size in shape[2:])) < rng.choice([0.3, 0.7, 0.95])
    mask = coarse.repeat_interleave(block if rows > 1 else 1, 2).repeat_interleave(min(block, shape[3]), 3)
    mask = mask[:, :, :rows, : shape[3]]
    if variant.has("bias", "key_bias"):
        bias = (draw.uniform(*shape) * 2 - 1) * rng.choice([0, 1, 1, 1])
        mask = bias.masked_fill(~mask, -torch.inf).to(torch.float32 if variant.has("fp32_mask") else variant.dtype)
    if variant.has("transposed_mask"):
        mask = shapes.with_round_strides(mask.mT).mT
    else:
        mask = shapes.with_round_strides(mask, variant.has("odd_mask"))
    for _ in range(2):
        mask = mask[0] if len(mask) == 1 and rng.random() < 0.5 else mask
    return mask
