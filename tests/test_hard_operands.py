"""Hard inputs that are quantized before attention: staged forms at `sage`'s precisions, and e4m3 codes at `fp8`."""

from typing import NamedTuple

import pytest
import torch

from torch_attn_ops import fp8_with_lse, merge, quantize_k, quantize_q, quantize_v, sage_staged

from .cache_oracle import E4M3
from .cases import (
    DIM,
    FP8_VALUES,
    L1_LIMITS,
    assert_right,
    assert_same_bits,
    each_align,
    on_gpu,
    random_qkv,
    reference,
    relative_l1,
)
from .layouts import columns_first, misaligned

pytestmark = [pytest.mark.precisions("int8", "int8_fp8", "fp8"), pytest.mark.uninterpreted]
# For data that e4m3 cannot hold.
forms_only = pytest.mark.precisions("int8", "int8_fp8")


class Operands(NamedTuple):
    given: list  # q, k and v as attention takes them
    inputs: list  # and as the oracle does
    descales: dict
    backend: str
    rounding: str  # the precision whose tolerance holds

    def attend(self, **options):
        op = fp8_with_lse if self.descales else sage_staged
        return op(*self.given, backend=self.backend, **self.descales, **options)

    def truth(self, **options):
        return reference(*self.inputs, **self.descales, **options)

    def check(self, **options):
        out, lse = self.attend(**options)
        assert_right(out, lse, *self.inputs, self.rounding, **self.descales, **options)
        return out, lse


def quantized(q, k, v, backend, precision, **counting):
    if precision != "fp8":
        values = quantize_v(v, backend=backend, **counting) if precision == "int8_fp8" else v
        forms = [quantize_q(q, backend=backend), quantize_k(k, backend=backend, **counting), values]
        return Operands(forms, [q, k, v], {}, backend, precision)
    codes, descales = [], {}
    for name, x in zip("qkv", (q, k, v), strict=True):
        by_kv_head = x.float().unflatten(1, (k.shape[1], -1))
        descale = descales[f"{name}_descale"] = by_kv_head.nan_to_num(0).abs().amax((2, 3, 4)) / 256
        codes.append((by_kv_head / descale.clamp(min=1e-30)[..., None, None, None]).flatten(1, 2).to(E4M3))
    return Operands(codes, codes, descales, backend, "int8_fp8")  # only the weights differ from the oracle's


def with_scores(scores):
    """q and k whose product, at a scale of 1, is `scores` in every row."""
    q, k = (scores.new_zeros(1, 1, length, DIM, dtype=torch.bfloat16) for length in (20, len(scores)))
    q[..., 0], k[..., 0] = 1, scores
    return q, k


def test_equal_keys_and_equal_values(backend, precision, device):
    q, k, v = random_qkv(device, 20, 200, DIM)
    out, _ = quantized(q, k[:, :, :1].repeat(1, 1, 200, 1), v.fill_(0.001), backend, precision).check()
    assert_same_bits(out, v[:, :, :20])


def test_a_zero_channel_stays_zero(backend, precision, device):
    q, k, v = random_qkv(device, 20, 200, DIM)
    v[..., 3] = 0
    assert not quantized(q, k, v, backend, precision).check()[0][..., 3].any()


@pytest.mark.parametrize("size", [0.0, 1e-7])
@pytest.mark.parametrize("which", range(3), ids=["q", "k", "v"])
def test_a_vanishing_input(backend, precision, device, which, size):
    inputs = random_qkv(device, 20, 200, DIM)
    inputs[which] *= size
    quantized(*inputs, backend, precision).check()


@forms_only
def test_sums_beyond_fp16(backend, precision, device):
    q, k, v = random_qkv(device, 20, 700, 72, value_dim=40, dtype=torch.float16)
    out, _ = quantized(q.zero_(), k, v + 2000, backend, precision).check()
    assert (out - 2000).abs().max() <= 1


def test_bf16_channels_beyond_fp16(backend, precision, device):
    q, k, v = random_qkv(device, 40, 300, DIM)
    v[..., ::2] *= 1e5
    operands = quantized(q, k, v, backend, precision)
    out, _ = operands.check()
    assert relative_l1(out[..., 1::2], operands.truth()[0][..., 1::2]) < L1_LIMITS[operands.rounding][0]


@forms_only
def test_an_offset_in_k(backend, precision, device):
    """Only `out` is held to it, since with q's form the error of lse grows with K's mean."""
    q, k, v = random_qkv(device, 70, 300, DIM)
    shifted = k + 50
    want = reference(q, shifted, v)[0]
    with_offset, without = (quantized(q, keys, v, backend, precision).attend()[0] for keys in (shifted, shifted - 50))
    assert relative_l1(with_offset, want) < min(1.2 * relative_l1(without, want), L1_LIMITS[precision][0])


@forms_only
def test_an_offset_in_k_reaches_softcap_and_sinks(backend, precision, device):
    q, k, v = random_qkv(device, 64, 200, DIM, heads=2, kv_heads=1)
    quantized(q, k + 3, v, backend, precision).check(softcap=4.0, sinks=torch.full((2,), 5.0, device=device))


@forms_only
@pytest.mark.parametrize("k_len", [1024, on_gpu(131_072)])
def test_an_offset_in_v(backend, precision, device, k_len):
    q, k, v = random_qkv(device, 64, k_len, DIM, heads=2)
    v += 4
    v[:, 1, 0] = -1  # in this head no channel has a center to take out
    out, want = quantized(q, k, v, backend, precision).attend()[0], reference(q, k, v)[0]
    assert max(relative_l1(out[:, head], want[:, head]) for head in range(2)) < 0.01


@pytest.mark.parametrize("k_len", [2048, on_gpu(16_384)])
def test_peaks_at_both_ends(backend, precision, device, k_len):
    scores = torch.zeros(k_len, device=device)
    scores[[0, -1]] = 8
    q, k = with_scores(scores)
    v = torch.ones_like(k)
    v[:, :, [0, -1], 1] = 0  # this channel shows the share of all the small weights
    operands = quantized(q, k, v, backend, precision)
    out, want = operands.attend(scale=1.0)[0], operands.truth(scale=1.0)[0]
    torch.testing.assert_close(out.double(), want, atol=0, rtol=0.05 if precision in FP8_VALUES else 0.02)


@pytest.mark.parametrize("slope", [0.004, -0.004, 0.06, -0.06])
def test_scores_that_rise_or_fall(backend, precision, device, slope):
    q, k = with_scores(torch.arange(-512, 512, device=device) * slope)
    operands = quantized(q, k, random_qkv(device, 1, 1024, DIM)[2] + 1, backend, precision)
    assert relative_l1(operands.attend(scale=1.0)[0], operands.truth(scale=1.0)[0]) < 0.03


@pytest.mark.parametrize("score", [-120.0, -250_000.0, 250_000.0])
def test_every_score_far_from_zero(backend, precision, device, score):
    q, k, v = random_qkv(device, 20, 192, DIM)
    if precision == "fp8":  # no mean is taken out, and FP8 sums on a GPU are too short to hold more than the offset
        q.zero_()
    q[..., 0], k[..., 0] = 8, score
    operands = quantized(q, k, v, backend, precision)
    (out, lse), (want, want_lse) = operands.attend(scale=0.125), operands.truth(scale=0.125)
    assert relative_l1(out, want) < {"int8": 0.03, "int8_fp8": 0.06, "fp8": 0.01}[precision]
    torch.testing.assert_close(lse.double(), want_lse, atol=0.1, rtol=1e-5 if precision == "fp8" else 0.005)


def test_a_key_mask_of_the_lowest_finite_value(backend, precision, device):
    """The first sequence has nothing else, so it weighs all its keys alike."""
    mask = torch.zeros(2, 1, 1, 300, dtype=torch.bfloat16, device=device)
    mask[0] = mask[1, ..., :140] = torch.finfo(mask.dtype).min
    quantized(*random_qkv(device, 70, 300, DIM, batch=2), backend, precision, attn_mask=mask).check(attn_mask=mask)


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "heads"), [(65_536, 1), (1, 65_537)])
def test_more_sequences_than_a_grid_axis_holds(backend, precision, device, batch, heads):
    quantized(*random_qkv(device, 4, 4, batch=batch, heads=heads), backend, precision).check()


@pytest.mark.usefixtures("poisoned_allocations")
def test_empty_sequences_and_nan_in_unused_tokens(backend, precision, device):
    used = {"seqused_q": [0, 1, 0, 1, 2], "seqused_k": [4, 3, 0, 5, 0]}
    used = {name: torch.tensor(lengths, device=device) for name, lengths in used.items()}
    inputs = random_qkv(device, 3, 7, DIM, batch=5)
    for x, side in zip(inputs, "qkk", strict=True):
        x[:, 0][torch.arange(x.shape[2], device=device) >= used[f"seqused_{side}"][:, None]] = torch.nan
    quantized(*inputs, backend, precision, seqused_k=used["seqused_k"]).check(**used)


@pytest.mark.precisions("fp8")
@pytest.mark.parametrize(("batch", "q_len", "k_len"), [(0, 3, 4), (2, 0, 4), (2, 3, 0)])
def test_codes_with_a_size_of_zero(backend, precision, device, batch, q_len, k_len):
    q, k, v = random_qkv(device, q_len, k_len, DIM, batch=batch)
    descales = {f"{name}_descale": torch.ones(batch, 1, device=device) for name in "qkv"}
    got = fp8_with_lse(q.to(E4M3), k.to(E4M3), v.to(E4M3), backend=backend, **descales)
    assert_same_bits(got, (torch.zeros_like(q), torch.full(q.shape[:3], -torch.inf, device=device)))


def test_every_key_length(backend, precision, device):
    """The scores are all zero, so lse counts the keys."""
    q, k, v = random_qkv(device, 9, 257, DIM)
    for k_len in range(1, 258, 16 if backend == "torch" else 1):  # that one has no tiles
        _, lse = quantized(q.zero_(), k[:, :, :k_len], v[:, :, :k_len], backend, precision).check()
        assert (lse.exp().round() == k_len).all(), k_len


def test_other_strides_lengths_and_alignment_change_no_bit_of_this_call_or_the_next(backend, precision, device):
    def viewed(x, view):
        if isinstance(x, torch.Tensor):
            return view(x)[0] if x.numel() else x
        return [viewed(each, view) for each in x]

    def repeated(x):
        return [x[:1].expand_as(x)]

    operands = quantized(*(x.repeat(2, 1, 1, 1) for x in random_qkv(device, 70, 200, DIM, heads=2)), backend, precision)
    first = operands.check()
    for view in misaligned, columns_first, repeated:
        assert_same_bits(operands._replace(given=viewed(operands.given, view)).attend(), first)
    quantized(*random_qkv(device, 1, 131, DIM, heads=2, seed=1), backend, precision).check()
    assert_same_bits(operands.attend(), first)


@pytest.mark.parametrize(("align", "means"), [("bottom_right", [3.5, 4, 4.5]), ("top_left", [0, 0.5, 1])])
def test_causal_alignment(backend, precision, device, align, means):
    q, k, v = random_qkv(device, 3, 10, DIM)
    v.copy_(torch.arange(10)[:, None])
    out, _ = quantized(q.zero_(), k, v, backend, precision).attend(is_causal=True, align=align)
    want = q.new_tensor(means)[:, None].expand_as(out)
    torch.testing.assert_close(out, want, atol=0, rtol=0.04 if precision in FP8_VALUES else 0)


@each_align
def test_windows_over_fewer_keys_than_queries(backend, precision, device, align):
    """The scores are all zero, so lse counts the keys."""
    q, k, v = random_qkv(device, 300, 100, DIM)
    operands = quantized(q.zero_(), k, v, backend, precision)
    for window in (16, 150), (0, 0), (7, 0):
        _, lse = operands.check(window_size=window, align=align)
        assert_same_bits(lse.exp().round().double(), operands.truth(window_size=window, align=align)[1].exp().round())


def test_halves_with_opposite_offsets_merge(backend, precision, device):
    q, k, v = random_qkv(device, 40, 260, DIM, heads=4, kv_heads=2)
    k = torch.cat([k[:, :, :130] + 5, k[:, :, 130:] - 5], 2)
    whole = quantized(q, k, v, backend, precision)
    if precision == "fp8":
        keys, values = (x.chunk(2, 2) for x in whole.given[1:])
        halves = [whole._replace(given=[whole.given[0], *half]) for half in zip(keys, values, strict=True)]
    else:
        halves = [quantized(q, *half, backend, precision) for half in zip(k.chunk(2, 2), v.chunk(2, 2), strict=True)]
    out, _ = merge(*zip(*(half.attend() for half in halves), strict=True))
    assert relative_l1(out, whole.truth()[0]) < L1_LIMITS[whole.rounding][0]


@pytest.mark.parametrize(("heads", "kv_heads"), [(28, 4), (40, 8), (64, 4), (71, 1)])
def test_head_counts(backend, precision, device, heads, kv_heads):
    """Each head's values have another size, so that another head's scale would show."""
    q, k, v = random_qkv(device, 5, 20, DIM, heads=heads, kv_heads=kv_heads)
    v *= 2 ** torch.arange(kv_heads, device=device)[:, None, None]
    quantized(q, k, v, backend, precision).check()


def test_the_future_does_not_leak(backend, precision, device):
    q, k, v = random_qkv(device, 300, 300, DIM)
    before = quantized(q, k, v, backend, precision).attend(is_causal=True)[0][:, :, :-1]
    v[:, :, -1] *= 1000
    operands = quantized(q, k, v, backend, precision)
    after = operands.attend(is_causal=True)[0][:, :, :-1]
    if precision in FP8_VALUES:  # V's scales span the tokens, so the rounding changes
        assert relative_l1(after, operands.truth(is_causal=True)[0][:, :, :-1]) < L1_LIMITS["int8_fp8"][0]
    else:
        assert_same_bits(after, before)


@pytest.mark.gpu
def test_a_captured_call_follows_new_inputs_and_scales(backend, precision, device):
    inputs = random_qkv(device, 70, 200, DIM, batch=2, heads=2)
    quantized(*inputs, backend, precision).attend()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = quantized(*inputs, backend, precision).attend()
    for old, new in zip(inputs, random_qkv(device, 70, 200, DIM, batch=2, heads=2, seed=1), strict=True):
        old.copy_(new / 2 + 0.25)
    graph.replay()
    assert_same_bits(results, quantized(*inputs, backend, precision).check())


@pytest.mark.gpu
def test_a_side_stream_behind_a_slow_producer(backend, precision, device):
    sources = random_qkv(device, 70, 200, DIM, batch=2, heads=2)
    inputs = [torch.zeros_like(x) for x in sources]
    want = quantized(*sources, backend, precision).check()  # compiling would outlast the producer
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        for target, source in zip(inputs, sources, strict=True):
            target.copy_(source)
        got = quantized(*inputs, backend, precision).attend()
    torch.cuda.synchronize()
    assert_same_bits(got, want)
