"""`kvcache` at the sizes where tiles, pages and splits begin and end."""

import pytest
import torch

from .cache_cases import CACHED, FEATURES, FP8, LONG, SHORT, case, check, interpreting_short
from .cache_oracle import CacheOracle
from .cases import uninterpreted, where

PAGED = {"page_size": 16, "is_causal": True}


@interpreting_short
@pytest.mark.parametrize("page_size", [1, 3, 16, 64, 256])
def test_page_sizes(backend, device, page_size, queries):
    for layout in ("HND", "NHD") if device.type == "cuda" else ("HND" if page_size % 2 else "NHD",):
        how = {"page_size": page_size, "tensor_layout": layout, "is_causal": True}
        check(case(device, [255, 0, 62], queries, queries, **how), backend)


@pytest.mark.parametrize("queries", [1, uninterpreted(5), uninterpreted(LONG)])
@pytest.mark.parametrize(("heads", "kv_heads"), [(28, 4), (40, 8), (64, 4), (71, 1), (3, 3)])
def test_head_counts(backend, device, heads, kv_heads, queries):
    how = {"heads": heads, "kv_heads": kv_heads, "alibi": True, "sinks": True, **PAGED}
    check(case(device, [70, 2], queries, queries, **how), backend)


def test_a_token_whose_heads_lie_in_two_tiles_sees_its_own_key(backend, device):
    """For each token in turn, that key is the first of a tile."""
    check(case(device, [128, 127, 126], SHORT, SHORT, heads=71, kv_heads=1, **PAGED), backend)


@pytest.mark.usefixtures("unchecked")
def test_a_bad_id_is_a_fault_on_a_sequences_only_page_and_on_its_last_of_many(backend, device):
    arguments = case(device, [1, 4097, 3], page_size=1, filler=3.0)  # NaN would pass for that of a fault
    arguments["page_table"][[0, 1], [0, 4096]] = len(arguments["k_cache"])
    check(arguments, backend, faulty=[0, 1])


@interpreting_short
@pytest.mark.parametrize(("dim", "value_dim"), [(72, 72), (128, 128), (192, 128), (256, 256)])
def test_head_sizes(backend, device, dim, value_dim, queries):
    check(case(device, CACHED, queries, queries, dim=dim, value_dim=value_dim, rotary_dim=64, **PAGED), backend)


@interpreting_short
def test_an_fp8_cache_at_head_size_128(backend, device, queries):
    check(case(device, CACHED, queries, queries, dim=128, **FP8, **PAGED), backend)


def test_head_sizes_that_no_kernel_can_align(backend, device):
    if backend == "cuda":
        pytest.skip("the cuda back end serves multiples of 8")
    check(case(device, CACHED, SHORT, SHORT, dim=13, value_dim=1, rotary_dim=12, **PAGED), backend)


@interpreting_short
def test_values_that_are_a_view_of_the_keys(backend, device, queries):
    arguments = case(device, CACHED, queries, heads=16, kv_heads=1, dim=576, page_size=64, is_causal=True)
    check(arguments | {"v_cache": arguments["k_cache"][..., :512]}, backend)


@interpreting_short
def test_qv_with_512_channels(backend, device, queries):
    how = {"heads": 16, "kv_heads": 1, "qv": True, "value_dim": 512, "page_size": 64, "is_causal": True}
    check(case(device, CACHED, queries, queries, **how), backend)


@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
@pytest.mark.parametrize("queries", [1, 17, *map(uninterpreted, (2, 5, 32, 33, 64, 65, 96, 97, 128, 129, 300))])
def test_query_lengths(backend, device, queries, packed):
    counts = [queries] * 3 if packed else queries
    check(case(device, CACHED, counts, counts, **PAGED), backend)
    if device.type == "cuda":  # without new keys, some queries see none
        check(case(device, CACHED, counts, **PAGED), backend)
        check(case(device, CACHED, counts, page_size=16), backend)


@pytest.mark.parametrize("feature", ["plain", *map(uninterpreted, ("causal", "window", "splits", "fp8", "sinks"))])
def test_a_batch_of_chunks_single_tokens_and_empty_sequences(backend, device, feature):
    queries, cached = [0, 1, 300, 0, 1, 129, 5, 128, 1, 0], [9, 700, 0, 0, 0, 333, 64, 128, 31, 200]
    if device.type == "cpu":
        queries, cached = [0, 1, 129, 0, 5, 0], [9, 130, 20, 0, 0, 70]
    check(case(device, cached, queries, queries, page_size=16, **FEATURES[feature]), backend)


@pytest.mark.uninterpreted
@pytest.mark.parametrize("page_size", [None, 16])
def test_every_length_up_to_257(backend, device, page_size):
    check(case(device, list(range(257)), 1, 1, page_size=page_size, capacity=257), backend)


@interpreting_short
@pytest.mark.parametrize("num_splits", [0, 1, 2, 7, uninterpreted(1000)])
def test_each_key_counts_once_however_the_work_is_split(backend, device, num_splits, queries):
    """Scores are zero and values mark their position, so a key lost among thousands is not lost in the tolerance."""

    def marks(normal):
        position = torch.arange(len(normal))[:, None, None]
        return (position % 64 == torch.arange(64)) * 2.0 ** (position // 64 % 2) + 0 * normal

    cached = [3000, 0, 1, 1023, 1025, 64, 2049] if device.type == "cuda" else [290, 0, 65]
    arguments = case(device, cached, queries, 1, values=marks, num_splits=num_splits, **PAGED)
    arguments["q"].zero_()
    out, _ = check(arguments, backend)
    wrong = ~out.double().isclose(CacheOracle(**arguments).attention()[0], rtol=0.008, atol=0).all(-1)
    assert not wrong.any(), f"other keys are seen {where(wrong)}"


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("cached", "queries"),
    [([40000, *[300] * 20], 1), ([1100] * 70, 1), ([9000, 17], 600), ([5000] * 3 + [90] * 9, [700, 1, 4] * 4)],
    ids=["one long", "several waves", "chunks", "mixed"],
)
def test_enough_work_for_the_whole_card(backend, device, cached, queries):
    how = {"heads": 8, "kv_heads": 2, "dim": 128, "rotary_dim": 64, "tensor_layout": "NHD", **PAGED}
    check(case(device, cached, queries, queries, **how), backend)
