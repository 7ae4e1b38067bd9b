"""Calls on a KV cache in which whatever is unused is poisoned, and the checks that hold them to the oracle."""

import copy
import dataclasses

import pytest
import torch

import torch_attn_ops

from .cache_oracle import E4M3, CacheOracle, bits, token_major
from .cases import assert_near, output_dtype, uninterpreted, where
from .ops_helpers import bounds

# Kernels treat a few queries and many in different ways.
SHORT, LONG = 3, 140
short_and_long = pytest.mark.parametrize("queries", [SHORT, LONG], ids=["short", "long"])
interpreting_short = pytest.mark.parametrize("queries", [SHORT, uninterpreted(LONG)], ids=["short", "long"])

CACHED = 150, 0, 37
TRAILING = 2  # packed rows that belong to no sequence
FP8 = {"cache_dtype": E4M3, "descales": "qkv"}
# `case`'s keywords for each feature, on three sequences.
FEATURES = {
    "plain": {},
    "NHD": {"tensor_layout": "NHD"},
    "paged": {"page_size": 16},
    "batch_idx": {"batch_idx": True},
    "leftpad": {"leftpad": [67, 0, 37]},
    "rotary_interleaved": {"rotary_dim": 64},
    "rotary_halves": {"rotary_dim": 32, "rotary_interleaved": False},
    "rotary_seqlens": {"rotary_dim": 64, "rotary_seqlens": [3, 90, 0]},
    "qv": {"qv": True, "value_dim": 256},
    "fp8": FP8,
    "causal": {"is_causal": True},
    "window": {"window_size": (40, 1)},
    "softcap": {"softcap": 5.0},
    "alibi": {"alibi": True},
    "sinks": {"sinks": True},
    "scale": {"scale": -0.2},
    "splits": {"num_splits": 3},
}
EVERY_FEATURE = {key: value for name in FEATURES if name != "qv" for key, value in FEATURES[name].items()}


def case(
    device,
    cached=CACHED,
    queries=1,
    new=None,
    *,
    heads=4,
    kv_heads=2,
    dim=64,
    value_dim=None,
    dtype=torch.bfloat16,
    cache_dtype=None,
    new_dtype=None,
    page_size=None,
    capacity=None,
    batch_idx=False,
    leftpad=None,
    rotary_dim=0,
    rotary_seqlens=None,
    qv=False,
    descales="",
    alibi=False,
    sinks=False,
    keys=lambda normal: normal,
    values=lambda normal: normal,
    filler=torch.nan,
    seed=0,
    **options,
):
    """`kvcache`'s arguments. `queries` and `new` are a number for dense tokens, and a list for packed ones.

    Unused slots, and a guard page on either side of each cache, hold `filler`. Unused page ids are junk.
    `keys` and `values` make a sequence's (tokens, heads, dim) from normal numbers.
    """
    generator = torch.Generator().manual_seed(seed)  # on the CPU, so that every machine tests the same numbers
    batch, layout, value_dim = len(cached), options.get("tensor_layout", "HND"), value_dim or dim
    q_lens, new_lens = (counts if isinstance(counts, list) else [counts or 0] * batch for counts in (queries, new))
    ends = [old + added for old, added in zip(cached, new_lens, strict=True)]
    capacity = capacity or max(*ends, *(leftpad or ()), 0) + 21
    rows = batch + 2 * batch_idx
    size, width = (page_size, -(-capacity // page_size)) if page_size else (capacity, 1)
    pages = rows * width + 2 * bool(page_size)

    def normal(*shape):
        return torch.randn(shape, generator=generator)

    def joined(sequences, counts, dtype):
        if isinstance(counts, list):
            return torch.cat([*sequences, torch.full((TRAILING, *sequences[0].shape[1:]), torch.nan)]).to(dtype)
        return token_major(torch.stack(sequences), layout).contiguous().to(dtype)

    def integers(numbers):
        return torch.tensor(numbers, dtype=torch.int32)

    made = {"q": joined([normal(n, heads, dim) for n in q_lens], queries, dtype), "cache_seqlens": integers(cached)}
    if qv:
        made["qv"] = joined([normal(n, heads, value_dim) for n in q_lens], queries, dtype)
    if isinstance(queries, list):
        made["cu_seqlens_q"] = bounds(queries, "cpu")
    if isinstance(new, list):
        made["cu_seqlens_k_new"] = bounds(new, "cpu")
    if batch_idx:
        made["cache_batch_idx"] = torch.randperm(rows, generator=generator)[:batch].int()
    if leftpad is not None:
        made["cache_leftpad"] = integers(leftpad)
    if rotary_dim:
        positions = max(rotary_seqlens or cached) + max(*q_lens, *new_lens, 1)
        # Products with these are exact in fp32, so a turned q rounds as the oracle's does.
        made["rotary_cos"], made["rotary_sin"] = rotary_tables("cpu", positions, rotary_dim, torch.bfloat16)
    if rotary_seqlens is not None:
        made["rotary_seqlens"] = integers(rotary_seqlens)
    for name in descales:
        made[f"{name}_descale"] = 0.5 + torch.rand(batch, kv_heads, generator=generator)
    if alibi:
        made["alibi_slopes"] = torch.rand(batch, heads, generator=generator) / 32
    if sinks:
        made["sinks"] = torch.rand(heads, generator=generator) * 4

    ids = torch.randperm(pages, generator=generator) if page_size else torch.arange(pages)
    junk = integers([-1, pages, 2**31 - 1, -1, int(ids[-1]), -(2**31)])
    table = junk[torch.randint(len(junk), (rows, width), generator=generator)]
    left = (options.get("window_size") or (-1, -1))[0]
    for name, channels, shaped in ("k", dim, keys), ("v", value_dim, values):
        shape = (kv_heads, size) if layout == "HND" else (size, kv_heads)
        buffer = torch.full((pages + 2, *shape, channels), filler)
        tokens = [shaped(normal(end, kv_heads, channels)) for end in ends]
        for b, row in enumerate(made["cache_batch_idx"].tolist() if batch_idx else range(batch)):
            begin = max(leftpad[b] if leftpad else 0, 0 if left < 0 else ends[b] - q_lens[b] - left)
            used = torch.arange(min(begin, cached[b]), ends[b])
            table[row, used // size] = ids[row * width + used // size].int()
            old = used[used < cached[b]]
            token_major(buffer[1:-1], layout)[table[row, old // size], old % size] = tokens[b][old]
        made[f"{name}_cache"] = buffer.to(cache_dtype or dtype).to(device)[1:-1]
        if new is not None:
            made[name] = joined([x[old:] for x, old in zip(tokens, cached, strict=True)], new, new_dtype or dtype)
    if page_size:
        made["page_table"] = table
    return {name: x.to(device) for name, x in made.items()} | options


def rotary_tables(device, positions, rotary_dim, dtype=torch.float32):
    """cos and sin of unrelated angles, so that no position or pair can stand in for another."""
    angles = torch.rand(positions, rotary_dim // 2, generator=torch.Generator().manual_seed(1), dtype=torch.float64) * 7
    return [table.to(dtype).to(device) for table in (angles.cos(), angles.sin())]


def check(arguments, backend, faulty=()):
    """Runs a call, and holds its results and all its arguments' memory to the oracle. Returns (out, lse)."""
    before = copy.deepcopy(arguments)  # of whole storages, so with the guards
    out, lse = torch_attn_ops.kvcache_with_lse(**arguments, backend=backend)
    assert_appended(arguments, before)
    assert_attended(out, lse, arguments, faulty)
    return out, lse


def assert_appended(arguments, before):
    """The new tokens are in their slots, and no other byte differs from `before`, which this uses up."""
    oracle = CacheOracle(**before)
    for name in "kv":
        cache, old = (token_major(x[f"{name}_cache"], oracle.tensor_layout) for x in (arguments, before))
        turning = 2 * oracle.rotary_cos.shape[1] if name == "k" and oracle.rotary_cos is not None else 0
        for slots, given, exact in oracle.new_tokens(name):
            stored = bits(cache)[slots].view(cache.dtype)
            assert_rounded(stored, exact, f"new {name}")
            if given.dtype == cache.dtype:
                assert torch.equal(bits(stored)[..., turning:], bits(given)[..., turning:]), f"{name} is not a copy"
            bits(old)[slots] = bits(stored)
    assert_unchanged(arguments, before)


def assert_rounded(got, exact, what="the result"):
    """Each number is the nearest of its dtype, but for the error of fp32 arithmetic on its row."""
    nearest = exact.to(got.dtype).double()
    arithmetic = torch.finfo(torch.float64 if got.dtype == torch.float64 else torch.float32).eps
    slack = 4 * arithmetic * exact.nan_to_num(0, 0, 0).abs().amax(-1, keepdim=True)
    got = got.double()
    right = ((got - exact).abs() <= (nearest - exact).abs() + slack) | (got == nearest) | (got.isnan() & exact.isnan())
    assert right.all(), f"{what} is wrong {where(~right.all(-1))}"


def assert_unchanged(arguments, before):
    for name, x in arguments.items():
        if isinstance(x, torch.Tensor):
            now, then = (x.new_empty(0, dtype=torch.uint8).set_(y.untyped_storage()) for y in (x, before[name]))
            assert torch.equal(now, then), f"{name}'s memory changed, from byte {int((now != then).nonzero()[0])} on"


def assert_attended(out, lse, arguments, faulty=()):
    """For caches that hold the new tokens. The sequences at `faulty`, and no others, give NaN."""
    oracle = CacheOracle(**arguments)
    assert [sequence.index for sequence in oracle.sequences if sequence.faulty] == list(faulty)
    assert out.is_contiguous()
    if faulty:
        out, lse, (blank, blank_lse) = out.clone(), lse.clone(), oracle.attention()
        by_token = dataclasses.replace(oracle, tensor_layout="NHD").of_queries
        for b in faulty:
            its_out, its_lse = oracle.of_queries(out)[b], by_token(lse.mT)[b]
            assert its_out.isnan().all(), f"sequence {b}'s out is not NaN {where(~its_out.isnan().all(-1))}"
            assert its_lse.isnan().all(), f"sequence {b}'s lse is not NaN {where(~its_lse.isnan())}"
            its_out[:], its_lse[:] = oracle.of_queries(blank)[b], by_token(blank_lse.mT)[b]
    assert_near(out, lse, oracle.attention, output_dtype(oracle.q))


def assert_same_results(got, want):
    for name, ours, theirs in zip(("out", "lse"), got, want, strict=True):
        assert torch.equal(ours, theirs), f"{name} differs {where((ours != theirs).any(-1))}"
