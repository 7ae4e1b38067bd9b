"""The per-layer report."""

import dataclasses
import gc
import json
import math
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch import nn

import torch_attn_ops
from torch_attn_ops.compat.sageattention import sageattn_qk_int8_pv_fp16_cuda
from torch_attn_ops.integrations import _measuring, _recorder, layers, sdpa
from torch_attn_ops.integrations.layers import Report, Row, Shape

from .conftest import HAS_FP8, is_offered
from .ops_helpers import qkv, relative_error
from .sdpa_models import WIDTH, Attention, Stack, built, compiled, tokens


class Caller(nn.Module):
    def forward(self, function, *args, **options):
        return function(*args, **options)


def rows_of(function, *args, precisions="int8", **options):
    model = Caller()
    with layers.report(model, precisions) as report:
        out = model(function, *args, **options)
    return out, report.rows


def test_each_call_has_its_module_shape_back_end_time_and_error(device):
    model, x = built(Stack, device, is_causal=True), tokens(device, 40)
    with layers.report(model) as report:
        out = model(x)
    assert torch.equal(out, model(x))
    assert [(row.module, row.ran, row.auto) for row in report.rows] == [(f"blocks.{n}", "sdpa", "exact") for n in "01"]
    first = report.rows[0]
    assert first.shape == (2, 2, 2, 40, 40, 64, 64)
    assert list(first.seconds) == list(filter(is_offered, ["sdpa", "exact", "int8", "int8_fp8", "fp8"]))
    assert all(0 < seconds < 5 for seconds in first.seconds.values())
    inputs = model.blocks[0].qkv(x).detach().unflatten(-1, (3, 2, 64)).permute(2, 0, 3, 1, 4)
    exact = torch_attn_ops.flash(*inputs, is_causal=True)
    for precision in first.errors:
        op, options = _measuring.op_for(precision)
        error = relative_error(op(*inputs, is_causal=True, **options), exact.double())
        assert first.errors[precision] == pytest.approx(error, rel=1e-6)
        assert first.backends[precision] == torch_attn_ops.explain(op, *inputs, is_causal=True, **options).backend
    assert 0 == first.errors["exact"] < first.errors["int8"]
    assert not HAS_FP8 or first.errors["int8"] < first.errors["int8_fp8"]
    assert json.loads(json.dumps(dataclasses.asdict(report)))["rows"][1]["errors"] == report.rows[1].errors


def test_results_gradients_and_generators_are_as_without_it(device):
    def run(model):
        x = tokens(device, grad=True)
        with sdpa.override("flash", deterministic=True):
            out = model(x)
        out.square().sum().backward()
        return out, x.grad, torch.rand(3, device=device), torch.rand(3)

    expected = run(built(Stack, device, dropout_p=0.3, reentrant=False))
    model = built(Stack, device, dropout_p=0.3, reentrant=False)
    with layers.report(model, "int8") as report:
        found = run(model)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert [row.ran for row in report.rows] == ["exact", "exact"]
    assert all(row.errors["int8"] < 0.02 for row in report.rows)  # each precision gets the same dropout


def test_it_sees_an_override_that_is_outside_it_and_compiled_code(device):
    model = built(Stack, device)
    layers.keep_exact(model, "blocks.1")
    with sdpa.override(precision="int8"), layers.report(model, []) as report:
        compiled(model)(tokens(device))
    assert [(row.module, row.ran) for row in report.rows] == [("blocks.0", "int8"), ("blocks.1", "exact")]


@torch.no_grad()
def test_it_sees_inside_torchs_own_layers_and_nothing_outside_the_model(device):
    model = built(lambda: nn.TransformerEncoderLayer(WIDTH, 2, 16, batch_first=True), device).eval()
    with layers.report(model, []) as report:
        built(Attention, device)(model(tokens(device)))
    assert [row.module for row in report.rows] == ["self_attn"]


def test_calls_that_write_over_q_or_hand_their_inputs_over(device):
    q, k, v = qkv(device)
    expected, (plain,) = rows_of(torch_attn_ops.sage, q, k, v, precision="int8")
    assert plain.shape == Shape(batch=2, heads=4, kv_heads=2, q_len=9, k_len=13, head_dim=64, value_dim=64)
    target = q.clone()
    for function, args, options in [
        (torch_attn_ops.sage_out, (target, k, v, target), {"precision": "int8"}),
        (sageattn_qk_int8_pv_fp16_cuda, ([q, k, v],), {}),
    ]:
        out, (row,) = rows_of(function, *args, **options)
        assert torch.equal(out, expected)
        assert (row.ran, row.errors) == ("int8", plain.errors)


def test_calls_with_no_choice_of_precision_are_timed(device):
    q, k, v = qkv(device, 1)
    _, (staged,) = rows_of(torch_attn_ops.sage_staged, q, torch_attn_ops.quantize_k(k), v)
    step = partial(torch_attn_ops.kvcache, q, cache_seqlens=torch.tensor([3, 5], device=device).int())
    caches, new = [k.clone(), v.clone()], {"k": k[:, :, :1] * 2, "v": v[:, :, :1] * 2}
    out, (cached,) = rows_of(step, *caches, **new)
    torch.testing.assert_close([out, *caches], [step(k, v, **new), k, v], rtol=0, atol=0)
    found = [(row.ran, row.auto, list(row.seconds), row.errors) for row in (staged, cached)]
    assert found == [("int8", None, ["int8"], {}), ("exact", None, ["exact"], {})]


def test_an_sdpa_call_that_the_ops_cannot_take_runs_and_is_listed():
    x = torch.randn(3, 600)
    out, (row,) = rows_of(nn.functional.scaled_dot_product_attention, x, x, x)
    assert torch.equal(out, nn.functional.scaled_dot_product_attention(x, x, x))
    assert row.shape is None
    assert "from 1 to 576" in str(Report(("exact",), [row]))


def test_a_precision_that_is_refused_is_noted_and_the_rest_are_measured(monkeypatch):
    def refusals(call, device):
        return ["it has no FP8"] if call.fp8_values else []

    monkeypatch.setattr("torch_attn_ops.backends.torch.refusals", refusals)
    _, (row,) = rows_of(torch_attn_ops.flash, *qkv("cpu"), precisions=["int8", "fp8"], backend="torch")
    assert list(row.errors) == list(row.seconds) == ["exact", "int8"]
    assert "it has no FP8" in row.refusals["fp8"]


def test_it_keeps_no_tensor_and_times_equal_calls_once(device, monkeypatch):
    timings, time_calls = [], _recorder.time_calls
    monkeypatch.setattr(_recorder, "time_calls", lambda *args, **how: timings.append(1) or time_calls(*args, **how))
    model, references = Caller(), []
    with layers.report(model, []) as report:
        for _ in range(2):
            mask = torch.ones(13, dtype=torch.bool, device=device)
            for _ in range(3):
                inputs = qkv(device)
                references += [weakref.ref(x.untyped_storage()) for x in (*inputs, mask)]
                model(torch_attn_ops.flash, *inputs, attn_mask=mask)
        del inputs, mask
        gc.collect()
        assert not any(reference() is not None for reference in references)
    assert (len(report.rows), len(timings)) == (6, 2)


def test_the_error_is_the_same_in_pieces(monkeypatch):
    _, out, expected = qkv("cpu")
    monkeypatch.setattr(_measuring, "_PIECE", 100)
    assert _measuring.relative_l1(out, expected) == pytest.approx(relative_error(out, expected.double()), rel=1e-12)


def test_an_exception_leaves_the_model_as_it_was(device):
    model = built(Stack, device, dropout_p=2.0)
    with pytest.raises(RuntimeError, match="dropout"), layers.report(model) as report:
        model.cpu()(tokens("cpu"))
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    assert str(report) == "No attention call was seen in the model's modules."


def measured(module, int8, auto="exact"):
    seconds, errors = {"exact": 0.004, "int8": 0.003}, {"exact": 0.0, "int8": int8}
    return Row(module, Shape(1, 8, 2, 64, 64, 128, 128), "int8", auto, {"exact": "cuda"}, seconds, errors)


REPORT = Report(
    ("exact", "int8"),
    [
        measured("[red]a[/red]", 0.01),
        measured("[red]a[/red]", 0.03),
        measured("b\x1b", 0.025, "int8"),
        measured("", math.nan),
        measured("c", 0.02),
    ],
)


def test_it_prints_a_line_for_each_module_with_its_name_as_text():
    assert str(REPORT).splitlines() == [
        "module        B x H x S x D       back end  ran   auto   calls  exact ms  int8 ms  error",
        "[red]a[/red]  1 x 8/2 x 64 x 128  cuda      int8  exact      2     8.000    6.000  3.00%",
        "'b\\x1b'       1 x 8/2 x 64 x 128  cuda      int8  int8       1     4.000    3.000  2.50%",
        "(model)       1 x 8/2 x 64 x 128  cuda      int8  exact      1     4.000    3.000   nan%",
        "c             1 x 8/2 x 64 x 128  cuda      int8  exact      1     4.000    3.000  2.00%",
        "all                                                          5    20.000   15.000   nan%",
    ]


def test_above_names_the_modules_over_a_limit():
    assert REPORT.above(0.02, "int8") == ["[red]a[/red]", "b\x1b", ""]
    assert REPORT.above(0.02, "auto") == ["b\x1b"]


def test_bad_arguments_raise():
    with pytest.raises(ValueError, match="precision is 'fp8'"):
        REPORT.above(0.02, "fp8")
    with pytest.raises(ValueError, match="limit is nan"):
        REPORT.above(math.nan, "int8")
    with pytest.raises(ValueError, match="precisions holds 'int4'"), layers.report(Caller(), "int4"):
        pass
    with pytest.raises(TypeError, match="model is a function"), layers.report(tokens):
        pass


def test_reports_that_overlap_in_two_threads_keep_code_eager_and_then_let_it_compile():
    def is_compiled():
        return bool(torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager")(torch.zeros(())))

    second = layers.report(Caller())
    with ThreadPoolExecutor(1) as other, torch.compiler.set_stance("default"):
        with layers.report(Caller()):
            other.submit(second.__enter__).result()
        between = is_compiled()
        other.submit(second.__exit__, None, None, None).result()
        assert (between, is_compiled()) == (False, True)
