"""The staged ops' errors, autograd, autocast, explain(), compilation and export."""

import pytest
import torch
from expecttest import assert_expected_inline
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.export import Dim

from torch_attn_ops import dispatch, explain, quantize_k, quantize_q, quantize_v, sage_staged, sage_staged_out

from .cases import DIM, assert_same_bits
from .conftest import skip_without_fp8
from .ops_helpers import qkv


@pytest.fixture
def inputs(device):
    skip_without_fp8("int8_fp8")
    torch.compiler.reset()
    return qkv(device, dim=DIM)


def forms_of(q, k, v):
    return quantize_q(q), quantize_k(k), quantize_v(v)


class Staged(torch.nn.Module):
    def forward(self, q, k, v):
        return sage_staged(*forms_of(q, k, v), is_causal=True)


class InPlace(torch.nn.Module):
    """One KV head at a time, each into its slice of q."""

    def forward(self, q, k, v):
        queries, keys, values = forms_of(q, k, v)
        lses = []
        for head in range(2):
            group, rest = (
                slice(2 * head, 2 * head + 2),
                [[x[:, head : head + 1] for x in form] for form in (keys, values)],
            )
            lses.append(sage_staged_out([x[:, group] for x in queries], *rest, q[:, group], is_causal=True)[1])
        return lses


def errors_of(calls, monkeypatch):
    """One line for each (op, arguments), which explain() must reject in the same words."""
    for name in "forward", "stage":
        monkeypatch.setattr(dispatch, name, lambda *args: pytest.fail("a bad call was launched"))
    messages = []
    for op, arguments in calls:
        with pytest.raises((TypeError, ValueError)) as caught:
            op(**arguments)
        with pytest.raises(caught.type) as explained:
            explain(op, **arguments)
        assert str(explained.value) == str(caught.value)
        messages.append(f"{caught.typename}: {caught.value}".replace("torch.", "").replace("; ", ";\n    "))
    return "\n".join(messages)


def test_bad_quantizations_raise_before_any_launch(monkeypatch):
    z = torch.zeros
    faults = [
        {"k": z(2, 3, 5, 8).int()},
        {"k": z(3, 5, 8)},
        {"k": z(2, 3, 5, 577)},
        {"tensor_layout": "packed"},
        {"norm_eps": -1.0},
        {"norm_weight": z(8)},
        {"norm_eps": 1e-6, "norm_weight": z(24)},
        {"cos": z(5, 4)},
        {"cos": z(5, 8), "sin": z(5, 8)},
        {"cos": z(9, 4), "sin": z(9, 4)},
        {"cos": z(5, 4), "sin": z(5, 3)},
        {"cos": z(5, 4).long(), "sin": z(5, 4)},
        {"mean": z(3, 8)},
        {"mean": z(2, 3, 8, device="meta")},
        {"attn_mask": z(4, 5)},
        {"attn_mask": z(2, 4, 1, 5)},
        {"seqused_k": torch.tensor([5, 6])},
    ]
    assert_expected_inline(
        errors_of([(quantize_k, {"k": z(2, 3, 5, 8)} | x) for x in faults], monkeypatch),
        """\
TypeError: k has dtype int32;
    it must be one of float16, bfloat16, float32, float64
ValueError: k has shape (3, 5, 8);
    with tensor_layout='HND' it must be (batch, heads, tokens, dim)
ValueError: k has shape (2, 3, 5, 577);
    its last size must be from 1 to 576
ValueError: tensor_layout is 'packed';
    it must be one of 'HND', 'NHD'
ValueError: norm_eps is -1.0;
    it must be at least 0 and finite in fp32, or None for no norm
ValueError: norm_eps is None;
    it must be given together with norm_weight
ValueError: norm_weight has shape (24,);
    it must be (dim,) = (8,), or (heads, dim) = (3, 8)
ValueError: sin is None;
    it must be given together with cos
ValueError: cos has shape (5, 8);
    its last size counts pairs of channels, and must be at most 4
ValueError: cos has shape (9, 4);
    it must be (tokens, pairs) = (5, 4), or (batch, tokens, pairs) = (2, 5, 4), or (1, tokens, pairs) = (1, 5, 4)
ValueError: sin has shape (5, 3);
    it must be that of cos = (5, 4)
TypeError: cos has dtype int64;
    it must have a float dtype of 8 bits or more
ValueError: mean has shape (3, 8);
    it must be (batch, heads, dim) = (2, 3, 8), or (1, heads, dim) = (1, 3, 8)
ValueError: mean is on meta;
    it must be on k's device, cpu
ValueError: attn_mask has shape (4, 5);
    it must be a key mask, and broadcast to (batch, heads or a multiple of them, 1, keys) = (2, 3, 1, 5)
ValueError: attn_mask has shape (2, 4, 1, 5);
    it must be a key mask, and broadcast to (batch, heads or a multiple of them, 1, keys) = (2, 3, 1, 5)
ValueError: seqused_k[1] is 6;
    it must be from 0 to the length of its sequence""",
    )


def test_bad_forms_raise_before_any_launch(monkeypatch):
    plain_q, plain_k, plain_v = qkv("cpu", k_len=130)
    q, k, v = forms_of(plain_q, plain_k, plain_v)
    faults = [
        {"k": plain_k},
        {"q": q[:2]},
        {"v": []},
        {"k": v, "v": k},
        {"q": k},
        {"k": [k[0].float(), *k[1:]]},
        {"k": [*k[:3], k[3].new_empty(2, 2, 130, 64, 99, 0)]},
        {"k": [k[0], k[3].new_empty(2, 2, 2, 0)]},
        {"k": [k[0][:, :1], *k[1:]]},
        {"k": [x[:, :, :100] for x in k]},
        {"v": [v[0], v[1].half(), *v[2:]]},
        {"q": quantize_q(plain_q.repeat(1, 1, 1, 2))},
        {"q": quantize_q(plain_q[..., :40]), "k": quantize_k(plain_k[..., :48])},
        {"q": quantize_q(plain_q.half())},
        {"v": quantize_v(plain_v[:, :, :129])},
        {"q": plain_q[:1]},
        {"q": plain_q, "tensor_layout": "NHD"},
        {"attn_mask": torch.zeros(9, 256)},
        {"seqused_k": torch.tensor([130, 131])},
    ]
    calls = [(sage_staged, {"q": q, "k": k, "v": v} | fault) for fault in faults]
    outs = plain_q.float(), plain_v[:, :, :18].unflatten(2, (2, 9)).as_strided(plain_q.shape, plain_q.stride())
    outs += (k[0].view(plain_q.dtype).as_strided(plain_q.shape, plain_q.stride()),)
    calls += [(sage_staged_out, {"q": q, "k": k, "v": plain_v, "out": out}) for out in outs]
    assert_expected_inline(
        errors_of(calls, monkeypatch),
        """\
ValueError: k does not end in a tag;
    it must be the whole list that quantize_k gives
ValueError: q does not end in a tag;
    it must be the whole list that quantize_q gives, or a plain tensor
ValueError: v does not end in a tag;
    it must be the whole list that quantize_v gives, or a plain tensor
ValueError: k is a form from quantize_v;
    it must be the whole list that quantize_k gives
ValueError: q is a form from quantize_k;
    it must be the whole list that quantize_q gives
ValueError: k is a list of 4 that starts with float32;
    it must be the whole list that quantize_k gives
ValueError: k is a form of version 99;
    this release reads version 1, so quantize it again or use the release that made it
ValueError: k is a form of version 2;
    this release reads version 1, so quantize it again or use the release that made it
ValueError: k's data is int8 (2, 1, 256, 64) on cpu;
    it must be int8 (2, 2, 256, 64) on cpu, for its tag's (batch, heads, tokens, dim) = (2, 2, 130, 64)
ValueError: k's data is int8 (2, 2, 100, 64) on cpu;
    it must be int8 (2, 2, 128, 64) on cpu, for its tag's (batch, heads, tokens, dim) = (2, 2, 100, 64)
ValueError: v's scale is float16 (2, 2, 64) on cpu;
    it must be float32 (2, 2, 64) on cpu, for its tag's (batch, heads, tokens, dim) = (2, 2, 130, 64)
ValueError: k has shape (2, 2, 130, 64), read as (batch, heads, tokens, dim);
    its dim must be 128, as in q
ValueError: k has shape (2, 2, 130, 48), read as (batch, heads, tokens, dim);
    its dim must be 40, as in q
TypeError: k has dtype bfloat16;
    it must have q's dtype, float16
ValueError: v has shape (2, 2, 129, 64), read as (batch, heads, tokens, dim);
    its tokens must be 130, as in k
ValueError: k has shape (2, 2, 130, 64), read as (batch, heads, tokens, dim);
    its batch must be 1, as in q
ValueError: k has shape (2, 130, 2, 64), read as (batch, tokens, heads, dim);
    its heads must divide q's 9
ValueError: attn_mask has shape (9, 256);
    it must broadcast to (batch, heads, q's tokens, k's tokens) = (2, 4, 9, 130)
ValueError: seqused_k[1] is 131;
    it must be from 0 to the length of its sequence
TypeError: out has dtype float32;
    it must have q's dtype, bfloat16
ValueError: out overlaps v;
    it may share memory with q only
ValueError: out overlaps k[0];
    it may share memory with q only""",
    )


def test_none_in_a_form_raises(inputs):
    q, k, v = forms_of(*inputs)
    with pytest.raises((TypeError, RuntimeError), match="None"):
        sage_staged(q, [k[0], None, *k[2:]], v)
    with pytest.raises(TypeError, match="v is None"):
        quantize_v(None)


def test_explain_names_what_runs(inputs, backends_run):
    q, k, v = forms_of(*inputs)
    for values, precision in (v, "int8_fp8"), (inputs[2], "int8"):
        sage_staged(q, k, values)
        for choice in explain(sage_staged, q, k, values), explain(sage_staged_out, q, k, values, inputs[0]):
            assert (choice.backend, choice.precision) == (backends_run[-1], precision)
    assert explain(torch.ops.attn.sage_staged, inputs[:1], k, v).call.staged == "kv"
    assert str(explain(quantize_v, inputs[2].cpu(), backend="torch")) == "torch back end, int8_fp8 precision, on cpu"


@pytest.mark.parametrize("compiled", [False, True])
def test_inputs_may_require_grad_but_a_backward_raises(inputs, compiled):
    want = Staged()(*inputs)
    function = torch.compile(Staged(), fullgraph=True, backend="aot_eager") if compiled else Staged()
    got = function(*[x.requires_grad_() for x in inputs])
    assert_same_bits(got, want)
    with pytest.raises(NotImplementedError, match="sage_staged is for inference"):
        got[0].sum().backward()


def test_no_derivative_is_silently_wrong(inputs):
    q, k, v = forms_of(*inputs)
    leaf = inputs[0].clone().requires_grad_()
    with pytest.raises(NotImplementedError, match="quantize_q is for inference"):
        quantize_q(leaf)[1].sum().backward()
    out, _ = sage_staged_out(quantize_q(leaf), k, v, leaf * 1)
    assert_same_bits(out, sage_staged(q, k, v)[0])
    with pytest.raises(NotImplementedError, match="sage_staged is for inference"):
        out.sum().backward()
    with pytest.raises(ValueError, match="out is a leaf that requires grad"):
        sage_staged_out(q, k, v, leaf)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        sage_staged(forward_ad.make_dual(inputs[0], inputs[0]), k, v)


def test_autocast_casts_sources_and_tags(inputs, device):
    q, k, v = inputs
    want, wide_keys = sage_staged(*forms_of(*inputs)), quantize_k(k)
    wide_keys[-1] = wide_keys[-1].float()
    with torch.autocast(device.type, torch.bfloat16):
        queries, keys, values = forms_of(q.float(), k.float(), v)
        assert_same_bits(sage_staged(queries, wide_keys, values), want)
        wide_q = q.float()
        out, lse = sage_staged_out(wide_q, keys, values, wide_q)
    assert out is wide_q
    assert_same_bits((out.bfloat16(), lse), sage_staged(q, keys, values))


def test_opcheck(inputs):
    q, k, v = inputs
    ops, keys = torch.ops.attn, quantize_k(k)
    torch.library.opcheck(ops.quantize_q.default, (q,))
    torch.library.opcheck(ops.quantize_k.default, (k,), {"mean": keys[2][:1]})
    torch.library.opcheck(ops.sage_staged.default, (quantize_q(q), keys, [v]))
    torch.library.opcheck(ops.sage_staged_out.default, ([q], keys, [v], torch.empty_like(q)))


@pytest.mark.parametrize("layout", ["HND", "NHD"])
def test_fake_strides_equal_real_ones(layout):
    def layouts(*inputs):
        forms = [f(x, tensor_layout=layout) for f, x in zip((quantize_q, quantize_k, quantize_v), inputs, strict=True)]
        results = sage_staged(*forms, tensor_layout=layout)
        return [(x.shape, x.stride(), x.dtype) for tensors in (*forms, results) for x in tensors]

    inputs = [x.transpose(1, 1 + (layout == "NHD")) for x in qkv("cpu", k_len=257, dim=72)]
    real = layouts(*inputs)
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert layouts(*inputs) == real


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("module", [Staged, InPlace])
def test_one_graph(inputs, device, module, dynamic):
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(module(), backend=counter, fullgraph=True, dynamic=dynamic)
    for length in [200, 126, 253, 254] if dynamic else [200]:
        ours, eager = (qkv(device, length, length + 3, DIM) for _ in range(2))
        assert_same_bits((compiled(*ours), ours), (module()(*eager), eager))
    assert counter.frame_count == 1


@pytest.mark.parametrize(("module", "strict"), [(Staged, True), (InPlace, False)])
def test_export(inputs, device, module, strict, tmp_path):
    batch, keys = Dim("batch"), Dim("keys")
    shapes = {0: batch, 2: Dim("queries")}, {0: batch, 2: keys}, {0: batch, 2: keys}
    program = torch.export.export(module(), tuple(qkv(device, 9, 130, DIM)), dynamic_shapes=shapes, strict=strict)
    torch.export.save(program, tmp_path / "program.pt2")
    for loaded in torch.export.load(tmp_path / "program.pt2"), program.run_decompositions():
        ours, eager = (qkv(device, 40, 300, DIM) for _ in range(2))
        assert_same_bits((loaded.module()(*ours), ours), (module()(*eager), eager))
