"""Runs a draw of each op that attends without a cache, and holds it to the oracle."""

from functools import partial
from itertools import pairwise

import torch

import torch_attn_ops

from . import cache_oracle, oracle
from . import random_shapes as shapes
from .cache_cases import rotary_tables
from .cache_oracle import bits, token_major
from .cases import assert_near, attend_with_lse, next_kept, output_dtype
from .gradient_cases import assert_right_gradients, assert_same_gradients, solve
from .gradient_oracle import Problem
from .random_attention import draw_attention, draw_shared_axes


def check_forward(draw, backend):
    rng, variant, drawn = draw.rng, draw.variant, draw_attention(draw)
    name = (
        "fp8"
        if variant.precision == "fp8"
        else rng.choice(["sage", "flash" if variant.precision == "exact" else "sage"])
    )
    options = drawn.options | {"backend": backend} | ({"precision": variant.precision} if name == "sage" else {})
    before, kept = [bits(x).clone() for x in drawn.inputs], _next_kept(draw, drawn)
    if variant.has("lse"):
        out, lse = getattr(torch_attn_ops, f"{name}_with_lse")(*drawn.inputs, **options)
    elif name == "sage" and rng.random() < 0.5:
        out, lse = torch_attn_ops.sage_out(*drawn.inputs, _draw_out(draw, drawn), **options), None
    else:
        out, lse = getattr(torch_attn_ops, name)(*drawn.inputs, **options), None
    assert all(map(torch.equal, map(bits, drawn.inputs), before)), "an input changed"
    _assert_right(draw, drawn, out, lse, kept)


def check_staged(draw, backend):
    variant, drawn = draw.variant, draw_attention(draw)
    (q, k, v), options = drawn.inputs, drawn.options
    how = {"backend": backend, "tensor_layout": options["tensor_layout"]}
    counted = ["seqused_k", *["attn_mask"] * variant.has("bool_key_mask", "key_bias")]
    counting = {name: options[name] for name in counted if name in options}
    q_steps, k_steps = {}, {}
    if variant.has("rotary"):
        k_steps, drawn.inputs[1] = _norm_and_rotary(draw, k, how["tensor_layout"])
        if not variant.has("plain_q"):
            q_steps, drawn.inputs[0] = _norm_and_rotary(draw, q, how["tensor_layout"])
    forms = (
        q if variant.has("plain_q") else torch_attn_ops.quantize_q(q, **how, **q_steps),
        torch_attn_ops.quantize_k(k, **how, **k_steps, **counting),
        v if variant.precision == "int8" else torch_attn_ops.quantize_v(v, **how, **counting),
    )
    kept = _next_kept(draw, drawn)
    if draw.rng.random() < 0.5:
        out, lse = torch_attn_ops.sage_staged(*forms, backend=backend, **options)
    else:
        out, lse = torch_attn_ops.sage_staged_out(*forms, _draw_out(draw, drawn), backend=backend, **options)
    _assert_right(draw, drawn, out, lse, kept)


def _norm_and_rotary(draw, x, layout):
    """The arguments that ask for them, and what they make of x."""
    variant, tokens = draw.variant, token_major(x, layout).double()
    cos, sin = rotary_tables(draw.device, tokens.shape[1], variant.rotary_dim)
    weight, interleaved = 0.5 + draw.uniform(variant.dim) / 2, variant.has("interleaved")
    normed = tokens * (tokens.square().mean(-1, keepdim=True) + 0.1).rsqrt() * weight
    turned = cache_oracle.rotary(normed, cos, sin, interleaved=interleaved, tensor_layout="NHD")
    steps = {"norm_eps": 0.1, "norm_weight": weight, "cos": cos, "sin": sin, "interleaved": interleaved}
    return steps, token_major(turned, layout).to(x.dtype)


def check_merge(draw, backend):
    """Cuts each sequence's keys at the same places, so a short one has empty parts."""
    rng, drawn = draw.rng, draw_attention(draw)
    (q, k, v), options = drawn.inputs, drawn.options
    layout, edges, used = options.get("tensor_layout", "NHD"), options.get("cu_seqlens_k"), options["seqused_k"]
    tokens = int(edges.diff().max()) if edges is not None else token_major(k, layout).shape[1]
    cuts = sorted({0, tokens, *(rng.randint(0, tokens) for _ in range(rng.randint(0, 4)))})
    parts = []
    for start, stop in pairwise(cuts):
        own, keys = {"seqused_k": (used - start).clamp(0, stop - start)}, (k, v)
        if edges is None:
            keys = [x.narrow(layout.index("N") + 1, start, stop - start) for x in keys]
        else:
            own["cu_seqlens_k"] = torch.cat([edges[:-1] + edges.diff().clamp(max=start), edges[-1:]])
        if "sinks" in options and start:
            own["sinks"] = torch.full_like(options["sinks"], -torch.inf)
        parts.append(attend_with_lse(q, *keys, precision=draw.variant.precision, backend=backend, **options | own))
    rng.shuffle(parts)
    draw.note(cuts=cuts)
    _assert_right(draw, drawn, *torch_attn_ops.merge(*zip(*parts, strict=True), tensor_layout=layout), None)


def check_backward(draw, backend):
    rng, variant, (inputs, options, ranges, _) = draw.rng, draw.variant, draw_attention(draw)
    layout = options.get("tensor_layout", "NHD")
    wanted = ["q", "k", "v", *["sinks"] * variant.has("sinks")]
    wanted += ["attn_mask"] * (variant.has("mask_gradient") and backend != "cuda")
    rows = token_major(inputs[0], layout).shape[:-1]
    grad_out = ranges.grad(draw.normal(*rows, variant.value_dim)).to(variant.dtype)
    grad_out = shapes.draw_view(rng, token_major(grad_out, layout), variant.odd)
    if variant.has("shared_gradient"):
        axes = draw_shared_axes(draw, grad_out, layout)
        # As `sum` gives it. A sum of equal terms overflows fp16, and the limits for a sink or a mask take the rows'
        # errors to be unrelated.
        plain = variant.precision != "fp8" and variant.dtype != torch.float16 and not variant.odd
        whole = plain and not variant.has("sinks", "mask_gradient") and rng.random() < 0.4
        grad_out = shapes.repeated(grad_out, range(grad_out.ndim) if whole else axes)
    # An entry of dO @ V.T has this size, which would drown a smaller gradient of lse.
    size = variant.value_dim**0.5 * ranges.v.gain * ranges.grad.gain
    grad_lse = (draw.normal(*rows) * size / 2).mT if variant.has("lse") else None
    draw.note(grad_out=grad_out)
    problem = Problem(inputs, options, grad_out, grad_lse, tuple(wanted))
    got = solve(problem, backend, variant.precision)
    assert_right_gradients(got, problem, variant.precision)
    if variant.has("deterministic"):
        assert_same_gradients(solve(problem, backend, variant.precision), got, problem, "a second run:")


def _next_kept(draw, drawn):
    torch.manual_seed(draw.rng.getrandbits(32))
    return next_kept(*drawn.inputs[:2], **drawn.options)


def _draw_out(draw, drawn):
    q = drawn.inputs[0]
    return shapes.draw_view(draw.rng, shapes.blank(q, *q.shape[:-1], draw.variant.value_dim), draw.variant.odd)


def _assert_right(draw, drawn, out, lse, kept):
    (q, k, v), precision = drawn.inputs, draw.variant.precision
    assert out.dtype == output_dtype(q)
    factors = drawn.ranges.v.by_channel(v)
    out = (out / factors).to(out.dtype)
    truth = partial(oracle.attention, q, k, v.double() / factors, kept=kept, **drawn.options)
    if draw.variant.has("e4m3"):  # the oracle gets the same codes, so only the weights are rounded
        precision = "int8_fp8"
    if precision != "exact" and drawn.growth > 1.001:
        # A quantized score's error goes by the lengths of its query and key, and the limits are for normal ones.
        want, want_lse = truth()
        assert (out.shape, lse is None or lse.shape) == (want.shape, lse is None or want_lse.shape)
        out = (want + (out - want) / drawn.growth).to(out.dtype)
        if lse is not None:
            lse = lse.where(want_lse.isinf(), (want_lse + (lse - want_lse) / drawn.growth).to(lse.dtype))
        assert_near(out, lse, lambda: (want, want_lse), out.dtype, precision)
    else:
        assert_near(out, lse, truth, out.dtype, precision)
