"""Staged quantization and attention over the forms, on every back end and from each to each."""

import importlib

import pytest
import torch

from torch_attn_ops import merge, quantize_k, quantize_q, quantize_v, sage_staged, sage_staged_out, sage_with_lse

from . import oracle
from .cases import DIM, assert_right, assert_same_bits, next_kept, random_qkv, relative_l1, score_options, uniform
from .conftest import BACKENDS, HAS_CUDA, HAS_TRITON

fp8_values = pytest.mark.precisions("int8_fp8")
staged_precisions = pytest.mark.precisions("int8", "int8_fp8")


@pytest.fixture
def stagers_run(monkeypatch):
    names = []
    for name in BACKENDS:
        module = importlib.import_module(f"torch_attn_ops.backends.{name}")
        monkeypatch.setattr(
            module, "stage", lambda *args, name=name, run=module.stage: (names.append(name), run(*args))
        )
    return names


@pytest.fixture(params=BACKENDS, ids="from_{}".format)
def producer(request, stagers_run):
    """Each back end as the maker of forms. The test fails unless it, and no other, made some."""
    yield request.param
    assert set(stagers_run) == {request.param}


def staged(q, k, v, precision, backend, tensor_layout="HND", **counting):
    how = {"backend": backend, "tensor_layout": tensor_layout}
    values = quantize_v(v, **how, **counting) if precision == "int8_fp8" else v
    return quantize_q(q, **how), quantize_k(k, **how, **counting), values


def sliced(x, *index):
    return x[index] if isinstance(x, torch.Tensor) else [field[index] for field in x]


@staged_precisions
def test_every_back_end_reads_what_any_wrote(producer, backend, precision, device, poisoned_allocations):
    q, k, v = random_qkv(device, 70, 200, DIM, batch=2, heads=2, kv_heads=1)
    k, v = k + 1, v + 4 * (torch.arange(DIM, device=device) % 2).to(v)
    out, lse = sage_staged(*staged(q, k, v, precision, producer), is_causal=True, backend=backend)
    assert_right(out, lse, q, k, v, precision, is_causal=True)


@fp8_values
def test_views_give_the_same_forms(producer, precision, device):
    x, _, _ = random_qkv(device, 130, 1, DIM)
    x = x.expand(2, 2, -1, -1)
    fused = torch.stack([x * torch.nan, x, x * torch.nan], 3)[:, :, :, 1]
    misaligned = x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)
    for quantize in quantize_q, quantize_k, quantize_v:
        want = quantize(x.contiguous(), backend=producer)
        for view in x, fused, misaligned, x.mT.contiguous().mT:
            assert_same_bits(quantize(view, backend=producer), want)


@fp8_values
def test_head_sizes_that_are_padded_in_the_other_layout(producer, backend, precision, device, poisoned_allocations):
    inputs = [x.transpose(1, 2) for x in random_qkv(device, 20, 130, 72, value_dim=40, heads=2, dtype=torch.float16)]
    out, lse = sage_staged(*staged(*inputs, precision, producer, "NHD"), tensor_layout="NHD", backend=backend)
    assert_right(out, lse, *inputs, precision, tensor_layout="NHD")


@staged_precisions
def test_staged_results_are_those_of_sage(backend, precision, device):
    q, k, v = random_qkv(device, 70, 200, DIM, heads=2, kv_heads=1)
    queries, keys, values = staged(q, k, v, precision, backend)
    want = sage_with_lse(q, k, v, precision=precision, backend=backend)
    assert_same_bits(sage_staged(q, keys, values, backend=backend), want)
    out, lse = sage_staged(queries, keys, values, backend=backend)
    if backend != "triton":
        assert_same_bits(out, want[0])
    assert relative_l1(out, want[0]) < 1e-3  # Triton may rotate q in another order, and so flip a few codes
    torch.testing.assert_close(lse, want[1], atol=0.01, rtol=0)


@fp8_values
def test_options_over_forms(backend, precision, device):
    q, k, v = random_qkv(device, 70, 200, DIM, batch=2, heads=2, kv_heads=1)
    counting = {"attn_mask": uniform(device, 2, 2, 1, 200) < 0.8, "seqused_k": torch.tensor([200, 140], device=device)}
    options = counting | score_options(device, 2) | {"seqused_q": torch.tensor([50, 70], device=device)}
    options |= {"window_size": (100, 20), "scale": 0.07}
    forms = staged(q, k + 1, v, precision, backend, **counting)
    torch.manual_seed(0)
    kept = next_kept(q, k, **options)
    assert_right(*sage_staged(*forms, backend=backend, **options), q, k + 1, v, precision, kept=kept, **options)


@fp8_values
def test_keys_that_do_not_count_spoil_nothing(producer, precision, device):
    q, k, v = random_qkv(device, 20, 200, DIM, batch=3, heads=2, kv_heads=1)
    used, mask = torch.tensor([200, 100, 0], device=device), uniform(device, 200) < 0.8
    counting = {"attn_mask": mask.expand(3, 2, 20, 200), "seqused_k": used}
    uncounted = ~(mask & (torch.arange(200, device=device) < used[:, None]))[:, None, :, None]
    results = []
    for filler in 0, 1e4, torch.inf, torch.nan:
        forms = staged(q, *(x.masked_fill(uncounted, filler) for x in (k, v)), precision, producer, **counting)
        assert all(x.float().isfinite().all() for form in forms for x in form)
        results.append(sage_staged(*forms, backend="torch", **counting))
    assert_right(*results[0], q, k, v, precision, **counting)
    assert_same_bits(results[1:], results[:1] * 3)


@staged_precisions
def test_a_prefix_serves_any_batch_and_is_sliced_by_head(backend, precision, device):
    q, k, v = random_qkv(device, 20, 130, DIM, batch=2, heads=3)
    queries, keys, values = staged(q, k, v, precision, backend)
    prefix = [sliced(x, slice(1, 2), slice(1, 3)) for x in (keys, values)]
    out, lse = sage_staged([x[:, 1:] for x in queries], *prefix, backend=backend)
    assert_right(out, lse, q[:, 1:], *(x[1:, 1:].expand(2, -1, -1, -1) for x in (k, v)), precision)
    out, lse = sage_staged([x[:1] for x in queries], keys, values, backend=backend)
    assert_right(out, lse, q[:1].expand_as(q), k, v, precision)


@fp8_values
def test_out_may_be_q_or_some_heads_of_a_larger_tensor(backend, precision, device):
    q, k, v = random_qkv(device, 70, 130, DIM, heads=2, kv_heads=1)
    queries, *rest = staged(q, k, v, precision, backend)
    larger = torch.full((1, 70, 4, DIM), 7.0).to(q).transpose(1, 2)
    for source, out in (queries, larger[:, 1:3]), (queries, q.clone()), (q, q):
        want = sage_staged(source, *rest, backend=backend)
        got = sage_staged_out(source, *rest, out, backend=backend)
        assert got[0] is out
        assert_same_bits(got, want)
    assert (larger[:, ::3] == 7).all()


def normed_and_turned(x, norm_eps, norm_weight, cos, sin, interleaved):
    """In float64, with complex numbers."""
    x = torch.nn.functional.rms_norm(x.double(), x.shape[-1:], eps=norm_eps) * norm_weight.double()[..., None, :]
    pairs = torch.arange(cos.shape[-1], device=x.device)
    real, imaginary = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    turned = torch.complex(x[..., real], x[..., imaginary]) * torch.complex(cos.double(), sin.double())[..., None, :, :]
    x[..., real], x[..., imaginary] = turned.real, turned.imag
    return x


@pytest.mark.parametrize("interleaved", [False, True])
def test_norm_and_rotary_in_the_same_pass(producer, device, interleaved):
    q, k, v = random_qkv(device, 130, 130, DIM, batch=2, heads=2)
    angles = 6 * (uniform(device, 130, DIM // 2).half() if interleaved else uniform(device, 2, 130, 48))
    weight = 0.5 + (uniform(device, DIM).bfloat16() if interleaved else uniform(device, 2, DIM))
    fused = {
        "norm_eps": 3.0,
        "norm_weight": weight,
        "cos": angles.cos(),
        "sin": angles.sin(),
        "interleaved": interleaved,
    }
    q, k = 3 * q, 3 * k
    forms = quantize_q(q, backend=producer, **fused), quantize_k(k, backend=producer, **fused)
    q, k = (normed_and_turned(x, **fused).to(v.dtype) for x in (q, k))
    assert_right(*sage_staged(*forms, v, backend="torch"), q, k, v, "int8")


def test_a_norm_leaves_out_the_channels_that_pad_a_row(producer, device):
    q, k, v = random_qkv(device, 20, 70, 72)
    forms = quantize_q(3 * q, norm_eps=0.5, backend=producer), quantize_k(3 * k, norm_eps=0.5, backend=producer)
    q, k = (torch.nn.functional.rms_norm((3 * x).double(), [72], eps=0.5).to(v.dtype) for x in (q, k))
    assert_right(*sage_staged(*forms, v, backend="torch"), q, k, v, "int8")


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_key_that_is_not_finite_shows_though_the_mean_is_given(producer, device, poison):
    """INT8 has no NaN, and a mean that is given does not carry one."""
    q, k, v = random_qkv(device, 20, 200, DIM, heads=2)
    k[0, 0, 7, 5] = poison
    out, _ = sage_staged(q, quantize_k(k, mean=torch.zeros_like(k[:, :, 0]), backend=producer), v, backend="torch")
    assert out[:, 0].isnan().all()
    assert out[:, 1].isfinite().all()


def test_parts_that_share_a_mean_merge_accurately(producer, device):
    q, k, v = random_qkv(device, 20, 260, DIM, batch=2, heads=2)
    k = k + 8
    k[1, :, :130] = k[0, :, :130]
    queries, prefix = quantize_q(q, backend=producer), quantize_k(k[:1, :, :130], backend=producer)
    rest = quantize_k(k[:, :, 130:], mean=prefix[2], backend=producer)
    assert_same_bits(rest[2], prefix[2].expand(2, -1, -1))
    parts = [sage_staged(queries, *x, backend="torch") for x in zip((prefix, rest), v.split(130, 2), strict=True)]
    assert_right(merge(*zip(*parts, strict=True))[0], None, q, k, v, "int8")


@fp8_values
@pytest.mark.parametrize("sizes", [(0, 2, 3, 4), (1, 0, 3, 4), (1, 2, 0, 4), (1, 2, 3, 0)], ids=str)
def test_empty_work(backend, precision, device, sizes, poisoned_allocations):
    batch, heads, q_len, k_len = sizes
    q, k, v = random_qkv(device, q_len, k_len, DIM, batch=batch, heads=heads)
    forms = staged(q, k, v, precision, backend, seqused_k=torch.zeros(batch, dtype=torch.int32, device=device))
    assert all(x.float().isfinite().all() for form in forms for x in form)
    out, lse = sage_staged(*forms, backend=backend)
    assert_same_bits((out, lse), (torch.zeros_like(q), torch.full((batch, heads, q_len), -torch.inf, device=device)))


@fp8_values
@pytest.mark.parametrize(("dtype", "dim"), [(torch.float32, 33), (torch.float64, 576)], ids=str)
def test_the_torch_back_end_stages_in_pieces(precision, device, dtype, dim, monkeypatch):
    inputs = random_qkv(device, 20, 130, dim, batch=2, heads=3, dtype=dtype)
    monkeypatch.setattr("torch_attn_ops.backends.torch.staging.tile_elements", lambda device: 1)
    assert_right(*sage_staged(*staged(*inputs, precision, "torch"), backend="torch"), *inputs, precision)


def test_each_piece_of_a_staging_has_its_own_tables_weights_mean_and_mask(device, monkeypatch):
    _, k, _ = random_qkv(device, 1, 70, 64, batch=2, heads=3)
    angles = 6 * uniform(device, 2, 70, 32)
    options = {"norm_eps": 0.5, "norm_weight": 0.5 + uniform(device, 3, 64), "cos": angles.cos(), "sin": angles.sin()}
    options |= {"mean": uniform(device, 2, 3, 64), "attn_mask": uniform(device, 2, 3, 1, 70) < 0.2, "backend": "torch"}
    whole = quantize_k(k, **options)
    monkeypatch.setattr("torch_attn_ops.backends.torch.staging.tile_elements", lambda device: 1)
    pieces = quantize_k(k, **options)
    torch.testing.assert_close(pieces[0], whole[0], atol=1, rtol=0)  # a product's size may flip a rounding
    torch.testing.assert_close(pieces[1:], whole[1:])


@pytest.mark.gpu
@pytest.mark.skipif(not (HAS_CUDA and HAS_TRITON), reason="needs both kernel back ends")
@pytest.mark.needs_fp8
def test_an_eager_prefix_from_cuda_feeds_a_captured_step_on_triton(device, stagers_run, backends_run):
    q, k, v = random_qkv(device, 200, 500, DIM, heads=2)
    prefix = quantize_k(k[:, :, :300], backend="cuda"), quantize_v(v[:, :, :300], backend="cuda")

    def step():
        queries, *own = staged(q, k[:, :, 300:], v[:, :, 300:], "int8_fp8", "triton")
        return merge(*zip(*(sage_staged(queries, *x, backend="triton") for x in (prefix, own)), strict=True))

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out, lse = step()
    q.neg_(), k[:, :, 300:].mul_(0.5), v[:, :, 300:].neg_()
    graph.replay()
    assert_same_bits((out, lse), step())
    assert relative_l1(out, oracle.attention(q, k, v)[0]) < 0.05
    assert (stagers_run[:2], set(stagers_run[2:]), set(backends_run)) == (["cuda"] * 2, {"triton"}, {"triton"})


@pytest.mark.gpu
@fp8_values
def test_a_captured_staging_follows_new_lengths(backend, precision, device):
    q, k, v = random_qkv(device, 70, 200, DIM, batch=2, heads=2, kv_heads=1)
    used = torch.tensor([200, 140], device=device)

    def step():
        return sage_staged(*staged(q, k, v, precision, backend, seqused_k=used), seqused_k=used, backend=backend)

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out, lse = step()
    used.sub_(60)
    k[:, :, 140:], v[:, :, 140:] = torch.nan, torch.nan
    graph.replay()
    assert_right(out, lse, q, k, v, precision, seqused_k=used)
