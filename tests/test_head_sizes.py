"""Head sizes other than 64 and 128, and inputs wider than 16 bits, on every back end that serves them."""

import pytest
import torch

from torch_attn_ops import sage_out

from .cases import (
    assert_right,
    attend_with_lse,
    check,
    every_precision,
    on_gpu,
    random_packed,
    random_qkv,
    score_options,
    skip_unless_served,
    surrounded,
    two_precisions,
    uniform,
)

pytestmark = [every_precision, pytest.mark.thinned]


def each_head_size(*names):
    sizes = [(int(name.split("/")[0]), int(name.split("/")[-1])) for name in names]
    return pytest.mark.parametrize(("dim", "value_dim"), sizes, ids=[f"D{name.replace('/', '_')}" for name in names])


each_size = pytest.mark.parametrize(
    ("batch", "heads", "q_len", "k_len"),
    [pytest.param(1, 2, 70, 141, id="70x141"), on_gpu(3, 16, 1101, 1333, id="many_tiles")],
)


def check_between_nans(backend, precision, inputs):
    """Whatever a kernel reads past a row's last channel spoils the result."""
    skip_unless_served(backend, inputs[0].dtype, *(x.shape[-1] for x in inputs))
    views = [surrounded(x, torch.nan)[1] for x in inputs]
    results = attend_with_lse(*views, is_causal=True, backend=backend, precision=precision)
    assert_right(*results, *inputs, precision, is_causal=True)


@each_size
@each_head_size("8", "40", "72", "96", "160", "192/128", "192", "256", "64/256")
@pytest.mark.usefixtures("poisoned_allocations")
def test_multiples_of_8(backend, precision, device, dim, value_dim, batch, heads, q_len, k_len):
    sizes = {"value_dim": value_dim, "batch": batch, "heads": heads, "kv_heads": heads // 2}
    check_between_nans(backend, precision, random_qkv(device, q_len, k_len, dim, **sizes))


@two_precisions
@each_head_size("1", "17", "100", "320", "512", "576/512")
@pytest.mark.usefixtures("poisoned_allocations")
def test_odd_and_large_sizes(backend, precision, device, dim, value_dim):
    check_between_nans(backend, precision, random_qkv(device, 70, 141, dim, value_dim=value_dim, heads=2, kv_heads=1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["fp32", "fp64"])
def test_wide_dtypes(backend, precision, device, dtype):
    check_between_nans(backend, precision, random_qkv(device, 150, 300, 72, heads=2, kv_heads=1, dtype=dtype))


@pytest.mark.precisions("exact")
def test_the_largest_size_in_fp32(backend, precision, device):
    check_between_nans(backend, precision, random_qkv(device, 40, 70, 576, dtype=torch.float32))


@pytest.mark.precisions("exact")
def test_a_negative_scale_with_rows_too_wide_to_keep_in_registers(backend, precision, device):
    skip_unless_served(backend, torch.float32)
    check(*random_qkv(device, 20, 70, 192, dtype=torch.float32), backend, precision, scale=-0.07)


@pytest.mark.precisions("exact")
def test_out_may_be_q_where_programs_share_out_the_channels(backend, precision, device):
    skip_unless_served(backend, torch.bfloat16, 320)
    q, k, v = random_qkv(device, 20, 70, 320)
    original = q.clone()
    sage_out(q, k, v, q, backend=backend, precision=precision)
    assert_right(q, None, original, k, v, precision)


@two_precisions
@each_head_size("8", "17", "72", "160")
def test_nothing_is_written_past_a_rows_last_channel(backend, precision, device, dim, value_dim):
    skip_unless_served(backend, torch.bfloat16, dim)
    inputs = random_qkv(device, 70, 141, dim, value_dim=value_dim, heads=2, kv_heads=1)
    buffer, out = surrounded(inputs[0], 7.0)
    sage_out(*inputs, out, is_causal=True, backend=backend, precision=precision)
    assert_right(out, None, *inputs, precision, is_causal=True)
    out.fill_(7.0)
    assert (buffer == 7).all()


@pytest.mark.gpu
@two_precisions
@each_head_size("64", "192/128", "256")
@pytest.mark.parametrize("form", ["masked", "packed"])
def test_options_with_other_tiles(backend, precision, device, dim, value_dim, form):
    sizes = {"value_dim": value_dim, "heads": 16, "kv_heads": 4}
    if form == "packed":
        inputs, options = random_packed(device, [700, 1, 0, 333, 1100], [650, 300, 9, 333, 1201], dim, **sizes)
    else:
        inputs = random_qkv(device, 1101, 901, dim, batch=2, **sizes)
        options = {"attn_mask": uniform(device, 1101, 901) > 0.3}
        options["attn_mask"][300:800, 200:700] = False
    check(*inputs, backend, precision, window_size=(500, 70), **options, **score_options(device, 16))
