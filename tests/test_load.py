"""What a server or a training job does for days. Each test has a short form, and a `long` one."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import torch_attn_ops as attn

from .cases import DIM, L1_LIMITS, ROUNDING, assert_same_bits, attend_with_lse, relative_l1
from .conftest import BACKENDS
from .gradient_cases import FP8_L1
from .load_cases import ChangingCalls, as_words, memory_in_use, steady_calls

KERNELS = [name for name in BACKENDS if name != "torch"]
pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("backend", KERNELS, indirect=True)]
# Python's and malloc's pools move a little. One object, or 250 bytes, kept by each of 10,000 calls would be more.
SLACK = {"objects": 2000, "host": 2 << 20, "tensors": 0, "card": 0}


def short_and_long(name, short, long):
    return pytest.mark.parametrize(name, [short, pytest.param(long, marks=pytest.mark.long)])


def assert_no_growth(before, record_property):
    growth = {name: now - before[name] for name, now in memory_in_use().items()}
    record_property("growth", growth)
    assert all(growth[name] <= SLACK[name] for name in growth), growth


@pytest.mark.backward
@short_and_long("replays", 500, 100_000)
def test_replays_keep_their_bits_and_no_memory(backend, device, replays, record_property):
    calls = steady_calls(device, backend).values()
    want = as_words(x for call in calls for x in call())
    right = torch.zeros((), dtype=torch.int64, device=device)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = [x for call in calls for x in call()]
        right += (as_words(results) == want).all()
        for x in results:  # or a kernel that did not run would leave the right result
            x.fill_(torch.nan)
    for _ in range(2000):  # which fills the driver's queue
        graph.replay()
    assert right.item() == 2000
    before = memory_in_use()
    for _ in range(replays):
        graph.replay()
    assert right.item() == 2000 + replays
    assert_no_growth(before, record_property)


@pytest.mark.long
@pytest.mark.backward
def test_changing_shapes_keep_their_bits_and_no_memory(backend, device, backends_run, record_property):
    call, known, counted = ChangingCalls(device, backend), 5000, 10_000
    sums = torch.zeros(2, counted, dtype=torch.int64, device=device)

    def run(numbers, row):
        for n in numbers:
            sums[row, n] = as_words(call(n)).sum()
            assert set(backends_run) == {backend}
            backends_run.clear()

    # The first calls fill the bounded caches of plans. Half of those that are counted repeat them.
    order = random.Random(0).sample(range(counted), counted)
    run(range(known), 0)
    before = memory_in_use()
    run(order, 1)
    assert_no_growth(before, record_property)
    assert_same_bits(sums[1, :known], sums[0, :known])
    assert len(sums[1].unique()) == counted


@pytest.mark.backward
@short_and_long("rounds", 20, 500)
def test_four_threads_on_four_streams(backend, device, rounds):
    calls = [list(steady_calls(device, backend, seed).values()) for seed in range(4)]
    changing, start = ChangingCalls(device, backend), threading.Barrier(4)

    def step(thread, n):
        return as_words([*calls[thread][n % 4](), *changing(4 * n + thread)]).sum()

    def work(thread):
        with torch.cuda.stream(torch.cuda.Stream()):
            start.wait()
            return torch.stack([step(thread, n) for n in range(rounds)]).tolist()

    torch.cuda.synchronize()
    with ThreadPoolExecutor(4) as pool:  # first, so that the threads also race to load kernels and make plans
        together = list(pool.map(work, range(4)))
    assert together == [[step(thread, n).item() for n in range(rounds)] for thread in range(4)]


@pytest.mark.backward
@pytest.mark.precisions("exact", "int8_fp8", "fp8")
@short_and_long("tokens", 20_001, 1_000_000)
def test_a_very_long_sequence_trains(backend, precision, device, tokens, record_property):
    torch.manual_seed(0)
    q, k, v, grad_out = (torch.randn(1, 1, tokens, DIM, dtype=torch.bfloat16, device=device) for _ in range(4))
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out, _ = attend_with_lse(*leaves, is_causal=True, precision=precision, backend=backend)
    got = torch.autograd.grad(out, leaves, grad_out)
    record_property("peak in q's sizes", (torch.cuda.max_memory_allocated() - before) / q.nbytes)
    assert all(x.isfinite().all() for x in (out, *got))

    # A whole row or column of the scores fits in float64. A column needs every row's lse and out, which come from
    # `flash`, and are checked in the rows.
    exact_out, exact_lse = (x[0, 0].double() for x in attn.flash_with_lse(q, k, v, is_causal=True, backend=backend))
    q, k, v, grad_out = (x[0, 0].double() for x in (q, k, v, grad_out))
    every, some = torch.arange(tokens, device=device), torch.linspace(9, tokens - 1, 32, device=device).long()

    def scores(rows, columns):
        return (q[rows] @ k[columns].T * DIM**-0.5).masked_fill_(rows[:, None] < columns, -torch.inf)

    def score_gradients(weights, rows, columns, outs):
        return weights * (grad_out[rows] @ v[columns].T - (grad_out[rows] * outs).sum(1, keepdim=True)) * DIM**-0.5

    across, down = scores(some, every).softmax(1), (scores(every, some) - exact_lse[:, None]).exp()
    torch.testing.assert_close(exact_lse[some], scores(some, every).logsumexp(1), atol=1e-3, rtol=0)
    wanted = {
        "exact out": (exact_out, across @ v, L1_LIMITS["exact"][0]),
        "out": (out[0, 0], across @ v, L1_LIMITS[precision][0]),
    }
    limit = FP8_L1 if precision == "fp8" else ROUNDING[torch.bfloat16]
    wanted["dq"] = got[0][0, 0], score_gradients(across, some, every, across @ v) @ k, limit
    wanted["dk"] = got[1][0, 0], score_gradients(down, every, some, exact_out).T @ q, limit
    wanted["dv"] = got[2][0, 0], down.T @ grad_out, limit
    # Each row counts alike, though the long ones have far smaller numbers.
    errors = {
        name: relative_l1(x[some] / want.norm(dim=1)[:, None], want / want.norm(dim=1)[:, None])
        for name, (x, want, _) in wanted.items()
    }
    record_property("errors", errors)
    assert all(errors[name] <= limit for name, (*_, limit) in wanted.items()), errors
