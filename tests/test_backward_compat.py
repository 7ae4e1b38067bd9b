"""Which backward each compat function gets, and FlashAttention's two passes as diffusers drives them."""

import inspect

import pytest
import torch
from torch.utils._pytree import tree_leaves

import torch_attn_ops
from torch_attn_ops.backends import torch as torch_backend
from torch_attn_ops.compat import _passes, flash_attn, flash_attn_fp8
from torch_attn_ops.dispatch.choice import BACKEND_VARIABLE

from . import oracle
from .cases import assert_same_bits, relative_l1, uniform
from .ops_helpers import randn
from .test_compat_compile import FUNCTIONS, arguments_for
from .test_compat_flash import dense, version_2_call

CPU = torch.device("cpu")  # what a wrapper passes on does not depend on the device
PLAIN = 0.0, 0.11, False, -1, -1, 0.0, None  # from dropout_p to alibi_slopes


@pytest.mark.parametrize("name", flash_attn_fp8.__all__)
def test_fp8_functions_have_the_gradients_of_fp8(name):
    inputs, call, lengths = version_2_call(name, CPU)
    options = {"is_causal": True, "tensor_layout": "NHD"} | lengths
    (weights,) = randn(inputs[0].shape, device=CPU, dtype=torch.bfloat16, seed=1)

    got = torch.autograd.grad(call(causal=True), inputs, weights)

    assert_same_bits(got, torch.autograd.grad(torch_attn_ops.fp8(*inputs, **options), inputs, weights))
    want = torch.autograd.grad(oracle.attention(*inputs, **options)[0], inputs, weights.double())
    for ours, theirs in zip(got, want, strict=True):
        assert 0.015 < relative_l1(ours, theirs.double()) < 0.12  # 16-bit products would be nearer


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(
    "function", [each for each in FUNCTIONS if "deterministic" in inspect.signature(each.values[0]).parameters]
)
def test_deterministic_and_the_family_reach_the_backward(monkeypatch, function, deterministic):
    calls, backward = [], torch_backend.backward
    monkeypatch.setattr(torch_backend, "backward", lambda call, *rest: calls.append(call) or backward(call, *rest))
    for with_probs in False, True:  # with dropout, those take another path
        arguments = arguments_for(function, CPU) | {"deterministic": deterministic, "return_attn_probs": with_probs}
        tree_leaves(function(**arguments))[0].sum().backward()
    precision = "fp8" if "fp8" in function.__name__ else "exact"
    assert [(call.deterministic, call.precision) for call in calls] == [(deterministic, precision)] * 2


@pytest.mark.parametrize("deterministic", [False, True])
def test_deterministic_reaches_the_backward_from_the_backward_pass(monkeypatch, deterministic):
    calls = []
    monkeypatch.setattr(torch_backend, "backward", lambda call, *rest: calls.append(call.deterministic))
    inputs = dense(CPU)
    out, lse, *_ = _passes._wrapped_flash_attn_forward(*inputs, *PLAIN, False)
    _passes._wrapped_flash_attn_backward(out, *inputs, out, lse, *map(torch.empty_like, inputs), *PLAIN, deterministic)
    assert calls == [deterministic]


def test_the_two_passes_give_what_autograd_does(device):
    inputs = [x.requires_grad_() for x in dense(device, 37, 23)]  # so that some rows see no key
    (weights,), slopes = randn(inputs[0].shape, device=device, dtype=torch.bfloat16), uniform(device, 3, 4) / 32
    torch.manual_seed(0)
    want = flash_attn.flash_attn_func(*inputs, 0.2, 0.11, True, (13, -1), 5.0, slopes, True, True)
    options, gradients = (0.2, 0.11, True, 13, -1, 5.0, slopes), [torch.empty_like(x) for x in inputs]

    torch.manual_seed(0)
    out, lse, probs, state = _passes._wrapped_flash_attn_forward(*inputs, *options, True)
    delta = _passes._wrapped_flash_attn_backward(weights, *inputs, out, lse, *gradients, *options, True, state)

    assert_same_bits((out, lse, probs), want)
    # The passes carry lse without its remainder, so on a kernel a few sums round the other way.
    for ours, theirs in zip(gradients, torch.autograd.grad(want[0], inputs, weights), strict=True):
        assert relative_l1(ours, theirs.double()) <= (2e-4 if device.type == "cuda" else 0)
    torch.testing.assert_close(delta, torch.einsum("bshd,bshd->bhs", weights.float(), out.float()), atol=1e-4, rtol=0)
    with pytest.raises(ValueError, match=r"^rng_state is None"):
        _passes._wrapped_flash_attn_backward(weights, *inputs, out, lse, *gradients, *options, True)
    with pytest.raises(ValueError, match=r"^softmax_lse has shape \(3, 37, 4\)"):
        _passes._wrapped_flash_attn_backward(weights, *inputs, out, lse.mT, *gradients, *options, True, state)


def ring_gradients(backward, weights, q, k, v):
    parts = list(zip(k.split(25, 1), v.split(25, 1), strict=True))
    results = [_passes._wrapped_flash_attn_forward(q, *part, *PLAIN, False) for part in parts]
    merged = torch_attn_ops.merge([x[0] for x in results], [x[1] for x in results], tensor_layout="NHD")
    shares = [[torch.empty_like(x) for x in (q, *part)] for part in parts]
    for part, share in zip(parts, shares, strict=True):
        backward(weights, q, *part, *merged, *share, *PLAIN, False)
    dq, dk, dv = zip(*shares, strict=True)
    return sum(dq), torch.cat(dk, 1), torch.cat(dv, 1)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.backward
def test_the_backward_pass_takes_out_and_lse_over_more_keys(monkeypatch, device, backend, compiled):
    monkeypatch.setenv(BACKEND_VARIABLE, backend)
    inputs, backward = [x[:1] for x in dense(device, k_len=50)], _passes._wrapped_flash_attn_backward
    (weights,) = randn(inputs[0].shape, device=device, dtype=torch.bfloat16)
    if compiled:
        backward = torch.compile(backward, fullgraph=True, backend="aot_eager")

    got = ring_gradients(backward, weights, *inputs)

    exact = [x.double().requires_grad_() for x in inputs]
    want = torch.autograd.grad(oracle.attention(*exact, scale=0.11, tensor_layout="NHD")[0], exact, weights.double())
    for ours, theirs in zip(got, want, strict=True):
        assert relative_l1(ours, theirs) < 0.01


@pytest.mark.backward
def test_on_a_kernel_the_backward_pass_runs_no_forward(monkeypatch, device, backend):
    monkeypatch.setenv(BACKEND_VARIABLE, backend)
    inputs = [x[:1] for x in dense(device)]
    out, lse, *_ = _passes._wrapped_flash_attn_forward(*inputs, *PLAIN, False)
    module, forwards = getattr(torch_attn_ops.backends, backend), []
    forward = module.forward
    monkeypatch.setattr(module, "forward", lambda *arguments: forwards.append(forward(*arguments)))
    _passes._wrapped_flash_attn_backward(out, *inputs, out, lse, *map(torch.empty_like, inputs), *PLAIN, False)
    assert len(forwards) == (backend == "torch")
