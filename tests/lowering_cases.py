"""Programs to lower. Between them they hold every op that can be, and every kernel."""

from typing import NamedTuple

import torch
from torch.export import Dim

import torch_attn_ops as ops

from .ops_helpers import bounds, randn

HEADS, KV_HEADS, DIM, PAGE = 4, 2, 64, 16
NHD = {"tensor_layout": "NHD"}


class Sizes(NamedTuple):
    batch: int
    queries: int
    keys: int


# No other size in these programs equals one of these. They fit one tile, which must not end up built in.
EXAMPLE = Sizes(3, 37, 50)
DIMS = Sizes(Dim("batch", min=1, max=64), Dim("queries", min=1, max=2**15), Dim("keys"))


def projected(sizes, device, dtype=torch.bfloat16):
    batch, queries, keys = sizes
    return randn((batch, queries, HEADS * DIM), (batch, keys, 2 * KV_HEADS * DIM), device=device, dtype=dtype)


def heads_of(q, kv):
    """Views of results, as a layer has them."""
    return (q + q).unflatten(2, (HEADS, DIM)), *(-kv).unflatten(2, (2, KV_HEADS, DIM)).unbind(2)


def masked_inputs(sizes, device):
    batch, queries, keys = sizes
    mask, bias = randn((batch, 1, 1, keys), (queries, keys), device=device)
    return *projected(sizes, device, torch.float16), mask > -1, bias, *randn((HEADS,), device=device)


def masked(q, kv, key_mask, bias, per_head, backend):
    """Masks, a window, score terms and lse, in two parts that are merged."""
    q, k, v = heads_of(q, kv)
    first = ops.sage_with_lse(q, k, v, attn_mask=key_mask, precision="int8_fp8", sinks=per_head, backend=backend, **NHD)
    terms = {"attn_mask": bias, "window_size": (40, 3), "softcap": 20.0, "alibi_slopes": per_head.abs()}
    second = ops.flash_with_lse(q, k, v, backend=backend, **terms, **NHD)
    return *first, *second, *ops.merge(*zip(first, second, strict=True), **NHD)


def far(q, kv, backend):
    """Scores so large that a multiplication fused into the softmax's subtraction would overflow."""
    q, k, v = (x.transpose(1, 2) for x in heads_of(q * 1e5, kv * 1e5))
    mask = q.new_zeros(()).expand(q.shape[2], k.shape[2])
    return ops.flash(q, k, v, attn_mask=mask, is_causal=True, scale=0.3, backend=backend)


def packed_inputs(sizes, device):
    batch, queries, keys = sizes
    tensors = randn(
        (queries, HEADS, 20), (keys, KV_HEADS, 20), (keys, KV_HEADS, 20), device=device, dtype=torch.float16
    )
    edges = [bounds([total // batch] * batch, device, torch.int64) for total in (queries, keys)]
    return *tensors, *(x[1:].clone() for x in edges)


def packed(q, k, v, q_ends, k_ends, backend):
    """Rows that are not aligned, lengths in int64, and a result written over q."""
    edges = {f"cu_seqlens_{side}": torch.nn.functional.pad(x, (1, 0)) for side, x in (("q", q_ends), ("k", k_ends))}
    before = ops.fp8(q, k, v, backend=backend, **edges)
    return before, ops.sage_out(q, k, v, q, precision="int8", is_causal=True, backend=backend, **edges) + 1


def staged_inputs(sizes, device):
    return *projected(sizes, device), *randn((sizes.queries, DIM // 2), device=device)


def staged(q, kv, angles, backend):
    q, k, v = heads_of(q, kv)
    how = {"backend": backend, **NHD}
    queries = ops.quantize_q(q, norm_eps=1e-6, cos=angles.cos(), sin=angles.sin(), **how)
    keys, values = ops.quantize_k(k, **how), ops.quantize_v(v, **how)
    out = torch.zeros_like(q)
    head = [x[:, :1] for x in keys], [x[:, :1] for x in values]
    _, lse = ops.sage_staged_out(q[:, :, :2], *head, out[:, :, 2:], **how)
    return *ops.sage_staged(queries, keys, values, **how), out, lse


def flat_inputs(sizes, device):
    batch, _, keys = sizes
    new = randn(
        (batch, HEADS + 2 * KV_HEADS, 1, DIM), (2, batch, KV_HEADS, keys, DIM), device=device, dtype=torch.bfloat16
    )
    return *new, (keys - 1) // torch.arange(1, batch + 1, device=device), *randn((4096, 16), device=device)


def flat(new, pool, lengths, angles, backend):
    """A step of decoding on two caches that are views of one input."""
    q, k, v = new.split([HEADS, KV_HEADS, KV_HEADS], 1)
    tables = {"rotary_cos": angles, "rotary_sin": 1 - angles}
    return ops.kvcache_with_lse(q, pool[0], pool[1], lengths, k=k, v=v, backend=backend, **tables)


def written_inputs(sizes, device):
    batch, queries, keys = sizes
    shapes = (batch, queries, 4, KV_HEADS, DIM), (batch, keys, KV_HEADS, DIM), (batch, KV_HEADS, keys, DIM)
    fused, k, v = randn(*shapes, device=device, dtype=torch.float16)
    return fused, k.transpose(1, 2), v


def written(fused, k, v, backend):
    """Inputs that the program writes to first, as it does to a static cache. That gives their values new strides."""
    q, new_k, new_v = (fused[:, :, at].transpose(1, 2) for at in range(3))
    q *= 0.5
    first = torch.zeros(1, dtype=torch.int64, device=q.device)
    k.index_copy_(2, first, new_k[:, :, :1])
    v.index_copy_(2, first, new_v[:, :, :1])
    return ops.flash(q, k, v, backend=backend)


def paged_inputs(sizes, device):
    batch, queries, _ = sizes
    new, *caches = randn((batch, queries, KV_HEADS, DIM), *[(60, PAGE, KV_HEADS, DIM)] * 2, device=device)
    table = torch.arange(batch * 10, dtype=torch.int32, device=device).view(batch, 10).flip(1)
    lengths = torch.arange(batch, dtype=torch.int32, device=device) * 9
    return new.bfloat16(), *(x.to(torch.float8_e4m3fn) for x in caches), table, lengths, *randn((256, 8), device=device)


def paged(new, k_cache, v_cache, table, lengths, angles, backend):
    """A chunk of a prompt on paged FP8 caches."""
    q = ops.rotary(new, angles, 1 - angles, offsets=lengths, backend=backend, **NHD)
    how = {"page_table": table, "is_causal": True, "num_splits": 2, "backend": backend, **NHD}
    return ops.kvcache(q, k_cache, v_cache, lengths, k=new, v=-new, **how)


CASES = {
    "masked": (masked, masked_inputs),
    "far": (far, projected),
    "packed": (packed, packed_inputs),
    "staged": (staged, staged_inputs),
    "flat": (flat, flat_inputs),
    "written": (written, written_inputs),
    "paged": (paged, paged_inputs),
}
IN_FP8 = ("masked", "packed", "staged", "paged")  # the cases that give a kernel a tensor of it


class Program(torch.nn.Module):
    def __init__(self, function, backend="auto"):
        super().__init__()
        self.function, self.backend = function, backend

    def forward(self, *inputs):
        return self.function(*inputs, self.backend)


def exported(case, device, dynamic=True, backend="auto"):
    function, inputs_for = CASES[case]
    inputs, dims = tuple(inputs_for(EXAMPLE, device)), dict(zip(EXAMPLE, DIMS, strict=True))
    shapes = tuple({at: dims[size] for at, size in enumerate(x.shape) if size in dims} for x in inputs)
    return torch.export.export(Program(function, backend), inputs, dynamic_shapes=(shapes,) if dynamic else None)


def outcome(run, case, sizes, device):
    """The results, and then the inputs as the call left them."""
    inputs = CASES[case][1](sizes, device)
    results = run(*inputs)
    return [*(results if isinstance(results, tuple | list) else [results]), *inputs]


def expected(case, sizes, device):
    return outcome(Program(CASES[case][0], "triton"), case, sizes, device)
