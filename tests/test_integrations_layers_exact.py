"""Keeping chosen layers exact."""

import copy
import inspect
import pickle
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

import torch_attn_ops
from torch_attn_ops import integrations
from torch_attn_ops.compat.sageattention import sageattn_qk_int8_pv_fp16_cuda
from torch_attn_ops.integrations import layers
from torch_attn_ops.integrations.sdpa import override, scaled_dot_product_attention

from .conftest import offered
from .sdpa_models import Attention, Stack, built, compiled, tokens
from .sdpa_models import asked as asked

FIRST = ["exact", "int8"]
WAYS = {
    "sage": partial(torch_attn_ops.sage, precision="int8"),
    "an overload": partial(torch.ops.attn.sage.default, precision="int8"),
    "with lse": lambda *qkv: torch_attn_ops.sage_with_lse(*qkv, precision="int8")[0],
    "fp8": partial(torch_attn_ops.fp8, q_descale=None),
    "the drop-in": partial(scaled_dot_product_attention, precision="int8"),
    "a list handed over": lambda *qkv: sageattn_qk_int8_pv_fp16_cuda(list(qkv)),
}


def quantized(device, **how):
    return built(Stack, device, torch_attn_ops.sage, precision="int8", **how)


@torch.no_grad()
@pytest.mark.parametrize("way", offered(WAYS))
def test_every_way_to_the_ops_becomes_exact_until_it_is_undone(device, way):
    model, x = built(Attention, device, WAYS[way]), tokens(device)
    before, expected = model(x), built(Attention, device, torch_attn_ops.flash)(x)
    with layers.keep_exact(model, ""):
        assert torch.equal(model(x), expected)
    assert not torch.equal(before, expected)
    assert torch.equal(model(x), before)
    assert "forward" not in vars(model)


def test_the_report_hands_over_the_layer_that_suffers(device, asked):
    model, x = built(Stack, device), tokens(device, 40)
    with torch.no_grad():
        model.blocks[0].qkv.weight[:256] *= 8  # large scores magnify the rounding of q and k
    with layers.report(model, "int8") as report:
        model(x)
    layers.keep_exact(model, report.above(0.01, "int8"))
    asked()
    with override(precision="int8"):
        model(x)
    assert asked() == FIRST
    model(x)
    assert asked() == []


@torch.no_grad()
def test_transformers_and_diffusers_layers(device, asked):
    transformers = pytest.importorskip("transformers")
    integrations.transformers.register("kept", precision="int8")
    sizes = {"hidden_size": 128, "num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 8}
    config = transformers.LlamaConfig(vocab_size=8, attn_implementation="kept", **sizes)
    llama = built(transformers.LlamaModel, device, config)
    wan = pytest.importorskip("diffusers.models.transformers.transformer_wan")
    integrations.diffusers.register("kept", precision="int8")
    block = built(wan.WanAttention, device, 128, 2, 64, processor=wan.WanAttnProcessor())
    block.set_attention_backend("kept")
    for model, x, name, expected in [
        (llama, torch.ones(1, 9, dtype=torch.long, device=device), "*.0.self_attn", FIRST),
        (block, tokens(device), "", ["exact"]),
    ]:
        with layers.keep_exact(model, name), layers.report(model, []) as report:
            model(x)
        assert [row.ran for row in report.rows] == expected
        asked()
        with layers.keep_exact(model, name):
            compiled(model, "eager")(x)
        assert asked() == expected


@pytest.mark.parametrize("method", ["ring", "ulysses"])
def test_context_parallel_layers(method, monkeypatch):
    attend = partial(getattr(integrations.context_parallel, method), runs_q=[9])
    model, x = built(Attention, "cpu", attend, precision="int8"), tokens("cpu")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        expected = built(Attention, "cpu", attend, op="flash")(x)
        assert not torch.equal(model(x), expected)
        with layers.keep_exact(model, ""):
            assert torch.equal(model(x), expected)
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("blocks.0", FIRST),
        (["*.1"], ["int8", "exact"]),
        ("blocks.[01]", ["exact"] * 2),
        ("blocks", ["exact"] * 2),
        (["*", "blocks.0"], ["exact"] * 2),
        ([], ["int8"] * 2),
    ],
)
def test_names_patterns_and_containers(device, asked, names, expected):
    model = quantized(device)
    layers.keep_exact(model, names)
    model(tokens(device))
    assert asked() == expected


def test_a_name_is_not_read_as_a_pattern(device, asked):
    model = nn.Sequential()
    for name, block in zip(["[a]", "a"], quantized(device).blocks, strict=True):
        model.add_module(name, block)
    layers.keep_exact(model, "[a]")
    model(tokens(device))
    assert asked() == FIRST


def test_a_name_that_matches_nothing_raises_and_changes_nothing():
    model = Stack()
    with pytest.raises(ValueError, match=r"'block.1' matches none .* \['blocks.1'"):
        layers.keep_exact(model, ["blocks.0", "block.1"])
    with pytest.raises(TypeError, match="names holds a Attention"):
        layers.keep_exact(model, model.blocks)
    assert not any("forward" in vars(module) for module in model.modules())


def test_inputs_that_are_quantized_already_raise(device):
    model = built(Attention, device, lambda q, k, v: torch_attn_ops.sage_staged(q, torch_attn_ops.quantize_k(k), v)[0])
    with layers.keep_exact(model, ""), pytest.raises(ValueError, match=r"sage_staged .* quantized already"):
        model(tokens(device))


def test_it_is_undone_in_any_order_and_under_another_wrapper(device, asked):
    model, x = quantized(device), tokens(device)
    block = model.blocks[0]
    first, second = layers.keep_exact(model, "blocks.0"), layers.keep_exact(model, "blocks.0")
    assert list(inspect.signature(block.forward).parameters) == ["x"]
    first.remove()
    model(x)
    second.remove()
    assert "forward" not in vars(block)
    with layers.keep_exact(model, "blocks.0"):
        inner = block.forward
        block.forward = wrapper = lambda x: inner(x)  # noqa: PLW0108
    layers.keep_exact(model, "blocks.0").remove()
    model(x)
    assert asked() == [*FIRST, "int8", "int8"]
    assert block.forward is wrapper


def test_copies_stay_exact_with_their_own_weights(device, asked):
    model, x = quantized(device), tokens(device)
    layers.keep_exact(model, "blocks.0")
    expected, copies = model(x), [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    nn.init.zeros_(model.blocks[0].qkv.weight)
    assert all(torch.equal(each(x), expected) for each in copies)
    assert asked() == FIRST * 3


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize(("name", "forward"), [("blocks.0", FIRST), ("", ["exact"] * 2)])
def test_checkpoints_recompute_exactly(device, asked, reentrant, name, forward):
    model = built(Stack, device, reentrant=reentrant)
    layers.keep_exact(model, name)
    with override(precision="int8"):
        out = model(tokens(device, grad=True))
    out.sum().backward()
    assert asked() == forward + forward[::-1]


def test_a_compiled_model_follows_it(device, asked):
    model, x = built(Stack, device), tokens(device)
    function = compiled(model, "eager")
    with override(precision="int8"):
        function(x)
        with layers.keep_exact(model, "blocks.0"):
            function(x)
        function(x)
    assert asked() == ["int8", "int8", *FIRST, "int8", "int8"]


@pytest.mark.needs_fp8
def test_blocks_that_are_compiled_one_by_one_do_not_share_it(device, asked):
    model = built(Stack, device, torch_attn_ops.fp8)
    layers.keep_exact(model, "blocks.1")
    torch.compiler.reset()
    for block in model.blocks:
        block.compile(backend="eager", fullgraph=True)
    model(tokens(device))
    assert asked() == ["fp8", "exact"]


def test_compiled_checkpoints_have_no_graph_break(device, asked):
    model = quantized(device, reentrant=False)
    layers.keep_exact(model, "blocks.0")
    compiled(model)(tokens(device, grad=True)).sum().backward()
    assert asked() == FIRST + FIRST[::-1]


@pytest.mark.filterwarnings("ignore:While compiling, we found certain side effects")
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_keeps_it(device, asked, strict):
    model, x = built(Stack, device), tokens(device)
    layers.keep_exact(model, "blocks.0")
    with override(precision="int8"):
        program = torch.export.export(model, (x,), strict=strict)
    program.module()(x)
    assert asked() in (FIRST, ["int8"])  # strict export may leave the kept layer with PyTorch's SDPA
