"""What is particular to the plain PyTorch back end: its dropout mask, rounding, memory and independence."""

import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from torch_attn_ops import flash, fp8, sage, sage_with_lse
from torch_attn_ops.backends import torch as plain
from torch_attn_ops.backends.torch import dropout, parts, quantize
from torch_attn_ops.meta.arguments import describe, positional
from torch_attn_ops.meta.backward import Results, backward_of
from torch_attn_ops.meta.device import Capabilities
from torch_attn_ops.meta.outputs import empty_gradients, empty_outputs
from torch_attn_ops.meta.quantized import KEY_ORDER, empty_keys, empty_values, rotation

from . import oracle
from .conftest import with_fp8
from .ops_helpers import bounds, next_dropout_mask, qkv, randn, relative_error, with_gradients


def test_philox_gives_its_published_answers(device):
    def words(seed, counter):
        counter = torch.full((4,), counter, device=device).unbind()
        return [int(word) for word in dropout.philox(torch.tensor(seed, device=device), counter)]

    assert words(0, 0) == [0x5F6FB709, 0x0D893F64, 0x4F121F81, 0x4F730A48]
    assert words(-1, 0xFFFFFFFF) == [0x5207DDC2, 0x45165E59, 0x4D8EE751, 0x8C52F662]


def test_dropout_mask_follows_its_formula(device):
    seed, batches = torch.tensor([2**61 + 12345], device=device), torch.tensor([70_000, 3], device=device)
    spans = slice(2, 5), slice(21, 58), slice(100, 151)
    b, h, i, j = torch.meshgrid(batches, *(torch.arange(s.start, s.stop, device=device) for s in spans), indexing="ij")
    words = torch.stack(dropout.philox(seed, (j // 16 * 4 + j // 2 % 4, i // 16 * 8 + i % 8, h, b)))
    word = words.gather(0, (2 * (i // 8 % 2) + j // 8 % 2)[None])[0]
    assert torch.equal(dropout.kept(seed, 0.25, batches, *spans), (word >> 16 * (j % 2)) & 0xFFFF >= 2**14)


def test_dropout_drops_its_share_and_scales_the_rest(device):
    q, k = torch.zeros(2, 2, 3, 128, 128, device=device)
    v = torch.eye(128, device=device).expand_as(k)
    torch.manual_seed(0)
    kept = next_dropout_mask(0.2, q.shape, device)
    torch.testing.assert_close(flash(q, k, v, dropout_p=0.2), kept / 128 / 0.8)
    assert kept.float().mean().item() == pytest.approx(0.8, abs=0.005)
    for dim in range(4):  # neighbours are independent
        assert (kept & kept.roll(1, dim)).float().mean().item() == pytest.approx(0.64, abs=0.008)
    assert not torch.equal(flash(q, k, v, dropout_p=0.2) > 0, kept)


def test_stored_forms_decode_to_their_inputs(device):
    q, k, v = qkv(device, k_len=200, dtype=torch.float32)
    k, v = k + 50, v + torch.tensor([0, 9, -9, 0], device=device).repeat(16)
    keys, values, call = quantize.quantize_keys(k), quantize.quantize_values(v), describe(q, k, v, ())[0]
    for ours, layout in zip(
        (*keys, *values), (*empty_keys(call.key_extent, 64), *empty_values(call.key_extent, 64)), strict=True
    ):
        assert (ours.shape, ours.stride(), ours.dtype) == (layout.shape, layout.stride(), layout.dtype)

    steps = keys.scale.repeat_interleave(128, 2)[:, :, :200, None]
    rotated = (k - keys.mean[:, :, None]) @ rotation(64, device)
    assert (keys.data[:, :, :200] - rotated / steps).abs().max() <= 0.501
    assert (keys.data.view(2, 2, 2, -1).abs().amax(-1) == 127).all()
    codes = values.data.float().mT.reshape(2, 2, 16, 16, 64)[:, :, :, torch.tensor(KEY_ORDER).argsort()].flatten(2, 3)
    exact = (v - values.center[:, :, None]) / values.scale[:, :, None]
    torch.testing.assert_close(codes[:, :, :200], exact, rtol=2**-4, atol=2**-10)
    assert torch.equal(values.center[..., 1], v[..., 1].amin(2))
    assert not values.center[..., 0].any()
    assert not keys.data[:, :, 200:].any()
    assert not codes[:, :, 200:].any()


@pytest.mark.needs_fp8
def test_each_precision_really_rounds(device):
    inputs = qkv(device, 64, 300, dtype=torch.float32)
    expected = oracle.attention(*inputs)[0]
    for precision, low, high in ("exact", 0, 1e-6), ("int8", 0.005, 0.015), ("int8_fp8", 0.025, 0.045):
        assert low < relative_error(sage(*inputs, precision=precision, backend="torch"), expected) < high
    assert 0.045 < relative_error(fp8(*inputs, backend="torch"), expected) < 0.06


def test_fp8_is_refused_on_a_gpu_without_it():
    call = describe(*qkv("cpu"), positional({"precision": "int8_fp8"}))[0]
    assert "sm86" in plain.refusals(call, Capabilities(call.device, "card", arch=86))[0]
    assert not plain.refusals(call, Capabilities(call.device, "card", arch=89))


def test_reduced_matmul_precision_changes_nothing(device, precision):
    inputs = qkv(device, 64, 200, dtype=torch.float32, grad=True)
    expected = with_gradients(sage_with_lse, inputs, precision=precision, backend="torch")
    torch.set_float32_matmul_precision("medium")
    try:
        actual = with_gradients(sage_with_lse, inputs, precision=precision, backend="torch")
    finally:
        torch.set_float32_matmul_precision("highest")
    assert relative_error(actual[0], expected[0]) < (1e-5 if precision == "exact" else 1e-3)  # a rounding may flip
    assert max(map(relative_error, actual[2:], expected[2:])) < 1e-5


def forward_and_backward(q, k, v, **options):
    """Straight on the back end, where a mode sees each step, and lengths are not checked."""
    call, tensors = describe(q, k, v, positional(options))
    device, (out, lse) = Capabilities(call.device, ""), empty_outputs(call, q, True)
    gradients = empty_gradients(tensors, [True, True, True, False, "sinks" in options])
    plain.forward(call, device, tensors, out, lse)
    plain.backward(backward_of(call, False), device, tensors, Results(out, lse, lse, q, None), gradients)
    return out, lse, *gradients[:3]


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        self.elements = max([self.elements, *(x.numel() for x in tree_leaves(result) if torch.is_tensor(x))])
        return result


@pytest.mark.parametrize("kind", ["dense", "packed", "captured"])
def test_no_tensor_grows_with_the_square_of_the_length(device, kind, monkeypatch):
    monkeypatch.setattr(parts, "tile_elements", lambda device: 2**17)
    monkeypatch.setattr(parts, "is_capturing", lambda device: kind == "captured")
    inputs = randn(*[(1, 1, 1024, 8) if kind == "dense" else (1024, 1, 8)] * 3, device=device)
    lengths = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), bounds([768] + [1] * 256, device))
    with LargestTensor() as largest:
        forward_and_backward(*inputs, precision="int8_fp8", is_causal=True, **({} if kind == "dense" else lengths))
    assert largest.elements <= 2**18


@pytest.mark.parametrize("side", "qk")
def test_tiles_of_rows_follow_the_diagonal_that_seqused_moves(device, side, monkeypatch):
    monkeypatch.setattr(parts, "_TILE_ROWS", 16)
    inputs = randn(*[(2, 1, 300, 8)] * 3, device=device)
    options = {f"seqused_{side}": torch.tensor([40, 300], device=device), "window_size": (20, 3)}
    expected = oracle.attention(*inputs, **options)[0]
    torch.testing.assert_close(flash(*inputs, backend="torch", **options).double(), expected, atol=1e-5, rtol=0)


def every_option(device, packed):
    inputs = randn(*[(40, 4, 8) if packed else (2, 4, 20, 8)] * 3, device=device)
    options = {"precision": "int8_fp8", "is_causal": True, "window_size": (9, 0), "softcap": 9.0, "dropout_p": 0.1}
    options |= {"seed": torch.tensor([1], device=device), "seqused_k": torch.tensor([11, 6], device=device)}
    options |= dict(zip(("sinks", "alibi_slopes"), randn((4,), (4,), device=device), strict=True))
    if packed:
        return inputs, options | dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), bounds([25, 13], device))
    return inputs, options | {"attn_mask": torch.ones(20, device=device)}


@pytest.mark.precisions("int8_fp8", "fp8")
@pytest.mark.parametrize("packed", [False, True])
def test_nothing_is_read_back(packed, precision, monkeypatch):
    monkeypatch.setattr(parts, "is_capturing", lambda device: packed)
    inputs, options = every_option("meta", packed)  # reading a meta tensor raises
    assert forward_and_backward(*inputs, **options | {"precision": precision})[0].shape == inputs[0].shape


@pytest.mark.gpu
@pytest.mark.parametrize("packed", [with_fp8(False), True])
def test_replay_follows_new_lengths(device, packed):
    inputs, options = every_option(device, packed)
    options["precision"] = "exact" if packed else "int8_fp8"  # packed, other padding could flip a rounding
    forward_and_backward(*inputs, **options)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = forward_and_backward(*inputs, **options)
    inputs[0].neg_(), options["seqused_k"].add_(3), options["seed"].add_(1)
    if packed:
        options["cu_seqlens_q"].copy_(bounds([4, 36], device))
    graph.replay()
    torch.testing.assert_close(captured, forward_and_backward(*inputs, **options), rtol=1e-4, atol=1e-4)


def test_unchecked_lengths_stay_inside_their_tensors(device):
    inputs = randn(*[(10, 2, 8)] * 3, device=device)

    def results(cu_seqlens, used):
        cu_seqlens, used = torch.tensor(cu_seqlens, device=device), torch.tensor(used, device=device)
        return forward_and_backward(
            *inputs, precision="exact", cu_seqlens_q=cu_seqlens, cu_seqlens_k=cu_seqlens, seqused_k=used
        )

    torch.testing.assert_close(results([-5, 6, 2, 2**40], [99, -1, 3]), results([0, 6, 6, 10], [6, 0, 3]))


@pytest.mark.parametrize("packed", [False, True])
def test_remainder_holds_what_lse_cannot(device, packed):
    q, k, v = (x.zero_() for x in qkv(device, dtype=torch.float32))
    expected = torch.zeros(2, 4, 9, device=device)
    if packed:
        q, k, v = (x[0].transpose(0, 1) for x in (q + 2**15, k + 2**15, v))
        options = {"cu_seqlens_q": bounds([3, 4], device), "cu_seqlens_k": bounds([13, 0], device)}
        expected = expected[0].index_fill(1, torch.arange(3, device=device), math.log(13))
    else:
        options = {"attn_mask": torch.zeros(9, 13, device=device)}
        options["attn_mask"][2], options["attn_mask"][3] = torch.finfo(torch.float32).min, -torch.inf
        expected[:, :, 2] = math.log(13)
    torch.testing.assert_close(torch.ops.attn._forward_with_remainder(q, k, v, backend="torch", **options)[2], expected)


@pytest.mark.parametrize("change", ["none", "k + 50", "constant channels"])
@pytest.mark.needs_fp8
def test_fp8_gradients_really_round(device, change):
    q, k, v = qkv(device, 64, 300, dtype=torch.float32)
    options = {}
    if change == "constant channels":  # whose centers a sink keeps from cancelling
        v[..., :16], options["sinks"] = 3, torch.full((4,), 6.0, device=device)
    inputs = [x.requires_grad_() for x in (q, k + 50 * (change == "k + 50"), v)]
    outs = fp8(*inputs, backend="torch", **options), oracle.attention(*inputs, **options)[0]
    (grad,) = randn(q.shape, device=device, seed=1)
    for ours, theirs in zip(*(torch.autograd.grad(out, inputs, grad) for out in outs), strict=True):
        assert 0.02 < relative_error(ours, theirs) < 0.07
