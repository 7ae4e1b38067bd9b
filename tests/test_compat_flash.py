"""The FlashAttention interfaces against the oracle: values, gradients, conventions and refusals."""

import pytest
import torch

from torch_attn_ops.compat import flash_attn, flash_attn_3, flash_attn_fp8, flash_attn_triton, sgl_kernel

from . import oracle
from .cases import DIM, assert_right, assert_same_bits, next_kept, random_packed, random_qkv, relative_l1, uniform
from .ops_helpers import bounds, randn

E4M3 = torch.float8_e4m3fn
LENGTHS = [21, 0, 40], [30, 5, 17]
# Every option of FlashAttention 2, with the ops' name for it where that differs.
RENAMED = {"softmax_scale": "scale", "causal": "is_causal"}
SCORES = {"softmax_scale": 0.11, "causal": True, "window_size": (13, -1), "softcap": 5.0}

needs_fp8 = pytest.mark.needs_fp8


def for_oracle(options):
    return {RENAMED.get(name, name): value for name, value in options.items()} | {"tensor_layout": "NHD"}


def dense(device, q_len=23, k_len=37, kv_heads=2, **how):
    inputs = random_qkv(device, q_len, k_len, DIM, batch=3, heads=4, kv_heads=kv_heads, **how)
    return [x.transpose(1, 2).contiguous() for x in inputs]


def packed(device, q_lens=LENGTHS[0], k_lens=LENGTHS[1], kv_heads=2):
    """[q, k, v], the four arguments that follow them, and the oracle's."""
    inputs, lengths = random_packed(device, q_lens, k_lens, heads=4, kv_heads=kv_heads)
    return inputs, [*lengths.values(), max(q_lens), max(k_lens)], lengths


def version_2_call(name, device):
    """Leaves q, k and v, a function that calls `name` on them, and their lengths for the oracle."""
    function = getattr(flash_attn_fp8 if "fp8" in name else flash_attn, name)
    alike = "qkvpacked" in name
    if "varlen" in name:
        inputs, packing, lengths = packed(device, LENGTHS[0], LENGTHS[0], 4) if alike else packed(device)
    else:
        inputs, packing, lengths = dense(device, 23, 23, 4) if alike else dense(device), [], {}
    q, k, v = inputs = [x.requires_grad_() for x in inputs]
    if alike:
        arguments = [torch.stack([q, k, v], -3), *packing[::2]]
    else:
        arguments = [q, torch.stack([k, v], -3), *packing] if "kvpacked" in name else [q, k, v, *packing]
    return inputs, lambda **options: function(*arguments, **options), lengths


def assert_gradients_right(out, want, leaves, limit=0.01):
    (weights,) = randn(out.shape, device=out.device, dtype=out.dtype, seed=1)
    got = torch.autograd.grad(out, leaves, weights)
    for ours, theirs in zip(got, torch.autograd.grad(want, leaves, weights.double()), strict=True):
        assert relative_l1(ours, theirs.double()) < limit


VERSION_2 = [name for name in flash_attn.__all__ if name.endswith("_func")]
VERSION_2 += [pytest.param(name, marks=needs_fp8) for name in flash_attn_fp8.__all__]


@pytest.mark.parametrize("name", VERSION_2)
def test_version_2_with_every_option(device, name):
    inputs, call, lengths = version_2_call(name, device)
    precision = "fp8" if "fp8" in name else "exact"
    options = SCORES | {"alibi_slopes": uniform(device, 3, 4) / 32, "dropout_p": 0.2, "deterministic": True}
    described = for_oracle(options) | lengths
    torch.manual_seed(0)
    kept = next_kept(*inputs[:2], **described)

    out, lse, _ = call(**options, return_attn_probs=True)

    assert not (lse == -torch.inf).any()
    assert_right(out, lse.masked_fill(lse == torch.inf, -torch.inf), *inputs, precision, kept=kept, **described)
    want = oracle.attention(*inputs, kept=kept, **described)[0]
    assert (relative_l1(out, want) > 0.02) == (precision == "fp8")
    assert_gradients_right(out, want, inputs, 0.1 if precision == "fp8" else 0.01)
    torch.manual_seed(0)
    assert_same_bits(call(**options), out)


@pytest.mark.parametrize("name", VERSION_2)
def test_probabilities_carry_the_mask_that_the_output_used(device, name):
    (q, k, v), call, lengths = version_2_call(name, device)
    options = SCORES | {"alibi_slopes": uniform(device, 4) / 32}

    out, _, probs = call(**options, dropout_p=0.2, return_attn_probs=True)

    assert (probs.dtype, probs.requires_grad) == (q.dtype, False)
    described, kept = for_oracle(options) | lengths, ~probs.signbit()
    assert 0.15 < (probs < 0).sum() / (probs != 0).sum() < 0.25
    assert_right(out, None, q, k, v, "fp8" if "fp8" in name else "exact", dropout_p=0.2, kept=kept, **described)
    # With the rows of an identity matrix for values, attention gives its probabilities.
    rows = [lengths[f"cu_seqlens_{side}"].diff().tolist() for side in "qk"] if lengths else None
    keys = max(rows[1]) if rows else k.shape[1]
    identity = torch.eye(keys, device=device)
    identity = torch.cat([identity[:length] for length in rows[1]]) if rows else identity
    want = oracle.attention(q, k, identity[:, None].expand(*k.shape[:-1], keys), **described)[0]
    want = torch.nn.utils.rnn.pad_sequence(want.split(rows[0]), batch_first=True) if rows else want
    assert_same_bits(probs == 0, want.transpose(1, 2) == 0)
    assert relative_l1(probs.abs(), want.transpose(1, 2)) < (0.07 if "fp8" in name else 0.005)


def test_probabilities_follow_autocast_and_are_empty_without_dropout(device):
    q, k, v = dense(device)
    with torch.autocast(device.type, torch.bfloat16):
        out, _, probs = flash_attn.flash_attn_func(q.float(), k.float(), v, 0.2, return_attn_probs=True)
    assert (out.dtype, probs.dtype, probs.shape) == (v.dtype, v.dtype, (3, 4, 23, 37))
    assert flash_attn.flash_attn_func(q, k, v, return_attn_probs=True)[2].shape == (0,)


def test_a_row_without_keys_has_an_lse_of_plus_infinity_in_version_2_only(device):
    inputs = dense(device, 9, 4)
    out, lse, _ = flash_attn.flash_attn_func(*inputs, causal=True, return_attn_probs=True)
    out_3, lse_3 = flash_attn_3.flash_attn_func(*inputs, causal=True, return_attn_probs=True)
    assert_right(out_3, lse_3, *inputs, "exact", is_causal=True, tensor_layout="NHD")
    assert (lse[..., :5] == torch.inf).all()
    assert (lse_3[..., :5] == -torch.inf).all()
    assert_same_bits((out, lse[..., 5:]), (out_3, lse_3[..., 5:]))


@pytest.mark.parametrize(
    ("given", "meant"),
    [([5, 2], (5, 2)), (torch.tensor([5, 2]), (5, 2)), ((torch.tensor(5), 2), (5, 2)), ((-7, 0), (-1, 0))],
    ids=["list", "tensor", "scalar tensor", "negative"],
)
def test_forms_of_a_window(device, given, meant):
    inputs = dense(device)
    out = flash_attn.flash_attn_func(*inputs, window_size=given)
    assert_right(out, None, *inputs, "exact", window_size=meant, tensor_layout="NHD")


def test_the_triton_functions_are_top_left_and_take_a_bias(device):
    q, k, v = inputs = [x.requires_grad_() for x in dense(device)]
    bias = uniform(device, 1, 4, 23, 37).requires_grad_()
    described = {"attn_mask": bias, "is_causal": True, "scale": 0.11, "align": "top_left", "tensor_layout": "NHD"}
    out = flash_attn_triton.flash_attn_func(q, k, v, bias, True, 0.11)
    assert_right(out, None, q, k, v, "exact", **described)
    assert_gradients_right(out, oracle.attention(q, k, v, **described)[0], [*inputs, bias])
    assert_same_bits(flash_attn_triton.flash_attn_kvpacked_func(q, torch.stack([k, v], 2), bias, True, 0.11), out)
    square, options = dense(device, 23, 23, 4), (bias[..., :23], True, 0.11)
    stacked = flash_attn_triton.flash_attn_qkvpacked_func(torch.stack(square, 2), *options)
    assert_same_bits(stacked, flash_attn_triton.flash_attn_func(*square, *options))


def version_3_call(kind, device):
    """q, k and v, a function of them that gives (out, lse), and what the oracle needs besides."""
    if kind == "dense":
        return dense(device), lambda *x, **o: flash_attn_3.flash_attn_func(*x, return_attn_probs=True, **o), {}
    inputs, packing, described = (dense(device), [None] * 4, {}) if kind == "padded" else packed(device)
    used = {"seqused_q": bounds([20, -20, 23], device)[1:], "seqused_k": bounds([25, -22, 14], device)[1:]}
    if kind == "sglang":
        function, extra = sgl_kernel.flash_attn_varlen_func, {"return_softmax_lse": True, "ver": 3}
        used["sinks"] = uniform(device, 4) * 4
    else:
        function, extra = flash_attn_3.flash_attn_varlen_func, {"return_attn_probs": True, "deterministic": True}
    return inputs, lambda *x, **o: function(*x, *packing, **used, **extra, **o), described | used


each_version_3_call = pytest.mark.parametrize("kind", ["dense", "packed", "padded", "sglang"])


@each_version_3_call
def test_version_3_with_every_option(device, kind):
    inputs, call, described = version_3_call(kind, device)
    inputs, described = [x.requires_grad_() for x in inputs], described | for_oracle(SCORES)
    out, lse = call(*inputs, **SCORES, num_splits=4, pack_gqa=True, sm_margin=8)
    assert_right(out, lse, *inputs, "exact", **described)
    assert_gradients_right(out, oracle.attention(*inputs, **described)[0], inputs)


@pytest.mark.parametrize("kind", ["dense", "sglang"])
def test_qv_adds_its_product_with_v_to_the_scores(device, kind):
    (q, k, v), call, described = version_3_call(kind, device)
    (qv,) = randn(q.shape, device=device, dtype=q.dtype, seed=2)
    q, k, v, qv = leaves = [x[..., :size].requires_grad_() for x, size in ((q, 32), (k, 32), (v, 96), (qv, 96))]
    out, lse = call(q, k, v, qv=qv)
    described |= {"tensor_layout": "NHD", "scale": 128**-0.5}
    longer = torch.cat([qv, q], -1), torch.cat([v, k], -1), v
    assert_right(out, lse, *longer, "exact", **described)
    assert_gradients_right(out, oracle.attention(*longer, **described)[0], leaves)


@needs_fp8
@each_version_3_call
def test_e4m3_inputs_take_descales_and_raise_only_in_a_backward(device, kind):
    inputs, call, described = version_3_call(kind, device)
    inputs = [x.to(E4M3).requires_grad_() for x in inputs]
    descales = dict(zip(("q_descale", "k_descale", "v_descale"), uniform(device, 3, 3, 2) + 0.5, strict=True))
    out, lse = call(*inputs, **descales)
    assert_right(out, lse, *inputs, "fp8", tensor_layout="NHD", **descales, **described)
    with pytest.raises(RuntimeError, match="no gradient"):
        out.sum().backward()


@needs_fp8
def test_the_fp8_function_takes_e4m3_inputs(device):
    inputs, descales = [x.to(E4M3) for x in dense(device)], uniform(device, 3, 3, 2) + 0.5
    out, _, probs = flash_attn_fp8.flash_attn_fp8_func(
        *inputs, 0.2, return_attn_probs=True, descale_q=descales[0], descale_k=descales[1], descale_v=descales[2]
    )
    described = dict(zip(("q_descale", "k_descale", "v_descale"), descales, strict=True))
    assert_right(out, None, *inputs, "fp8", tensor_layout="NHD", dropout_p=0.2, kept=~probs.signbit(), **described)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64])
def test_padding_comes_off_and_goes_back_on(device, dtype):
    (x,) = randn((3, 4, 2, 5), device=device, grad=True)
    mask = torch.tensor([[0, 1, 0, 1], [0, 0, 0, 0], [1, 1, 0, 0]], device=device, dtype=dtype)
    unused = torch.tensor([[0, 0, 0, 0], [1, 0, 0, 0], [0, 0, 1, 0]], device=device, dtype=dtype)

    tokens, indices, cu_seqlens, longest, seqused = flash_attn.unpad_input(x, mask, unused)

    assert (indices.tolist(), cu_seqlens.tolist(), seqused.tolist()) == ([1, 3, 4, 8, 9, 10], [0, 2, 3, 6], [2, 0, 2])
    assert (cu_seqlens.dtype, seqused.dtype, type(longest), longest) == (torch.int32, torch.int32, int, 3)
    assert flash_attn.unpad_input(x, mask)[2].tolist() == [0, 2, 2, 4]
    kept = (mask + unused)[..., None, None].to(x).expand_as(x)
    padded = flash_attn.pad_input(tokens, indices, 3, 4)
    assert_same_bits(padded, x * kept)
    assert_same_bits(torch.autograd.grad(padded.sum(), x)[0], kept)


def test_a_refused_call_for_probabilities_leaves_the_generator_alone():
    (q, k, v), before = dense("cpu"), torch.get_rng_state()
    with pytest.raises(ValueError, match=r"^v has shape"):
        flash_attn.flash_attn_func(q, k, v[:, :5], 0.2, return_attn_probs=True)
    assert torch.equal(torch.get_rng_state(), before)


def test_autocast_casts_qv_with_the_others(device):
    q, k, v = (x[..., :64].bfloat16() for x in dense(device))
    with torch.autocast(device.type, torch.bfloat16):
        mixed = flash_attn_3.flash_attn_func(q.float(), k.float(), v, qv=q)
    assert_same_bits(mixed, flash_attn_3.flash_attn_func(q, k, v, qv=q))


def test_what_cannot_be_honoured_raises_and_is_named(device):
    (q, k, v), (inputs, packing, _) = dense(device), packed(device)
    one = torch.ones(3, 2, device=device)
    codes = [x.to(E4M3) for x in (q, k, v)]
    probs = {"dropout_p": 0.2, "return_attn_probs": True}
    windows = (-1, -1, -1), None, 3, (3, None), (2.5, 0), torch.tensor(3)
    for message, function, arguments, options in [
        ("^max_seqlen_k is 29", flash_attn.flash_attn_varlen_func, [*inputs, *packing[:3], 29], probs),
        ("^qkv has shape", flash_attn.flash_attn_qkvpacked_func, [torch.stack([k, v], 2)], {}),
        ("^kv has shape", flash_attn.flash_attn_varlen_kvpacked_func, [inputs[0], inputs[1], *packing], {}),
        ("^max_seqlen_q is None", flash_attn.flash_attn_varlen_func, [*inputs, *packing[:2], None, 30], probs),
        ("^max_seqlen_q is -1", flash_attn.flash_attn_varlen_func, [*inputs, *packing[:2], -1, 30], probs),
        *[("^window_size", flash_attn.flash_attn_func, [q, k, v], {"window_size": window}) for window in windows],
        ("is_causal", flash_attn.flash_attn_func, [q, k, v], {"is_causal": True}),
        ("^descale_k", flash_attn_fp8.flash_attn_fp8_func, [q, k, v], {"descale_k": one}),
        ("^descale_do", flash_attn_fp8.flash_attn_fp8_func, codes, {"descale_do": one}),
        ("^attention_chunk", flash_attn_3.flash_attn_func, [q, k, v], {"attention_chunk": 8}),
        ("^attention_chunk", flash_attn_3.flash_attn_varlen_func, inputs + packing, {"attention_chunk": 8}),
        ("^v_descale", flash_attn_3.flash_attn_func, [q, k, v], {"v_descale": one}),
        ("^qv has shape", flash_attn_3.flash_attn_func, [q, k, v], {"qv": q[..., :64]}),
        ("^qv has dtype", flash_attn_3.flash_attn_func, [q, k, v], {"qv": q.float()}),
        ("^k has dtype", flash_attn_3.flash_attn_func, [q.float(), k, v.float()], {"qv": q.float()}),
        ("^v has shape", flash_attn_3.flash_attn_func, [q, k, v[:, :5]], {"qv": q}),
        ("^qv is given.*576", flash_attn_3.flash_attn_func, [q.tile(4), k.tile(4), v], {"qv": q}),
        ("^qv is given", flash_attn_3.flash_attn_func, codes, {"qv": codes[0], "k_descale": one}),
        ("^attention_mask", flash_attn.unpad_input, [q, one], {}),
    ]:
        with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
            function(*arguments, **options)
