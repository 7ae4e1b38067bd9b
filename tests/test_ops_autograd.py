"""Gradients, the derivatives that must raise, and autocast. Tolerances finer than a kernel's pin the torch back end."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from torch_attn_ops import dispatch, flash, flash_with_lse, sage, sage_out, sage_with_lse

from . import oracle
from .cases import DIM, ROUNDING, assert_same_bits, attend_with_lse, every_precision
from .gradient_cases import FP8_L1
from .ops_helpers import assert_matches_oracle, bounds, qkv, randn, relative_error, with_gradients


@pytest.mark.parametrize("packed", [False, True])
def test_gradcheck(device, packed):
    shapes = [(4, 2, 3), (5, 1, 3), (5, 1, 2)] if packed else [(2, 2, 3, 3), (2, 1, 4, 3), (2, 1, 4, 2)]
    inputs = randn(*shapes, (2,), *[(2, 1, 4)] * (not packed), device=device, dtype=torch.float64, grad=True)
    options = {"is_causal": True, "softcap": 1.5, "dropout_p": 0.25, "alibi_slopes": torch.ones(2, device=device)}
    options |= {"window_size": (2, 0), "scale": 0.7, "align": "top_left" if packed else "bottom_right"}
    options |= {"seqused_q": torch.tensor([2, 1], device=device), "seqused_k": torch.tensor([1, 3], device=device)}
    if packed:
        options |= {"cu_seqlens_q": bounds([2, 1], device), "cu_seqlens_k": bounds([1, 3], device)}

    def attention(q, k, v, sinks, attn_mask=None):
        torch.manual_seed(0)
        return flash_with_lse(q, k, v, sinks=sinks, attn_mask=attn_mask, **options)

    assert torch.autograd.gradcheck(attention, inputs)


@pytest.mark.parametrize("name", ["q", "k", "v", "attn_mask", "sinks"])
def test_one_gradient_only(device, name):
    tensors = dict(zip("qkv", qkv(device, dtype=torch.float32), strict=True))
    tensors["attn_mask"], tensors["sinks"] = randn((4, 1, 13), (4,), device=device)
    tensors[name].requires_grad_()
    ours, theirs = (
        torch.autograd.grad(out.square().sum(), tensors[name])
        for out in (flash(**tensors, backend="torch"), oracle.attention(**tensors)[0])
    )
    torch.testing.assert_close(ours, theirs)


def test_gradients_of_sage_are_those_of_exact_attention(device, precision):
    inputs = qkv(device, 140, 150, grad=True)
    ours = with_gradients(sage_with_lse, inputs, is_causal=True, precision=precision, backend="torch")
    exact = with_gradients(oracle.attention, inputs, is_causal=True)
    for grad, expected in zip(ours[2:], exact[2:], strict=True):
        assert relative_error(grad, expected) < 2**-9


@every_precision
@pytest.mark.backward
@pytest.mark.thinned
def test_gradients_reach_the_projections(backend, precision, device):
    x, *weights = randn((2, 20, 32), *[(32, 2 * DIM)] * 3, device=device, grad=True)

    def loss(attention):
        q, k, v = (x @ torch.cat(weights, 1) / 6).bfloat16().view(2, 20, 3, 2, DIM).unbind(2)
        out = attention(q, k, v, tensor_layout="NHD", precision=precision, backend=backend)[0]
        return out.sum()  # its gradient has stride 0

    ours, theirs = (torch.autograd.grad(loss(f), (x, *weights)) for f in (attend_with_lse, oracle.attention))
    limit = FP8_L1 if precision == "fp8" else 2**-9 if backend == "torch" else ROUNDING[torch.bfloat16]
    assert max(map(relative_error, ours, theirs)) < limit


def test_gradient_through_lse_alone(device):
    q, k, v = qkv(device, dtype=torch.float32, grad=True)
    ours, theirs = (
        torch.autograd.grad(f(q, k, v, backend="torch")[1].sum(), (q, k)) for f in (flash_with_lse, oracle.attention)
    )
    torch.testing.assert_close(ours, theirs)


def test_merging_by_lse_survives_an_empty_part(device):
    q, k, v = qkv(device, dtype=torch.float32, grad=True)
    k = torch.cat([k[:, :, :6] + 5, k[:, :, 6:] - 5], 2)
    parts = [
        flash_with_lse(q, k[:, :, keys], v[:, :, keys], backend="torch")
        for keys in (slice(6), slice(0), slice(6, None))
    ]
    outs, lses = (torch.stack(each) for each in zip(*parts, strict=True))
    merged, whole = (outs * lses.softmax(0)[..., None]).sum(0), oracle.attention(q, k, v)[0]
    assert relative_error(merged, whole) < 1e-5
    ours, theirs = (torch.autograd.grad(out.square().sum(), (q, k, v)) for out in (merged, whole))
    assert max(map(relative_error, ours, theirs)) < 1e-4


def test_every_score_far_below_zero(device):
    q, k, v = qkv(device, 192, 192, dtype=torch.float32)
    inputs = [x.requires_grad_() for x in (q / 10 + 15**0.5, k / 10 - 15**0.5, v)]
    assert assert_matches_oracle(inputs, 2e-4, backend="torch")[1].max() < -100


def test_mask_of_the_lowest_finite_value(device):
    inputs = qkv(device, dtype=torch.float32, grad=True)
    mask = torch.zeros(9, 13, device=device)
    mask[:, 5:] = mask[2] = torch.finfo(torch.float32).min
    ours = with_gradients(flash_with_lse, inputs, attn_mask=mask.requires_grad_(), backend="torch")
    torch.testing.assert_close(ours, with_gradients(oracle.attention, inputs, attn_mask=mask, dtype=torch.float32))


def test_checkpointing_repeats_the_dropout_mask(device):
    inputs, grads = qkv(device, grad=True), []
    for run in (lambda f, *x: f(*x), lambda f, *x: checkpoint(f, *x, use_reentrant=False)):
        torch.manual_seed(0)
        grads.append(torch.autograd.grad(run(lambda *x: sage(*x, dropout_p=0.5), *inputs).sum(), inputs))
    torch.testing.assert_close(*grads, rtol=0, atol=0)


def test_lse_is_made_only_for_those_who_need_it(device, monkeypatch):
    lses = []
    monkeypatch.setattr(dispatch, "forward", lambda call, tensors, out, lse, *_: lses.append(lse is not None))
    plain, learnt = qkv(device), qkv(device, grad=True)
    sage(*plain), sage_with_lse(*plain), sage(*learnt), torch.no_grad()(sage)(*learnt)
    assert lses == [False, True, True, False]


def test_slopes_that_require_grad_raise(device):
    slopes = torch.ones(4, device=device, requires_grad=True)
    with pytest.raises(ValueError, match="alibi_slopes requires grad"):
        flash(*qkv(device), alibi_slopes=slopes)
    with torch.no_grad():
        assert flash(*qkv(device), alibi_slopes=slopes).isfinite().all()


def test_double_backward_raises(device):
    q, k, v = qkv(device, grad=True)
    (grad,) = torch.autograd.grad(flash(q, k, v).sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="double backward"):
        (grad.square().sum() + q.sum()).backward()


def test_forward_mode_raises(device):
    q, k, v = qkv(device)
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda q: flash(q, k, v), (q,), (q,))
    with forward_ad.dual_level(), torch.no_grad():
        sinks = forward_ad.make_dual(*torch.ones(2, 4, device=device))
        with pytest.raises(NotImplementedError, match="forward-mode"):
            sage(q, k, v, sinks=sinks)
        with pytest.raises(NotImplementedError, match="forward-mode"):
            sage_out(q, k, forward_ad.make_dual(v, v), q)
        assert flash(q, k, v).isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_casts_as_sdpa_does(device, dtype):
    q, k, v = qkv(device, dtype=torch.float32, grad=True)
    v = v.bfloat16()
    cast = [x.to(dtype) for x in (q, k, v)]
    with torch.autocast(device.type, dtype):
        out, lse = flash_with_lse(q, k, v)
        grads = torch.autograd.grad(out.sum(), (q, k))
        assert out.dtype == scaled_dot_product_attention(q, k, v, enable_gqa=True).dtype == dtype
        assert sage(q.double(), k.double(), v.double()).dtype == torch.float64
        with torch.inference_mode():
            assert torch.equal(sage_out(q, k, v, torch.empty_like(out), precision="exact"), flash_with_lse(*cast)[0])
    expected = flash_with_lse(*cast)
    torch.testing.assert_close((out, lse), expected, rtol=0, atol=0)
    torch.testing.assert_close(grads, torch.autograd.grad(expected[0].sum(), (q, k)), rtol=0, atol=0)


@every_precision
@pytest.mark.backward
@pytest.mark.uninterpreted
def test_autocast_changes_no_bit_of_either_pass_after_its_cast(backend, precision, device):
    q, k, v = qkv(device, dim=DIM, dtype=torch.float32)
    inputs = [x.requires_grad_() for x in (q, k, v.bfloat16())]
    how = {"backend": backend, "precision": precision, "deterministic": True}
    with torch.autocast(device.type, torch.bfloat16):
        got = with_gradients(attend_with_lse, inputs, **how)
    want = with_gradients(lambda *x, **how: attend_with_lse(*(each.bfloat16() for each in x), **how), inputs, **how)
    assert_same_bits(got, want)


def test_autocast_leaves_masks_slopes_and_sinks_alone(device):
    inputs = qkv(device)
    terms = dict(zip(("attn_mask", "alibi_slopes", "sinks"), randn((9, 13), (4,), (4,), device=device), strict=True))
    with torch.autocast(device.type, torch.bfloat16):
        under_autocast = flash_with_lse(*inputs, **terms)
    torch.testing.assert_close(under_autocast, flash_with_lse(*inputs, **terms), rtol=0, atol=0)
