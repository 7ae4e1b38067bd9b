"""Gradients for each dtype and head size, at lengths round the edges of the tiles, and over many tiles."""

import itertools

import pytest
import torch

from .cases import each_align, on_gpu, skip_unless_served, uninterpreted
from .gradient_cases import both_backwards, check_each, check_gradients, dense

pytestmark = pytest.mark.backward

FP16, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32
EDGES = [1, 2, 31, 32, 33, 63, 64, 65, 127, 128, 129, 191, 192, 193, 255, 256, 257, 383, 385, 513]


def swept(backend, cases):
    """Of a long sweep the torch back end gets a sample, since it has no such tiles."""
    return cases[:: 9 if backend == "torch" and len(cases) > 9 else 1]


def variant(precision, dtype, dim, value_dim=None, param=pytest.param):
    name = f"{precision}-{str(dtype).removeprefix('torch.')}-D{dim}_{value_dim or dim}"
    return param(precision, dtype, dim, value_dim or dim, id=name)


@pytest.mark.parametrize(
    ("precision", "dtype", "dim", "value_dim"),
    [
        variant("exact", BF16, 128, param=uninterpreted),
        variant("exact", BF16, 64, param=uninterpreted),
        variant("exact", FP16, 64, param=uninterpreted),
        variant("exact", FP32, 64),
        variant("exact", FP16, 72),
        variant("exact", BF16, 192, 128),
        variant("exact", BF16, 64, 256),
        variant("exact", BF16, 256, param=uninterpreted),
        variant("exact", BF16, 576, 512),
        variant("exact", FP16, 5),
        variant("fp8", BF16, 128, param=uninterpreted),
        variant("fp8", FP16, 64, param=uninterpreted),
        variant("fp8", BF16, 200, 72),
    ],
    indirect=["precision"],
)
def test_dtypes_and_head_sizes(backend, precision, device, dtype, dim, value_dim):
    """One test has all of a variant's calls, so that one process compiles it."""
    skip_unless_served(backend, dtype, dim, value_dim)
    calls = [(70, 133, (1, 1, 1), "NHD") if dim < 200 and dtype != FP32 else (20, 35, (1, 1, 1), "NHD")]
    if device.type == "cuda":
        pairs = zip(EDGES, EDGES[7:] + EDGES[:7], strict=True)
        layout = "NHD" if dim % 16 else "HND"  # Triton compiles anew for which strides are multiples of 16
        calls = [(900, 1100, (2, 16, 8), "NHD"), *((*pair, (2, 2, 2), layout) for pair in pairs)]
    how = {"value_dim": value_dim, "dtype": dtype, "is_causal": True}
    problems = (
        (f"{q_len}x{k_len}", dense(device, q_len, k_len, dim, sizes=sizes, tensor_layout=layout, **how))
        for q_len, k_len, sizes, layout in swept(backend, calls)
    )
    check_each(problems, backend, precision)


@both_backwards
@pytest.mark.thinned
@pytest.mark.parametrize(
    "pairs",
    [
        pytest.param([(65, 1), (1, 129)], id="corners"),
        on_gpu(list(itertools.product(EDGES[::3], EDGES)), id="edges"),
    ],
)
def test_lengths_round_the_edges_of_tiles(backend, precision, device, pairs):
    check_each(((pair, dense(device, *pair)) for pair in swept(backend, pairs)), backend, precision)


@pytest.mark.gpu
def test_every_length(backend, device):
    check_each(((n, dense(device, 258 - n, n)) for n in swept(backend, range(1, 258))), backend)


@each_align
@pytest.mark.parametrize(
    "pairs",
    [
        pytest.param([(100, 33), (33, 130)], id="unequal"),
        on_gpu(list(itertools.product(EDGES[1::3], EDGES[::2])), id="edges"),
    ],
)
def test_causal(backend, device, align, pairs):
    check_each(((pair, dense(device, *pair, is_causal=True, align=align)) for pair in swept(backend, pairs)), backend)


@pytest.mark.parametrize(
    ("heads", "kv_heads"), [(4, 2), uninterpreted(28, 4), uninterpreted(71, 1), on_gpu(40, 8), on_gpu(64, 4)]
)
def test_head_counts(backend, device, heads, kv_heads):
    lengths = (200, 333) if device.type == "cuda" else (5, 20)
    check_gradients(dense(device, *lengths, sizes=(1, heads, kv_heads)), backend)


@pytest.mark.gpu
@both_backwards
@pytest.mark.parametrize("is_causal", [False, True], ids=["full", "causal"])
def test_more_tiles_than_multiprocessors(backend, precision, device, is_causal):
    """A block then takes one tile after another, and many add to the same rows."""
    calls = [(700, 901, (3, 12, 12)), (1100, 515, (4, 24, 8)), (2100, 2100, (1, 4, 1)), (70, 20_001, (1, 2, 2))]
    calls += [(20_001, 70, (1, 2, 1)), (130, 130, (150, 2, 2))]
    problems = ((call, dense(device, *call[:2], sizes=call[2], is_causal=is_causal)) for call in calls)
    check_each(problems, backend, precision)
