"""Tiny diffusers models give the outputs and gradients of native attention, eager and compiled."""

import contextlib
import functools

import pytest
import torch

from torch_attn_ops.integrations import sdpa
from torch_attn_ops.integrations.diffusers import register

from .cases import L1_LIMITS, relative_l1
from .conftest import HAS_GPU
from .diffusers_models import Tiny, flux, ltx, qwen_image, route, unet, vae, wan, watch_precisions

DTYPE = torch.bfloat16 if HAS_GPU else torch.float32
CALLS = {wan: 2, flux: 2, qwen_image: 1, ltx: 2, unet: 2, vae: 1}
THROUGH_SDPA = unet, vae


@functools.cache
def native(make, device):
    """Native attention's results in fp32, and how far each is from that in the dtype under test."""
    with torch.backends.cudnn.flags(allow_tf32=False):
        want = Tiny.build(make, device, torch.float32).results()
    return want, [relative_l1(*pair) for pair in zip(Tiny.build(make, device, DTYPE).results(), want, strict=True)]


def assert_like_native(got, make, precision):
    want, noise = native(make, got[0].device)
    allowed = 1e-5 if precision == "exact" else L1_LIMITS[precision][0]
    for name, ours, theirs, rounding in zip(("out", "dq", "dk", "dv"), got, want, noise, strict=True):
        assert relative_l1(ours, theirs) <= allowed + 2 * rounding, name


def routed(tiny, make, precision):
    if make in THROUGH_SDPA:
        return sdpa.override(**route(precision))
    register("tested", **route(precision))
    tiny.model.set_attention_backend("tested")
    return contextlib.nullcontext()


@pytest.mark.parametrize(
    ("make", "precision"),
    [
        *[(make, precision) for make in CALLS if make is not ltx for precision in ("exact", "int8", "int8_fp8")],
        (ltx, "int8"),
        (wan, "fp8"),
    ],
    indirect=["precision"],
)
def test_eager(make, precision, device, monkeypatch):
    tiny, served = Tiny.build(make, device, DTYPE), watch_precisions(monkeypatch)
    with routed(tiny, make, precision):
        got = tiny.results()
    assert served == [precision] * CALLS[make]
    assert_like_native(got, make, precision)


@pytest.mark.parametrize(
    ("make", "precision", "compiler"),
    [(wan, "int8_fp8", "eager"), (flux, "exact", "eager"), (qwen_image, "int8", "aot_eager"), (unet, "int8", "eager")],
    indirect=["precision"],
)
def test_compiled_as_one_graph(make, precision, compiler, device, monkeypatch):
    torch.compiler.reset()
    tiny, served = Tiny.build(make, device, DTYPE), watch_precisions(monkeypatch)
    with routed(tiny, make, precision):
        got = tiny.results(torch.compile(tiny.model, fullgraph=True, backend=compiler))
    assert served == [precision] * CALLS[make]
    assert_like_native(got, make, precision)


def test_checkpointed_blocks_are_recomputed_by_the_same_back_end(device, monkeypatch):
    tiny, served = Tiny.build(wan, device, DTYPE), watch_precisions(monkeypatch)
    tiny.model.enable_gradient_checkpointing()
    with routed(tiny, wan, "int8"):
        got = tiny.results()
    assert served == ["int8"] * 2 * CALLS[wan]
    assert_like_native(got, wan, "int8")


@torch.no_grad()
def test_padded_text_changes_nothing(precision, device):
    """Not even the scales of quantization, which would spoil the other keys."""
    tiny = Tiny.build(qwen_image, device, DTYPE)
    tiny.model.transformer_blocks[0].attn.add_q_proj.weight.zero_()  # so that the queries stay the same
    with routed(tiny, qwen_image, precision):
        before = tiny.run()
        tiny.inputs["encoder_hidden_states"][~tiny.inputs["encoder_hidden_states_mask"]] = 3.0
        assert torch.equal(tiny.run(), before)
        tiny.inputs["encoder_hidden_states"][0, 0] = 3.0
        assert not torch.equal(tiny.run(), before)
