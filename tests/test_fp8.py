"""Inputs that are e4m3 already, with their descales. The other files test `fp8` on float inputs, as one precision."""

import pytest
import torch

from .cases import (
    DIM,
    assert_right,
    assert_same_bits,
    attend,
    attend_with_lse,
    check_keys_seen,
    next_kept,
    on_gpu,
    random_packed,
    random_qkv,
    reference,
    relative_l1,
    score_options,
    skip_unless_served,
    surrounded,
    uniform,
)

pytestmark = pytest.mark.precisions("fp8")

E4M3 = torch.float8_e4m3fn


def encoded(inputs, batch, kv_heads):
    """Codes that fill most of e4m3's range, and descales that differ for every tensor, sequence and head."""
    descales = (0.5 + 0.7 * uniform(inputs[0].device, 3, batch, kv_heads)) / 64
    return [(x * 64).to(E4M3) for x in inputs], {f"{name}_descale": x for name, x in zip("qkv", descales, strict=True)}


def check_codes(q, k, v, backend, precision, **options):
    """The oracle gets the same codes, so only the weights are rounded: less than int8_fp8 rounds."""
    torch.manual_seed(0)
    kept = next_kept(q, k, **options)
    out, lse = attend_with_lse(q, k, v, backend=backend, precision=precision, **options)
    assert_right(out, lse, q, k, v, "int8_fp8", kept=kept, **options)
    return out, lse


@pytest.mark.parametrize(
    ("batch", "heads", "q_len", "k_len"),
    [pytest.param(2, 4, 40, 141, id="40x141"), on_gpu(3, 24, 1101, 1333, id="many_tiles")],
)
@pytest.mark.parametrize(("dim", "value_dim"), [(64, 64), (128, 128), (72, 72), (192, 128), (256, 256), (17, 40)])
def test_head_sizes(backend, precision, device, dim, value_dim, batch, heads, q_len, k_len):
    skip_unless_served(backend, E4M3, dim, value_dim)
    sizes = {"value_dim": value_dim, "batch": batch, "heads": heads, "kv_heads": heads // 2}
    inputs, descales = encoded(random_qkv(device, q_len, k_len, dim, **sizes), batch, heads // 2)
    check_codes(*(surrounded(x, torch.nan)[1] for x in inputs), backend, precision, is_causal=True, **descales)


@pytest.mark.parametrize("given", ["", "q", "k", "v"], ids=lambda given: given or "none")
def test_a_missing_descale_is_one(backend, precision, device, given):
    inputs = [x.to(E4M3) for x in random_qkv(device, 20, 141, DIM, batch=2, heads=2)]
    descales = {f"{name}_descale": 0.3 + uniform(device, 2, 2) / 2 for name in given}
    check_codes(*inputs, backend, precision, **descales)


def test_descales_may_be_views_negative_or_zero(backend, precision, device):
    inputs, descales = encoded(random_qkv(device, 20, 141, DIM, batch=2, heads=2), 2, 2)
    descales["q_descale"] = descales["q_descale"][:1, :1].expand(2, 2)
    descales["k_descale"] = descales["k_descale"].T * torch.tensor([[-1, 1], [0, 1]], device=device)
    descales["v_descale"] = -descales["v_descale"].T
    check_codes(*inputs, backend, precision, is_causal=True, **descales)


def test_codes_are_not_rounded_again(backend, precision, device):
    """Each row sees one key, so its output is that key's value and its lse that key's score."""
    q, k, v = encoded(random_qkv(device, 200, 200, DIM), 1, 1)[0]
    options = {"window_size": (0, 0), "scale": 2**-16}
    out, lse = attend_with_lse(q, k, v, backend=backend, precision=precision, **options)
    assert_same_bits(out, v.bfloat16())
    torch.testing.assert_close(lse.double(), reference(q, k, v, **options)[1], atol=0.01, rtol=0)


def test_each_row_sees_exactly_its_keys(backend, precision, device):
    inputs = [x.to(E4M3) for x in random_qkv(device, 203, 459, DIM)]
    check_keys_seen(*inputs, backend, precision, window_size=(150, 37))


@pytest.mark.parametrize("form", ["key_mask", "bias", "packed"])
@pytest.mark.parametrize("heads", [2, on_gpu(64, id="many_tiles")])
@pytest.mark.usefixtures("poisoned_allocations")
def test_options(backend, precision, device, form, heads):
    """Unused keys hold NaN."""
    used, sizes = torch.tensor([131, 0, 259], device=device), {"heads": heads, "kv_heads": heads // 2}
    unused = torch.arange(300, device=device) >= used[:, None]
    options = score_options(device, heads) | {"seqused_k": used, "window_size": (150, 37), "tensor_layout": "NHD"}
    if form == "packed":
        (q, k, v), lengths = random_packed(device, [70, 5, 130], [300] * 3, **sizes)
        options, unused = options | lengths, unused.flatten()
    else:
        q, k, v = (x.transpose(1, 2) for x in random_qkv(device, 70, 300, DIM, batch=3, **sizes))
        options["attn_mask"] = uniform(device, 300) > 0.3 if form == "key_mask" else uniform(device, 70, 300).bfloat16()
    k[unused] = v[unused] = torch.nan
    inputs, descales = encoded([q, k, v], 3, heads // 2)
    check_codes(*inputs, backend, precision, **options, **descales)


def test_views_give_the_same_bits(backend, precision, device):
    fused = random_qkv(device, 141, 1, 3 * DIM, batch=2, heads=2)[0].to(E4M3)
    misaligned = fused.new_empty(fused.numel() + 1)[1:].view_as(fused).copy_(fused)
    how = {"backend": backend, "precision": precision}
    want = attend_with_lse(*(x.contiguous() for x in fused.chunk(3, -1)), **how)
    for source in fused, misaligned, fused.mT.contiguous().mT:
        assert_same_bits(attend_with_lse(*source.chunk(3, -1), **how), want)


@pytest.mark.parametrize("k_len", [1024, on_gpu(18432), on_gpu(131072)])
def test_an_offset_in_v(backend, precision, device, k_len):
    """These values are not centered, so the tensor cores' truncated sums would show in full."""
    q, k, v = random_qkv(device, 64, k_len, DIM)
    inputs = [x.to(E4M3) for x in (q, k, v + 4)]
    assert relative_l1(attend(*inputs, backend=backend, precision=precision), reference(*inputs)[0]) < 0.01


def test_under_a_key_mask_a_visible_nan_shows(backend, precision, device):
    q, k, v = random_qkv(device, 20, 200, DIM)
    v[:, :, 7, 3] = torch.nan
    mask = torch.arange(200, device=device) != 150
    out = attend(q.to(E4M3), k.to(E4M3), v.to(E4M3), attn_mask=mask, backend=backend, precision=precision)
    assert out[..., 3].isnan().all()
    assert out[..., :3].isfinite().all()
