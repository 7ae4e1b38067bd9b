"""opcheck, torch.compile and torch.export."""

import contextvars

import pytest
import torch
from expecttest import assert_expected_inline
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx

import torch_attn_ops
from torch_attn_ops import flash, flash_with_lse, fp8_with_lse, sage, sage_with_lse

from .cases import DIM, attend_with_lse, every_precision, on_gpu, random_qkv
from .conftest import skip_without_fp8
from .ops_helpers import OPS, bounds, qkv, randn, run_python, with_gradients


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def sample(kind, device, grad):
    if kind == "dense":
        return qkv(device, grad=grad), {"is_causal": True, "deterministic": True}
    if kind == "transposed":
        *inputs, mask, sinks = randn((1, 4, 257, 72), (1, 2, 257, 72), (1, 2, 257, 40), (257,), (4,), device=device)
        inputs = [x.transpose(1, 2).requires_grad_(grad) for x in inputs]
        terms = {"attn_mask": mask.requires_grad_(grad), "sinks": sinks.requires_grad_(grad)}
        return inputs, {"tensor_layout": "NHD", "window_size": (30, 4), "softcap": 5.0, "deterministic": True, **terms}
    inputs = randn((9, 4, 8), (11, 2, 8), (11, 2, 6), device=device, grad=grad)
    return inputs, {"cu_seqlens_q": bounds([3, 5], device), "cu_seqlens_k": bounds([7, 4], device)}


def with_out(name, q, k, v):
    return (q, k, v, q.new_empty(*q.shape[:-1], v.shape[-1])) if name == "sage_out" else (q, k, v)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        (name, kind)
        for name in OPS
        for kind in ("dense", "transposed", "packed")
        if "fp8" not in name or kind == "dense"
    ],
)
def test_opcheck(device, name, kind):
    skip_without_fp8(name)
    inputs, options = sample(kind, device, grad=name != "sage_out")
    if name.startswith("sage"):
        options["precision"] = "int8"
    torch.library.opcheck(getattr(torch.ops.attn, name).default, with_out(name, *inputs), options)


@pytest.mark.needs_fp8
def test_e4m3_inputs_compile_and_raise_only_in_a_backward(device):
    inputs = qkv(device, dtype=torch.float8_e4m3fn, grad=True)
    descale = torch.full((2, 2), 0.5, device=device)
    want = fp8_with_lse(*[x.detach() for x in inputs], v_descale=descale)
    with torch.autocast(device.type, torch.float16):
        for function in fp8_with_lse, torch.compile(fp8_with_lse, fullgraph=True, dynamic=True):
            out, lse = function(*inputs, v_descale=descale)
            assert (out.dtype, lse.dtype) == (torch.bfloat16, torch.float32)
            torch.testing.assert_close((out, lse), want, rtol=0, atol=0)
            with pytest.raises(NotImplementedError, match="fp8 has no gradient for float8_e4m3fn inputs"):
                out.sum().backward()


def test_opcheck_inner_ops(device):
    q, k, v = qkv(device)
    options = {"dropout_p": 0.25, "seed": torch.tensor([5], device=device), "sinks": torch.ones(4, device=device)}
    for with_lse in False, True:
        torch.library.opcheck(torch.ops.attn._forward.default, (*qkv(device, grad=True), with_lse), options)
    torch.library.opcheck(torch.ops.attn._forward_out.default, (q, k, v, torch.empty_like(q)), options)
    out, lse = torch.ops.attn._forward(q, k, v, True, **options)
    wanted = [True, False, True, False, True]
    torch.library.opcheck(torch.ops.attn._backward.default, (q, k, v, out, lse, q, None, wanted), options)
    torch.library.opcheck(torch.ops.attn._forward_with_remainder.default, tuple(qkv(device, grad=True)), options)
    results = torch.ops.attn._forward_with_remainder(q, k, v, **options)[:3]
    options["deterministic"] = True
    torch.library.opcheck(torch.ops.attn._backward_with_remainder.default, (q, k, v, *results, q, lse, wanted), options)


@pytest.mark.parametrize("kind", ["dense", "transposed", "packed"])
def test_fake_strides_equal_real_ones(device, kind):
    def layouts(q, k, v, **options):
        out, lse = sage_with_lse(q, k, v, **options)
        wanted = [True, True, True, "attn_mask" in options, "sinks" in options]
        grads = torch.ops.attn._backward(q, k, v, out, lse, out, lse, wanted, **options)
        return [(x.shape, x.stride(), x.dtype, x.device) for x in (flash(q, k, v, **options), out, lse, *grads)]

    inputs, options = sample(kind, device, grad=False)
    real = layouts(*inputs, **options)
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert layouts(*inputs, **options) == real


@every_precision
@pytest.mark.backward
@pytest.mark.uninterpreted
def test_fake_strides_equal_real_ones_where_kernels_pad_the_rows(backend, precision, device):
    def layouts():
        leaves = [x.detach().transpose(1, 2).requires_grad_() for x in inputs]
        results = attend_with_lse(*leaves, tensor_layout="NHD", backend=backend, precision=precision)
        grads = torch.autograd.grad(results, leaves, [torch.ones_like(x) for x in results])
        return [(x.shape, x.stride(), x.dtype, x.device) for x in (*results, *grads)]

    inputs = random_qkv(device, 257, 257, 72, heads=2, dtype=torch.float16)
    real = layouts()
    with FakeTensorMode() as mode:
        inputs = [mode.from_tensor(x) for x in inputs]
        assert layouts() == real


@pytest.mark.backward
@pytest.mark.uninterpreted
@pytest.mark.parametrize(
    ("precision", "dynamic"),
    [("int8", False), ("int8", True), ("fp8", True), on_gpu("exact", True), on_gpu("int8_fp8", True)],
    indirect=["precision"],
)
def test_one_graph_with_gradients(backend, precision, device, dynamic):
    def attention(q, k, v):
        return attend_with_lse(q, k, v, is_causal=True, precision=precision, deterministic=True, backend=backend)

    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(attention, backend=counter, fullgraph=True, dynamic=dynamic)
    for length in [7, 8, 16, 33, 64, 127, 128, 129, 200, 257] if dynamic else [33, 33]:
        inputs = qkv(device, length, length + 3, DIM, grad=True)
        torch.testing.assert_close(with_gradients(compiled, inputs), with_gradients(attention, inputs), rtol=0, atol=0)
    assert counter.frame_count == 1


@pytest.mark.parametrize("kind", ["transposed", "packed"])
def test_options_compile(device, kind):
    inputs, options = sample(kind, device, grad=True)
    compiled = torch.compile(flash_with_lse, fullgraph=True, dynamic=True)
    ours, eager = (with_gradients(f, inputs, **options) for f in (compiled, flash_with_lse))
    torch.testing.assert_close(ours, eager, rtol=0, atol=0)


def compile_with_other_ops(function, device):
    """On a CPU, Inductor needs a C++ compiler for anything but opaque ops."""
    return torch.compile(function, fullgraph=True, backend="inductor" if device.type == "cuda" else "aot_eager")


def test_two_compiled_calls_draw_two_masks(device):
    compiled = compile_with_other_ops(lambda *x: (flash(*x, dropout_p=0.5), flash(*x, dropout_p=0.5)), device)
    inputs = qkv(device, grad=True)
    outs = [*compiled(*inputs), *compiled(*inputs)]
    assert len(torch.stack(outs).float().unique(dim=0)) == 4


def test_autocast_compiles(device):
    inputs = qkv(device, dtype=torch.float32)
    with torch.autocast(device.type, torch.bfloat16):
        torch.testing.assert_close(compile_with_other_ops(sage, device)(*inputs), sage(*inputs), rtol=0, atol=0)


def test_dynamo_stays_out_of_an_op_that_runs_eagerly(device):
    inputs, counter = qkv(device, dtype=torch.float32, grad=True), CompileCounterWithBackend("eager")

    @torch.compiler.disable(recursive=False)
    def untraced():
        torch.ops.attn.flash(*inputs).sum().backward()

    def traced():
        untraced()

    torch.compile(traced, backend=counter)()
    assert counter.frame_count == 0
    assert inputs[0].grad is not None


def test_the_eager_shortcut_hides_nothing_from_the_dispatcher(device):
    q, k, v = qkv(device)
    assert torch.equal(flash(torch._neg_view(q), k, v), flash(-q, k, v))
    assert torch.ops.attn._forward.default in [node.target for node in make_fx(Attention())(q, k, v).graph.nodes]


def test_compile_caches_hash_the_version_in_every_thread():
    tag = contextvars.Context().run(lambda: torch.compiler.config.cache_key_tag)
    assert f"torch_attn_ops-{torch_attn_ops.__version__}" in tag


@pytest.mark.gpu
@pytest.mark.parametrize("grad", [False, True])
def test_reduce_overhead(device, grad):
    def attention(q, k, v):
        return sage_with_lse(q * 2, k, v, is_causal=True, precision="int8", deterministic=True)

    def results(function, inputs):
        return with_gradients(function, inputs) if grad else function(*inputs)

    torch._dynamo.utils.counters.clear()
    compiled = torch.compile(attention, mode="reduce-overhead", fullgraph=True)
    for seed in range(4):  # a warm-up, the recording, and replays
        inputs = qkv(device, 200, 300, grad=grad, seed=seed)
        torch.compiler.cudagraph_mark_step_begin()
        torch.testing.assert_close([x.clone() for x in results(compiled, inputs)], list(results(attention, inputs)))
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


class Attention(torch.nn.Module):
    def forward(self, q, k, v):
        return sage(q, k, v, is_causal=True, precision="int8")


def export(inputs, strict=False):
    batch, keys = Dim("batch"), Dim("keys")
    shapes = {0: batch, 2: Dim("queries")}, {0: batch, 2: keys}, {0: batch, 2: keys}
    return torch.export.export(Attention(), tuple(inputs), dynamic_shapes=shapes, strict=strict)


def calls_in(program):
    nodes = [node for node in program.graph.nodes if str(node.target).startswith("attn.")]
    return "\n".join(f"{node.target}{node.args} {node.kwargs}" for node in nodes)


@pytest.mark.parametrize("strict", [False, True])
def test_exported_graph_holds_no_device_decision(device, strict):
    program = export(qkv(device), strict)
    assert_expected_inline(calls_in(program), """attn.sage.default(q, k, v) {'is_causal': True, 'precision': 'int8'}""")
    program = program.run_decompositions()
    assert_expected_inline(calls_in(program), """attn._forward.default(q, k, v, False, 'int8', True) {}""")
    inputs = qkv(device, 40, 21, grad=True)  # it was traced without gradients
    ours, eager = (torch.autograd.grad(f(*inputs).sum(), inputs) for f in (program.module(), Attention()))
    torch.testing.assert_close(ours, eager, rtol=0, atol=0)


def test_export_keeps_every_size_of_the_options_dynamic(device):
    class Options(torch.nn.Module):
        def forward(self, q, k, mask, used):
            window = (k.shape[2] // 2, 1)
            return flash_with_lse(q, k, k, attn_mask=mask, seqused_k=used, window_size=window, dropout_p=0.1)

    def inputs(q_len, k_len):
        q, k, _ = qkv(device, q_len, k_len)
        return q, k, torch.randn(q_len, k_len, device=device), torch.tensor([k_len, 3], device=device)

    queries, keys = Dim("queries"), Dim("keys")
    shapes = {2: queries}, {2: keys}, {0: queries, 1: keys}, None
    program, other = torch.export.export(Options(), inputs(9, 13), dynamic_shapes=shapes), inputs(30, 8)
    results = []
    for module in program.run_decompositions().module(), Options():
        torch.manual_seed(0)
        results.append(module(*other))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_new_process_compiles_first_and_loads_an_export(device, tmp_path):
    program, inputs = export(qkv(device)), qkv(device, 150, 131)
    torch.export.save(program, tmp_path / "whole.pt2")
    torch.export.save(program.run_decompositions(), tmp_path / "decomposed.pt2")
    torch.save((inputs, Attention()(*inputs)), tmp_path / "data.pt")
    program = """
import pathlib, sys, torch, torch_attn_ops
folder = pathlib.Path(sys.argv[1])
inputs, expected = torch.load(folder / "data.pt")
compiled = torch.compile(torch_attn_ops.sage, fullgraph=True, dynamic=True)
print(torch.equal(compiled(*inputs, is_causal=True, precision="int8"), expected))
print(torch._dynamo.utils.counters["stats"]["unique_graphs"])
for name in "whole.pt2", "decomposed.pt2":
    print(torch.equal(torch.export.load(folder / name).module()(*inputs), expected))
"""
    assert run_python(program, tmp_path).split() == ["True", "1", "True", "True"]
