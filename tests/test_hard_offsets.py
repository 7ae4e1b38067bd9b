"""Tensors whose elements lie further apart than 32 bits can count.

The cases are slices of a large buffer. Many share each test, so that few such buffers exist at once.
"""

import itertools

import pytest
import torch

from torch_attn_ops import (
    fp8_with_lse,
    kvcache_with_lse,
    quantize_k,
    quantize_q,
    quantize_v,
    rotary,
    sage_out,
    sage_staged,
    sage_staged_out,
)
from torch_attn_ops.meta.call import PRECISIONS

from .cache_cases import CACHED, EVERY_FEATURE, FP8, LONG, SHORT, assert_same_results, case, check, rotary_tables
from .cache_oracle import E4M3, bits
from .cases import DIM, attend_with_lse, random_qkv
from .conftest import HAS_HOPPER, is_offered
from .gradient_cases import dense, pose, solve

pytestmark = pytest.mark.gpu

ROWS, STRIDE = 260, 2**24  # the last rows lie past 2**32
SLOT = 2**17  # the bytes of a row that one tensor may take
PAGED = {"page_size": 16, "is_causal": True}
CACHES = "k_cache", "v_cache"


def spread(buffer, tensors, axis, stride=STRIDE, first_slot=0):
    """Copies that interleave in the buffer, with that stride on that axis and dense on the others."""
    copies = []
    for slot, x in enumerate(tensors, first_slot):
        strides = list(torch.empty(x.narrow(axis, 0, 1).shape, device="meta").stride())
        strides[axis] = stride
        copies.append(buffer.view(x.dtype).as_strided(x.shape, strides, SLOT * slot // x.itemsize).copy_(x))
    return copies


def long_on(axis):
    """A batch, a number of heads and a length."""
    return [ROWS if at == axis else size for at, size in enumerate((1, 1, 8))]


def inputs_long_on(axis, device, dim=DIM):
    batch, heads, length = long_on(axis)
    return random_qkv(device, length, length, dim, batch=batch, heads=heads)


def as_packed(tensors):
    bounds = torch.tensor([0, 130, 257, ROWS], device=tensors[0].device)
    return [x[0].transpose(0, 1) for x in tensors], dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), bounds)


def forward(buffer, backend, axis):
    compact = inputs_long_on(axis, buffer.device, 64)
    for precision in filter(is_offered, PRECISIONS):
        (q, k, v), how = spread(buffer, compact, axis), {"backend": backend, "precision": precision}
        want = attend_with_lse(*compact, **how)
        yield precision, attend_with_lse(q, k, v, **how), want
        if axis == 2:
            packed = map(as_packed, ((q, k, v), compact))
            yield f"packed {precision}", *(attend_with_lse(*inputs, **lengths, **how) for inputs, lengths in packed)
        if precision != "fp8":
            yield f"sage_out {precision}", [sage_out(q, *compact[1:], q, **how)], want[:1]


def codes(buffer, backend, axis):
    if is_offered("fp8"):
        compact = [x.to(E4M3) for x in inputs_long_on(axis, buffer.device)]
        yield "e4m3", *(fp8_with_lse(*inputs, backend=backend) for inputs in (spread(buffer, compact, axis), compact))


def staged(buffer, backend, axis):
    compact, forms = inputs_long_on(axis, buffer.device), []
    quantizers = (quantize_q, quantize_k, quantize_v)[: 2 + is_offered("fp8")]
    for quantize, x, source in zip(quantizers, compact, spread(buffer, compact, axis), strict=False):
        forms.append(quantize(x, backend=backend))
        yield quantize.__name__, quantize(source, backend=backend), forms[-1]
    out, v = spread(buffer, compact[::2], axis)
    want = sage_staged(*forms[:2], compact[2], backend=backend)
    yield "a plain v and out", sage_staged_out(*forms[:2], v, out, backend=backend), want
    if axis < 2 and is_offered("fp8"):  # a form's tokens cannot be sliced
        data = spread(buffer, [form[0] for form in forms], axis)
        apart = [[x, *form[1:]] for x, form in zip(data, forms, strict=True)]
        yield "forms", sage_staged(*apart, backend=backend), sage_staged(*forms, backend=backend)


def backward(buffer, backend, axis):
    if backend == "cuda" and not HAS_HOPPER:  # it has none
        return
    batch, heads, length = long_on(axis)
    problem = dense(buffer.device, length, length, sizes=(batch, heads, heads), deterministic=True)
    compact = [*problem.inputs, problem.grad_out]
    given = spread(buffer, compact, axis), compact
    pairs = {"dense": [problem._replace(inputs=tensors[:3], grad_out=tensors[3]) for tensors in given]}
    if axis == 2:
        pairs["packed"] = [
            pose(tensors[:3], deterministic=True, **lengths)._replace(grad_out=tensors[3])
            for tensors, lengths in map(as_packed, given)
        ]
    for (name, pair), precision in itertools.product(pairs.items(), filter(is_offered, ("exact", "fp8"))):
        yield f"{name} {precision}", *(solve(each, backend, precision).values() for each in pair)


def turning(buffer, backend, axis):
    def with_gradient(x, incoming):
        out = rotary(x := x.detach().requires_grad_(), *tables, backend=backend)
        return out.detach(), *torch.autograd.grad(out, x, incoming)

    compact, tables = inputs_long_on(axis, buffer.device, 64)[:2], rotary_tables(buffer.device, ROWS, 64)
    yield "rotary", with_gradient(*spread(buffer, compact, axis)), with_gradient(*compact)


def test_rows_past_32_bits_give_the_bits_of_a_compact_copy(backend, device):
    """The buffer has 8.7 GB."""
    buffer = torch.empty(ROWS * STRIDE, dtype=torch.bfloat16, device=device)
    differing = [
        f"{cases.__name__}, {name}, {axis=}"
        for cases, axis in itertools.product((forward, codes, staged, backward, turning), range(3))
        for name, got, want in cases(buffer, backend, axis)
        if not all(torch.equal(bits(x), bits(y)) for x, y in zip(got, want, strict=True))
    ]
    assert not differing, differing


def assert_as_compact(views, compact, backend):
    assert_same_results(kvcache_with_lse(**compact | views, backend=backend), check(compact, backend))
    assert all(torch.equal(bits(views[name]), bits(compact[name])) for name in CACHES)


def test_caches_and_new_tokens_past_32_bits_of_bytes(backend, device):
    """The buffer has 4.7 GB. Its rows are pages, then the sequences of a flat cache, and then slots and tokens."""
    buffer = torch.empty(LONG * 2 * STRIDE, dtype=torch.uint8, device=device)
    for features, queries in itertools.product((PAGED, EVERY_FEATURE, {}), (SHORT, LONG)):
        compact = case(device, CACHED, queries, queries, **features)
        caches = [compact[name] for name in CACHES]
        stride = (len(buffer) - 2 * SLOT) // caches[0].itemsize // (len(caches[0]) - 1) // 256 * 256
        assert_as_compact(dict(zip(CACHES, spread(buffer, caches, 0, stride), strict=True)), compact, backend)
    for features, queries in itertools.product(({}, FP8), (SHORT, LONG)):
        compact = case(device, [LONG - queries, 0], queries, queries, capacity=LONG, **features)
        views = {
            name: spread(buffer, [compact[name]], 2, 2 * STRIDE // compact[name].itemsize, slot)[0]
            for slot, name in enumerate((*"qkv", *CACHES))
        }
        assert_as_compact(views, compact, backend)


def test_page_ids_past_31_bits_of_elements(backend, device):
    """The last pages of a compact pool of 4.3 GB. It serves as both K and V, and to store tokens it is halved."""
    pool = torch.empty(STRIDE // 16 + 256, 2, 16, 64, dtype=torch.bfloat16, device=device)
    for queries, stores in itertools.product((SHORT, LONG), (False, True)):
        small = case(device, CACHED, queries, queries if stores else None, **PAGED)
        if not stores:
            small["v_cache"] = small["k_cache"]
        large = dict(zip(CACHES, pool.unflatten(0, (-1, 2)).unbind(1) if stores else (pool, pool), strict=True))
        first = len(large["k_cache"]) - len(small["k_cache"])
        ends = {name: large[name][first:].copy_(small[name]) for name in CACHES}
        large["page_table"] = small["page_table"].clamp(-first - 1, first) + first
        assert_same_results(kvcache_with_lse(**small | large, backend=backend), check(small, backend))
        assert all(torch.equal(bits(end), bits(small[name])) for name, end in ends.items())


@pytest.mark.backward
def test_a_size_of_one_may_have_any_stride(backend, device):
    """A tensor map takes strides below 2^40 bytes."""
    problem = dense(device, 130, 130, deterministic=True)
    views = [x.as_strided(x.shape, (2**41, 2**40, DIM, 1)) for x in problem.inputs]
    got, want = solve(problem._replace(inputs=views), backend), solve(problem, backend)
    assert all(torch.equal(got[name], want[name]) for name in want)
