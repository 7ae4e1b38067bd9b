"""SageAttention's interface against the oracle, and the ways in which WanGP and SDPA's callers use it."""

import copy
import weakref

import pytest
import torch
from torch.nn import functional

from torch_attn_ops import explain, ops, sage
from torch_attn_ops.compat import sageattention
from torch_attn_ops.compat.sageattention import (
    sageattn,
    sageattn_attention_mask_support_reason,
    sageattn_supports_attention_mask,
)

from . import oracle
from .cases import DIM, assert_right, assert_same_bits, next_kept, random_packed, random_qkv, uniform
from .test_compat_flash import assert_gradients_right, needs_fp8

# On calls this short, sageattn is exact.
ENTRIES = [
    ("sageattn", "exact"),
    ("sageattn_qk_int8_pv_fp16_triton", "int8"),
    ("sageattn_qk_int8_pv_fp16_cuda", "int8"),
    pytest.param("sageattn_qk_int8_pv_fp8_cuda", "int8_fp8", marks=needs_fp8),
    pytest.param("sageattn_qk_int8_pv_fp8_cuda_sm90", "int8_fp8", marks=needs_fp8),
    pytest.param("sageattn_qk_int8_pv_fp8_window_cuda", "int8_fp8", marks=needs_fp8),
]
each_entry = pytest.mark.parametrize(("name", "pinned"), ENTRIES)
each_precision = pytest.mark.parametrize(("name", "pinned"), [ENTRIES[0], *ENTRIES[2:4]])


def inputs_for(device, layout="HND", q_len=23, k_len=37):
    inputs = random_qkv(device, q_len, k_len, DIM, batch=2, heads=4, kv_heads=2)
    return [x.transpose(1, 2).contiguous() if layout == "NHD" else x for x in inputs]


@each_entry
@pytest.mark.parametrize("layout", ["HND", "NHD"])
def test_entries_are_top_left_causal_at_their_own_precision(device, name, pinned, layout):
    function, inputs = getattr(sageattention, name), [x.requires_grad_() for x in inputs_for(device, layout)]
    options = {"tensor_layout": layout, "is_causal": True, "attn_mask": uniform(device, 2, 1, 23, 37) > 0.2}
    described = options | {"scale": 0.07, "align": "top_left"}

    out, lse = function(*inputs, sm_scale=0.07, return_lse=True, smooth_k=False, scale_v=True, **options)

    assert_right(out, lse, *inputs, pinned, **described)
    assert_same_bits(out, sage(*inputs, precision=pinned, **described))
    assert_same_bits(function(*inputs, sm_scale=0.07, **options), out)
    assert_gradients_right(out, oracle.attention(*inputs, **described)[0], inputs, 0.01 if pinned == "exact" else 0.06)


def test_packed_sequences_are_top_left_causal(device):
    inputs, lengths = random_packed(device, [21, 0, 40], [30, 5, 17], heads=4, kv_heads=2)
    out = sageattention.sageattn_varlen(*inputs, *lengths.values(), 40, 30, True, 0.07)
    assert_right(out, None, *inputs, "exact", is_causal=True, scale=0.07, align="top_left", **lengths)


@needs_fp8
@pytest.mark.parametrize("window", [0, 5])
def test_a_window_reaches_to_both_sides(device, window):
    out = sageattention.sageattn_qk_int8_pv_fp8_window_cuda(inputs_for(device), window=window)
    assert_right(out, None, *inputs_for(device), "int8_fp8", window_size=(window, window), align="top_left")


def test_sageattn_takes_sdpas_arguments_by_keyword_and_by_position(device):
    q, k, v = inputs_for(device)
    mask = uniform(device, 2, 1, 23, 37) > 0.2
    options = {"attn_mask": mask, "dropout_p": 0.2, "is_causal": True, "scale": 0.07}
    torch.manual_seed(0)
    kept = next_kept(q, k, **options)
    out = sageattn(query=q, key=k, value=v, enable_gqa=True, **options)
    assert_right(out, None, q, k, v, "exact", align="top_left", kept=kept, **options)
    for arguments, keywords in ((mask, 0.2, True), {}), ((mask,), {"dropout_p": 0.2, "is_causal": True}):
        torch.manual_seed(0)
        assert_same_bits(sageattn(q, k, v, *arguments, scale=0.07, **keywords), out)
    assert_same_bits(sageattn(q, k, v, None, 0.0, False), sageattn(q, k, v))
    assert_same_bits(sageattn(q, k, v, None, 0, sm_scale=0.07), sageattn(q, k, v, scale=0.07))


def test_sageattn_serves_torchs_own_module_in_place_of_sdpa(device, monkeypatch, backends_run):
    torch.manual_seed(0)
    layer = torch.nn.MultiheadAttention(2 * DIM, 2, device=device, dtype=torch.bfloat16)
    x = torch.randn(19, 2, 2 * DIM, device=device, dtype=torch.bfloat16)
    options = {"attn_mask": torch.ones(19, 19, device=device).triu(1).bool(), "is_causal": True, "need_weights": False}
    want = copy.deepcopy(layer).double()(*[x.double()] * 3, **options)[0]
    monkeypatch.setattr(functional, "scaled_dot_product_attention", sageattn)
    torch.testing.assert_close(layer(x, x, x, **options)[0].double(), want, atol=0.02, rtol=0)
    assert len(backends_run) == 1


@each_precision
@pytest.mark.parametrize("return_lse", [False, True])
@pytest.mark.parametrize("recycle_q", [False, True])
@pytest.mark.parametrize("mask_rows", [1, 23], ids=["key mask", "full mask"])
def test_the_list_form_and_recycle_q_give_the_same_result(device, name, pinned, return_lse, recycle_q, mask_rows):
    function, (q, k, v) = getattr(sageattention, name), inputs_for(device, "NHD")
    mask = uniform(device, 2, 1, mask_rows, 37) > 0.3
    options = {"tensor_layout": "NHD", "attn_mask": mask, "return_lse": return_lse, "sm_scale": 0.07, "is_causal": True}
    want = function(q, k, v, **options)
    for as_list in False, True:
        inputs = [target := q.clone(), k, v]
        got = function(*([inputs] if as_list else inputs), recycle_q=recycle_q, **options)
        out, want_out = (got[0], want[0]) if return_lse else (got, want)
        assert_same_bits(out, want_out)
        if return_lse:
            torch.testing.assert_close(got[1], want[1], atol=1e-4, rtol=0)
        assert (out is target) == recycle_q
        assert_same_bits(target, want_out if recycle_q else q)
        assert len(inputs) == (0 if as_list else 3)


@pytest.mark.parametrize(
    ("name", "recycle_q", "expected"),
    [
        ("fp16", False, {"quantize_k": "qkv", "quantize_q": "qv", "sage_staged": "v"}),
        ("fp16", True, {"quantize_k": "qkv", "sage_staged_out": "qv"}),
        pytest.param(
            "fp8",
            False,
            {"quantize_k": "qkv", "quantize_v": "qv", "quantize_q": "q", "sage_staged": ""},
            marks=needs_fp8,
        ),
        pytest.param("fp8", True, {"quantize_k": "qkv", "quantize_v": "qv", "sage_staged_out": "q"}, marks=needs_fp8),
    ],
)
def test_the_list_form_frees_each_tensor_once_it_is_quantized(device, monkeypatch, name, recycle_q, expected):
    inputs, alive = inputs_for(device), {}
    memory = dict(zip("qkv", [weakref.ref(x.untyped_storage()) for x in inputs], strict=True))

    def watch(step):
        op = getattr(ops, step)

        def watched(*args, **options):
            alive[step] = "".join(letter for letter, storage in memory.items() if storage() is not None)
            return op(*args, **options)

        monkeypatch.setattr(ops, step, watched)

    for step in "quantize_q", "quantize_k", "quantize_v", "sage_staged", "sage_staged_out":
        watch(step)
    getattr(sageattention, f"sageattn_qk_int8_pv_{name}_cuda")(inputs, recycle_q=recycle_q)
    assert alive == expected
    assert all(storage() is None for storage in memory.values())


def test_a_list_with_many_queries_gets_the_precision_that_auto_chooses(device):
    inputs = inputs_for(device, q_len=1024, k_len=5)
    want = sageattn(*inputs)
    assert_same_bits(sageattn(inputs), want)
    assert inputs == []


@pytest.mark.gpu
def test_the_list_form_lowers_the_peak_memory_of_a_long_call(device):
    def run(as_list):
        inputs = random_qkv(device, 16384, 16384, DIM, heads=8)
        assert explain(sage, *inputs).precision != "exact"
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        out = sageattn(inputs) if as_list else sageattn(*inputs)
        return out, (torch.cuda.max_memory_allocated() - before) / out.nbytes

    (want, whole), (got, staged) = run(False), run(True)
    assert_same_bits(got, want)
    assert staged < 0.75 < 1.4 < whole


@each_precision
@pytest.mark.usefixtures("one_backend")
def test_the_list_form_keeps_gradients_and_autocast(device, name, pinned):
    function, leaves = getattr(sageattention, name), [x.requires_grad_() for x in inputs_for(device)]
    out = function(inputs := list(leaves))
    assert not inputs
    assert_gradients_right(out, oracle.attention(*leaves)[0], leaves, 0.01 if pinned == "exact" else 0.06)
    q, k, v = (x.detach() for x in leaves)
    with torch.autocast(device.type, torch.bfloat16):
        assert_same_bits(function([q.float(), k.float(), v]), out.detach())
        assert_same_bits(function([q.float(), k.float(), v], recycle_q=True), out.detach().float())


def test_a_refused_call_names_its_cause_and_leaves_the_list_whole(device):
    q, k, v = inputs_for(device)
    pinned, windowed = sageattention.sageattn_qk_int8_pv_fp16_cuda, sageattention.sageattn_qk_int8_pv_fp8_window_cuda
    for message, function, inputs, arguments, options in [
        ("^q is a list", pinned, [q, k], [], {}),
        ("^q is a list", pinned, [q, k, v], ["NHD"], {}),
        ("^v is a NoneType", pinned, [q, k, None], [], {}),
        ("^v has shape", pinned, [q, k, v[:, :, :5]], [], {}),
        ("^attn_mask has shape", pinned, [q, k, v], [], {"attn_mask": q.new_ones(5, 37)}),
        ("^recycle_q .* head size", pinned, [q, k, v[..., :64]], [], {"recycle_q": True}),
        ("^recycle_q .* requires grad", pinned, [q, k, v.clone().requires_grad_()], [], {"recycle_q": True}),
        ("overlaps k", pinned, [k, k, v], [], {"recycle_q": True}),
        ("^window is -2", windowed, [q, k, v], [], {"window": -2}),
        ("^sm_scale and scale", sageattn, [q, k, v], [], {"sm_scale": 1.0, "scale": 1.0}),
        ("causal", sageattn, [q, k, v], [], {"causal": True}),
    ]:
        length = len(inputs)
        with pytest.raises((ValueError, TypeError), match=message):
            function(inputs, *arguments, **options)
        assert len(inputs) == length


def test_a_mask_that_is_no_tensor_is_named(device):
    with pytest.raises(RuntimeError, match="argument 'attn_mask'"):
        sageattn(*inputs_for(device), attn_mask=[True])


def test_the_list_form_takes_a_mask_for_no_heads(device):
    q, k, v = inputs_for(device)
    out = sageattention.sageattn_qk_int8_pv_fp16_cuda([q[:, :0], k, v], attn_mask=q.new_zeros(2, 0, 1, 37))
    assert out.shape == q[:, :0].shape


def test_sageattn_ignores_the_named_entries_hints(device):
    inputs, hints = inputs_for(device), {"qk_quant_gran": "per_warp", "pv_accum_dtype": "fp16", "smooth_v": True}
    assert_same_bits(sageattn(*inputs, **hints, quantization_backend="cuda"), sageattn(*inputs))


def test_the_mask_questions(device):
    q, k, v = inputs = inputs_for(device, "NHD")
    mask = torch.ones(2, 1, 23, 37, dtype=torch.bool, device=device)
    assert sageattn_supports_attention_mask()
    assert sageattn_supports_attention_mask(device, inputs, mask)
    assert sageattn_attention_mask_support_reason([q.float(), k[:1], v[:1]], mask.transpose(1, 2)) is None  # WanGP's
    for cause, tensors, other, layout in [
        ("attn_mask is 4-D torch.int32", inputs, mask.int(), "NHD"),
        ("attn_mask has shape", inputs, mask, "HND"),
        ("attn_mask is on meta", inputs, mask.to("meta"), "NHD"),
        ("q is torch.int32", [q.int(), k, v], mask, "NHD"),
        ("v is", [q, k, v.repeat(1, 1, 1, 5)], mask, "NHD"),
        ("tensor_layout", inputs, mask, "BHD"),
    ]:
        assert sageattn_attention_mask_support_reason(tensors, other, tensor_layout=layout).startswith(cause)
        assert not sageattn_supports_attention_mask(qkv_list=tensors, attn_mask=other, tensor_layout=layout)
        with pytest.raises((ValueError, TypeError)):
            sageattn(*tensors, layout, attn_mask=other)
    assert len(inputs) == 3
    assert sageattn_attention_mask_support_reason([q, k], mask).startswith("qkv_list has 2")
