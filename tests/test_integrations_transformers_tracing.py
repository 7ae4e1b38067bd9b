"""Tiny models under torch.compile, generate's own compiling, and torch.export."""

import pytest
import torch
from torch._dynamo.utils import counters

from .ops_helpers import relative_error
from .transformers_models import NAME, build, generated, padding, positions, tokens, transformers, using


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    counters.clear()


def recording(calls):
    """A compiler that keeps the keywords of each of our calls."""

    def compiler(graph, inputs):
        calls.extend(node for node in graph.graph.nodes if str(node.target).startswith("attn."))
        return graph

    return compiler


@pytest.mark.parametrize(
    ("family", "case", "rows"),
    [("mistral", "left", 1), ("llama", "packed", 512), ("llama4", "left", 1), ("doge", "left", 540)],
)
@torch.no_grad()
def test_one_graph_with_the_masks_as_compact_as_without_it(device, family, case, rows):
    model, calls = build(family, device, num_hidden_layers=1, no_rope_layers=[1]), []
    inputs, shown = {"input_ids": tokens(device, 3, 540), "use_cache": False}, ...
    if case == "packed":
        inputs["position_ids"] = positions(device, (540,), (10, 530), (300, 40, 200))
    else:
        inputs["attention_mask"] = padding(device, case, 540)
        shown = inputs["attention_mask"].bool()
    want = model(**inputs).logits
    got = torch.compile(using(model, NAME), backend=recording(calls), fullgraph=True)(**inputs).logits
    assert relative_error(got[shown], want[shown]) < 1e-4
    assert calls[-1].kwargs["attn_mask"].meta["example_value"].shape[2] == rows


def steps(model, device, **compiling):
    config = transformers.CompileConfig(fullgraph=True, **compiling)
    config._compile_all_devices = True
    inputs = {"input_ids": tokens(device, 3, 7), "attention_mask": padding(device, "holes", 7)}
    inputs["prefix_allowed_tokens_fn"] = lambda row, so_far: [len(so_far)]  # rounding must not choose other tokens
    if compiling:
        inputs |= {"cache_implementation": "static", "disable_compile": False, "compile_config": config}
    return generated(model, **inputs)


def test_generate_compiles_one_step_for_all_tokens(device):
    model, calls = build("llama", device, num_hidden_layers=1), []
    want = steps(model, device)
    assert relative_error(steps(using(model, NAME), device, backend=recording(calls), mode=None), want) < 1e-4
    assert [str(call.target) for call in calls] == ["attn.kvcache"]


@pytest.mark.gpu
def test_generate_replays_a_cuda_graph(device, backends_run):
    model = build("llama", device)
    want = steps(model, device)
    plain = steps(model.bfloat16(), device)
    got = steps(using(model, NAME), device, mode="reduce-overhead")
    assert relative_error(got, want) < 2 * relative_error(plain, want)
    assert 0 < len(backends_run) < 2 * len(got)  # replays do not go through Python
    assert counters["inductor"]["cudagraph_skips"] == 0


@pytest.mark.parametrize(("strict", "padded"), [(False, True), (True, False)])
@torch.no_grad()
def test_export_with_a_dynamic_batch_and_length(device, strict, padded):
    """Without a mask, a traced model cannot tell that its rows are not packed."""

    def inputs(length):
        mask = {"attention_mask": padding(device, "right", length)} if padded else {}
        return {"input_ids": tokens(device, 3, length), **mask, "use_cache": False}

    model = build("llama", device, num_hidden_layers=1)
    want = model(**inputs(600)).logits
    sizes = {0: torch.export.Dim("batch", max=64), 1: torch.export.Dim("length", max=2048)}
    shapes = {name: sizes if torch.is_tensor(x) else None for name, x in inputs(20).items()}
    program = torch.export.export(using(model, NAME), (), inputs(20), dynamic_shapes=shapes, strict=strict)
    assert "attn.sage" in str(program.graph)
    assert relative_error(program.module()(**inputs(600)).logits, want) < 1e-4
