"""The diffusers back end's names, and each argument of diffusers' dispatcher."""

import copy
import pickle

import pytest
import torch

from torch_attn_ops.integrations.diffusers import register

from . import oracle
from .diffusers_models import Tiny, diffusers, wan, watch_precisions
from .ops_helpers import next_dropout_mask, randn

dispatcher = pytest.importorskip("diffusers.models.attention_dispatch")
dispatch = dispatcher.dispatch_attention_fn

B, SQ, SK, H, D = 2, 5, 7, 4, 16
PLAIN = {"backend": "torch"}  # these tests are of translation, which needs no kernel compiled


def nhd(device, q_len=SQ, kv_heads=H, kv_batch=B, **how):
    return randn((B, q_len, H, D), *[(kv_batch, SK, kv_heads, D)] * 2, device=device, **how)


@pytest.fixture
def ours():
    register("tested", "flash", **PLAIN)
    return "tested"


def assert_like_native(name, inputs, **arguments):
    got = dispatch(*inputs, backend=name, **arguments)
    torch.testing.assert_close(got, dispatch(*inputs, backend="native", **arguments))
    assert got.is_contiguous()  # every model flattens the heads next


@pytest.mark.parametrize("kind", ["bool", "additive"])
@pytest.mark.parametrize(
    "shape",
    [(B, SK), (SQ, SK), (1, SK), (H, SQ, SK), (B, 1, 1, SK), (B, H, 1, SK), (1, 1, SQ, SK), (B, H, SQ, SK)],
    ids=str,
)
def test_masks_of_every_rank(ours, device, backends_run, shape, kind):
    (mask,) = randn(shape, device=device, seed=3)
    mask[..., 0] = 1
    assert_like_native(ours, nhd(device), attn_mask=mask > 0 if kind == "bool" else mask)
    assert backends_run == ["torch"]


def test_a_mask_that_could_be_either_hides_keys(ours, device):
    assert_like_native(ours, nhd(device, q_len=B), attn_mask=randn((B, SK), device=device)[0])


@pytest.mark.parametrize(
    ("shapes", "arguments"),
    [
        ({}, {"is_causal": True}),
        ({"q_len": 9}, {"is_causal": True}),
        ({}, {"scale": 0.7}),
        ({"kv_heads": 2}, {"enable_gqa": True}),
        ({"kv_batch": 1}, {}),
    ],
    ids=str,
)
def test_arguments_mean_what_they_do_natively(ours, device, shapes, arguments):
    assert_like_native(ours, nhd(device, **shapes), **arguments)


def test_dropout(ours, device):
    inputs, kept = nhd(device), next_dropout_mask(0.4, (B, H, SQ, SK), device)
    want, _ = oracle.attention(*inputs, dropout_p=0.4, kept=kept, tensor_layout="NHD")
    torch.testing.assert_close(dispatch(*inputs, dropout_p=0.4, backend=ours), want.float())


def test_lse_is_laid_out_like_the_output(ours, device):
    inputs = nhd(device)
    want, want_lse = oracle.attention(*inputs, tensor_layout="NHD")
    got = dispatch(*inputs, attention_kwargs={"return_lse": True}, backend=ours)
    torch.testing.assert_close(got, (want.float(), want_lse.transpose(1, 2).float()))


def test_attention_kwargs_join_the_registered_options_and_outrank_them(device):
    register("tested", "flash", softcap=2.0, window_size=(0, 0), **PLAIN)
    inputs = nhd(device)
    want, _ = oracle.attention(*inputs, softcap=2.0, window_size=(2, 1), tensor_layout="NHD")
    got = dispatch(*inputs, attention_kwargs={"window_size": (2, 1)}, backend="tested")
    torch.testing.assert_close(got, want.float())


@pytest.mark.parametrize(
    ("error", "message", "arguments"),
    [
        (TypeError, "no option 'sparsity'", {"attention_kwargs": {"sparsity": 0.5}}),
        (ValueError, "tensor_layout cannot be given", {"attention_kwargs": {"tensor_layout": "HND"}}),
        (TypeError, "attn_mask is a list", {"attn_mask": [True] * SK}),
    ],
)
def test_what_cannot_be_honoured_raises(ours, error, message, arguments):
    with pytest.raises(error, match=message):
        dispatch(*nhd("cpu"), backend=ours, **arguments)


def test_diffusers_own_checks_pass_with_no_warning(ours, device, monkeypatch):
    warnings = []
    monkeypatch.setattr(dispatcher._AttentionBackendRegistry, "_checks_enabled", True)
    monkeypatch.setattr(dispatcher.logger, "warning", warnings.append)
    assert_like_native(ours, nhd(device), attention_kwargs={})
    dispatch(*nhd(device), attention_kwargs={"softcap": 1.0, "return_lse": True}, backend=ours)
    assert warnings == []


@pytest.mark.parametrize(
    ("error", "message", "arguments"),
    [
        (ValueError, "already has a back end named 'sage'", {"name": "sage"}),
        (ValueError, "already has a back end named 'native'", {"name": "native"}),
        (ValueError, "lower case", {"name": "Mine"}),
        (ValueError, "lower case", {"name": ""}),
        (ValueError, "op is 'sdpa'", {"op": "sdpa"}),
        (ValueError, "precision", {"precision": "int4"}),
        (TypeError, "flash has no option 'precision'", {"op": "flash", "precision": "int8"}),
        (ValueError, "is_causal cannot be given", {"is_causal": True}),
    ],
)
def test_a_refused_registration_changes_nothing(error, message, arguments):
    before = dict(dispatcher._AttentionBackendRegistry._backends), list(diffusers.AttentionBackendName)
    with pytest.raises(error, match=message):
        register(**{"name": "refused"} | arguments)
    assert (dispatcher._AttentionBackendRegistry._backends, list(diffusers.AttentionBackendName)) == before


@torch.no_grad()
def test_names_keep_their_own_options_and_only_those_who_ask_get_them(monkeypatch):
    register()
    register("my int8-é", precision="int8")
    tiny, served = Tiny.build(wan, "cpu", torch.float32), watch_precisions(monkeypatch)
    tiny.run()
    assert served == []
    with diffusers.attention_backend("my int8-é"):
        tiny.run()
    assert served == ["int8", "int8"]
    tiny.model.set_attention_backend("my int8-é")
    tiny.model.blocks[0].attn2.set_attention_backend("attn_ops")
    for model in tiny.model, copy.deepcopy(tiny.model), pickle.loads(pickle.dumps(tiny.model)):
        served.clear()
        tiny.run(model)
        assert served == ["int8", "exact"]
    tiny.model.reset_attention_backend()
    tiny.run()
    assert served == ["int8", "exact"]


@pytest.mark.parametrize("chosen", ["by the call", "by the context"])
def test_registering_again_reaches_compiled_code(monkeypatch, chosen):
    torch.compiler.reset()
    served, compiled = watch_precisions(monkeypatch), torch.compile(dispatch, fullgraph=True, backend="eager")
    for options in {"precision": "int8"}, {"precision": "int8_fp8"}, {"op": "flash"}:
        register("again-1", **options)
        name = diffusers.AttentionBackendName("again-1")
        with diffusers.attention_backend("native" if chosen == "by the call" else name):
            compiled(*nhd("cpu"), backend=name if chosen == "by the call" else None)
    assert served == ["int8", "int8_fp8", "exact"]
    assert list(diffusers.AttentionBackendName).count(name) == 1
