"""What dispatch hands to a kernel's backward, and what it makes of the answer. CPU stand-ins play the kernels."""

import dataclasses
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from torch_attn_ops import explain, flash, flash_with_lse, fp8, sage
from torch_attn_ops.backends import torch as plain
from torch_attn_ops.cli import accuracy
from torch_attn_ops.cli import backward as timed
from torch_attn_ops.cli.backward_rows import Variant
from torch_attn_ops.cli.shapes import Shape
from torch_attn_ops.compat import _passes
from torch_attn_ops.dispatch import choice, gradients, run
from torch_attn_ops.dispatch.operands import has_aligned_rows
from torch_attn_ops.dispatch.precision import fastest_precision, is_surely_exact
from torch_attn_ops.meta.arguments import describe
from torch_attn_ops.meta.device import Capabilities

from . import oracle
from .ops_helpers import bounds, qkv, randn, relative_error, with_gradients


class Kernels:
    """Holds its callers to `Backend`'s promises, and has the torch back end do the work."""

    def __init__(self, name, log):
        self.name, self.log = name, log

    def refusals(self, call, device):
        return []

    def backward_refusals(self, call, device):
        if self.name == "cuda" and device.arch != 90:
            return ["it has no backward"]
        return ["it has no gradient for the mask"] if self.name == "cuda" and call.mask_gradient else []

    def forward(self, call, device, tensors, out, lse, remainder=None):
        self.log.append((self.name, "forward", call.precision))
        plain.forward(call, device, tensors, out, lse, remainder)

    def backward(self, call, device, tensors, results, places):
        self.log.append((self.name, "deterministic" if call.deterministic else "backward", call.precision))
        out, lse, remainder, grad_out, grad_lse = results
        assert all(map(has_aligned_rows, (*tensors[:3], out, grad_out, *places[:3])))
        for x in lse, remainder, grad_lse, places.attn_mask, places.sinks:
            assert x is None or (x.dtype == torch.float32 and x.is_contiguous())
        fresh = [torch.empty_like(x) for x in results[:3]]
        plain.forward(call, device, tensors, *fresh)
        torch.testing.assert_close(list(results[:3]), fresh, rtol=0, atol=0)
        assert places.attn_mask is None or (places.attn_mask.ndim == 4 and not places.attn_mask.any())
        plain.backward(call, device, tensors, results, places._replace(sinks=None))
        if places.sinks is not None:
            delta = call.heads_first(grad_out.float() * out).sum(-1).view(lse.shape)
            places.sinks.copy_(delta if grad_lse is None else delta - grad_lse)


@pytest.fixture
def log(monkeypatch):
    """(back end, pass, precision) of all that runs. The CPU passes for a GPU, so that "auto" may choose Triton."""
    steps, card = [], Capabilities(torch.device("cpu"), "card", arch=90, capture_fault=None)
    kernels = {name: Kernels(name, steps) for name in ("cuda", "triton")} | {"torch": plain}
    for module in choice, gradients, run:
        monkeypatch.setattr(module, "backend_named", kernels.get)
    monkeypatch.setattr(choice, "probe", lambda device: card)
    monkeypatch.setattr(choice, "reservation", lambda device: None)
    choose = choice._choose.__wrapped__

    def as_on_a_gpu(call, *rest):
        chosen = choose(dataclasses.replace(call, device=SimpleNamespace(type="cuda")), *rest)
        return dataclasses.replace(chosen, call=dataclasses.replace(chosen.call, device=call.device))

    monkeypatch.setattr(choice, "_choose", as_on_a_gpu)
    return steps


@pytest.mark.parametrize(
    ("family", "options", "forwards"),
    [
        (flash, {}, ["exact"]),
        (fp8, {}, ["fp8"]),
        (sage, {}, ["exact"]),
        (sage, {"precision": "exact"}, ["exact"]),
        (sage, {"precision": "int8"}, ["int8", "exact"]),
        (sage, {"precision": "int8_fp8"}, ["int8_fp8", "exact"]),
    ],
)
def test_the_forward_runs_again_only_after_a_quantized_sage(log, family, options, forwards):
    family(*qkv("cpu", grad=True), **options).sum().backward()
    assert log == [*[("cuda", "forward", precision) for precision in forwards], ("cuda", "backward", forwards[-1])]


@pytest.fixture
def ada_log(log, monkeypatch):
    """On a card where only Triton has a backward."""
    card = dataclasses.replace(choice.probe("cpu"), arch=89)
    monkeypatch.setattr(choice, "probe", lambda device: card)
    return log


@pytest.mark.parametrize(
    ("family", "options", "forwards"),
    [
        (flash, {}, [("triton", "exact")]),
        (fp8, {}, [("triton", "fp8")]),
        (sage, {}, [("triton", "exact")]),
        (sage, {"precision": "int8"}, [("cuda", "int8"), ("triton", "exact")]),
    ],
)
def test_a_forward_goes_where_its_backward_can_use_it_and_explain_knows(ada_log, family, options, forwards):
    inputs = qkv("cpu", grad=True)
    family(*inputs, **options).sum().backward()
    backward = "triton", "backward", forwards[-1][1]
    assert ada_log == [*[(name, "forward", precision) for name, precision in forwards], backward]
    assert explain(family, *inputs, **options).backend == forwards[0][0]
    with torch.no_grad():
        family(*inputs, **options)
        assert explain(family, *inputs, **options).backend == ada_log[-1][0] == "cuda"


def test_so_does_that_of_a_compiled_step_and_of_a_masks_gradient(ada_log):
    torch.compile(flash, backend="aot_eager", fullgraph=True)(*qkv("cpu", grad=True)).sum().backward()
    flash(*qkv("cpu"), attn_mask=torch.zeros(9, 13, requires_grad=True)).sum().backward()
    assert [step[:2] for step in ada_log] == [("triton", "forward"), ("triton", "backward")] * 2


def test_passes_that_others_drive_share_one_back_end_and_its_lse(ada_log, monkeypatch):
    inputs, options = [x.transpose(1, 2) for x in qkv("cpu")], (0.0, 0.125, False, -1, -1, 0.0, None, False)
    monkeypatch.setattr(Kernels, "backward", lambda self, *_: self.log.append((self.name, "backward")))
    out, lse, *_ = _passes._wrapped_flash_attn_forward(*inputs, *options)
    _passes._wrapped_flash_attn_backward(out, *inputs, out, lse, *map(torch.empty_like, inputs), *options)
    assert [step[:2] for step in ada_log] == [("triton", "forward"), ("triton", "backward")]


def test_naming_a_back_end_with_no_backward_serves_only_inference(ada_log):
    inputs = qkv("cpu", grad=True)
    for ask in flash, partial(explain, flash):
        with pytest.raises(ValueError, match=r"backend='cuda' cannot serve this call's backward\n.*no backward"):
            ask(*inputs, backend="cuda")
    with torch.no_grad():
        flash(*inputs, backend="cuda")
    assert ada_log == [("cuda", "forward", "exact")]


def test_the_commands_measure_gradients_on_the_back_end_that_has_them(ada_log):
    found = accuracy._measure("", accuracy.Saved(qkv("cpu"), {}, None), "auto", with_gradients=True)
    assert [score.backend for score in found.results.values()] == ["triton"] * 4
    inputs = timed._Inputs(Shape(1, 1, 1, 9, 9, 64), torch.bfloat16, torch.device("cpu"))
    assert inputs.entry(Variant("sage_int8"), "auto", with_forward=False).backend == "triton"


def test_auto_is_not_trusted_where_any_back_end_would_quantize(log, monkeypatch):
    card = choice.probe("cpu")
    q = torch.empty(1, 32, 4096, 128, dtype=torch.bfloat16, device="meta")
    call = describe(q, q, q, ())[0]
    assert [fastest_precision(call, name, card) for name in ("cuda", "triton")] == ["int8", "exact"]
    assert not is_surely_exact(call, card)
    monkeypatch.setattr(gradients, "is_surely_exact", lambda call, device: False)
    sage(*qkv("cpu", grad=True)).sum().backward()
    assert [step[1] for step in log] == ["forward", "forward", "backward"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_the_masks_gradient_comes_from_the_next_back_end_in_the_masks_dtype(log, dtype):
    inputs, (row,) = qkv("cpu"), randn((13,), device="cpu", dtype=dtype)
    mask = row.expand(9, 13).requires_grad_()
    ours, theirs = (with_gradients(f, inputs, attn_mask=mask)[2] for f in (flash_with_lse, oracle.attention))
    assert [step[:2] for step in log] == [("cuda", "forward"), ("triton", "forward"), ("triton", "backward")]
    assert (ours.dtype, ours.shape) == (dtype, mask.shape)
    assert relative_error(ours, theirs) < 2**-9


def test_a_named_back_end_that_lacks_the_backward_raises_before_the_forward(log, monkeypatch):
    inputs, mask = qkv("cpu"), torch.zeros(9, 13, requires_grad=True)
    with pytest.raises(ValueError, match=r"backend='cuda' cannot serve this call's backward\n.*gradient for the mask"):
        flash(*inputs, attn_mask=mask, backend="cuda")
    monkeypatch.setenv(choice.BACKEND_VARIABLE, "cuda")
    with pytest.raises(ValueError, match="TORCH_ATTN_OPS_BACKEND='cuda' cannot serve this call's backward"):
        flash(*inputs, attn_mask=mask)
    assert not log
    with torch.no_grad():
        flash(*inputs, attn_mask=mask)
    assert log == [("cuda", "forward", "exact")]


def test_kernels_get_aligned_rows_whatever_comes_in(log):
    q, k, v = qkv("cpu", dim=5, dtype=torch.float32)
    k = k.mT.contiguous().mT.requires_grad_()
    for loss in (lambda out, lse: out.sum()), (lambda out, lse: lse.sum()), (lambda out, lse: out.mT.sin().sum()):
        ours, theirs = (torch.autograd.grad(loss(*f(q, k, v)), k) for f in (flash_with_lse, oracle.attention))
        torch.testing.assert_close(ours, theirs)
    assert [step[1] for step in log] == ["forward", "backward"] * 3


@pytest.mark.parametrize("name", ["cuda", "torch"])
@pytest.mark.parametrize("packed", [False, True])
def test_the_sinks_gradient_survives_empty_rows_and_minus_infinity(log, name, packed):
    inputs, options = qkv("cpu", dtype=torch.float32), {"seqused_k": torch.tensor([0, 7])}
    if packed:
        inputs = [x[0].transpose(0, 1) for x in inputs]
        options = {"cu_seqlens_q": bounds([3, 4], "cpu"), "cu_seqlens_k": bounds([0, 7], "cpu")}
    sinks = torch.tensor([1, -torch.inf, -1e30, 3], dtype=torch.float64, requires_grad=True)

    def gradient(attention):
        out, lse = attention(*inputs, sinks=sinks, backend=name, **options)
        grad_lse = torch.ones_like(lse).masked_fill(lse == -torch.inf, torch.nan if attention is flash_with_lse else 0)
        return torch.autograd.grad((out, lse), sinks, (torch.ones_like(out), grad_lse))

    torch.testing.assert_close(gradient(flash_with_lse), gradient(oracle.attention), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("sizes", [(0, 13), (9, 0)])
def test_no_kernel_gets_an_empty_call(log, sizes):
    inputs = qkv("cpu", *sizes, grad=True)
    assert not any(x.any() for x in torch.autograd.grad(flash(*inputs).sum(), inputs))
    assert not log


def test_deterministic_comes_from_the_call_or_from_torch(log, request):
    inputs = qkv("cpu", grad=True)
    flash(*inputs, deterministic=True).sum().backward()
    out = flash(*inputs)
    request.getfixturevalue("poisoned_allocations")  # which turns torch's deterministic mode on
    out.sum().backward()
    assert [step[1] for step in log] == ["forward", "deterministic"] * 2


def test_a_stored_programs_backward_runs_the_forward_again(log):
    inputs = qkv("cpu", grad=True)
    out, lse = flash_with_lse(*inputs)
    expected = torch.autograd.grad(out, inputs, out)
    log.clear()
    with torch.no_grad():
        found = torch.ops.attn._backward(*inputs, out, lse, out, None, [True] * 3 + [False] * 2, "exact")
    assert [step[1] for step in log] == ["forward", "backward"]
    torch.testing.assert_close(found[:3], expected, rtol=0, atol=0)


@pytest.mark.parametrize(("at", "name"), list(enumerate(["out", "lse", "remainder", "grad_out", "grad_lse"])))
def test_results_of_the_wrong_shape_are_refused(at, name):
    inputs = qkv("cpu")
    out, lse, remainder, _ = torch.ops.attn._forward_with_remainder(*inputs)
    results = [out, lse, remainder, out, lse]
    results[at] = results[at][:1]
    with pytest.raises(ValueError, match=f"^{name} has shape"):
        torch.ops.attn._backward_with_remainder(*inputs, *results, [True] * 3 + [False] * 2)
