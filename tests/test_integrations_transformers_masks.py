"""The two registered functions, without a model. The reference is the oracle with transformers' own dense mask."""

import contextlib
import itertools
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from . import oracle
from .cases import random_qkv
from .conftest import with_fp8
from .ops_helpers import bounds, relative_error
from .transformers_models import NAME, build, padding, positions, register, tokens, transformers, using

masking = transformers.masking_utils
LAYER = SimpleNamespace(is_causal=True)


@pytest.fixture(autouse=True)
def _default_route():
    register()


def attention(q, k, v, mask, layer=LAYER, **keywords):
    out, weights = transformers.AttentionInterface()[NAME](layer, q, k, v, mask, **keywords)
    assert weights is None
    assert out.is_contiguous()
    return out.transpose(1, 2)


def masks(device, batch, queries, keys, function, **how):
    """Ours, and the dense one."""
    how |= {"batch_size": batch, "q_length": queries, "kv_length": keys, "mask_function": function, "device": device}
    return masking.AttentionMaskInterface()[NAME](**how), masking.sdpa_mask(**how, allow_is_causal_skip=False)


def error(inputs, mask, dense, **keywords):
    return relative_error(attention(*inputs, mask, **keywords), oracle.attention(*inputs, attn_mask=dense)[0])


def patterns(device, shown):
    origins = (shown.cumsum(1) == 0).sum(1) if shown is not None else torch.zeros(3, dtype=torch.long, device=device)
    blocks = torch.tensor([-1] * 9 + [0] * 4 + [-1] * 20, device=device).expand(3, -1)
    causal = masking.causal_mask_function
    return {
        "causal": causal,
        "bidirectional": masking.bidirectional_mask_function,
        "window": masking.sliding_window_causal_mask_function(4),
        "window of one": masking.sliding_window_causal_mask_function(1),
        "bidirectional window": masking.sliding_window_bidirectional_mask_function(3),
        "chunks": masking.chunked_causal_mask_function(7, origins),
        "blocks": masking.or_masks(causal, masking.blockwise_overlay(blocks)),
        "strictly causal": lambda b, h, q, k: k < q,
        "anticausal": lambda b, h, q, k: q <= k,
        "stripes": masking.and_masks(causal, lambda b, h, q, k: (q - k) % 2 == 0),
    }


@pytest.mark.parametrize("side", ["holes", None])
@pytest.mark.parametrize("on_device", [False, True], ids=["int", "tensor"])
def test_every_pattern_at_every_place_in_a_cache(device, side, on_device):
    places = [(14, 14, 0, 0), (6, 20, 0, 0), (5, 14, 9, 0), (5, 20, 9, 0), (5, 8, 12, 9), (1, 20, 9, 0), (1, 4, 12, 9)]
    places += [(1, 10, 9, 0)]  # a dynamic cache's step
    if not on_device:  # queries that lie past the last key, which a static cache does not allow
        places += [(9, 6, 0, 0), (4, 9, 8, 0)]
    wrong = []
    for queries, keys, q_offset, kv_offset in places:
        inputs = random_qkv(device, queries, keys, batch=3, heads=4, kv_heads=2, dtype=torch.float32)
        shown = side and padding(device, side, q_offset + queries).bool()
        offsets = {"q_offset": torch.tensor(q_offset, device=device) if on_device else q_offset, "kv_offset": kv_offset}
        for name, function in patterns(device, shown).items():
            if not error(inputs, *masks(device, 3, queries, keys, function, attention_mask=shown, **offsets)) < 1e-5:
                wrong.append((name, queries, keys, q_offset, kv_offset))
    assert wrong == []


@pytest.mark.parametrize(("q_offset", "kv_offset", "keys"), [(0, 0, 520), (230, 131, 619), (30, 0, 600)])
def test_many_chunks(device, q_offset, kv_offset, keys):
    shown = padding(device, "left", q_offset + 520).bool()
    function = masking.chunked_causal_mask_function(100, (~shown).sum(1))
    mask, dense = masks(device, 3, 520, keys, function, attention_mask=shown, q_offset=q_offset, kv_offset=kv_offset)
    inputs = [x.requires_grad_() for x in random_qkv(device, 520, keys, batch=3, dtype=torch.float32)]
    outs = attention(*inputs, mask), oracle.attention(*inputs, attn_mask=dense)[0]
    got, want = ([out, *torch.autograd.grad(out.square().sum(), inputs)] for out in outs)
    assert max(map(relative_error, got, want)) < 1e-5


@pytest.mark.uninterpreted
@pytest.mark.parametrize(
    "rows",
    [[(1024,)], [(512, 512)], [(511, 2, 510, 1)], [(1,) * 513], [(3, 1100, 20, 30), (7, 376, 1, 769)]],
    ids=lambda rows: str(rows[0][:4]),
)
@pytest.mark.parametrize("pattern", ["causal", "bidirectional window"])
def test_packed_sequences_on_either_side_of_a_tile(device, backend, rows, pattern):
    register(backend=backend)
    ids = positions(device, *rows)
    together = masking.packed_sequence_mask_function((ids == 0).cumsum(1) - 1)
    (batch, length), function = ids.shape, masking.and_masks(patterns(device, None)[pattern], together)
    inputs = random_qkv(device, length, length, batch=batch)
    assert error(inputs, *masks(device, batch, length, length, function)) < 0.005


@pytest.mark.parametrize("keys", [40, pytest.param(9000, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("sinks", [False, True])
def test_a_decode_step_reads_only_the_visible_keys_in_place(device, backend, keys, sinks):
    register(backend=backend)
    shown, used = padding(device, "holes", keys - 9).bool(), torch.tensor(keys - 10, device=device)
    shown[2] = False
    mask, dense = masks(device, 3, 1, keys, masking.causal_mask_function, attention_mask=shown, q_offset=used)
    q, k, v = random_qkv(device, 1, keys, batch=3, heads=4, kv_heads=2)
    sinks = torch.arange(4, device=device).bfloat16() if sinks else None
    want, _ = oracle.attention(q, k, v, attn_mask=dense, sinks=sinks)
    k, v = (x.masked_fill(~dense.mT, torch.nan) for x in (k, v))
    with Watch() as seen:
        got = attention(q, k, v, mask, s_aux=sinks)
    assert relative_error(got, want) < 0.005
    assert seen.ops("attn") == {"_cache_attend"}
    assert seen.largest < k.numel() / 10


@pytest.mark.parametrize("route", [{"precision": "int8"}, with_fp8({"op": "fp8"})], ids=str)
def test_a_pinned_precision_holds_for_a_decode_step_too(device, route):
    register(**route)
    assert 0.005 < error(random_qkv(device, 1, 40, heads=4), None, None) < 0.1


@pytest.mark.parametrize(
    ("queries", "keywords", "meaning"),
    [
        (6, {}, {"is_causal": True, "align": "top_left"}),
        (1, {}, {}),
        (6, {"is_causal": False}, {}),
        (6, {"layer": SimpleNamespace(is_causal=False), "is_causal": True}, {"is_causal": True, "align": "top_left"}),
        (6, {"layer": SimpleNamespace()}, {}),
        (14, {"sliding_window": 4}, {"window_size": (3, 0)}),
        (1, {"sliding_window": 4}, {"window_size": (3, 0)}),
        (14, {"sliding_window": 4, "is_causal": False}, {"window_size": (3, 3)}),
        (14, {"sliding_window": (1, 5), "is_causal": False}, {"window_size": (1, 5)}),
    ],
)
def test_without_a_mask_the_keywords_decide(device, queries, keywords, meaning):
    inputs = random_qkv(device, queries, 14, heads=2, dtype=torch.float32)
    assert relative_error(attention(*inputs, None, **keywords), oracle.attention(*inputs, **meaning)[0]) < 1e-5


def test_learned_queries_serve_the_whole_batch(device):
    q, k, v = random_qkv(device, 5, 14, batch=3, dtype=torch.float32)
    want, _ = oracle.attention(q[:1].expand_as(q), k, v)
    assert relative_error(attention(q[:1], k, v, None, is_causal=False), want) < 1e-5


def test_to_a_model_the_mask_is_that_of_eager_attention(device):
    mask, dense = masks(device, 3, 6, 6, masking.causal_mask_function)
    eager, x = torch.where(dense, 0.0, torch.finfo().min), torch.rand(3, 2, 6, 6, device=device)
    uses = [
        lambda m: x + m,
        lambda m: 1.0 - m * 0.5,
        lambda m: m[:, :, -2:] != 0,
        lambda m: torch.cat([m, x], dim=1),
        lambda m: torch.add(x, other=m),
        lambda m: m.to(torch.float64).expand(m.size(0), 2, *m.shape[2:]),
    ]
    assert [torch.equal(use(mask), use(eager)) for use in uses] == [True] * len(uses)

    inputs = random_qkv(device, 6, 6, batch=3, dtype=torch.float32)
    assert error(inputs, mask.to(device, non_blocking=True), dense) < 1e-5
    mask[..., 4], dense = 0.0, dense | (torch.arange(6, device=device) == 4)
    assert error(inputs, mask, dense) < 1e-5
    other, _ = masks(device, 3, 6, 6, masking.causal_mask_function)
    other.zero_()
    assert error(inputs, other, None) < 1e-5


def test_a_mask_for_other_lengths_is_refused(device):
    mask, _ = masks(device, 1, 6, 6, masking.causal_mask_function)
    with pytest.raises(ValueError, match="attn_mask has shape"):
        attention(*random_qkv(device, 6, 9), mask)


class Watch(TorchDispatchMode):
    """The ops that run, and the most elements that one of them allocates."""

    def __init__(self):
        super().__init__()
        self.called, self.largest = [], 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        self.called.append(op)
        if not op.is_view and op != torch.ops.aten._unsafe_view.default:
            self.largest = max([self.largest, *(x.numel() for x in tree_leaves(result) if torch.is_tensor(x))])
        return result

    def ops(self, namespace):
        return {op.overloadpacket.__name__ for op in self.called if op.namespace == namespace}

    def readbacks(self):
        tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        # Indexing has the tag for the sake of bool indices, which neither side uses.
        return sum(bool(tags.intersection(op.tags)) for op in self.called if op != torch.ops.aten.index.Tensor)


@pytest.mark.parametrize(
    ("family", "case"),
    [
        *itertools.product(["gemma2"], ["plain", "left", "position_ids", "cu_seq_lens", "static"]),
        ("llama4", "left"),
        ("modernbert", "right"),
    ],
)
@torch.no_grad()
def test_memory_is_linear_and_nothing_more_is_read_back(device, family, case):
    length, lengths = 2048, (700, 30, 1318)
    model = build(family, device, num_attention_heads=2, max_position_embeddings=4096)

    def watch(name):
        inputs = {"input_ids": tokens(device, 1, length), "use_cache": False}
        if case in ("left", "right", "static"):
            inputs["attention_mask"] = padding(device, case, length + 2 * (case == "static"))[:1]
        if case in ("position_ids", "cu_seq_lens"):
            inputs["position_ids"] = positions(device, lengths)
        if case == "cu_seq_lens":
            inputs |= dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), bounds(lengths, device))
        if case == "static":
            inputs["past_key_values"] = transformers.StaticCache(config=model.config, max_cache_len=length + 9)
            using(model, NAME)(tokens(device, 1, 2), past_key_values=inputs["past_key_values"])
        with Watch() as seen, contextlib.suppress(Stop):
            using(model, name)(**inputs)
        return seen

    ours = watch(NAME)
    assert ours.ops("attn")
    assert ours.largest <= 512 * length
    transformers.AttentionInterface.register("stock_masks", stop)
    masking.AttentionMaskInterface.register("stock_masks", masking.sdpa_mask)
    stock = watch("stock_masks")
    assert ours.readbacks() <= stock.readbacks()
    assert stock.largest >= length**2


class Stop(Exception):
    """Ends a model's call once its masks are made."""


def stop(*args, **kwargs):
    raise Stop
