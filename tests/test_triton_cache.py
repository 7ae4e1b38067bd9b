"""What only Triton's kernels for the cache have: FP8 by hand, division by the page size, and the cut into jobs."""

import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import torch_attn_ops

from .cache_cases import case, check
from .cache_oracle import E4M3

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402

from torch_attn_ops.backends.triton import e4m3  # noqa: E402
from torch_attn_ops.backends.triton.cache import pages, steps, survey  # noqa: E402
from torch_attn_ops.meta.device import Capabilities  # noqa: E402

CODES = torch.arange(256, dtype=torch.uint8)


@triton.jit
def convert(source, target, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)
    tl.store(target + at, e4m3.narrow(e4m3.widen(tl.load(source + at), tl.float32), target.dtype.element_ty))


def converted(numbers, dtype, device):
    result = torch.empty(len(numbers), dtype=dtype, device=device)
    convert[(1,)](numbers.to(device), result, len(numbers))
    return result.cpu()


def test_every_e4m3_code_widens_exactly(device):
    got, want = converted(CODES, torch.float32, device), CODES.view(E4M3).float()
    assert torch.equal(got.isnan(), want.isnan())
    assert torch.equal(got.nan_to_num().view(torch.int32), want.nan_to_num().view(torch.int32))


def test_e4m3_rounds_once_to_even_and_saturates(device):
    exact = CODES[:127].view(E4M3).float()
    ties = (exact[1:] + exact[:-1]) / 2
    extremes = torch.tensor([1e-45, 1e-30, 449, 464, 480, 1e5, 3e38, torch.inf, torch.nan])
    numbers = torch.cat([exact, ties, ties.nextafter(exact[1:]), ties.nextafter(exact[:-1]), extremes])
    numbers = torch.cat([numbers, -numbers]).repeat(2)[:2048]
    got, want = converted(numbers, torch.uint8, device), numbers.clamp(-448, 448).to(E4M3).view(torch.uint8)
    assert got.view(E4M3)[numbers.isnan()].float().isnan().all()
    assert torch.equal(got[~numbers.isnan()], want[~numbers.isnan()])
    assert len((got & 0x7F).unique()) == 128


def test_the_multiplier_divides_every_position():
    choose = random.Random(0).randrange
    for page_size in [*range(1, 300), *(2**n + more for n in range(9, 30) for more in (-1, 0, 1)), 2**30]:
        _, multiplier, shift = pages.divisor(page_size)
        assert multiplier < 2**31
        last_edge = (2**30 - 1) // page_size * page_size
        for position in 0, page_size - 1, max(last_edge - 1, 0), last_edge, 2**30 - 1, choose(2**30):
            assert position * multiplier >> 30 + shift == position // page_size


@pytest.fixture
def pieces_on_a_large_card(device, monkeypatch):
    """Gives each sequence's number of pieces, and runs nothing after the survey."""

    def pieces(lengths, capacity, **options):
        found = []
        monkeypatch.setattr(steps, "_attend", lambda *arguments: found.append(arguments[4][survey.PIECES.value, :-1]))
        card = Capabilities(device, "", 90, multiprocessors=132)
        plan = steps._plan.__wrapped__
        monkeypatch.setattr(steps, "_plan", lambda call, _, alibi: plan(call, card, alibi))
        q = torch.zeros(len(lengths), 32, 1, 64, dtype=torch.bfloat16, device=device)
        cache = q.new_zeros(64).expand(len(lengths), 8, capacity, 64)
        lengths = torch.tensor(lengths, dtype=torch.int32, device=device)
        torch_attn_ops.kvcache(q, cache, cache, lengths, backend="triton", **options)
        monkeypatch.undo()
        return found[0].tolist()

    return pieces


def test_a_long_sequence_beside_short_ones_is_shared_out(pieces_on_a_large_card):
    long, *short = pieces_on_a_large_card([2**17] + [1024] * 63, 2**17)
    assert long * 8 >= 132
    assert set(short) == {1}


def test_the_capacity_and_keys_out_of_the_window_do_not_count(pieces_on_a_large_card):
    lengths = [5000, 100, 0]
    pieces = pieces_on_a_large_card(lengths, 5000)
    assert pieces[0] > 1
    assert pieces_on_a_large_card(lengths, 2**20) == pieces
    assert pieces_on_a_large_card([2**20, 100, 0], 2**20, window_size=(4999, 0)) == pieces


def test_more_sequences_than_the_survey_takes_at_once(device, monkeypatch):
    if device.type == "cpu":  # in the interpreter a smaller block does for a larger batch
        monkeypatch.setattr(survey, "SEQUENCE_BLOCK", tl.constexpr(2))
    batch = survey.SEQUENCE_BLOCK.value + 1
    check(case(device, [200] * batch, heads=2, kv_heads=1, num_splits=2), "triton")


COLD_CAPTURE = """
import copy, torch, torch_attn_ops
from tests.cache_cases import assert_appended, assert_attended, case

arguments = case("cuda", [3000, 0, 37], new=1, page_size=16, rotary_dim=64)
before, graph = copy.deepcopy(arguments), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    out, lse = torch_attn_ops.kvcache_with_lse(**arguments, backend="triton")
graph.replay()
assert_appended(arguments, before)
assert_attended(out, lse, arguments)
"""


@pytest.mark.gpu
def test_a_capture_as_the_first_call_compiles_every_kernel(tmp_path):
    environment = os.environ | {"TRITON_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", COLD_CAPTURE], env=environment, cwd=Path(__file__).parents[1], check=True)
    assert {path.stem for path in tmp_path.glob("*/*.cubin")} == {"survey", "append", "turn_rows", "attend", "merge"}
