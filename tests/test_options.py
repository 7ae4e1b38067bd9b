"""Every option against the oracle, forward and backward."""

import random

import pytest
import torch

from torch_attn_ops import flash, flash_with_lse, sage, sage_with_lse
from torch_attn_ops.backends.torch import parts

from . import oracle
from .ops_helpers import (
    assert_matches_oracle,
    bounds,
    next_dropout_mask,
    qkv,
    randn,
    relative_error,
    with_gradients,
)

# A unit in the last place for 16 bits, and room for the order of sums above that.
TOLERANCE = {torch.float16: 2**-10, torch.bfloat16: 2**-7, torch.float32: 2e-5, torch.float64: 1e-12}
QUANTIZED_ERROR = {"exact": 0.005, "int8": 0.02, "int8_fp8": 0.05}  # relative L1 on randn


def draw_call(seed, device, dtype, dims=(1, 5, 16, 24)):
    """Inputs, options, and the mask that dropout will use."""
    rng = random.Random(seed)
    torch.manual_seed(seed)

    def sometimes():
        return rng.random() < 0.35

    def tensor(*shape, dtype=dtype):
        order = rng.sample(range(len(shape)), len(shape)) if sometimes() else list(range(len(shape)))
        return torch.empty_permuted(shape, order, device=device, dtype=dtype).copy_(torch.randn(shape))

    batch, kv_heads, dim, value_dim = rng.randint(1, 4), rng.randint(1, 3), rng.choice(dims), rng.choice(dims)
    heads, layout = kv_heads * rng.randint(1, 3), rng.choice(["HND", "NHD", "packed"])
    options, totals = {"align": rng.choice(["bottom_right", "top_left"]), "is_causal": sometimes()}, []
    for side in "qk":
        lengths = [rng.choice([0, 1, 2, 7, 19, 40, 150]) for _ in range(batch)]
        if layout == "packed":
            options[f"cu_seqlens_{side}"] = bounds(lengths, device, rng.choice([torch.int32, torch.int64]))
            totals.append(sum(lengths) + rng.choice([0, 3]))
        else:
            lengths = [max(lengths)] * batch
            totals.append(lengths[0])
            options["tensor_layout"] = layout
        if sometimes():
            options[f"seqused_{side}"] = torch.tensor([rng.randint(0, n) for n in lengths], device=device)
    inputs = []
    for h, n, d in (heads, totals[0], dim), (kv_heads, totals[1], dim), (kv_heads, totals[1], value_dim):
        shape = {"HND": (batch, h, n, d), "NHD": (batch, n, h, d), "packed": (n, h, d)}[layout]
        inputs.append(tensor(*shape).requires_grad_())
    full = (batch, heads, *totals)
    mask = tensor(
        *[rng.choice([1, size]) for size in full[rng.randint(0, 4) :]], dtype=rng.choice([dtype, torch.double])
    )
    choices = {
        "scale": rng.choice([0.0, -0.2, 0.25]),
        "window_size": (rng.choice([-1, 0, 5, 2**62]), rng.choice([-1, 0, 9])),
        "softcap": rng.choice([0.5, 20.0]),
        "alibi_slopes": tensor(*rng.choice([(heads,), (batch, heads)])).abs() / 16,
        "sinks": tensor(heads).requires_grad_(),
        "dropout_p": 0.3,
        "attn_mask": None if layout == "packed" else rng.choice([mask > -0.5, mask.requires_grad_()]),
    }
    options |= {name: value for name, value in choices.items() if sometimes()}
    return inputs, options, next_dropout_mask(0.3, full, device) if "dropout_p" in options else None


@pytest.mark.parametrize("seed", range(160))
def test_random_combinations(device, seed, monkeypatch):
    if seed % 3 == 0:  # as a long call is cut up
        monkeypatch.setattr(parts, "tile_elements", lambda device: 6000)
    if seed % 5 == 0:
        monkeypatch.setattr(parts, "is_capturing", lambda device: True)
    dtype = list(TOLERANCE)[seed % 4]
    inputs, options, kept = draw_call(seed, device, dtype)
    before = [x.clone() for x in inputs]
    assert_matches_oracle(inputs, TOLERANCE[dtype], kept, **options)
    torch.testing.assert_close(inputs, before, rtol=0, atol=0)


@pytest.mark.parametrize("seed", range(25))
def test_random_combinations_quantized(device, precision, seed):
    inputs, options, kept = draw_call(seed, device, list(TOLERANCE)[seed % 4], dims=(24, 32, 48))
    out, lse = sage_with_lse(*inputs, precision=precision, **options)
    expected, expected_lse = oracle.attention(*inputs, kept=kept, **options)
    assert relative_error(out, expected) < QUANTIZED_ERROR[precision]
    torch.testing.assert_close(lse.double(), expected_lse, rtol=0, atol=0.1)


@pytest.mark.parametrize("window", [(16, 150), (0, 0), (7, 0)])
@pytest.mark.parametrize(("align", "diagonal"), [("bottom_right", -200), ("top_left", 0)])
def test_window_equals_its_mask(device, window, align, diagonal):
    inputs = qkv(device, 300, 100, 16, torch.float32)
    mask = torch.ones(300, 100, dtype=torch.bool, device=device).triu(diagonal - window[0]).tril(diagonal + window[1])
    windowed = flash_with_lse(*inputs, window_size=window, align=align)
    torch.testing.assert_close(windowed, flash_with_lse(*inputs, attn_mask=mask))


@pytest.mark.parametrize("option", ["softcap", "sinks"])
def test_an_offset_in_k_is_added_back(device, precision, option):
    q, k, v = qkv(device, 64, 200, dtype=torch.float16)
    options = {"softcap": 4.0} if option == "softcap" else {"sinks": torch.full((4,), 5.0, device=device)}
    out, lse = sage_with_lse(q, k + 3, v, precision=precision, **options)
    expected, expected_lse = oracle.attention(q, k + 3, v, **options)
    assert relative_error(out, expected) < QUANTIZED_ERROR[precision]
    assert (lse - expected_lse).abs().max() < 0.03


@pytest.mark.parametrize("packed", [False, True])
def test_nan_outside_the_sequences_changes_nothing(device, precision, packed):
    used = torch.tensor([5, 0, 17], device=device)
    options = {"seqused_q": used, "seqused_k": used, "tensor_layout": "NHD", "precision": precision}
    unused = (torch.arange(20, device=device) >= used[:, None])[..., None, None]
    clean = randn(*[(3, 20, 2, 16)] * 4, device=device)
    if packed:  # the last sequence is followed by rows that belong to none
        unused, clean = unused.flatten(0, 1), [x.flatten(0, 1) for x in clean]
        options |= dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), bounds([20, 20, 18], device))
    results = []
    for filler in 0, torch.nan:
        *inputs, grad_out = (x.masked_fill(unused, filler).requires_grad_() for x in clean)
        out = sage(*inputs, **options)
        results.append([out, *torch.autograd.grad(out, inputs, grad_out)])
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert not any(x.masked_select(unused).any() for x in results[1])


@pytest.mark.parametrize("capturing", [False, True])
def test_no_sequence_reaches_another(device, precision, capturing, monkeypatch):
    monkeypatch.setattr(parts, "is_capturing", lambda device: capturing)
    q, k, v = randn(*[(30, 2, 16)] * 3, device=device)
    k[:9] = v[:9] = torch.nan
    k[20:], v[20:] = k[20:] * 1e4, v[20:] * 1e4
    lengths = bounds([9, 11, 10], device)
    packed = sage(q, k, v, cu_seqlens_q=lengths, cu_seqlens_k=lengths, precision=precision)
    alone = sage(q[None, 9:20], k[None, 9:20], v[None, 9:20], tensor_layout="NHD", precision=precision)
    assert relative_error(packed[9:20], alone[0]) < 1e-3


@pytest.mark.parametrize("hidden", [False, -10_000.0, -torch.inf])
def test_keys_that_a_key_mask_hides_spoil_no_scale(device, precision, hidden):
    q, k, v = qkv(device, 16, 200)
    mask = torch.full((2, 1, 1, 200), True if hidden is False else 0.0, device=device)
    mask[..., 50:90] = hidden
    k[:, :, 50:90], v[:, :, 50:90] = k[:, :, 50:90] * 100 + 50, v[:, :, 50:90] * 1e6
    expected = oracle.attention(q, k, v, attn_mask=mask)[0]
    for form in mask, mask.expand(2, 4, 16, 200):
        assert relative_error(sage(q, k, v, attn_mask=form, precision=precision), expected) < QUANTIZED_ERROR[precision]


def test_a_key_mask_that_hides_every_key_hides_none_from_the_scales(device, precision):
    inputs, mask = qkv(device), torch.full((13,), -10_000.0, device=device)
    out = sage(*inputs, attn_mask=mask, precision=precision)
    assert relative_error(out, oracle.attention(*inputs)[0]) < QUANTIZED_ERROR[precision]


def test_empty_sequences(device):
    inputs = randn((2, 2, 8), (12, 2, 8), (12, 2, 8), device=device, grad=True)
    lengths = {"cu_seqlens_q": bounds([0, 1, 0, 1], device), "cu_seqlens_k": bounds([4, 3, 0, 5], device)}
    assert_matches_oracle(inputs, 1e-5, **lengths)


@pytest.mark.parametrize("sizes", [(0, 2, 2, 3, 4), (2, 0, 0, 3, 4), (2, 0, 2, 3, 4), (2, 2, 1, 0, 4), (2, 2, 1, 3, 0)])
def test_a_size_of_zero(device, precision, sizes):
    batch, heads, kv_heads, q_len, k_len = sizes
    shapes = (batch, heads, q_len, 64), *[(batch, kv_heads, k_len, 64)] * 2
    inputs = randn(*shapes, device=device, dtype=torch.bfloat16, grad=True)
    out, lse, *grads = with_gradients(sage_with_lse, inputs, precision=precision)
    assert torch.equal(lse, torch.full(shapes[0][:3], -torch.inf, device=device))
    torch.testing.assert_close([out, *grads], [torch.zeros_like(x) for x in (inputs[0], *inputs)], rtol=0, atol=0)


def test_nan_coming_back_to_an_empty_row_is_ignored(device):
    inputs = qkv(device, 13, 9, grad=True)
    out, lse = flash_with_lse(*inputs, is_causal=True)
    incoming = [torch.ones_like(x).index_fill(2, torch.arange(4, device=device), torch.nan) for x in (out, lse)]
    grads = torch.autograd.grad((out, lse), inputs, incoming)
    assert all(grad.isfinite().all() for grad in grads)
    assert not grads[0][:, :, :4].any()


@pytest.mark.parametrize(("sequences", "packed"), [(65_536, False), (80_000, True)])
def test_very_many_sequences(device, sequences, packed):
    inputs = randn(*[(sequences, 4, 1, 8)] * 3, device=device, grad=True)
    lengths = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), bounds([4] * sequences, device)) if packed else {}
    given = [x.flatten(0, 1) for x in inputs] if packed else inputs
    out = flash(*given, tensor_layout="NHD", is_causal=True, **lengths).view_as(inputs[0])
    expected = oracle.attention(*inputs, tensor_layout="NHD", is_causal=True)[0].float()
    ours, theirs = ([x, *torch.autograd.grad(x, inputs, inputs[0])] for x in (out, expected))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


@pytest.mark.gpu
def test_incoming_gradient_with_offsets_past_32_bits(device):
    inputs = randn(*[(1, 1, 260, 64)] * 3, device=device, dtype=torch.bfloat16, grad=True)
    out, compact = flash(*inputs), inputs[0].detach()
    spread = compact.new_empty_strided(compact.shape, (0, 0, 2**24, 1)).copy_(compact)
    grads = [torch.autograd.grad(out, inputs, grad, retain_graph=True) for grad in (spread, compact)]
    torch.testing.assert_close(*grads, rtol=0, atol=0)
