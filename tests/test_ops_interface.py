"""The released interface: schemas, signatures, error messages and explain()."""

import importlib
import inspect
import textwrap

import pytest
import torch
from expecttest import assert_expected_inline

import torch_attn_ops
from torch_attn_ops import dispatch, explain, flash, fp8, sage, sage_out
from torch_attn_ops.meta.arguments import describe, positional

from .ops_helpers import OPS, bounds, qkv, run_python

OPTIONS = (
    'Tensor? attn_mask=None, float dropout_p=0., bool is_causal=False, float? scale=None, str tensor_layout="HND", '
    'str align="bottom_right", SymInt[]? window_size=None, float softcap=0., Tensor? alibi_slopes=None, '
    "Tensor? sinks=None, Tensor? cu_seqlens_q=None, Tensor? cu_seqlens_k=None, Tensor? seqused_q=None, "
    'Tensor? seqused_k=None, bool deterministic=False, str backend="auto"'
)
UNPACKED = OPTIONS.replace("Tensor? cu_seqlens_q=None, Tensor? cu_seqlens_k=None, ", "")
DESCALES = "Tensor? q_descale=None, Tensor? k_descale=None, Tensor? v_descale=None"
ARGUMENTS = (
    'str precision="auto", bool is_causal=False, float? scale=None, str tensor_layout="HND", '
    'str align="bottom_right", str backend="auto", Tensor? attn_mask=None, SymInt[]? window_size=None, '
    "float softcap=0., Tensor? alibi_slopes=None, Tensor? sinks=None, Tensor? cu_seqlens_q=None, "
    "Tensor? cu_seqlens_k=None, Tensor? seqused_q=None, Tensor? seqused_k=None, float dropout_p=0., "
    f"Tensor? seed=None, bool deterministic=False, {DESCALES}"
)
FUSED = "float? norm_eps=None, Tensor? norm_weight=None, Tensor? cos=None, Tensor? sin=None, bool interleaved=False"
COUNTING = "Tensor? attn_mask=None, Tensor? seqused_k=None"
INCOMING = "Tensor grad_out, Tensor? grad_lse, bool[] wanted"
QKV, LISTS = "Tensor q, Tensor k, Tensor v", "Tensor[] q, Tensor[] k, Tensor[] v"
PUBLIC = (*OPS, "quantize_q", "quantize_k", "quantize_v", "sage_staged", "sage_staged_out", "merge")
INNER = ("_forward", "_forward_out", "_backward", "_quantize", "_staged", "_staged_out", "_no_backward")
INNER += ("_forward_with_remainder", "_backward_with_remainder")


def test_schemas_are_those_that_stored_programs_hold():
    text = "\n".join(str(getattr(torch.ops.attn, name).default._schema) for name in (*PUBLIC, *INNER))
    for name in "OPTIONS", "UNPACKED", "ARGUMENTS", "DESCALES", "FUSED", "COUNTING", "INCOMING", "QKV", "LISTS":
        text = text.replace(globals()[name], name)
    assert_expected_inline(
        "\n".join(line if len(line) < 110 else line.replace(" -> ", "\n    -> ") for line in text.splitlines()),
        """\
attn::flash(QKV, *, OPTIONS) -> Tensor
attn::flash_with_lse(QKV, *, OPTIONS) -> (Tensor out, Tensor lse)
attn::fp8(QKV, *, OPTIONS, DESCALES) -> Tensor
attn::fp8_with_lse(QKV, *, OPTIONS, DESCALES) -> (Tensor out, Tensor lse)
attn::sage(QKV, *, OPTIONS, str precision="auto") -> Tensor
attn::sage_with_lse(QKV, *, OPTIONS, str precision="auto") -> (Tensor out, Tensor lse)
attn::sage_out(QKV, Tensor(a!) out, *, OPTIONS, str precision="auto") -> Tensor(a!)
attn::quantize_q(Tensor q, *, str tensor_layout="HND", FUSED, str backend="auto") -> Tensor[]
attn::quantize_k(Tensor k, *, str tensor_layout="HND", FUSED, str backend="auto", Tensor? mean=None, COUNTING)
    -> Tensor[]
attn::quantize_v(Tensor v, *, str tensor_layout="HND", COUNTING, str backend="auto") -> Tensor[]
attn::sage_staged(LISTS, *, UNPACKED) -> (Tensor out, Tensor lse)
attn::sage_staged_out(LISTS, Tensor(a!) out, *, UNPACKED) -> (Tensor(a!), Tensor)
attn::merge(Tensor[] outs, Tensor[] lses, *, str tensor_layout="HND") -> (Tensor out, Tensor lse)
attn::_forward(QKV, bool with_lse, ARGUMENTS) -> (Tensor out, Tensor lse)
attn::_forward_out(QKV, Tensor(a!) out, ARGUMENTS) -> ()
attn::_backward(QKV, Tensor out, Tensor lse, INCOMING, ARGUMENTS)
    -> (Tensor grad_q, Tensor grad_k, Tensor grad_v, Tensor grad_attn_mask, Tensor grad_sinks)
attn::_quantize(Tensor x, str role, str tensor_layout="HND", str backend="auto", FUSED, Tensor? mean=None, COUNTING)
    -> Tensor[]
attn::_staged(LISTS, ARGUMENTS) -> (Tensor out, Tensor lse)
attn::_staged_out(LISTS, Tensor(a!) out, ARGUMENTS) -> Tensor lse
attn::_no_backward(Tensor grad, SymInt[] size, ScalarType dtype, str reason) -> Tensor
attn::_forward_with_remainder(QKV, ARGUMENTS) -> (Tensor out, Tensor lse, Tensor remainder, Tensor used_seed)
attn::_backward_with_remainder(QKV, Tensor out, Tensor lse, Tensor remainder, INCOMING, ARGUMENTS)
    -> (Tensor grad_q, Tensor grad_k, Tensor grad_v, Tensor grad_attn_mask, Tensor grad_sinks)""",
    )


def test_schemas_of_context_parallelism_are_those_that_stored_programs_hold():
    """They name a process group, so no fixture can run them."""
    importlib.import_module("torch_attn_ops.integrations.context_parallel")
    names = "_survey_runs", "_check_runs", "_trade_heads", "_ring_forward", "_ring_backward"
    text = "\n".join(str(getattr(torch.ops.attn, name).default._schema) for name in names)
    text = text.replace(ARGUMENTS, "ARGUMENTS").replace(QKV, "QKV")
    text = "\n".join(textwrap.fill(line, 110, subsequent_indent="    ") for line in text.splitlines())
    assert_expected_inline(
        text,
        """\
attn::_survey_runs(QKV, str group, str purpose, ARGUMENTS) -> Tensor
attn::_check_runs(QKV, str group, SymInt[] runs_q, SymInt[] runs_k, ARGUMENTS) -> ()
attn::_trade_heads(Tensor[] xs, SymInt[] lengths, SymInt[] totals, SymInt[] runs, SymInt[] ends, bool
    to_heads, bool heads_first, str group, int rank) -> Tensor[]
attn::_ring_forward(QKV, str group, SymInt[] runs_q, SymInt[] runs_k, ARGUMENTS) -> (Tensor out, Tensor sums)
attn::_ring_backward(QKV, Tensor out, Tensor sums, Tensor grad_out, bool[] wanted, str group, SymInt[] runs_q,
    SymInt[] runs_k, ARGUMENTS) -> (Tensor grad_q, Tensor grad_k, Tensor grad_v, Tensor grad_attn_mask, Tensor
    grad_sinks)""",
    )


@pytest.mark.parametrize("name", PUBLIC)
def test_function_shows_its_schema(name):
    function, schema = getattr(torch_attn_ops, name), getattr(torch.ops.attn, name).default._schema
    parameters = inspect.signature(function).parameters.values()
    assert [(p.name, p.kind == p.KEYWORD_ONLY, p.default) for p in parameters] == [
        (a.name, a.kwarg_only, a.default_value if a.has_default_value() else inspect.Parameter.empty)
        for a in schema.arguments
    ]
    manual = "".join(getattr(torch_attn_ops, name).__doc__ for name in PUBLIC)
    assert all(f"{p.name}:" in manual for p in parameters if p.name != "out")


def test_misspelt_keyword_raises(device):
    with pytest.raises(RuntimeError, match="causal"):
        sage(*qkv(device), causal=True)
    with pytest.raises(RuntimeError, match="precision"):
        flash(*qkv(device), precision="int8")


@pytest.mark.parametrize("run", [lambda op, *args, **options: op(*args, **options), explain], ids=["op", "explain"])
def test_each_family_keeps_to_its_precisions_and_dtypes(device, run):
    floats, codes = qkv(device), qkv(device, dtype=torch.float8_e4m3fn)
    ones = torch.ones(2, 2, device=device)
    with pytest.raises(ValueError, match=r"precision is 'fp8'; it must be one of 'auto', 'exact', 'int8', 'int8_fp8'$"):
        run(sage, *floats, precision="fp8")
    with pytest.raises(TypeError, match=r"q has dtype torch\.float8_e4m3fn"):
        run(sage, *codes)
    with pytest.raises(TypeError, match=r"v has dtype torch\.bfloat16; it must have q's dtype"):
        run(fp8, *codes[:2], floats[2])
    with pytest.raises(ValueError, match=r"k_descale is given with torch\.bfloat16 inputs"):
        run(fp8, *floats, k_descale=ones)
    with pytest.raises(ValueError, match=r"q_descale has shape \(2, 4\); it must be \(batch, k's heads\) = \(2, 2\)"):
        run(fp8, *codes, q_descale=ones.repeat(1, 2))
    with pytest.raises(TypeError, match=r"v_descale has dtype torch\.float16"):
        run(fp8, *codes, v_descale=ones.half())


def test_bad_arguments_raise_before_any_launch(monkeypatch):
    monkeypatch.setattr(dispatch, "forward", lambda *args: pytest.fail("a bad call was launched"))
    z, cpu = torch.zeros, torch.device("cpu")
    dense = {"q": z(2, 4, 5, 8), "k": z(2, 2, 7, 8), "v": z(2, 2, 7, 8)}
    packed = {"q": z(5, 4, 8), "k": z(7, 2, 8), "v": z(7, 2, 8)}
    packed |= {"cu_seqlens_q": bounds([2, 3], cpu), "cu_seqlens_k": bounds([3, 4], cpu)}
    calls = [
        dense | {"q": z(2, 4, 5, 8).int()},
        dense | {"v": z(2, 2, 7, 8).half()},
        dense | {"k": z(2, 2, 7, 8, device="meta")},
        dense | {"q": z(4, 5, 8)},
        dense | {"k": z(1, 2, 7, 8)},
        dense | {"k": z(2, 2, 7, 9)},
        dense | {"v": z(2, 2, 6, 8)},
        dense | {"k": z(2, 3, 7, 8), "v": z(2, 3, 7, 8)},
        dense | {"k": z(2, 0, 7, 8), "v": z(2, 0, 7, 8)},
        dense | {"v": z(2, 2, 7, 577)},
        dense | {"q": z(2, 4, 5, 0)},
        dense | {"tensor_layout": "BHSD"},
        dense | {"align": "left"},
        dense | {"precision": "int4"},
        dense | {"backend": "cudnn"},
        dense | {"dropout_p": 1.0},
        dense | {"softcap": -1.0, "dropout_p": 0.5},
        dense | {"scale": float("nan")},
        dense | {"scale": -1e39},
        dense | {"softcap": 1e39},
        dense | {"softcap": 1e-50},
        dense | {"window_size": (-2, 0)},
        dense | {"window_size": (1, 2, 3)},
        dense | {"attn_mask": z(5, 7).long()},
        dense | {"attn_mask": z(2, 5, 7)},
        dense | {"alibi_slopes": z(2)},
        dense | {"sinks": z(2, 4)},
        dense | {"sinks": z(4, device="meta")},
        dense | {"seqused_k": z(2)},
        dense | {"seqused_q": z(3).int()},
        dense | {"seqused_k": torch.tensor([7, 8])},
        dense | {"cu_seqlens_q": z(3).int(), "cu_seqlens_k": z(3).int()},
        packed | {"cu_seqlens_k": None},
        packed | {"cu_seqlens_q": z(0).int()},
        packed | {"cu_seqlens_k": z(4).int()},
        packed | {"cu_seqlens_q": torch.tensor([0, 3, 2])},
        packed | {"cu_seqlens_k": torch.tensor([0, 3, 8])},
        packed | {"seqused_q": torch.tensor([3, 3])},
        packed | {"attn_mask": z(5, 7)},
    ]
    messages, generator = [], torch.get_rng_state()
    for arguments in calls:
        with pytest.raises((TypeError, ValueError)) as caught:
            sage(**arguments)
        messages.append(f"{caught.typename}: {caught.value}".replace("torch.", ""))
    assert torch.equal(generator, torch.get_rng_state())
    assert_expected_inline(
        "\n".join(messages),
        """\
TypeError: q has dtype int32; it must be one of float16, bfloat16, float32, float64
TypeError: v has dtype float16; it must have q's dtype, float32
ValueError: k is on meta; it must be on q's device, cpu
ValueError: q has shape (4, 5, 8); with tensor_layout='HND' it must be (batch, heads, tokens, dim)
ValueError: k has shape (1, 2, 7, 8), read as (batch, heads, tokens, dim); its batch must be 2, as in q
ValueError: k has shape (2, 2, 7, 9), read as (batch, heads, tokens, dim); its dim must be 8, as in q
ValueError: v has shape (2, 2, 6, 8), read as (batch, heads, tokens, dim); its tokens must be 7, as in k
ValueError: k has shape (2, 3, 7, 8), read as (batch, heads, tokens, dim); its heads must divide q's 4
ValueError: k has shape (2, 0, 7, 8), read as (batch, heads, tokens, dim); its heads must divide q's 4
ValueError: v has shape (2, 2, 7, 577); its last size must be from 1 to 576
ValueError: q has shape (2, 4, 5, 0); its last size must be from 1 to 576
ValueError: tensor_layout is 'BHSD'; it must be one of 'HND', 'NHD'
ValueError: align is 'left'; it must be one of 'bottom_right', 'top_left'
ValueError: precision is 'int4'; it must be one of 'auto', 'exact', 'int8', 'int8_fp8'
ValueError: backend is 'cudnn'; it must be one of 'auto', 'cuda', 'triton', 'torch'
ValueError: dropout_p is 1.0; it must be at least 0 and below 1
ValueError: softcap is -1.0; it must be finite and positive in fp32, or 0 for none
ValueError: scale is nan; it must be finite in fp32, or None for head_dim ** -0.5
ValueError: scale is -1e+39; it must be finite in fp32, or None for head_dim ** -0.5
ValueError: softcap is 1e+39; it must be finite and positive in fp32, or 0 for none
ValueError: softcap is 1e-50; it must be finite and positive in fp32, or 0 for none
ValueError: window_size is (-2, 0); it must be (left, right), each at least 0, or -1 for unbounded
ValueError: window_size is (1, 2, 3); it must be (left, right), each at least 0, or -1 for unbounded
TypeError: attn_mask has dtype int64; it must be one of bool, float16, bfloat16, float32, float64
ValueError: attn_mask has shape (2, 5, 7); it must broadcast to (batch, heads, q's tokens, k's tokens) = (2, 4, 5, 7)
ValueError: alibi_slopes has shape (2,); it must be (heads,) = (4,), or (batch, heads) = (2, 4)
ValueError: sinks has shape (2, 4); it must be (heads,) = (4,)
ValueError: sinks is on meta; it must be on q's device, cpu
TypeError: seqused_k has dtype float32; it must be one of int32, int64
ValueError: seqused_q has shape (3,); it must be (batch,) = (2,)
ValueError: seqused_k[1] is 8; it must be from 0 to the length of its sequence
ValueError: q has shape (2, 4, 5, 8); with cu_seqlens_q and cu_seqlens_k it must be (tokens, heads, dim)
ValueError: cu_seqlens_k is None; it must be given together with cu_seqlens_q
ValueError: cu_seqlens_q has shape (0,); it must be (batch + 1,)
ValueError: cu_seqlens_k has shape (4,); it must be that of cu_seqlens_q = (3,)
ValueError: cu_seqlens_q[2] is 2; it must never fall, and stay from 0 to the 5 tokens of q
ValueError: cu_seqlens_k[2] is 8; it must never fall, and stay from 0 to the 7 tokens of k
ValueError: seqused_q[0] is 3; it must be from 0 to the length of its sequence
ValueError: attn_mask is given; it must be None with packed sequences (cu_seqlens_q and cu_seqlens_k)""",
    )


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", ["q", "k", "v", "out"])
def test_none_for_a_tensor_raises(device, name, autocast):
    q, k, v = qkv(device)
    with torch.autocast(device.type, enabled=autocast), pytest.raises(TypeError, match=f"{name} is None"):
        sage_out(**{"q": q, "k": k, "v": v, "out": q, name: None})


@pytest.mark.gpu
def test_lengths_on_a_gpu_are_checked_on_request(device, monkeypatch):
    monkeypatch.setenv("TORCH_ATTN_OPS_CHECK", "1")
    with pytest.raises(ValueError, match=r"seqused_k\[1\] is 14"):
        flash(*qkv(device), seqused_k=torch.tensor([13, 14], device=device))


def test_equal_calls_share_one_description(device):
    def described(**options):
        return describe(*qkv(device), positional(options))[0]

    def options():
        return {"sinks": torch.randn(4, device=device), "window_size": [3, -1], "softcap": 2.0}

    assert described(**options()) is described(**options())
    assert described(**options()).options == {"sinks", "window_size", "softcap"}
    assert described(is_causal=True) is described(is_causal=True) is not described()
    assert described(window_size=(-1, -1), is_causal=True, dropout_p=0.0, deterministic=True).options == set()


def test_explain_names_what_runs(device, backends_run):
    q, k, v = qkv(device)
    for op in sage, torch.ops.attn.sage, torch.ops.attn.sage.default:
        choice = explain(op, q, k, v=v, precision="int8")
        op(q, k, v, precision="int8")
        assert (choice.backend, choice.precision) == (backends_run[-1], "int8")
    assert explain(flash, q, k, v).precision == explain(sage_out, q, k, v, q).precision == "exact"
    choice = explain(flash, q.double(), k.double(), v.double())
    assert (choice.backend, list(choice.refusals)) == ("torch", ["cuda", "triton"])
    assert all(reason in str(choice) for reasons in choice.refusals.values() for reason in reasons)
    with torch.autocast(device.type, torch.float16):
        assert explain(sage, q.float(), k.float(), v).call.dtype == torch.float16
    assert_expected_inline(
        str(explain(sage, *qkv("cpu"), backend="torch", precision="int8_fp8")),
        """torch back end, int8_fp8 precision, on cpu""",
    )


def test_explain_takes_the_windows_that_the_op_takes(device):
    for window in torch.tensor([3, -1]), (torch.tensor(3), -1), [3, -1]:
        assert explain(flash, *qkv(device), window_size=window).call.window == (3, -1)
    with pytest.raises(RuntimeError, match="window_size"):
        explain(flash, *qkv(device), window_size=torch.tensor([3.5, 0]))


def test_explain_rejects_what_the_op_rejects(device):
    q, k, v = qkv(device, 13)
    with pytest.raises(TypeError, match=r"op is .*; it must be one of flash, "):
        explain(torch.add, q, k, v)
    with pytest.raises(TypeError, match="precision"):
        explain(flash, q, k, v, precision="int8")
    with pytest.raises(TypeError, match="k is a list"):
        explain(flash, q, [k], v)
    with pytest.raises(ValueError, match="out overlaps k"):
        explain(sage_out, k, k, v, k)
    with pytest.raises(RuntimeError, match="is_causal"):
        explain(flash, q, k, v, is_causal="no")
    with pytest.raises(ValueError, match="alibi_slopes requires grad"):
        explain(flash, q, k, v, alibi_slopes=torch.ones(4, device=device, requires_grad=True))
    with pytest.raises(ValueError, match="v requires grad"):
        explain(sage_out, q, k, v.requires_grad_(), q)
    with pytest.raises(ValueError, match=r"seqused_k\[1\] is 14"):
        explain(flash, *qkv("cpu"), seqused_k=torch.tensor([13, 14]))


def test_explain_leaves_no_unconverted_value_to_later_calls(device, monkeypatch):
    calls = []
    monkeypatch.setattr(dispatch, "forward", lambda call, *rest: calls.append(call))
    explain(sage, *qkv(device), scale=7, is_causal=1)
    sage(*qkv(device), scale=7.0, is_causal=True)
    assert repr((calls[0].scale, calls[0].is_causal)) == "(7.0, True)"


def test_import_and_eager_calls_load_nothing_slow():
    program = """
import sys, torch, torch_attn_ops as attn
assert not torch.cuda.is_initialized() and "triton" not in sys.modules
q, k, v = torch.randn(3, 1, 2, 8, 16)
attn.sage_out(q, k, v, q, precision="int8", dropout_p=0.5, backend="torch")
attn.flash(q.requires_grad_(), k, v, backend="torch").sum().backward()
print([name for name in ("torch._dynamo", "torch._inductor", "sympy", "triton") if name in sys.modules])
"""
    assert run_python(program).strip() == "[]"
