"""Every back end and precision against the oracle, on ordinary inputs."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from torch_attn_ops import flash, sage_out

from .cases import (
    assert_right,
    assert_same_bits,
    attend,
    attend_with_lse,
    check,
    each_dim,
    each_dtype,
    every_precision,
    random_qkv,
    reference,
    relative_l1,
    sage_precisions,
)

pytestmark = every_precision

MASKS = {"full": {}, "bottom_right": {"is_causal": True}, "top_left": {"is_causal": True, "align": "top_left"}}
each_mask = pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)


def test_the_back_end_that_is_named_runs(backend, backends_run, device):
    flash(*random_qkv(device, 5, 7), backend=backend)
    assert backends_run == [backend]


@each_dtype
@pytest.mark.parametrize("dim", [64, 128])
def test_each_dtype_and_head_size(backend, precision, device, dtype, dim):
    check(*random_qkv(device, 70, 300, dim, batch=2, heads=4, kv_heads=2, dtype=dtype), backend, precision)


@each_dim
@each_mask
@pytest.mark.parametrize(("q_len", "k_len"), [(1, 1), (1, 400), (256, 256), (193, 385), (450, 130), (130, 1)])
def test_lengths_and_masks(backend, precision, device, dim, mask, q_len, k_len):
    check(*random_qkv(device, q_len, k_len, dim), backend, precision, **mask)


@pytest.mark.gpu
@each_mask
@pytest.mark.parametrize(
    ("batch", "heads", "kv_heads", "q_len", "k_len", "dim", "dtype"),
    [
        (2, 12, 4, 4099, 4099, 128, torch.bfloat16),
        (2, 12, 12, 4099, 4099, 64, torch.float16),
        (1, 2, 1, 17001, 17001, 128, torch.float16),
        (1, 8, 2, 1153, 20011, 64, torch.bfloat16),
        (1, 8, 8, 9001, 2177, 128, torch.bfloat16),
        (3, 20, 5, 3001, 77, 64, torch.bfloat16),
        (37, 16, 8, 385, 513, 128, torch.float16),
    ],
    ids=str,
)
def test_many_tiles(backend, precision, device, mask, batch, heads, kv_heads, q_len, k_len, dim, dtype):
    q, k, v = random_qkv(device, q_len, k_len, dim, batch=batch, heads=heads, kv_heads=kv_heads, dtype=dtype)
    first = check(q, k, v, backend, precision, **mask)
    assert_same_bits(attend_with_lse(q, k, v, backend=backend, precision=precision, **mask), first)
    if precision != "fp8":
        sage_out(q, k, v, q, backend=backend, precision=precision, **mask)
        assert_same_bits(q, first[0])


@each_dim
@pytest.mark.parametrize("scale", [0.0, -0.1, 0.03, 1e-30])
def test_scales(backend, precision, device, dim, scale):
    check(*random_qkv(device, 150, 200, dim), backend, precision, scale=scale, is_causal=True)


def test_results_repeat_and_inputs_are_unchanged(backend, precision, device):
    inputs = random_qkv(device, 100, 300, heads=2)
    copies = [x.clone() for x in inputs]
    out, lse = attend_with_lse(*inputs, backend=backend, precision=precision)
    assert_same_bits(attend_with_lse(*inputs, backend=backend, precision=precision), (out, lse))
    assert_same_bits(attend(*inputs, backend=backend, precision=precision), out)
    assert_same_bits(inputs, copies)


@each_dim
@sage_precisions
def test_out_may_be_q(backend, precision, device, dim):
    q, k, v = random_qkv(device, 200, 260, dim, heads=2, kv_heads=1)
    original = q.clone()
    sage_out(q, k, v, q, backend=backend, precision=precision, is_causal=True)
    assert_right(q, None, original, k, v, precision, is_causal=True)


@each_dim
@pytest.mark.parametrize("margin", [8, 3], ids=["aligned", "misaligned"])
@sage_precisions
def test_out_may_be_a_view_and_nothing_around_it_is_written(backend, precision, device, dim, margin):
    q, k, v = random_qkv(device, 70, 90, dim, batch=2, heads=2)
    buffer = q.new_full((2, 300, 4, dim + 2 * margin), 7.0)
    out = buffer[:, 5:75, 1:3, margin:-margin].transpose(1, 2)
    sage_out(q, k, v, out, backend=backend, precision=precision)
    assert_right(out, None, q, k, v, precision)
    out.fill_(7.0)
    assert (buffer == 7).all()


lengths = st.integers(1, 400) | st.sampled_from([63, 64, 65, 127, 128, 129, 191, 192, 193, 255, 256, 257, 384])


@settings(
    max_examples=40 if torch.cuda.is_available() else 12,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(
    sizes=st.tuples(lengths, lengths, st.sampled_from([64, 128])),
    heads=st.sampled_from([(1, 1, 1), (2, 1, 1), (1, 3, 1), (1, 2, 2)]),
    dtype=st.sampled_from([torch.float16, torch.bfloat16]),
    mask=st.sampled_from(list(MASKS.values())),
    layout=st.sampled_from(["HND", "NHD"]),
    value_size=st.sampled_from([1.0, 0.01, 300.0]),
    seed=st.integers(0, 1000),
)
def test_random_calls(backend, precision, device, sizes, heads, dtype, mask, layout, value_size, seed):
    q, k, v = random_qkv(device, *sizes, batch=heads[0], heads=heads[1], kv_heads=heads[2], dtype=dtype, seed=seed)
    v *= value_size
    token_axis = layout.index("N") + 1
    inputs = (x.transpose(2, token_axis).contiguous() for x in (q, k, v))
    out, lse = attend_with_lse(*inputs, tensor_layout=layout, backend=backend, precision=precision, **mask)
    assert out.is_contiguous()
    assert_right(out.transpose(2, token_axis), lse, q, k, v, precision, **mask)


@each_dim
@pytest.mark.parametrize("feature", ["outlier channels", "offsets"])
def test_int8_on_activations(backend, device, dim, feature):
    """Without the rotation the first case has over 12% error, and so has the second if K keeps its mean."""
    q, k, v = random_qkv(device, 128, 512, dim)
    if feature == "outlier channels":
        k[..., 5] *= 30
        q[..., 5] /= 30
    else:
        k += 20 * random_qkv(device, 1, 1, dim, seed=1)[0]
    assert relative_l1(attend(q, k, v, backend=backend, precision="int8"), reference(q, k, v)[0]) < 0.06


@pytest.mark.gpu
@pytest.mark.parametrize("last_wave", [1, 2, 3], ids=["full", "half", "a third"])
def test_a_last_wave_that_is_shared_out(backend, precision, device, last_wave):
    """The CUDA kernel divides its last tiles among the multiprocessors that would be idle."""
    blocks = torch.cuda.get_device_properties(device).multi_processor_count
    check(*random_qkv(device, 180, 2700, 128, heads=blocks + blocks // last_wave - 1), backend, precision)
