"""The numbers in docs/limits.md, and those that the README repeats, are the code's."""

import dataclasses
import itertools

import pytest
import torch

from torch_attn_ops import flash, kvcache
from torch_attn_ops.backends import cuda
from torch_attn_ops.backends.cuda.tiles import GROUP_ROWS
from torch_attn_ops.backends.limits import MAX_LENGTH
from torch_attn_ops.meta.checks import MAX_HEAD_DIM

from .manual import ROOT
from .support_table import CARDS, empty, job, qkv

ATTENTION = job(flash, qkv())
_Q, _K, _V = qkv(tokens=1).values()
CACHED = job(kvcache, {"q": _Q, "k_cache": _K, "v_cache": _V, "cache_seqlens": empty(1, dtype=torch.int32)})


def row(start):
    """The cells of the one row of a table that starts so."""
    lines = (ROOT / "docs" / "limits.md").read_text(encoding="utf-8").splitlines()
    (line,) = [line for line in lines if line.startswith(f"| {start}")]
    return [cell.strip() for cell in line.strip("|").split("|")]


def served(refusals, call, fields=("head_dim", "value_dim"), **changes):
    """The sizes that `cuda` takes in those fields, as the page words them."""
    calls = {n: dataclasses.replace(call, **dict.fromkeys(fields, n), **changes) for n in range(1, MAX_HEAD_DIM + 1)}
    sizes = [n for n, each in calls.items() if not refusals(each, CARDS["sm90"])]
    assert sizes == list(range(sizes[0], sizes[-1] + 1, sizes[0]))
    return f"Multiples of {sizes[0]} up to {sizes[-1]}"


def test_head_sizes():
    attention, cached = served(cuda.refusals, ATTENTION), served(cuda.cache_refusals, CACHED)
    assert row("Head size |")[1].startswith(f"From 1 to {MAX_HEAD_DIM},")
    assert row("Head sizes, attention")[1] == attention
    assert row("Head sizes, 16-bit")[1] == cached
    assert row("Head sizes, FP8")[1] == served(cuda.cache_refusals, CACHED, cache_dtype=torch.float8_e4m3fn)
    assert served(cuda.cache_refusals, CACHED, ["rotary_dim"]).startswith(f"{row('Channels')[1]} ")
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert f"{attention.lower()} ({cached.split()[-1]} in a KV cache)" in readme
    assert f"every head size up to {MAX_HEAD_DIM}" in readme


def test_head_sizes_with_qv():
    def is_refused(arch, dims):
        call = dataclasses.replace(CACHED, head_dim=dims[0], value_dim=dims[1], options=frozenset({"qv"}))
        return bool(cuda.cache_refusals(call, CARDS[f"sm{arch}"]))

    pairs = list(itertools.product(range(384, MAX_HEAD_DIM + 1, 8), repeat=2))
    cards = [arch for arch in cuda.ARCHS if is_refused(arch, pairs[-1])]
    refused = [dims for dims in pairs if is_refused(cards[0], dims)]
    both, one = min(map(min, refused)) - 8, min(map(max, refused)) - 8
    assert refused == [dims for dims in pairs if min(dims) > both and max(dims) > one]
    names = ", ".join(f"sm{arch}" for arch in cards)
    assert row("Head sizes with `qv`")[1] == f"On {names}: not both over {both} with one over {one}"


@pytest.mark.parametrize("start", ["Tokens", "Tiles of queries", "Tiles of keys", "H · queries"])
def test_counts(start):
    exponent = str(MAX_LENGTH.bit_length() - 1).translate(str.maketrans("0123456789", "⁰¹²³⁴⁵⁶⁷⁸⁹"))
    name, limit, _ = row(start)
    assert limit.endswith(f"p to 2{exponent}")
    assert f"/ {GROUP_ROWS}⌋" in name or not name.startswith("Tiles")


def test_cards_and_scale():
    assert row("Cards")[1] == ", ".join(f"sm{arch}" for arch in cuda.ARCHS)
    assert row("GPU, for")[1].startswith(next(name for name, card in CARDS.items() if card.fp8))
    assert "NVRTC {}.{} ".format(*cuda._FP8_SUMS_RELEASE) in row('`"int8_fp8"`')[1]
    assert float(row("Size of `scale`")[1].split()[-1]) == cuda._LARGEST_SCALE
