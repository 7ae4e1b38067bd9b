"""Each feature of `kvcache`, alone and with others, on every back end."""

import copy
import random

import pytest
import torch

import torch_attn_ops

from .cache_cases import (
    CACHED,
    EVERY_FEATURE,
    FEATURES,
    LONG,
    SHORT,
    assert_attended,
    assert_unchanged,
    case,
    check,
    interpreting_short,
    rotary_tables,
    short_and_long,
)
from .cache_oracle import E4M3, bits, token_major
from .cases import assert_same_bits, skip_unless_served, uninterpreted

TABLE_DTYPES = torch.float32, torch.float16, torch.float64, E4M3, torch.float8_e5m2  # the other tests have bf16


@interpreting_short
@pytest.mark.parametrize("feature", FEATURES)
def test_a_feature_alone(backend, device, feature, queries):
    check(case(device, CACHED, queries, queries, **FEATURES[feature]), backend)


@short_and_long
@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
def test_every_feature_at_once(backend, device, queries, packed):
    counts = [queries, 1, 2] if packed else queries
    check(case(device, CACHED, counts, counts, **EVERY_FEATURE), backend)


@pytest.mark.parametrize("seed", [0, 1, *map(uninterpreted, range(2, 8))])
def test_random_combinations(backend, device, seed):
    """A seed picks the features, which cost a compilation, and then several batches, which do not."""
    draw = random.Random(seed)
    features = {key: value for each in FEATURES.values() if draw.random() < 0.4 for key, value in each.items()}
    packed_q, packed_new, appends = draw.random() < 0.5, draw.random() < 0.5, draw.random() < 0.8
    most = LONG if seed % 4 > 1 else 4
    for turn in range(6 if device.type == "cuda" else 1):
        batch = draw.randint(1, 9 if device.type == "cuda" else 3)

        def counts(top, batch=batch):
            return [draw.choice([0, 1, top, draw.randint(0, top), draw.randint(0, top)]) for _ in range(batch)]

        cached = counts(1500 if device.type == "cuda" else 200)
        lengths = {"leftpad": [draw.randint(0, n + 2) for n in cached], "rotary_seqlens": counts(99)}
        lengths |= {"window_size": (draw.choice([-1, 0, 31, 200]), draw.choice([0, 5])), "num_splits": 2 + turn}
        changed = {name: lengths.get(name, value) for name, value in features.items()}
        queries = [most, *counts(most)[1:]] if packed_q else most
        new = (counts(most) if packed_new else draw.randint(1, most)) if appends else None
        check(case(device, cached, queries, new, seed=turn, **changed), backend)


@interpreting_short
@pytest.mark.parametrize("layout", ["HND", "NHD"])
@pytest.mark.parametrize("packed", ["q", "new", "both"])
def test_queries_and_new_keys_are_packed_independently(backend, device, packed, layout, queries):
    q_lens, new_lens = 2 if packed == "new" else [queries, 0, 2], 5 if packed == "q" else [0, queries + 1, 1]
    check(case(device, CACHED, q_lens, new_lens, is_causal=True, tensor_layout=layout), backend)


@interpreting_short
@pytest.mark.parametrize("new", [None, 1, 7])
@pytest.mark.parametrize(
    "rule", [{}, {"is_causal": True}, {"window_size": (-1, 2)}, {"window_size": (-1, -1)}], ids=str
)
def test_queries_turn_at_consecutive_positions_only_if_causal_or_windowed(backend, device, rule, new, queries):
    check(case(device, [9, 0], queries, new, rotary_dim=64, **rule), backend)


@pytest.mark.parametrize("dtype", TABLE_DTYPES, ids=str)
def test_rotary_tables_of_any_float_dtype(backend, device, dtype):
    arguments = case(device, [40, 7], SHORT, SHORT, rotary_dim=64, is_causal=True)
    arguments["rotary_cos"], arguments["rotary_sin"] = rotary_tables(device, 43, 64, dtype)
    check(arguments, backend)


@pytest.mark.parametrize(("rotary_dim", "interleaved"), [(2, True), (10, False), (48, False)])
def test_rotaries_that_are_no_power_of_two(backend, device, rotary_dim, interleaved):
    if backend == "cuda" and rotary_dim % 16:
        pytest.skip("the cuda back end turns multiples of 16 channels")
    check(case(device, [40, 7], SHORT, SHORT, rotary_dim=rotary_dim, rotary_interleaved=interleaved), backend)


def test_rotary_options_are_unused_without_tables(backend, device):
    check(case(device, [40, 7], SHORT, SHORT, rotary_seqlens=[-5, 2**30], rotary_interleaved=False), backend)


@interpreting_short
@pytest.mark.parametrize("window", [(0, 0), (7, 0), (16, 150), (-1, 3), (64, -1), (2**30, 2**30)], ids=str)
def test_windows(backend, device, window, queries):
    check(case(device, [200, 0, 1], queries, 2, page_size=16, window_size=window), backend)


@interpreting_short
def test_left_padding_up_to_and_past_the_end(backend, device, queries):
    """The new keys are stored even where the padding hides them."""
    check(case(device, [70] * 5, queries, 4, page_size=16, leftpad=[64, 70, 72, 74, 90], is_causal=True), backend)


def test_sequences_may_share_a_row_or_pages(backend, device):
    for sharing in {"batch_idx": True}, {"page_size": 16}:
        arguments = case(device, CACHED, SHORT, **sharing)
        shared = arguments["cache_batch_idx" if "batch_idx" in sharing else "page_table"]
        shared[2] = shared[0]
        check(arguments, backend)


@interpreting_short
@pytest.mark.parametrize(
    ("dtype", "new_dtype", "descales"),
    [(torch.float16, torch.bfloat16, "k"), (torch.bfloat16, E4M3, "v"), (E4M3, torch.float16, ""), (E4M3, E4M3, "qkv")],
    ids=str,
)
def test_fp8_caches_take_each_dtype_and_any_of_the_descales(backend, device, dtype, new_dtype, descales, queries):
    dtypes = {"dtype": dtype, "new_dtype": new_dtype, "cache_dtype": E4M3}
    check(case(device, [70, 3], queries, queries, descales=descales, rotary_dim=32, **dtypes), backend)


@interpreting_short
def test_qv_takes_the_descales_of_q_and_v_and_does_not_turn(backend, device, queries):
    check(case(device, CACHED, queries, queries, **EVERY_FEATURE, **FEATURES["qv"]), backend)


def test_new_tokens_saturate_in_an_fp8_cache_and_nan_stays(backend, device):
    arguments = case(device, [5, 9], 1, 3, leftpad=[8, 12], **FEATURES["fp8"])  # stored, and not attended to
    edges = torch.tensor([447, 449, 465, 1e4, 3e38, torch.inf, torch.nan, 2**-9, 2**-10, 3 * 2**-11, 1e-30, 0])
    for name in "kv":
        arguments[name][:, :, 1, :24] = torch.cat([edges, -edges])
    check(arguments, backend)


@pytest.mark.parametrize("dtype", [torch.bfloat16, E4M3], ids=str)
def test_every_bit_pattern_is_stored_as_it_is(backend, device, dtype):
    tokens = 2 ** (8 * dtype.itemsize) // 128
    arguments = case(device, [2], 1, tokens, leftpad=[2 + tokens], dtype=dtype)
    for name in "kv":
        bits(arguments[name]).view(-1).copy_(torch.arange(128 * tokens))
    check(arguments, backend)


def test_every_finite_fp8_number_is_read_exactly(backend, device):
    arguments = case(device, [1, 1], **FEATURES["fp8"])
    patterns = torch.arange(256, device=device).view(2, 2, 64)
    bits(arguments["v_cache"])[:, :, 0] = patterns.where(patterns % 128 != 127, 0)
    arguments["v_descale"].fill_(1)
    out, _ = check(arguments, backend)
    assert_same_bits(out[:, ::2, 0], arguments["v_cache"][:, :, 0].bfloat16())


@interpreting_short
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
def test_other_dtypes(backend, device, dtype, queries):
    skip_unless_served(backend, dtype)
    check(case(device, CACHED, queries, queries, dtype=dtype, page_size=16, rotary_dim=64, is_causal=True), backend)


def test_kvcache_is_kvcache_with_lse_without_it(backend, backends_run, device):
    arguments = case(device, CACHED, SHORT, SHORT, **EVERY_FEATURE)
    twin = copy.deepcopy(arguments)
    assert_same_bits(torch_attn_ops.kvcache(**twin, backend=backend), check(arguments, backend)[0])
    assert_unchanged(twin, arguments)
    assert backends_run == [backend] * 2


@pytest.mark.parametrize(
    "feature", ["paged", "fp8", *(uninterpreted(f) for f in FEATURES if f not in ("paged", "fp8"))]
)
def test_decoding_token_by_token_equals_one_causal_prefill(backend, device, feature):
    tokens = LONG if device.type == "cuda" else 4
    prefill = case(device, CACHED, tokens, tokens, **FEATURES[feature] | {"is_causal": True})
    decode, layout = copy.deepcopy(prefill), prefill.get("tensor_layout", "HND")
    check(prefill, backend)
    outs, lses = [], []
    for token in range(tokens):
        step = {name: x + token for name, x in decode.items() if name in ("cache_seqlens", "rotary_seqlens")}
        for name in decode.keys() & {"q", "qv", "k", "v"}:
            step[name] = token_major(token_major(decode[name], layout)[:, token : token + 1], layout)
        out, lse = torch_attn_ops.kvcache_with_lse(**decode | step, backend=backend)
        outs.append(out)
        lses.append(lse)
    assert_unchanged(decode, prefill)
    assert_attended(torch.cat(outs, 2 if layout == "HND" else 1), torch.cat(lses, 2), prefill)
