"""The kernels' quantization passes write what their plain PyTorch twins do."""

import importlib
import math

import pytest
import torch

from torch_attn_ops import probe, quantize_k, quantize_v, sage_with_lse
from torch_attn_ops.backends.torch.quantize import quantize_keys, quantize_values
from torch_attn_ops.meta.call import Tensors
from torch_attn_ops.meta.quantized import FORMS, stored_fields

from .cases import assert_same_bits, dense_call, random_packed, random_qkv, uniform
from .conftest import BACKENDS, HAS_CUDA, HAS_FP8

KERNELS = [name for name in BACKENDS if name != "torch"]
FP8 = torch.float8_e4m3fn


def unpacked(call, forms):
    """The cuda back end's one allocation, as the forms of K and V."""

    def field(address, shape, dtype):
        start = address - forms.memory.data_ptr()
        return forms.memory[start : start + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)

    def form(role, addresses, dim):
        fields = stored_fields(role, call.key_extent, dim, FP8 if call.precision == "fp8" else torch.int8)
        return FORMS[role](*(field(at, *kind) for at, kind in zip(addresses, fields, strict=True)))

    return form("k", forms.keys, call.head_dim), form("v", forms.values, call.value_dim) if call.fp8_values else None


@pytest.fixture(params=KERNELS)
def quantize(request, device):
    module = importlib.import_module(f"torch_attn_ops.backends.{request.param}.quantize")

    def run(k, v, precision, layout="HND"):
        if layout == "NHD":
            k, v = (x.transpose(1, 2).contiguous() for x in (k, v))
        call = dense_call(k, k, precision, layout)
        forms = module.quantize(call, probe(device), Tensors(k, k, v))
        return unpacked(call, forms) if request.param == "cuda" else forms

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
        (1, 1, 4000, 64, torch.bfloat16, "HND"),  # as many blocks as Triton has chunks at most
        (1, 1, 4300, 64, torch.bfloat16, "HND"),
        pytest.param(3, 50, 1100, 96, torch.float16, "NHD", marks=pytest.mark.gpu),
        pytest.param(1, 7, 2500, 256, torch.bfloat16, "HND", marks=pytest.mark.gpu),
        pytest.param(1, 1, 70001, 64, torch.bfloat16, "HND", marks=pytest.mark.gpu),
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
    _, k, v = random_qkv(device, 1, 300, 128, batch=2, heads=2)
    shown, used = uniform(device, 2, 2, 1, 300) > 0.3, torch.tensor([300, 130], device=device)
    for x in (k, v):
        x[~shown[:, :, 0]] *= 3
        x[1, :, 130:] = torch.nan
    for stage, x in ((quantize_k, k), (quantize_v, v)):
        got, want = (stage(x, attn_mask=shown, seqused_k=used, backend=name) for name in (stager, "torch"))
        assert_same_form(got[:-1], want[:-1])


@pytest.mark.gpu
@pytest.mark.skipif(not HAS_CUDA, reason="needs the cuda back end")
@pytest.mark.parametrize("k_len", [700, 4608, 9000, 33000])
def test_a_head_has_the_same_bits_however_it_is_divided(device, k_len):
    """The number of heads decides how many blocks share each, and whether in one launch or in two."""
    _, k, v = random_qkv(device, 1, k_len, 128)
    for stage, x in [(quantize_k, k + 1), *[(quantize_v, v)] * HAS_FP8]:
        alone = stage(x, backend="cuda")[:-1]
        for heads in 3, 8, 24, 70:
            together = stage(x.expand(1, heads, -1, -1), backend="cuda")[:-1]
            for head in 0, heads - 1:
                assert_same_bits(tuple(field[:, head : head + 1] for field in together), alone)


@pytest.mark.gpu
@pytest.mark.skipif(not HAS_CUDA, reason="needs the cuda back end")
def test_long_packed_sequences_have_the_bits_of_dense_ones(device):
    lengths, queries = [9000, 3, 385, 33000], 64
    (q, k, v), bounds = random_packed(device, [queries] * len(lengths), lengths, 128, heads=2)
    how = {"precision": "int8_fp8" if HAS_FP8 else "int8", "backend": "cuda", "deterministic": True}
    out, _ = sage_with_lse(q, k, v, **bounds, **how)
    for got, *inputs in zip(out.split(queries), q.split(queries), k.split(lengths), v.split(lengths), strict=True):
        assert_same_bits(got, sage_with_lse(*(x[None] for x in inputs), tensor_layout="NHD", **how)[0][0])
