"""FlopCounterMode counts the ops as it counts SDPA."""

import importlib.util
import sys
import threading
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
import torch._functorch.config
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

import torch_attn_ops as attn
from torch_attn_ops.ops.late import when_imported

from .cache_cases import case
from .conftest import offered
from .ops_helpers import OPS, bounds, randn

B, H, SQ, SK, D, DV = 2, 4, 9, 13, 16, 24
EXPANDED = (B, H, SQ, D), (B, H, SK, D), (B, H, SK, DV)
FORWARD, BACKWARD = sdpa_flop_count(*EXPANDED), sdpa_backward_flop_count((B, H, SQ, DV), *EXPANDED)
TORCH = {"backend": "torch"}  # a count does not depend on it, and it has nothing to compile


def grouped(device, grad=False):
    return randn((B, H, SQ, D), (B, 2, SK, D), (B, 2, SK, DV), device=device, dtype=torch.bfloat16, grad=grad)


def counted(function, *args, **options):
    with FlopCounterMode(display=False) as counter:
        function(*args, **options)
    return counter.get_total_flops()


def trained(attention):
    return lambda *args, **options: attention(*args, **options).sum().backward()


@pytest.mark.parametrize("mode", [nullcontext, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", offered(OPS))
def test_a_forward_counts_once_in_every_mode(device, name, mode):
    inputs = grouped(device, grad=name != "sage_out")
    if name == "sage_out":
        inputs.append(inputs[0].new_empty(B, H, SQ, DV))
    with mode():
        assert counted(getattr(attn, name), *inputs, **TORCH) == FORWARD


def test_a_model_counts_the_same_as_with_sdpa(device):
    """On a CPU, SDPA is counted only in the form of its matrix products, whose backward does not redo the scores."""
    inputs = randn(*[(2, 4, 32, 64)] * 3, device=device, dtype=torch.bfloat16, grad=True)
    sdpa = torch.nn.functional.scaled_dot_product_attention
    kernel = torch.nn.attention.SDPBackend.FLASH_ATTENTION if inputs[0].is_cuda else torch.nn.attention.SDPBackend.MATH
    for run in (lambda f: f, trained)[: 1 + inputs[0].is_cuda]:
        with torch.nn.attention.sdpa_kernel(kernel):
            theirs = counted(run(sdpa), *inputs, is_causal=True)
        assert counted(run(attn.sage), *inputs, is_causal=True) == theirs > 0


@pytest.mark.parametrize("where", ["real", "meta", "fake"])
def test_training_with_options_that_only_hide_scores(device, where):
    with FakeTensorMode() if where == "fake" else nullcontext():
        device = {"real": device, "meta": "meta", "fake": "cpu"}[where]
        shapes = (B, SQ, H, D), (B, SK, 2, D), (B, SK, 2, DV)
        inputs = [torch.ones(shape, device=device, requires_grad=True) for shape in shapes]
        options = {"attn_mask": torch.ones(SK, dtype=torch.bool, device=device), "window_size": (2, 0)}
        options |= {"seqused_k": torch.full((B,), 3, device=device), "dropout_p": 0.1, "tensor_layout": "NHD"}
        assert counted(trained(attn.flash), *inputs, **options, **TORCH) == FORWARD + BACKWARD


def test_the_backward_of_stored_programs(device):
    inputs = grouped(device)
    out, lse = attn.flash_with_lse(*inputs, **TORCH)
    wanted = [True, True, True, False, False]
    assert counted(torch.ops.attn._backward, *inputs, out, lse, out, None, wanted, **TORCH) == BACKWARD


@pytest.mark.parametrize(("where", "pairs"), [(None, 3 * 7 + 5 * 4), ("meta", 9 * 12)])
def test_packed_sequences_count_their_own_lengths_or_the_worst_case(device, where, pairs):
    device = where or device
    inputs = randn((9, H, D), (12, 2, D), (12, 2, DV), device=device, grad=True)
    lengths = {"cu_seqlens_q": bounds([3, 0, 5], device), "cu_seqlens_k": bounds([7, 1, 4], device)}
    assert counted(trained(attn.flash), *inputs, **lengths, **TORCH) == (FORWARD + BACKWARD) // (B * SQ * SK) * pairs


@pytest.mark.needs_fp8
def test_staged_calls_count_the_sources_sizes_and_the_batch_that_a_prefix_serves(device):
    q, k, v = grouped(device)

    def in_stages():
        forms = attn.quantize_q(q, **TORCH), attn.quantize_k(k[:1], **TORCH), attn.quantize_v(v[:1], **TORCH)
        out, _ = attn.sage_staged(*forms, **TORCH)
        attn.sage_staged_out(q, forms[1], v, out, **TORCH)

    assert counted(in_stages) == 2 * FORWARD


@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
@pytest.mark.parametrize(
    ("how", "pairs", "on_meta"),
    [
        ({"queries": 2}, 2 * (5 + 0 + 9), 6 * 16),
        ({"queries": 2, "new": 2, "page_size": 4, "tensor_layout": "NHD"}, 2 * (7 + 2 + 11), 6 * 16),
        ({"queries": [1, 0, 3], "new": [2, 1, 3], "qv": True}, 1 * 7 + 3 * 12, 6 * 16),
    ],
)
def test_a_cache_counts_its_filled_slots_or_its_capacity(device, mode, how, pairs, on_meta):
    arguments = case(device, (5, 0, 9), dim=D, value_dim=DV, capacity=16, **how) | TORCH
    meta = {name: x.to("meta") if torch.is_tensor(x) else x for name, x in arguments.items()}
    each = 2 * H * (D + DV + DV * ("qv" in how))
    with mode():
        assert counted(attn.kvcache, **arguments) == each * pairs
        assert counted(attn.kvcache_with_lse, **meta) == each * on_meta


def test_the_compilers_estimates_are_symbolic_and_add_no_guard():
    from torch._inductor.fx_utils import count_flops_fx

    def step(q, k, v):
        return torch.autograd.grad(attn.flash(q, k, v), (q, k, v), q.new_ones(*q.shape[:3], v.shape[3]))

    graph = make_fx(step, tracing_mode="symbolic")(*grouped("cpu", grad=True)).graph
    sizes = next(iter(graph.nodes)).meta["val"].shape[2].node.shape_env
    guards = len(sizes.guards)
    counts = [count_flops_fx(node) for node in graph.nodes if str(node.target).startswith("attn.")]
    assert [count.node.hint for count in counts] == [FORWARD, BACKWARD]
    assert len(sizes.guards) == guards


@pytest.mark.parametrize(("budget", "forwards"), [(0.7, 1), (0.1, 2)])
def test_under_a_memory_budget_attention_is_the_last_to_be_recomputed(backends_run, budget, forwards):
    def layer(x, weight):
        beside = (x @ weight).sin()
        return (attn.flash(x, x, x, **TORCH) @ weight).sin() + beside

    torch.compiler.reset()
    inputs = randn((1, 1, 256, 16), (16, 16), device="cpu", grad=True)
    with torch._functorch.config.patch(activation_memory_budget=budget):
        torch.compile(layer, backend="aot_eager", fullgraph=True)(*inputs).sum().backward()
    assert len(backends_run) == forwards + 1


@pytest.mark.parametrize("is_imported", [False, True])
def test_registration_waits_for_an_import_or_follows_it(tmp_path, monkeypatch, is_imported):
    name, seen = f"slow_module_{is_imported}", []
    (tmp_path / f"{name}.py").write_text("answer = 42")
    monkeypatch.syspath_prepend(tmp_path)
    legacy = SimpleNamespace(find_module=lambda *_: None)  # as finders were before find_spec
    monkeypatch.setattr(sys, "meta_path", [legacy, *sys.meta_path])
    if is_imported:
        importlib.import_module(name)
    when_imported(name, lambda module: seen.append(module.answer))
    assert importlib.util.find_spec(name)
    assert seen == [42] * is_imported
    importlib.import_module(name)
    assert seen == [42]


def test_registration_waits_for_an_import_that_another_thread_has_begun(tmp_path, monkeypatch):
    begun, seen = threading.Event(), []
    monkeypatch.setitem(sys.modules, "signals", SimpleNamespace(begun=begun))
    (tmp_path / "half_done.py").write_text("import signals, time\nsignals.begun.set()\ntime.sleep(0.3)\nanswer = 42")
    monkeypatch.syspath_prepend(tmp_path)
    threading.Thread(target=importlib.import_module, args=["half_done"]).start()
    assert begun.wait(60)
    when_imported("half_done", lambda module: seen.append(module.answer))
    assert seen == [42]
