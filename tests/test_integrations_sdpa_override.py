"""The override reaches a model's own SDPA calls, wherever and whenever they run, and no others."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from torch_attn_ops.integrations.sdpa import override, scaled_dot_product_attention

from .ops_helpers import relative_error
from .sdpa_models import WIDTH, Attention, Stack, built, compiled, tokens
from .sdpa_models import asked as asked

INT8 = ["int8", "int8"]


def int8():
    return override(precision="int8")


def encoder_layer():
    return nn.TransformerEncoderLayer(WIDTH, 2, 16, dropout=0.0, batch_first=True)


def test_it_gives_what_the_function_gives(device):
    x = tokens(device)
    with int8():
        out = built(Stack, device, is_causal=True)(x)
    assert torch.equal(out, built(Stack, device, scaled_dot_product_attention, is_causal=True, precision="int8")(x))
    assert not torch.equal(out, built(Stack, device, is_causal=True)(x))


def test_the_innermost_wins_and_an_exception_ends_it(device, asked):
    model, x = built(Attention, device), tokens(device)
    with int8():
        with pytest.raises(ValueError, match="dropout_p"), override("flash"):  # noqa: PT012
            model(x)
            built(Attention, device, dropout_p=2.0)(x)
        model(x)
    model(x)
    assert asked() == ["exact", "int8"]


def test_it_holds_for_its_own_thread_only(device, asked):
    model, x, shared = built(Attention, device), tokens(device), int8()

    def enter_and_run():
        with shared:
            model(x)

    with shared, ThreadPoolExecutor(1) as pool:
        pool.submit(model, x).result()
        assert asked() == []
        pool.submit(enter_and_run).result()
        model(x)
    assert asked() == INT8


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("is_training", [True, False], ids=["training", "fast path"])
def test_torchs_own_transformer(device, asked, is_training):
    model = built(lambda: nn.TransformerEncoder(encoder_layer(), 2), device).train(is_training)
    x, padding = tokens(device), torch.arange(9, device=device) >= torch.tensor([[9], [6]], device=device)
    with torch.set_grad_enabled(is_training):
        with override("flash"):
            out = model(x, src_key_padding_mask=padding)
        expected = model.cpu().double()(x.cpu().double(), src_key_padding_mask=padding.cpu()).to(device)
    assert asked() == ["exact", "exact"]
    assert relative_error(out[~padding], expected[~padding]) < 2**-6  # a few roundings to bf16, of 2 ** -9 each


@torch.no_grad()
def test_the_fast_path_gives_way_when_compiled_and_is_there_afterwards(device, asked):
    layer, x = built(encoder_layer, device).eval(), tokens(device)
    with int8():
        assert torch.equal(compiled(layer, "eager")(x), layer(x))
    assert asked() == INT8
    assert torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        assert not torch.backends.mha.get_fastpath_enabled()
    finally:
        torch.backends.mha.set_fastpath_enabled(True)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_torchs_attention_can_still_be_scripted():
    int8()
    layer, x = nn.MultiheadAttention(8, 2), torch.randn(3, 1, 8)
    torch.testing.assert_close(torch.jit.script(layer)(x, x, x), layer(x, x, x))


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("place", ["inside", "outside", "another thread"])
@pytest.mark.usefixtures("one_backend")
def test_checkpoints_recompute_under_it(device, asked, reentrant, place):
    """With dropout, so that recomputing with SDPA would give other gradients."""

    def gradient(reentrant):
        model, x = built(Stack, device, reentrant=reentrant, dropout_p=0.3), tokens(device, grad=True)
        with override("flash", deterministic=True), ThreadPoolExecutor(1) as pool:
            loss = model(x).square().sum()
            if place != "outside":
                loss.backward() if place == "inside" else pool.submit(loss.backward).result()
        if place == "outside":
            loss.backward()
        return x.grad

    found = gradient(reentrant)
    assert asked() == ["exact"] * 4
    torch.testing.assert_close(found, gradient(None), rtol=0, atol=0)


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_made_outside_it_recomputes_with_sdpa(device, asked, reentrant):
    loss = built(Stack, device, reentrant=reentrant)(tokens(device, grad=True)).sum()
    with int8():
        loss.backward()
    assert asked() == []


def test_a_compiled_model_has_one_graph_for_each_route(device, asked):
    graphs, x = [], tokens(device)
    model = compiled(built(Attention, device), lambda graph, inputs: graphs.append(graph) or graph)
    for _ in range(2):
        model(x)
        for route in {"precision": "int8"}, {"precision": "exact"}, {}:
            with override(**route):
                model(x)
    assert asked() == ["int8", "exact", "auto"] * 2
    assert len(graphs) == 4
    assert ["attn.sage" in graph.code for graph in graphs] == [False, True, True, True]


@pytest.mark.parametrize("breaks", [False, True])
def test_it_works_inside_a_compiled_function(device, asked, breaks):
    model, x = built(Attention, device), tokens(device)

    def function(x):
        with override(precision="int8"):
            if breaks:
                torch._dynamo.graph_break()
            x = model(x)
        return model(x)

    assert torch.equal(compiled(function, fullgraph=not breaks)(x), function(x))
    assert asked() == INT8


def test_a_compiled_checkpoint_runs_under_it(device, asked):
    layer, x = built(encoder_layer, device), tokens(device, grad=True)
    with int8():
        out = compiled(lambda x: checkpoint(layer, x, use_reentrant=False))(x)
    out.sum().backward()
    assert asked() == INT8


@torch.no_grad()
def test_compiled_branches_and_regions_run_under_it(device, asked):
    model, x = built(Attention, device), tokens(device)
    region = torch.compiler.nested_compile_region(lambda x: model(x))  # noqa: PLW0108

    def function(x):
        return region(torch.cond(x.isfinite().all(), model, torch.neg, (x,)))

    with int8():
        out = compiled(function)(x)
    assert asked() == INT8
    with int8():
        assert torch.equal(out, model(model(x)))


@pytest.mark.filterwarnings("ignore:While compiling, we found certain side effects")
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_keeps_the_route(device, asked, strict):
    model = built(lambda: nn.Sequential(Attention(is_causal=True), encoder_layer()), device).eval()
    sizes = ({0: torch.export.Dim("batch"), 1: torch.export.Dim("length")},)
    x = tokens(device, 14, batch=3)
    with torch.no_grad():
        with int8():
            program = torch.export.export(model, (tokens(device),), dynamic_shapes=sizes, strict=strict)
            expected = model(x)
        asked()
        assert torch.equal(program.module()(x), expected)
    assert asked() == INT8
