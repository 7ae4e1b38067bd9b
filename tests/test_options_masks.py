"""Bool and additive masks, dense and along the keys only, on every back end."""

import itertools

import pytest
import torch

from .cases import (
    DIM,
    assert_right,
    assert_same_bits,
    attend_with_lse,
    check,
    check_keys_seen,
    every_precision,
    on_gpu,
    random_qkv,
    surrounded,
    two_precisions,
    uniform,
)

pytestmark = [every_precision, pytest.mark.thinned]

LOWEST = torch.finfo(torch.bfloat16).min
HIDDEN = {"bool": False, "-inf": -torch.inf, "-10000": -10_000.0, "lowest": LOWEST}
each_kind = pytest.mark.parametrize("kind", ["bool", "bias"])


def hiding(shown, hidden):
    if hidden is False:
        return shown
    return torch.zeros_like(shown, dtype=torch.bfloat16).masked_fill(~shown, hidden)


def random_mask(device, kind, *shape, dtype=torch.bfloat16):
    """A third is hidden. A bias has values from -2 to 2 elsewhere."""
    shown = uniform(device, *shape) > 1 / 3
    return shown if kind == "bool" else (4 * uniform(device, *shape, seed=1) - 2).where(shown, -torch.inf).to(dtype)


@each_kind
@pytest.mark.parametrize(
    ("batch", "heads", "q_len", "k_len", "is_causal"),
    [
        pytest.param(1, 2, 203, 333, False, id="203x333"),
        on_gpu(2, 4, 1, 777, False, id="1x777"),
        on_gpu(2, 4, 707, 259, True, id="707x259_causal"),
        on_gpu(2, 4, 512, 1024, False, id="512x1024"),
        on_gpu(3, 24, 901, 733, False, id="many_tiles"),
    ],
)
def test_dense_mask(backend, precision, device, kind, batch, heads, q_len, k_len, is_causal):
    inputs = random_qkv(device, q_len, k_len, DIM, batch=batch, heads=heads, kv_heads=heads // 2)
    mask = random_mask(device, kind, batch, heads, q_len, k_len)
    check(*inputs, backend, precision, attn_mask=mask, is_causal=is_causal)


def broadcast_shapes():
    """Letters for the dimensions that a mask has in full. Without a GPU, a sample."""
    names = ["".join(sizes) for sizes in itertools.product("B1", "H1", "Q1", "K1")] + ["HQK", "QK", "K", ""]
    sample = ("B1QK", "1H1K", "BHQ1", "B111", "K", "")
    return [(pytest.param if name in sample else on_gpu)(name, id=name or "scalar") for name in names]


@two_precisions
@each_kind
@pytest.mark.parametrize("shape", broadcast_shapes())
def test_broadcast_shapes(backend, precision, device, kind, shape):
    sizes = {"B": 2, "H": 4, "Q": 203 if device.type == "cuda" else 21, "K": 141, "1": 1}
    inputs = [x.transpose(1, 2) for x in random_qkv(device, sizes["Q"], 141, DIM, batch=2, heads=4, kv_heads=2)]
    mask = random_mask(device, kind, *(sizes[letter] for letter in shape))
    check(*inputs, backend, precision, attn_mask=mask, tensor_layout="NHD")


def offset(mask, elements):
    return mask.new_empty(mask.numel() + elements)[elements:].view(mask.shape).copy_(mask)


MASK_VIEWS = {
    "transposed": lambda mask: mask.mT.contiguous().mT,
    "heads_last": lambda mask: mask.contiguous(memory_format=torch.channels_last),
    "every_third": lambda mask: mask.repeat_interleave(3, -1)[..., ::3],
    "off_by_1": lambda mask: offset(mask, 1),
    "off_by_2": lambda mask: offset(mask, 2),
    "surrounded": lambda mask: surrounded(mask, torch.nan)[1],
}


@two_precisions
@each_kind
@pytest.mark.parametrize("k_len", [141, on_gpu(256)])
@pytest.mark.parametrize("rows", [1, 70], ids=["key_mask", "dense_mask"])
def test_views_of_a_mask_give_the_same_bits(backend, precision, device, kind, rows, k_len):
    inputs, mask = random_qkv(device, 70, k_len, DIM, heads=2), random_mask(device, kind, 1, 2, rows, k_len)
    want = check(*inputs, backend, precision, attn_mask=mask)
    for name, view in (MASK_VIEWS | {"expanded": lambda mask: mask.expand(1, 2, 70, k_len)}).items():
        got = attend_with_lse(*inputs, attn_mask=view(mask), backend=backend, precision=precision)
        assert all(map(torch.equal, got, want)), name


@pytest.mark.precisions("exact")
@pytest.mark.parametrize("rows", [1, 70], ids=["key_mask", "dense_mask"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=["fp16", "fp32", "fp64"])
def test_a_mask_in_another_dtype_keeps_its_accuracy(backend, precision, device, dtype, rows):
    mask = random_mask(device, "bias", rows, 141, dtype=dtype) + 20  # rounded to bf16, this would move lse too far
    check(*random_qkv(device, 70, 141, DIM), backend, precision, attn_mask=mask)


def block_mask(device, heads, q_len, k_len, block):
    """A quarter of the blocks are shown. The second row of blocks has none, and a lone entry lies in a hidden block."""
    blocks = uniform(device, heads, -(-q_len // block), -(-k_len // block)) < 0.25
    blocks[:, 0, 0], blocks[:, 1], blocks[:, -1, 0], blocks[:, -1, -1] = True, False, False, True
    shown = blocks.repeat_interleave(block, 1).repeat_interleave(block, 2)[:, :q_len, :k_len].contiguous()
    shown[:, -1, 5], shown[:, 3, 7] = True, False
    return shown


@pytest.mark.parametrize("hidden", ["bool", "-inf"])
@pytest.mark.parametrize(
    ("heads", "mask_heads", "q_len", "k_len", "block", "is_causal"),
    [
        pytest.param(1, 1, 300, 400, 128, False, id="300x400"),
        on_gpu(4, 4, 1100, 1300, 100, True, id="blocks_of_100_causal"),
        on_gpu(40, 1, 2048, 2048, 512, False, id="many_tiles_shared"),
        on_gpu(24, 24, 2001, 1801, 256, False, id="many_tiles_by_head"),
        on_gpu(1, 1, 1100, 20_001, 512, False, id="long_rows"),
    ],
)
def test_block_sparse_mask(backend, precision, device, hidden, heads, mask_heads, q_len, k_len, block, is_causal):
    inputs = random_qkv(device, q_len, k_len, DIM, heads=heads)
    mask = hiding(block_mask(device, mask_heads, q_len, k_len, block), HIDDEN[hidden])
    check(*inputs, backend, precision, attn_mask=mask, is_causal=is_causal)
    check_keys_seen(*inputs, backend, precision, attn_mask=mask, is_causal=is_causal)


@pytest.mark.precisions("exact")
@pytest.mark.parametrize(("rows", "k_len"), [(1, 8501), (3, 1101)], ids=["key_mask", "dense_mask"])
def test_a_mask_with_more_tiles_than_are_classed_at_once(backend, precision, device, rows, k_len):
    """Few keys are shown, so that most tiles are skipped and each of the others counts."""
    shown = (torch.arange(k_len, device=device) % (k_len // 7) == 5).repeat(rows, 1)
    check_keys_seen(*random_qkv(device, 3, k_len, DIM), backend, precision, attn_mask=shown)


def holes(device, pattern, batch, k_len):
    """(batch, 1, 1, k_len). Long holes cover whole tiles: the first ones in one sequence, the last in the next."""
    if pattern == "scattered":
        return uniform(device, batch, 1, 1, k_len) > 0.2
    place = (torch.arange(k_len, device=device) / k_len + 0.6 * torch.arange(batch, device=device)[:, None]) % 1
    return ((place > 0.62) | ((place > 0.4) & (place < 0.45)))[:, None, None]


@pytest.mark.parametrize("hidden", HIDDEN)
@pytest.mark.parametrize("pattern", ["long", "scattered"])
@pytest.mark.parametrize(
    ("batch", "heads", "q_len", "k_len"),
    [pytest.param(2, 1, 20, 461, id="20x461"), on_gpu(4, 24, 901, 1733, id="many_tiles")],
)
def test_keys_that_a_key_mask_hides_count_for_nothing(
    backend, precision, device, hidden, pattern, batch, heads, q_len, k_len
):
    q, k, v = random_qkv(device, q_len, k_len, DIM, batch=batch, heads=heads, kv_heads=-(-heads // 4))
    shown = holes(device, pattern, batch, k_len)
    mask = hiding(shown, HIDDEN[hidden])
    check(q, k.where(shown.mT, k * 100 + 50), v.where(shown.mT, v * 1e6), backend, precision, attn_mask=mask)
    if hidden == "bool":
        check_keys_seen(q, k, v, backend, precision, attn_mask=mask, is_causal=True)


def test_a_key_mask_of_exactly_the_threshold_hides(backend, precision, device):
    q, k, v = random_qkv(device, 16, 200, DIM)
    mask = torch.zeros(200, device=device)
    mask[50:90], k[:, :, 50:90], v[:, :, 50:90] = -10_000, k[:, :, 50:90] * 100 + 50, 1e6
    check(q, k, v, backend, precision, attn_mask=mask.expand(16, 200))


@each_kind
def test_a_key_mask_for_each_head_of_a_group(backend, precision, device, kind):
    mask = random_mask(device, kind, 2, 4, 1, 300)
    mask[0, 1, :, :256] = mask[1, 2] = False if kind == "bool" else -torch.inf
    check(*random_qkv(device, 20, 300, DIM, batch=2, heads=4, kv_heads=2), backend, precision, attn_mask=mask)


@pytest.mark.parametrize("hidden", HIDDEN)
@pytest.mark.parametrize("rows", [1, 70], ids=["key_mask", "dense_mask"])
def test_a_row_that_is_wholly_hidden(backend, precision, device, hidden, rows):
    """It is empty under False and -inf. A finite value only shifts its scores, or swallows them."""
    shown = torch.ones(2, 1, rows, 300, dtype=torch.bool, device=device)
    shown[0, :, ::3], shown[1, ..., :140] = False, False
    check(*random_qkv(device, 70, 300, DIM, batch=2), backend, precision, attn_mask=hiding(shown, HIDDEN[hidden]))


@pytest.mark.precisions("exact")
@pytest.mark.parametrize("rows", [1, 300], ids=["key_mask", "dense_mask"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=["fp16", "bf16", "fp32"])
def test_causal_rows_that_see_only_padding_of_the_lowest_value(backend, precision, device, dtype, rows):
    mask = torch.zeros(rows, 300, dtype=dtype, device=device)
    mask[:, :200] = torch.finfo(dtype).min
    check(*random_qkv(device, 300, 300, DIM), backend, precision, attn_mask=mask, is_causal=True)


@pytest.mark.precisions("int8_fp8")
def test_rows_with_small_scores_that_see_only_padding(backend, precision, device):
    q, k, v = random_qkv(device, 256, 256, DIM)
    mask = hiding((torch.arange(256, device=device) >= 100).expand(256, 256).contiguous(), -10_000.0)
    check(q / 8, k / 8, v + 4, backend, precision, attn_mask=mask, is_causal=True)


@pytest.mark.precisions("exact")
@pytest.mark.parametrize("rows", [1, 40], ids=["key_mask", "dense_mask"])
def test_a_score_can_make_up_for_a_finite_hole(backend, precision, device, rows):
    q, k, v = random_qkv(device, 40, 400, DIM)
    q[..., 0], k[..., 0], k[:, :, [5, 200], 0] = 64, 0, torch.tensor([4096, 2048], dtype=k.dtype, device=device)
    shown = torch.ones(rows, 400, dtype=torch.bool, device=device)
    shown[:, :128] = shown[:, 200] = False
    out = check(q, k, v, backend, precision, attn_mask=hiding(shown, -10_000.0))[0]
    assert_same_bits(out, v[:, :, 5:6].expand_as(out))


@two_precisions
@pytest.mark.parametrize("length", [400, on_gpu(1500)])
@pytest.mark.parametrize("window", [None, (150, 300)], ids=["whole", "window"])
def test_a_causal_mask_of_the_lowest_value_with_left_padding(backend, precision, device, length, window):
    """The rows of the padding have nothing but that value, so they weigh the keys after their own too."""
    shown = torch.ones(2, 1, length, length, dtype=torch.bool, device=device).tril()
    shown[1, ..., :150] = False
    mask = hiding(shown, LOWEST)
    check(*random_qkv(device, length, length, DIM, batch=2), backend, precision, attn_mask=mask, window_size=window)


@pytest.mark.gpu
@pytest.mark.precisions("exact")
@each_kind
def test_a_sliding_view_as_a_mask_takes_little_memory(backend, precision, device, kind):
    length = 32768
    q, k, v = random_qkv(device, length, length, DIM)
    mask = random_mask(device, kind, 2 * length - 1).unfold(0, length, 1)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    out, lse = attend_with_lse(q, k, v, attn_mask=mask, backend=backend, precision=precision)
    if backend != "torch":  # whose tiles have a fixed size, and a large one
        assert torch.cuda.max_memory_allocated() - before < 2 * q.nbytes
    rows = slice(None, None, 257)
    assert_right(out[:, :, rows], lse[:, :, rows], q[:, :, rows], k, v, precision, attn_mask=mask[rows])


@two_precisions
@pytest.mark.parametrize("rows", [1, 40], ids=["key_mask", "dense_mask"])
@pytest.mark.parametrize("scale", [0.0, -0.1])
def test_a_bias_is_not_scaled(backend, precision, device, scale, rows):
    mask = random_mask(device, "bias", rows, 200)
    check(*random_qkv(device, 40, 200, DIM), backend, precision, attn_mask=mask, scale=scale)


@pytest.mark.parametrize("rows", [1, 40], ids=["key_mask", "dense_mask"])
def test_a_large_positive_bias(backend, precision, device, rows):
    mask = torch.zeros(3, rows, 300, dtype=torch.bfloat16, device=device)
    mask[0, :, 3], mask[1, :, 150], mask[2, :, 299] = 100, 1e30, -LOWEST
    check(*random_qkv(device, 40, 300, DIM, heads=3), backend, precision, attn_mask=mask)


@pytest.mark.gpu
def test_mask_offsets_past_32_bits(backend, device):
    buffer = torch.empty(260 * 2**24, dtype=torch.bool, device=device)
    for axis in range(4):
        shape, strides = [1, 1, 8, 8], [64, 64, 8, 1]
        shape[axis], strides[axis] = 260, 2**24
        inputs = random_qkv(device, *shape[2:], DIM, batch=shape[0], heads=shape[1])
        mask, how = random_mask(device, "bool", *shape), {"backend": backend, "precision": "exact"}
        got = attend_with_lse(*inputs, attn_mask=buffer.as_strided(shape, strides).copy_(mask), **how)
        assert_right(*got, *inputs, "exact", attn_mask=mask)
        assert_same_bits(got, attend_with_lse(*inputs, attn_mask=mask, **how))
