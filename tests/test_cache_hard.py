"""Values, strides and sizes on which cache kernels are known to go wrong."""

import copy

import pytest
import torch

from torch_attn_ops import kvcache_with_lse, merge

from .cache_cases import (
    CACHED,
    EVERY_FEATURE,
    FEATURES,
    FP8,
    LONG,
    assert_same_results,
    case,
    check,
    interpreting_short,
    short_and_long,
)
from .cache_oracle import CacheOracle, bits
from .cases import assert_near, assert_same_bits, on_gpu, surrounded, uninterpreted
from .ops_helpers import bounds

PAGED = {"page_size": 16, "is_causal": True}
# Each has a head size at which other tests compile it.
KINDS = {"paged": PAGED, "flat": {"is_causal": True}, "flat fp8": FP8 | {"is_causal": True}}
KINDS["paged fp8"] = PAGED | FP8 | {"dim": 128}
DESCALES = "q_descale", "k_descale", "v_descale"
PER_SEQUENCE = "cache_seqlens", "page_table", *DESCALES
each_kind = pytest.mark.parametrize("kind", ["paged", *map(uninterpreted, list(KINDS)[1:])])
each_split = pytest.mark.parametrize("num_splits", [uninterpreted(1), 5])


def long_cache(device):
    return [4000, 70] if device.type == "cuda" else [330]


def named(arguments, *names):
    """Those of the arguments that the case has."""
    return {name: arguments[name] for name in names if name in arguments}


def unscaled(arguments):
    for descale in named(arguments, *DESCALES).values():
        descale.fill_(1)
    return arguments


def scored(device, kind, scores, queries, offset=0, cached=None, **how):
    """A case in which key j of n scores exactly `560 * offset + scores(j, n)`, for integers that the cache holds."""

    def keys(normal):
        made = torch.zeros_like(normal)
        made[..., 0], made[..., 1] = offset, scores(torch.arange(len(made)), len(made))[:, None]
        return made

    arguments = case(device, cached or long_cache(device), queries, queries, keys=keys, scale=1.0, **KINDS[kind], **how)
    arguments["q"].zero_()[..., :2] = torch.tensor([560, 1])
    return unscaled(arguments)


@interpreting_short
@each_split
@each_kind
@pytest.mark.parametrize("offset", [-448, uninterpreted(448)])
def test_extreme_scores(backend, device, kind, offset, num_splits, queries):
    """Near 250,000, fp32 steps by 1/64: too coarse for a split's lse to weigh it, or for a score in base 2."""
    check(scored(device, kind, lambda j, n: j * 4 // n - j % 3, queries, offset, num_splits=num_splits), backend)


@interpreting_short
@each_split
@each_kind
@pytest.mark.parametrize("slope", [200, -200], ids=["rising", "falling"])
def test_scores_that_leave_whole_splits_no_weight(backend, device, kind, slope, num_splits, queries):
    check(scored(device, kind, lambda j, n: j * slope // n, queries, num_splits=num_splits), backend)


@pytest.mark.uninterpreted
@short_and_long
@each_kind
@pytest.mark.parametrize("cached", [600, on_gpu(16_384)])
def test_peaks_at_both_ends(backend, device, cached, kind, queries):
    def values(normal):
        made = torch.ones_like(normal)
        made[[0, -1], :, 1] = 0  # this channel shows the share of all the small weights
        return made

    arguments = scored(device, kind, lambda j, n: 8 * (j % (n - 1) == 0), queries, cached=[cached], values=values)
    for num_splits in 0, 1:
        out, _ = check(arguments | {"num_splits": num_splits}, backend)
        torch.testing.assert_close(out.double(), CacheOracle(**arguments).attention()[0], atol=0, rtol=0.02)


@interpreting_short
@each_split
@pytest.mark.parametrize("sink", [-torch.inf, 8, 300])
def test_a_sink_counts_once_beside_peaks_at_both_ends(backend, device, sink, num_splits, queries):
    how = {"sinks": True, "num_splits": num_splits}
    arguments = scored(device, "paged", lambda j, n: 8 * (j % (n - 1) == 0), queries, **how)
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
    "tiny": {"keys": lambda x: x * 1e-7, "values": lambda x: x * 1e-7},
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


def resized(arguments, name, size):
    """Multiplies q, K or V, which beside an FP8 cache is its descale's job."""
    tensor = name if name == "q" else f"{name}_cache"
    arguments.get(f"{name}_descale", arguments[tensor]).mul_(size)
    return arguments


@pytest.mark.uninterpreted
@short_and_long
@each_kind
@pytest.mark.parametrize("size", [0.0, 1e-7])
def test_a_vanishing_input(backend, device, size, kind, queries):
    for name in "qkv":
        check(resized(case(device, long_cache(device), queries, **KINDS[kind]), name, size), backend)


@pytest.mark.uninterpreted
@short_and_long
@each_split
@each_kind
def test_equal_keys_and_equal_values_with_a_zero_channel(backend, device, kind, num_splits, queries):
    def values(normal):
        return torch.ones_like(normal).index_fill(-1, torch.tensor(3), 0)

    how = {"keys": torch.ones_like, "values": values, "num_splits": num_splits, **KINDS[kind]}
    out, _ = check(resized(unscaled(case(device, long_cache(device)[:1], queries, **how)), "v", 0.001), backend)
    assert_same_bits(out, values(out.cpu()).mul(0.001).to(device))


@pytest.mark.uninterpreted
@short_and_long
@pytest.mark.parametrize("feature", ["softcap", "sinks"])
def test_an_offset_in_k_reaches_softcap_and_sinks(backend, device, feature, queries):
    check(case(device, CACHED, queries, queries, keys=lambda x: x + 3, **FEATURES[feature]), backend)


@pytest.mark.uninterpreted
@short_and_long
@each_kind
@pytest.mark.parametrize("cached", [1024, on_gpu(131_072)])
def test_an_offset_in_v(backend, device, cached, kind, queries):
    """Unsplit, one accumulator takes the whole sum."""
    arguments = case(device, [cached], queries, queries, values=lambda x: x + 4, **KINDS[kind])
    for num_splits in 0, 1:
        check(arguments | {"num_splits": num_splits}, backend)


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
@each_kind
def test_later_tokens_do_not_leak(backend, device, kind, queries):
    arguments = case(device, CACHED, queries, queries, **KINDS[kind])
    out, _ = check(copy.deepcopy(arguments), backend)
    arguments["v"][:, :, -1] *= 1000
    assert_same_bits(kvcache_with_lse(**arguments, backend=backend)[0][:, :, :-1], out[:, :, :-1])


@each_kind
def test_causal_alignment(backend, device, kind):
    def values(normal):
        return torch.arange(10.0)[:, None, None].expand_as(normal)

    arguments = unscaled(case(device, [7], 3, 3, values=values, **KINDS[kind]))
    arguments["q"].zero_()
    out, _ = check(arguments, backend)
    assert_same_bits(out, out.new_tensor([3.5, 4, 4.5])[:, None].expand_as(out))


@pytest.mark.uninterpreted
@each_kind
def test_windows_over_fewer_keys_than_queries(backend, device, kind):
    """The scores are all zero, so lse counts the keys."""
    for window in (16, 150), (0, 0), (7, 0):
        arguments = case(device, [100], 300, **KINDS[kind] | {"is_causal": False, "window_size": window})
        arguments["q"].zero_()
        check(arguments, backend)


@pytest.mark.uninterpreted
@pytest.mark.parametrize("kind", ["flat fp8", "paged fp8"])
def test_every_length_of_an_fp8_cache(backend, device, kind):
    lengths = list(range(0, 257, 16 if backend == "torch" else 1))  # that one has no tiles
    check(case(device, lengths, 1, 1, capacity=257, **KINDS[kind]), backend)


@pytest.mark.uninterpreted
@short_and_long
@pytest.mark.parametrize(("heads", "kv_heads"), [(28, 4), (40, 8), (64, 4), (71, 1)])
def test_head_counts_on_an_fp8_cache(backend, device, heads, kv_heads, queries):
    check(case(device, [70, 2], queries, queries, heads=heads, kv_heads=kv_heads, **KINDS["flat fp8"]), backend)


@pytest.mark.uninterpreted
@short_and_long
@each_kind
def test_halves_with_opposite_offsets_merge(backend, device, kind, queries):
    """As when a shared prefix is attended to by itself."""

    def keys(normal):
        return normal + torch.tensor([5, -5]).repeat_interleave(160)[:, None, None]

    whole = case(device, [320], queries, keys=keys, **KINDS[kind] | {"is_causal": False})
    half = {"cache_seqlens": whole["cache_seqlens"] // 2}
    if "page_table" in whole:
        rest = {"page_table": whole["page_table"][:, 160 // PAGED["page_size"] :]}
    else:
        rest = {name: whole[name][:, :, 160:] for name in ("k_cache", "v_cache")}
    out, lse = merge(*zip(*(check(whole | half | where, backend) for where in ({}, rest)), strict=True))
    assert_near(out, lse, CacheOracle(**whole).attention, out.dtype)


@pytest.mark.usefixtures("poisoned_allocations")
@interpreting_short
@pytest.mark.parametrize("num_splits", [uninterpreted(0), 4])
@pytest.mark.parametrize("feature", ["paged", "sinks", uninterpreted("fp8")])
def test_fillers_of_no_length_in_poisoned_memory(backend, device, feature, num_splits, queries):
    how = {"num_splits": num_splits, **FEATURES[feature]}
    check(case(device, [0, *long_cache(device), 0, 1, 0], queries, **how), backend)
    check(case(device, [0, 0], queries, **how), backend)
    check(case(device, [4, 3, 0, 5], [0, queries, 1, 0], [0, 1, 0, 2], **how), backend)


@pytest.mark.usefixtures("poisoned_allocations")
@pytest.mark.parametrize(("queries", "new"), [(0, 2), (2, 0), ([0, 0, 0], [1, 0, 2]), ([1, 0, 2], [0, 0, 0])], ids=str)
def test_no_queries_or_no_new_keys(backend, device, queries, new):
    check(case(device, CACHED, queries, new, **PAGED), backend)


@each_kind
def test_no_sequences(backend, device, kind):
    arguments = case(device, CACHED, 1, 1, **KINDS[kind])
    out, lse = check(arguments | {name: x[:0] for name, x in named(arguments, *"qkv", *PER_SEQUENCE).items()}, backend)
    assert (out.shape, lse.shape) == ((0, *arguments["q"].shape[1:]), (0, 4, 1))


def fused(arguments):
    """q, k and v from one projection, and the caches as the halves of each slot of one buffer."""
    qkv = torch.cat([arguments[name] for name in "qkv"], 1).transpose(1, 2).contiguous().transpose(1, 2)
    pool = torch.stack([arguments["k_cache"], arguments["v_cache"]], 3)
    return dict(zip((*"qkv", "k_cache", "v_cache"), (*qkv.split([4, 2, 2], 1), *pool.unbind(3)), strict=True))


def restrided(arguments, names, view):
    return {name: view(x).copy_(x) for name, x in named(arguments, *names).items()}


def shifted(x):
    return x.new_zeros(x.numel() + 1)[1:].view(x.shape)


def spaced(x):
    return x.new_zeros((*x.shape, 2))[..., 0]


TENSORS = *"qkv", "k_cache", "v_cache"
SMALL_TENSORS = *PER_SEQUENCE, "rotary_cos", "rotary_sin"
VIEWS = {
    "fused": fused,
    "padded": lambda given: {name: surrounded(given[name], torch.nan)[1] for name in TENSORS},
    "heads first": lambda given: restrided(given, TENSORS[3:4], lambda x: torch.stack(x.unbind(1)).transpose(0, 1)),
    "unaligned": lambda given: restrided(given, TENSORS + SMALL_TENSORS, shifted),
    "spaced": lambda given: restrided(given, TENSORS + SMALL_TENSORS, spaced),
    "int64": lambda given: {name: given[name].long() for name in SMALL_TENSORS[:2]},
}


@interpreting_short
@pytest.mark.parametrize(
    ("kind", "view"),
    [
        *(("paged", view) for view in VIEWS),
        uninterpreted("flat", "fused"),
        uninterpreted("paged fp8", "fused"),
        uninterpreted("flat fp8", "unaligned"),
    ],
)
def test_views(backend, device, kind, view, queries):
    """The second call of its variant, with other strides and alignment than the first."""
    arguments = case(device, [70, 3], queries, queries, rotary_dim=64, **KINDS[kind])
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
@pytest.mark.parametrize(("kind", "num_splits"), [("flat", 0), ("paged fp8", 2)])
@pytest.mark.parametrize(("batch", "packed"), [(65536, False), (80000, True)])
def test_more_sequences_than_a_grid_axis_holds(backend, device, batch, packed, kind, num_splits):
    """Copies of eight sequences, which the oracle can afford."""
    counts = [1] * 8 if packed else 1
    how = KINDS[kind] | {"num_splits": num_splits} | ({"page_size": 2} if "paged" in kind else {})
    few = case(device, [3, 0, 1, 2, 3, 1, 0, 2], counts, counts, capacity=4, **how)
    many = {name: torch.cat([x[:8]] * (batch // 8)) for name, x in named(few, *"qkv", *PER_SEQUENCE).items()}
    many |= {name: torch.cat([bits(few[name])] * (batch // 8)).view(few[name].dtype) for name in TENSORS[3:]}
    if "page_table" in many:
        pages = len(few["k_cache"])
        many["page_table"].clamp_(0, pages - 1).add_(torch.arange(batch, device=device)[:, None] // 8 * pages)
    if packed:
        many |= dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k_new"), bounds([1] * batch, device))
    out, lse = kvcache_with_lse(**few | many, backend=backend)
    want, want_lse = check(few, backend)
    torch.testing.assert_close(out, torch.cat([want[:8]] * (batch // 8)), atol=1e-3, rtol=2**-7)
    want_lse = want_lse[:, :8].repeat(1, batch // 8) if packed else want_lse.repeat(batch // 8, 1, 1)
    torch.testing.assert_close(lse, want_lse, atol=1e-5, rtol=1e-5)
    for name in "k_cache", "v_cache":
        assert (bits(many[name]).unflatten(0, (batch // 8, -1)) == bits(few[name])).all()


@pytest.mark.parametrize("queries", [1, uninterpreted(17), uninterpreted(LONG)])
@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
@each_kind
def test_unsplit_a_sequence_has_the_same_bits_alone_and_among_others(backend, device, kind, packed, queries):
    others = 31 if device.type == "cuda" else 2
    cached = [(97 * n * n) % (3000 if device.type == "cuda" else 400) for n in range(others)]
    counts = [(300 if device.type == "cuda" else 20, 1, 0, 7)[n % 4] for n in range(others)]
    cached.insert(1, 1500 if device.type == "cuda" else 150)
    counts.insert(1, queries)
    batch = case(device, cached, *[counts if packed else queries] * 2, num_splits=1, **KINDS[kind])
    rows = slice(counts[0], counts[0] + queries) if packed else slice(1, 2)
    alone = copy.deepcopy(batch)
    own = named(alone, *PER_SEQUENCE, *(() if "page_table" in alone else TENSORS[3:]))
    alone |= {name: alone[name][rows] for name in "qkv"} | {name: x[1:2] for name, x in own.items()}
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
