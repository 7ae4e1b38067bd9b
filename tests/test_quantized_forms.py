"""The kernels' quantization passes write what their plain PyTorch twins do."""

import importlib

import pytest
import torch

from torch_attn_ops import probe, quantize_k, quantize_v
from torch_attn_ops.backends.torch.quantize import quantize_keys, quantize_values
from torch_attn_ops.meta.call import Tensors

from .cases import assert_same_bits, dense_call, random_qkv, uniform
from .conftest import BACKENDS

KERNELS = [name for name in BACKENDS if name != "torch"]
FP8 = torch.float8_e4m3fn


@pytest.fixture(params=KERNELS)
def quantize(request, device):
    module = importlib.import_module(f"torch_attn_ops.backends.{request.param}.quantize")

    def run(k, v, precision, layout="HND"):
        if layout == "NHD":
            k, v = (x.transpose(1, 2).contiguous() for x in (k, v))
        return module.quantize(dense_call(k, k, precision, layout), probe(device), Tensors(k, k, v))

    return run


def assert_same_codes(got, want):
    """Sums taken in another order move a few values that lie at a rounding boundary, by one step."""
    assert (got.shape, got.dtype, got.stride()) == (want.shape, want.dtype, want.stride())
    steps = (got.view(torch.int8).int() - want.view(torch.int8).int()).abs().masked_fill(got.float() == want.float(), 0)
    assert steps.max() <= 1
    assert steps.float().mean() < 0.005


def assert_same_form(got, want):
    assert_same_codes(got[0], want[0])
    torch.testing.assert_close(tuple(got[1:]), tuple(want[1:]), atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize("precision", ["int8", "int8_fp8"], indirect=True)
@pytest.mark.parametrize(
    ("batch", "heads", "k_len", "dim", "dtype", "layout"),
    [
        (1, 1, 1, 64, torch.bfloat16, "HND"),
        (2, 3, 128, 64, torch.float16, "NHD"),
        (2, 2, 300, 128, torch.bfloat16, "NHD"),
        (1, 2, 129, 128, torch.float16, "HND"),
        (1, 1, 4300, 64, torch.bfloat16, "HND"),
        pytest.param(2, 5, 40001, 128, torch.bfloat16, "NHD", marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_forms(quantize, device, precision, batch, heads, k_len, dim, dtype, layout):
    offsets, k, v = random_qkv(device, 1, k_len, dim, batch=batch, heads=heads, dtype=dtype)
    k, v = k + 3 * offsets, v + 4 * offsets  # some of V's channels keep one sign, and the others do not
    keys, values = quantize(k, v, precision, layout)

    want = quantize_keys(k)
    torch.testing.assert_close(keys.mean, want.mean, atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(keys.scale, want.scale, atol=1e-7, rtol=1e-4)
    assert not keys.data[:, :, k_len:].any()
    if k_len > 1:  # a lone key is its own mean, and what is left of it is rounding noise
        assert_same_codes(keys.data, want.data)
    if precision == "int8":
        assert values is None
        return
    want = quantize_values(v)
    assert_same_bits(values.center, want.center)
    torch.testing.assert_close(values.scale, want.scale, atol=0, rtol=1e-6)
    assert_same_codes(values.data, want.data)


@pytest.mark.parametrize("precision", ["int8_fp8"], indirect=True)
def test_zeros_get_the_smallest_scales(quantize, device, precision):
    zeros = torch.zeros(1, 2, 200, 64, dtype=torch.bfloat16, device=device)
    twins = quantize_keys(zeros), quantize_values(zeros)
    for got, want in zip(quantize(zeros, zeros, precision), twins, strict=True):
        assert not got.data.float().any()
        torch.testing.assert_close(got.scale, want.scale, atol=0, rtol=1e-6)


@pytest.mark.parametrize("precision", ["fp8"], indirect=True)
def test_fp8_codes_of_padded_rows(quantize, device, precision):
    _, k, v = random_qkv(device, 1, 200, 136, heads=2)
    for got, want in zip(quantize(k, v, precision), (quantize_keys(k, codes=FP8), quantize_values(v)), strict=True):
        assert_same_form(got, want)


@pytest.mark.parametrize("stager", KERNELS)
@pytest.mark.parametrize("precision", ["int8_fp8"], indirect=True)
def test_keys_that_do_not_count_are_saturated_or_zero(stager, device, precision):
    _, k, v = random_qkv(device, 1, 300, 128, batch=2)
    shown, used = uniform(device, 2, 1, 1, 300) > 0.3, torch.tensor([300, 130], device=device)
    for x in (k, v):
        x[~shown[:, :, 0]] *= 3
        x[1, :, 130:] = torch.nan
    for stage, x in ((quantize_k, k), (quantize_v, v)):
        got, want = (stage(x, attn_mask=shown, seqused_k=used, backend=name) for name in (stager, "torch"))
        assert_same_form(got[:-1], want[:-1])
