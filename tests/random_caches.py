"""Runs a draw of `kvcache` or of `rotary`, and holds it to the oracle."""

import copy

import torch

import torch_attn_ops

from . import cache_cases, cache_oracle
from . import random_shapes as shapes
from .cache_oracle import E4M3, CacheOracle, token_major
from .cases import assert_near, output_dtype
from .ops_helpers import bounds
from .random_attention import draw_scale
from .random_values import draw_ranges

FEW_ROWS = 16  # up to so many queries of a KV head have kernels of their own


def check_kvcache(draw, backend):
    ranges = draw_ranges(draw.rng, draw.variant)
    arguments = _with_views(draw, _draw_arguments(draw, ranges))
    draw.note(ranges=ranges, **arguments)
    before = copy.deepcopy(arguments)  # of whole storages, so with the guards
    if draw.rng.random() < 0.7:
        out, lse = torch_attn_ops.kvcache_with_lse(**arguments, backend=backend)
    else:
        out, lse = torch_attn_ops.kvcache(**arguments, backend=backend), None
    cache_cases.assert_appended(arguments, before)
    oracle, factors = CacheOracle(**arguments), ranges.v.by_channel(out)

    def truth(**how):
        want, want_lse = oracle.attention(**how)
        return want / factors, want_lse

    assert out.is_contiguous()
    assert_near((out / factors).to(out.dtype), lse, truth, output_dtype(oracle.q))


def _draw_sizes(draw):
    """The heads, the KV heads, and each sequence's cached tokens, queries and new keys."""
    rng, variant = draw.rng, draw.variant
    many, packed = variant.has("many_rows"), variant.has("packed_q")
    while True:
        batch, (heads, kv_heads) = shapes.draw_batch(rng) + variant.odd, _draw_heads(draw)
        group = heads // kv_heads
        cached = [shapes.draw_length(rng, draw.longest) for _ in range(batch)]
        if many:
            queries = [rng.choice([1, rng.randint(0, 40), shapes.draw_length(rng, draw.longest // 4)]) for _ in cached]
        else:
            queries = [rng.choice([0, 1, 1] if packed else [1, rng.randint(1, FEW_ROWS)]) for _ in cached]
        queries = queries if packed else [queries[0] | variant.odd] * batch
        new = queries if rng.random() < 0.7 else [shapes.draw_length(rng, draw.longest // 16) for _ in cached]
        new = new if variant.has("packed_new") else [max(new[0], 1) | variant.odd] * batch
        tokens = sum(queries) + cache_cases.TRAILING if packed else queries[0]
        rows = group * (1 if packed and tokens <= batch else tokens)
        keys = max(cached) + max(new)
        elements = (batch * kv_heads * keys * 2 + heads * (keys + sum(queries))) * max(variant.dim, variant.value_dim)
        if (
            sum(queries)
            and (rows > FEW_ROWS) == many
            and shapes.is_affordable(draw.longest, batch * kv_heads, elements // 2, heads * sum(queries) * keys // 2)
        ):
            return heads, kv_heads, cached, queries, new


def _draw_heads(draw):
    """Their numbers make the strides of partial sums, slopes and descales, which Triton compiles for."""
    variant = draw.variant
    while True:
        heads, kv_heads = shapes.draw_heads(draw.rng, variant.odd)
        if (
            (variant.odd or (heads % 4 == 0) == (variant.seed % 3 > 0))
            and not (variant.has("alibi") and heads % 16 < 2)
            and not ((variant.odd or variant.has("e4m3_cache")) and (kv_heads == 1) != (variant.seed % 4 == 0))
        ):
            return heads, kv_heads


def _draw_arguments(draw, ranges):
    rng, variant = draw.rng, draw.variant
    heads, kv_heads, cached, queries, new = _draw_sizes(draw)
    fp8 = variant.has("e4m3_cache")
    how = draw_scale(draw, variant.dim + variant.value_dim * variant.has("qv"))
    how |= {"is_causal": rng.random() < 0.5, "tensor_layout": rng.choice(["HND", "NHD"])}
    how |= {name: variant.has(name) for name in ("batch_idx", "qv", "alibi", "sinks")}
    how["num_splits"] = rng.choice([0, 0, 0, 2, 3, 7, 40, *[1] * 2 * variant.has("many_rows")])
    how["capacity"] = max(cached) + max(new) + rng.choice([0, 1, 21, 300]) | variant.odd
    if rng.random() < 0.35:
        how["window_size"] = shapes.draw_window(rng, max(cached) + 1), rng.choice([-1, 0, 5])
    if variant.has("paged"):
        how["page_size"] = rng.choice([3, 17, 65] if variant.odd else [1, 2, 7, 16, 16, 32, 48, 64, 100, 128, 256])
    if variant.has("leftpad"):
        how["leftpad"] = [rng.choice([0, n, rng.randint(0, n), rng.randint(0, n)]) for n in cached]
    if variant.has("softcap"):
        how["softcap"] = rng.choice([0.5, 5.0])
    if variant.has("rotary"):
        how |= {"rotary_dim": variant.rotary_dim, "rotary_interleaved": variant.has("interleaved")}
    if variant.has("rotary_seqlens"):
        how["rotary_seqlens"] = [rng.randint(0, 300) for _ in cached]
    if fp8:
        how |= {"cache_dtype": E4M3, "descales": "qkv", "new_dtype": E4M3 if variant.has("e4m3_new") else variant.dtype}
    arguments = cache_cases.case(
        draw.device,
        cached,
        queries if variant.has("packed_q") else queries[0],
        (new if variant.has("packed_new") else new[0]) if variant.has("append") else None,
        heads=heads,
        kv_heads=kv_heads,
        dim=variant.dim,
        value_dim=variant.value_dim,
        dtype=variant.input_dtype,
        keys=ranges.k,
        values=ranges.v._replace(gain=1) if fp8 else ranges.v,
        seed=rng.getrandbits(32),
        **how,
    )
    q, layout = arguments["q"], how["tensor_layout"]
    arguments["q"] = token_major(ranges.q(token_major(q, layout).float()), layout).to(q.dtype)
    if variant.has("qv"):
        arguments["qv"] = (arguments["qv"].float() / 2).to(q.dtype)
    if variant.has("alibi"):  # beside a sink, steeper ones would leave only weights that underflow
        arguments["alibi_slopes"] *= 64 / max(64, *queries)
    if variant.has("sinks"):
        arguments["sinks"] -= 2
    if fp8:
        arguments["q_descale"] /= 2  # the two descales then do not enlarge the scores
        arguments["v_descale"] *= ranges.v.gain
        if "v" in arguments and not variant.has("e4m3_new"):
            arguments["v"] *= ranges.v.gain
    return arguments


def _with_views(draw, arguments):
    rng, variant = draw.rng, draw.variant
    for name in "q", "qv", "k", "v":
        if name in arguments:
            arguments[name] = shapes.draw_view(rng, arguments[name], variant.odd)
    caches = arguments["k_cache"], arguments["v_cache"]
    if variant.has("unaligned_caches"):
        caches = [shapes.misaligned(rng, x) for x in caches]
    elif not variant.odd and rng.random() < 0.25:  # as the two parts of each slot of one buffer
        caches = shapes.fused(caches, -1)
    else:
        caches = [x if rng.random() < 0.5 else shapes.draw_view(rng, x, variant.odd, aligned=True) for x in caches]
    integers = "cache_seqlens", "page_table", "cache_batch_idx", "cache_leftpad", "rotary_seqlens", "cu_seqlens_q"
    widened = {name: arguments[name].long() for name in integers if name in arguments and rng.random() < 0.2}
    return arguments | widened | dict(zip(("k_cache", "v_cache"), caches, strict=True))


def check_rotary(draw, backend):
    """With its gradient, which is the opposite turn."""
    rng, variant = draw.rng, draw.variant
    packed, ranges = variant.has("packed"), draw_ranges(rng, variant)
    while True:
        batch, (heads, _) = shapes.draw_batch(rng), shapes.draw_heads(rng, variant.odd)
        lengths = [shapes.draw_length(rng, draw.longest, 1 - packed) | variant.odd for _ in range(batch)]
        lengths = lengths if packed else lengths[:1] * batch
        if sum(lengths) and shapes.is_affordable(draw.longest, batch * heads, heads * sum(lengths) * variant.dim, 0):
            break
    layout, offsets = "NHD" if packed else rng.choice(["HND", "NHD"]), [rng.randint(0, 300) for _ in lengths]
    options = {"interleaved": variant.has("interleaved"), "tensor_layout": layout}
    options |= {"cu_seqlens": bounds(lengths, draw.device)} if packed else {}
    options |= {"offsets": torch.tensor(offsets, device=draw.device)} if variant.has("offsets") else {}
    rows = [sum(lengths) + rng.choice([0, 3])] if packed else [batch, lengths[0]]
    x, grad = (
        shapes.draw_view(rng, token_major(shaped(normal).to(variant.dtype), layout), variant.odd)
        for shaped, normal in zip(ranges[2:], draw.normal(2, *rows, heads, variant.dim), strict=True)
    )
    positions = max(lengths) + max(offsets) * variant.has("offsets")
    table_dtype = torch.float32 if variant.has("fp32_tables") else variant.dtype
    cos, sin = cache_cases.rotary_tables(draw.device, positions, variant.rotary_dim, table_dtype)
    draw.note(ranges=ranges, x=x, grad=grad, **options)
    out = torch_attn_ops.rotary(x.requires_grad_(), cos, sin, backend=backend, **options)
    assert (out.shape, out.dtype, out.is_contiguous()) == (x.shape, x.dtype, True)
    cache_cases.assert_rounded(out.detach(), cache_oracle.rotary(x.detach(), cos, sin, **options))
    (turned_back,) = torch.autograd.grad(out, x, grad)
    cache_cases.assert_rounded(turned_back, cache_oracle.rotary(grad, cos, -sin, **options), "the gradient")
