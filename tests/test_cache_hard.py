"""Values, strides and sizes on which cache kernels are known to go wrong."""

import copy

import pytest
import torch

from torch_attn_ops import kvcache_with_lse

from .cache_cases import (
    CACHED,
    EVERY_FEATURE,
    FEATURES,
    FP8,
    LONG,
    SHORT,
    assert_same_results,
    case,
    check,
    interpreting_short,
    short_and_long,
)
from .cache_oracle import CacheOracle, bits
from .cases import assert_same_bits, surrounded, uninterpreted
from .ops_helpers import bounds

PAGED = {"page_size": 16, "is_causal": True}
PER_SEQUENCE = "cache_seqlens", "page_table", "cache_batch_idx", "cache_leftpad", "rotary_seqlens"
each_split = pytest.mark.parametrize("num_splits", [uninterpreted(1), 5])


def long_cache(device):
    return [4000, 70] if device.type == "cuda" else [330]


def scored(device, scores, queries, offset=0, **how):
    """A case in which key j of n scores exactly `500 * offset + scores(j, n)`, for integers up to 256."""

    def keys(normal):
        made = torch.zeros_like(normal)
        made[..., 0], made[..., 1] = offset, scores(torch.arange(len(made)), len(made))[:, None]
        return made

    arguments = case(device, long_cache(device), queries, queries, keys=keys, scale=1.0, **PAGED, **how)
    arguments["q"].zero_()[..., :2] = torch.tensor([500, 1])
    return arguments


@interpreting_short
@each_split
@pytest.mark.parametrize("offset", [-500, uninterpreted(500)])
def test_extreme_scores(backend, device, offset, num_splits, queries):
    """Near 250,000, fp32 steps by 1/64: too coarse for a split's lse to weigh it, or for a score in base 2."""
    check(scored(device, lambda j, n: j * 4 // n - j % 3, queries, offset, num_splits=num_splits), backend)


@interpreting_short
@each_split
@pytest.mark.parametrize("slope", [200, -200], ids=["rising", "falling"])
def test_scores_that_leave_whole_splits_no_weight(backend, device, slope, num_splits, queries):
    check(scored(device, lambda j, n: j * slope // n, queries, num_splits=num_splits), backend)


@interpreting_short
@each_split
@pytest.mark.parametrize("sink", [-torch.inf, 8, 300])
def test_a_sink_counts_once_beside_peaks_at_both_ends(backend, device, sink, num_splits, queries):
    arguments = scored(device, lambda j, n: 8 * (j % (n - 1) == 0), queries, sinks=True, num_splits=num_splits)
    arguments["sinks"][1] = sink
    if sink == 300:  # the head's output underflows
        out, lse = kvcache_with_lse(**arguments, backend=backend)
        assert not out[:, 1].any()
        torch.testing.assert_close(lse.double(), CacheOracle(**arguments).attention()[1], atol=1e-3, rtol=0)
    else:
        check(arguments, backend)


RANGES = {
    "fp16 values of 2000": {"dtype": torch.float16, "values": lambda x: x + 2000, "rotary_dim": 64},
    "fp16 values of 60000": {"dtype": torch.float16, "values": lambda x: x * 100 + 60000, "rotary_dim": 64},
    "bf16 values of 1e5": {"values": lambda x: x * 1e5},
    "equal keys": {"keys": torch.ones_like, "values": lambda x: x * 0 + 0.001},
    "tiny": {"keys": lambda x: x * 1e-7, "values": lambda x: x * 1e-7},
    "zero values": {"values": torch.zeros_like},
    "offset keys": {"keys": lambda x: x + 50},
}


@pytest.mark.uninterpreted
@short_and_long
@pytest.mark.parametrize("data", RANGES)
def test_range(backend, device, data, queries):
    arguments = case(device, long_cache(device), queries, queries, num_splits=5, **PAGED, **RANGES[data])
    if "values" in data:  # equal weights make the largest sums
        arguments["q"].zero_()
    check(arguments, backend)


@interpreting_short
@pytest.mark.parametrize("size", [2.0**30, 2.0**-30])
def test_bf16_queries_beyond_the_range_of_fp16_on_an_fp8_cache(backend, device, size, queries):
    arguments = case(device, CACHED, queries, queries, **FP8)
    arguments["q"] *= size
    arguments["q_descale"] /= size
    check(arguments, backend)


@interpreting_short
def test_an_fp8_cache_that_uses_its_whole_range(backend, device, queries):
    """Before their descales, the sums are beyond fp16."""
    how = {"keys": lambda x: x * 80, "values": lambda x: x * 8 + 400, "dtype": torch.float16}
    arguments = case(device, long_cache(device), queries, num_splits=3, **how, **FP8)
    arguments["q"] *= 1000
    arguments["k_descale"] /= 80_000
    arguments["v_descale"] /= 400
    check(arguments, backend)


@interpreting_short
def test_later_tokens_do_not_leak(backend, device, queries):
    arguments = case(device, CACHED, queries, queries, **PAGED)
    out, _ = check(copy.deepcopy(arguments), backend)
    arguments["v"][:, :, -1] *= 1000
    assert_same_bits(kvcache_with_lse(**arguments, backend=backend)[0][:, :, :-1], out[:, :, :-1])


@pytest.mark.usefixtures("poisoned_allocations")
@interpreting_short
@pytest.mark.parametrize("num_splits", [uninterpreted(0), 4])
@pytest.mark.parametrize("feature", ["paged", "sinks"])
def test_fillers_of_no_length_in_poisoned_memory(backend, device, feature, num_splits, queries):
    how = {"num_splits": num_splits, **FEATURES[feature]}
    check(case(device, [0, *long_cache(device), 0, 1, 0], queries, **how), backend)
    check(case(device, [0, 0], queries, **how), backend)
    check(case(device, [4, 3, 0, 5], [0, queries, 1, 0], [0, 1, 0, 2], **how), backend)


@pytest.mark.usefixtures("poisoned_allocations")
@pytest.mark.parametrize(("queries", "new"), [(0, 2), (2, 0), ([0, 0, 0], [1, 0, 2]), ([1, 0, 2], [0, 0, 0])], ids=str)
def test_no_queries_or_no_new_keys(backend, device, queries, new):
    check(case(device, CACHED, queries, new, **PAGED), backend)


def test_no_sequences(backend, device):
    arguments = case(device, CACHED, 1, 1, **PAGED)
    out, lse = check(arguments | {name: arguments[name][:0] for name in (*"qkv", *PER_SEQUENCE[:2])}, backend)
    assert (out.shape, lse.shape) == ((0, 4, 1, 64), (0, 4, 1))


def fused(arguments):
    """q, k and v from one projection, and the caches as the halves of each slot of one buffer."""
    qkv = torch.cat([arguments[name] for name in "qkv"], 1).transpose(1, 2).contiguous().transpose(1, 2)
    pool = torch.stack([arguments["k_cache"], arguments["v_cache"]], 3)
    return dict(zip((*"qkv", "k_cache", "v_cache"), (*qkv.split([4, 2, 2], 1), *pool.unbind(3)), strict=True))


def restrided(arguments, names, view):
    return {name: view(arguments[name]).copy_(arguments[name]) for name in names}


def shifted(x):
    return x.new_zeros(x.numel() + 1)[1:].view(x.shape)


def spaced(x):
    return x.new_zeros((*x.shape, 2))[..., 0]


TENSORS = *"qkv", "k_cache", "v_cache"
SMALL_TENSORS = *PER_SEQUENCE[:2], "rotary_cos", "rotary_sin"
VIEWS = {
    "fused": fused,
    "padded": lambda given: {name: surrounded(given[name], torch.nan)[1] for name in TENSORS},
    "heads first": lambda given: restrided(given, TENSORS[3:4], lambda x: torch.stack(x.unbind(1)).transpose(0, 1)),
    "unaligned": lambda given: restrided(given, TENSORS + SMALL_TENSORS, shifted),
    "spaced": lambda given: restrided(given, TENSORS + SMALL_TENSORS, spaced),
    "int64": lambda given: {name: given[name].long() for name in SMALL_TENSORS[:2]},
}


@interpreting_short
@pytest.mark.parametrize("view", VIEWS)
def test_views(backend, device, view, queries):
    """The second call of its variant, with other strides and alignment than the first."""
    arguments = case(device, [70, 3], queries, queries, rotary_dim=64, **PAGED)
    views = copy.deepcopy(arguments)
    assert_same_results(check(views | VIEWS[view](views), backend), kvcache_with_lse(**arguments, backend=backend))


@interpreting_short
def test_strides_of_zero(backend, device, queries):
    arguments = case(device, [70, 70], queries, **EVERY_FEATURE | {"leftpad": [5, 5], "rotary_seqlens": [3, 3]})
    for name in ("q", "cache_seqlens", "cache_batch_idx", "q_descale", "k_descale", "v_descale", "alibi_slopes"):
        arguments[name] = arguments[name][:1].expand_as(arguments[name])
    for name in "k_cache", "v_cache":
        arguments[name] = arguments[name][:, :, :1].expand_as(arguments[name])
    check(arguments, backend)


@pytest.mark.gpu
def test_offsets_past_32_bits(backend, device):
    """Both caches lie in one 4.3 GB buffer. The cases share a test so that few such buffers exist at once."""
    buffer = torch.empty(2**32 + 2**26, dtype=torch.uint8, device=device)
    for features in PAGED, EVERY_FEATURE, {}:
        for queries in SHORT, LONG:
            compact = case(device, CACHED, queries, queries, **features)
            memory, shape = buffer.view(compact["k_cache"].dtype), compact["k_cache"].shape
            strides = (len(memory) - 2**20) // (shape[0] - 1) // 256 * 256, *compact["k_cache"].stride()[1:]
            spread = {
                name: memory.as_strided(shape, strides, place * 2**19).copy_(compact[name])
                for place, name in enumerate(("k_cache", "v_cache"))
            }
            assert_same_results(kvcache_with_lse(**compact | spread, backend=backend), check(compact, backend))
            assert all(torch.equal(bits(cache), bits(compact[name])) for name, cache in spread.items())


@pytest.mark.gpu
def test_page_ids_past_31_bits_of_elements(backend, device):
    """The last pages of a compact cache, which serves as both K and V."""
    cache = torch.empty(2**20 + 256, 2, 16, 64, dtype=torch.bfloat16, device=device)
    for queries in SHORT, LONG:
        small = case(device, CACHED, queries, **PAGED)
        small["v_cache"] = small["k_cache"]
        first, table = len(cache) - len(small["k_cache"]), small["page_table"]
        cache[first:] = small["k_cache"]
        large = {"k_cache": cache, "v_cache": cache, "page_table": table.clamp(-first - 1, first) + first}
        assert_same_results(kvcache_with_lse(**small | large, backend=backend), check(small, backend))


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "packed"), [(65536, False), (80000, True)])
def test_more_sequences_than_a_grid_axis_holds(backend, device, batch, packed):
    """Copies of eight sequences, which the oracle can afford."""
    counts = [1] * 8 if packed else 1
    few = case(device, [3, 0, 1, 2, 3, 1, 0, 2], counts, counts, capacity=4, is_causal=True)
    many = {name: torch.cat([few[name][:8]] * (batch // 8)) for name in (*TENSORS, "cache_seqlens")}
    if packed:
        many |= dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k_new"), bounds([1] * batch, device))
    out, lse = kvcache_with_lse(**few | many, backend=backend)
    want, want_lse = check(few, backend)
    torch.testing.assert_close(out, torch.cat([want[:8]] * (batch // 8)), atol=1e-3, rtol=2**-7)
    want_lse = want_lse[:, :8].repeat(1, batch // 8) if packed else want_lse.repeat(batch // 8, 1, 1)
    torch.testing.assert_close(lse, want_lse, atol=1e-5, rtol=1e-5)
    for name in "k_cache", "v_cache":
        assert (bits(many[name]).unflatten(0, (-1, 8)) == bits(few[name])).all()


@pytest.mark.parametrize("queries", [1, uninterpreted(17), uninterpreted(LONG)])
@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
def test_unsplit_a_sequence_has_the_same_bits_alone_and_among_others(backend, device, packed, queries):
    others = 31 if device.type == "cuda" else 2
    cached = [(97 * n * n) % (3000 if device.type == "cuda" else 400) for n in range(others)]
    counts = [(300 if device.type == "cuda" else 20, 1, 0, 7)[n % 4] for n in range(others)]
    cached.insert(1, 1500 if device.type == "cuda" else 150)
    counts.insert(1, queries)
    batch = case(device, cached, *[counts if packed else queries] * 2, num_splits=1, **PAGED)
    rows = slice(counts[0], counts[0] + queries) if packed else slice(1, 2)
    alone = copy.deepcopy(batch)
    alone |= {name: alone[name][rows] for name in "qkv"} | {name: alone[name][1:2] for name in PER_SEQUENCE[:2]}
    if packed:
        alone |= dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k_new"), bounds([queries], device))
    out, lse = kvcache_with_lse(**batch, backend=backend)
    assert_same_results((out[rows], lse[:, rows] if packed else lse[rows]), check(alone, backend))


@pytest.mark.gpu
@short_and_long
@pytest.mark.parametrize("num_splits", [0, 7])
def test_splits_give_the_same_bits_every_time(backend, device, num_splits, queries):
    arguments = case(device, [5000, 0, 900], queries, queries, num_splits=num_splits, **PAGED)
    first = check(arguments, backend)
    for again in [kvcache_with_lse(**arguments, backend=backend) for _ in range(10)]:
        assert_same_results(again, first)
