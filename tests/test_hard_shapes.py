"""Shapes, strides and surroundings that break attention kernels."""

import pytest
import torch

from torch_attn_ops.meta.call import SAGE_PRECISIONS

from .cases import (
    FP8_VALUES,
    L1_LIMITS,
    assert_right,
    assert_same_bits,
    attend,
    attend_with_lse,
    check,
    each_dim,
    every_precision,
    on_gpu,
    random_qkv,
    reference,
    relative_l1,
)
from .layouts import VIEWS, fused, misaligned, padded_rows
from .ops_helpers import randn, with_gradients

pytestmark = every_precision


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "heads"), [(65536, 1), (1, 65537)])
def test_more_sequences_than_a_grid_axis_holds(backend, precision, device, batch, heads):
    q, k, v = random_qkv(device, 4, 4, batch=batch, heads=heads)
    check(q, k, v, backend, precision)


@each_dim
def test_nan_around_the_inputs(backend, precision, device, dim):
    compact = random_qkv(device, 70, 150, dim, batch=2)
    views = []
    for source in compact:
        buffer = source.new_full((3, 2, 400, dim + 16), torch.nan)
        views.append(buffer[:2, :1, 3 : 3 + source.shape[2], 8:-8].copy_(source))
    options = {"backend": backend, "precision": precision}
    assert_same_bits(attend_with_lse(*views, **options), attend_with_lse(*compact, **options))


@each_dim
@pytest.mark.usefixtures("poisoned_allocations")
def test_nan_in_new_memory(backend, precision, device, dim):
    check(*random_qkv(device, 330, 130, dim), backend, precision, is_causal=True)


@pytest.mark.parametrize(("batch", "q_len", "k_len"), [(0, 3, 4), (2, 0, 4), (2, 3, 0), (2, 0, 0)])
def test_empty_work(backend, precision, device, batch, q_len, k_len):
    q, k, v = random_qkv(device, q_len, k_len, batch=batch, heads=2)
    out, lse = attend_with_lse(q, k, v, backend=backend, precision=precision)
    assert_same_bits(out, torch.zeros_like(q))
    assert_same_bits(lse, torch.full(q.shape[:3], -torch.inf, device=device))


@pytest.mark.parametrize("sizes", [(0, 2, 2, 3, 4), (2, 0, 0, 3, 4), (2, 0, 2, 3, 4), (2, 2, 1, 0, 4), (2, 2, 1, 3, 0)])
def test_a_size_of_zero(device, precision, sizes):
    batch, heads, kv_heads, q_len, k_len = sizes
    shapes = (batch, heads, q_len, 64), *[(batch, kv_heads, k_len, 64)] * 2
    inputs = randn(*shapes, device=device, dtype=torch.bfloat16, grad=True)
    out, lse, *grads = with_gradients(attend_with_lse, inputs, precision=precision)
    assert torch.equal(lse, torch.full(shapes[0][:3], -torch.inf, device=device))
    torch.testing.assert_close([out, *grads], [torch.zeros_like(x) for x in (inputs[0], *inputs)], rtol=0, atol=0)


@each_dim
@pytest.mark.parametrize("precision", [*SAGE_PRECISIONS, on_gpu("fp8")], indirect=True)
def test_every_key_length(backend, precision, device, dim):
    q, k, v = random_qkv(device, 9, 257, dim)
    # A key that is dropped or invented would hide in the tolerance, so the scores are alike and lse counts the keys.
    for k_len in range(1, 258):
        keys, values = k[:, :, :k_len], v[:, :, :k_len]
        _, lse = check(q * 0.01, keys, values, backend, precision)
        want = reference(q * 0.01, keys, values)[1]
        assert (lse - want).abs().max() < (0.03 if precision in FP8_VALUES else 0.002), k_len


@each_dim
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views_give_the_same_bits(backend, precision, device, dim, view):
    views = view(*random_qkv(device, 130, 130, dim, batch=2, heads=2))
    compact = [x.clone(memory_format=torch.contiguous_format) for x in views]
    options = {"backend": backend, "precision": precision}
    assert_same_bits(attend_with_lse(*views, **options), attend_with_lse(*compact, **options))


@pytest.mark.parametrize(("align", "means"), [("bottom_right", [3.5, 4, 4.5]), ("top_left", [0, 0.5, 1])])
def test_causal_alignment(backend, precision, device, align, means):
    q, k, v = random_qkv(device, 3, 10)
    v.copy_(torch.arange(10)[:, None])
    out = attend(q.zero_(), k, v, is_causal=True, align=align, backend=backend, precision=precision)
    want = q.new_tensor(means)[:, None].expand_as(out)
    torch.testing.assert_close(out, want, atol=0, rtol=0.04 if precision in FP8_VALUES else 0)


@each_dim
@pytest.mark.parametrize("align", ["bottom_right", "top_left"])
@pytest.mark.parametrize(("q_len", "k_len"), [(300, 100), (200, 327), (200, 329)])
def test_each_row_sees_exactly_its_keys(backend, precision, device, dim, align, q_len, k_len):
    q, k, v = random_qkv(device, q_len, k_len, dim)
    _, lse = attend_with_lse(q.zero_(), k, v, is_causal=True, align=align, backend=backend, precision=precision)
    seen = torch.arange(1, q_len + 1, device=device) + (k_len - q_len if align == "bottom_right" else 0)
    assert lse[0, 0].exp().round().tolist() == seen.clamp(0, k_len).tolist()


@each_dim
def test_halves_merge_by_lse(backend, precision, device, dim):
    q, k, v = random_qkv(device, 40, 300, dim, heads=4, kv_heads=2)
    k[:, :, :150] += 5
    k[:, :, 150:] -= 5
    halves = zip(k.chunk(2, 2), v.chunk(2, 2), strict=True)
    outs, lses = zip(*(attend_with_lse(q, *half, backend=backend, precision=precision) for half in halves), strict=True)
    merged = (torch.stack(lses).softmax(0)[..., None] * torch.stack(outs)).sum(0)
    assert relative_l1(merged, reference(q, k, v)[0]) < L1_LIMITS[precision][0]


@pytest.mark.parametrize(("heads", "kv_heads"), [(28, 4), (40, 8), (64, 4), (71, 1)])
def test_head_counts(backend, precision, device, heads, kv_heads):
    check(*random_qkv(device, 5, 20, heads=heads, kv_heads=kv_heads), backend, precision)


@each_dim
def test_a_call_leaves_nothing_behind_for_the_next(backend, precision, device, dim):
    inputs = random_qkv(device, 128, 128, dim, heads=2)
    first = check(*inputs, backend, precision)
    for seed, view in enumerate((fused, misaligned, padded_rows), 1):
        check(*view(*random_qkv(device, 128, 128, dim, heads=2, seed=seed)), backend, precision)
    check(*random_qkv(device, 1, 131, dim, heads=2), backend, precision)
    assert_same_bits(attend_with_lse(*inputs, backend=backend, precision=precision), first)


@pytest.mark.gpu
def test_a_side_stream_behind_a_slow_producer(backend, precision, device):
    sources = random_qkv(device, 500, 700, heads=4)
    inputs = [torch.zeros_like(x) for x in sources]
    attend_with_lse(*inputs, backend=backend, precision=precision)  # compiling would outlast the producer
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        for target, source in zip(inputs, sources, strict=True):
            target.copy_(source)
        out, lse = attend_with_lse(*inputs, backend=backend, precision=precision)
    torch.cuda.synchronize()
    assert_right(out, lse, *sources, precision)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_the_current_one(backend, precision):
    check(*random_qkv(torch.device("cuda", 1), 200, 300), backend, precision)
    assert torch.cuda.current_device() == 0
