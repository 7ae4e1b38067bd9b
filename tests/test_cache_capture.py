"""`kvcache` in CUDA graphs and on streams, where only the device knows the lengths."""

import copy
import random
from dataclasses import dataclass, field
from functools import partial

import pytest
import torch

from torch_attn_ops import kvcache_with_lse

from . import cache_oracle
from .cache_cases import (
    EVERY_FEATURE,
    LONG,
    assert_appended,
    assert_attended,
    assert_same_results,
    case,
    check,
    rotary_tables,
    short_and_long,
)
from .cases import assert_right
from .ops_helpers import bounds, randn

SLOTS, HEADS, KV_HEADS, DIM, PAGE = 4, 4, 2, 64, 16
PAGED = {"page_size": PAGE, "is_causal": True}


def captured(call):
    """A function that replays the call and returns its results. The call is first made once, eagerly."""
    call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = call()

    def replay():
        graph.replay()
        return results

    return replay


def overwrite(arguments, values):
    for name, x in arguments.items():
        if isinstance(x, torch.Tensor):
            x.copy_(values[name])


@dataclass
class Request:
    prompt: int
    steps: int
    first_key: int  # in the stream of all requests' tokens
    done: int = 0
    pages: list = field(default_factory=list)


class Server:
    """Keeps a paged cache for requests that come and go. A page that it frees is filled with NaN."""

    def __init__(self, device, steps, longest_prompt, longest_answer):
        self.draw = random.Random(0)
        self.queues, total = [[] for _ in range(SLOTS)], 0
        for queue in self.queues:
            while left := steps - sum(request.steps for request in queue):
                prompt = self.draw.choice([0, self.draw.randint(1, 40), self.draw.randint(1, longest_prompt)])
                queue.append(Request(prompt, min(left, self.draw.randint(1, longest_answer)), total))
                total += prompt + queue[-1].steps
        self.requests = [request for queue in self.queues for request in queue]
        width = -(-(longest_prompt + longest_answer) // PAGE)
        self.free = self.draw.sample(range(SLOTS * width + 1), SLOTS * width + 1)
        self.cos, self.sin = rotary_tables(device, width * PAGE, DIM, torch.bfloat16)
        shapes = (SLOTS, steps, HEADS, DIM), (total, KV_HEADS, DIM), (total, KV_HEADS, DIM)
        self.q, self.k, self.v = randn(*shapes, device=device, dtype=torch.bfloat16)
        self.key_bounds = bounds([request.prompt + request.steps for request in self.requests], device)
        self.turned_k = self.turned(self.k, cu_seqlens=self.key_bounds)
        self.pool = self.k.new_full((2, len(self.free), PAGE, KV_HEADS, DIM), torch.nan)
        self.table = torch.full((SLOTS, width), -1, dtype=torch.int32, device=device)
        self.lengths = torch.zeros(SLOTS, dtype=torch.int32, device=device)
        self.tokens = [self.q.new_zeros(SLOTS, 1, heads, DIM) for heads in (HEADS, KV_HEADS, KV_HEADS)]

    def turned(self, x, **where):
        return cache_oracle.rotary(x, self.cos, self.sin, interleaved=True, **where).to(x.dtype)

    def attend(self, backend):
        q, k, v = self.tokens
        options = {"rotary_cos": self.cos, "rotary_sin": self.sin, "is_causal": True, "tensor_layout": "NHD"}
        return kvcache_with_lse(
            q, *self.pool, self.lengths, k=k, v=v, page_table=self.table, backend=backend, **options
        )

    def prepare(self, step):
        """Nothing here waits for the device."""
        self.tokens[0][:, 0] = self.q[:, step]
        for slot, queue in enumerate(self.queues):
            if queue[0].done == queue[0].steps:
                for page in queue.pop(0).pages:
                    self.release(page)
                self.table[slot].fill_(-1)
            request = queue[0]
            length = request.prompt + request.done
            while len(request.pages) * PAGE <= length:
                self.grow(slot, request)
            if self.draw.random() < 0.1:
                self.move(slot, request, self.draw.randrange(len(request.pages)))
            self.lengths[slot].fill_(length)
            for token, stream in zip(self.tokens[1:], (self.k, self.v), strict=True):
                token[slot, 0] = stream[request.first_key + length]
            request.done += 1

    def grow(self, slot, request):
        start, page = len(request.pages) * PAGE, self.free.pop()
        self.table[slot, len(request.pages)].fill_(page)
        request.pages.append(page)
        count = min(max(request.prompt - start, 0), PAGE)
        for cache, stream in zip(self.pool, (self.turned_k, self.v), strict=True):
            cache[page, :count] = stream[request.first_key + start :][:count]

    def move(self, slot, request, index):
        old, new = request.pages[index], self.free.pop()
        self.pool[:, new] = self.pool[:, old]
        self.table[slot, index].fill_(new)
        request.pages[index] = new
        self.release(old)

    def release(self, page):
        self.pool[:, page].fill_(torch.nan)
        self.free.insert(self.draw.randint(0, len(self.free)), page)


@pytest.mark.uninterpreted
def test_one_graph_serves_while_sequences_end_start_and_change_pages(backend, device):
    """Every step is held to one causal prefill of its request. With no GPU the steps are eager, and fewer."""
    steps, *longest = (1000, 900, 200) if device.type == "cuda" else (40, 60, 20)
    server = Server(device, steps, *longest)
    attend, outs, lses = partial(server.attend, backend), [], []
    for step in range(steps):
        server.prepare(step)
        if step == 0 and device.type == "cuda":
            attend = captured(attend)
        out, lse = attend()
        outs.append(out.clone())
        lses.append(lse.clone())
    assert len(server.requests) > 2 * SLOTS
    answers = bounds([request.steps for request in server.requests], device)
    q = server.turned(server.q.flatten(0, 1), cu_seqlens=answers, offsets=[each.prompt for each in server.requests])
    out, lse = torch.cat(outs, 1).flatten(0, 1), torch.cat(lses, 2).transpose(0, 1).flatten(1)
    packing = {"cu_seqlens_q": answers, "cu_seqlens_k": server.key_bounds}
    assert_right(out, lse, q, server.turned_k, server.v, "exact", is_causal=True, **packing)


@pytest.mark.gpu
@pytest.mark.parametrize("features", [PAGED, EVERY_FEATURE], ids=["paged", "every feature"])
def test_a_captured_packed_call_follows_every_tensor_and_recovers_from_a_fault(backend, device, features):
    def batch(seed, cached, counts, faulty=()):
        arguments = case(device, cached, counts, counts, capacity=1200, filler=3.0, seed=seed, **features)
        if "rotary_cos" in arguments:
            arguments["rotary_cos"], arguments["rotary_sin"] = rotary_tables(device, 400, 32, torch.bfloat16)
        arguments["cache_seqlens"][list(faulty)] = 1200
        return arguments, faulty

    arguments, _ = batch(0, [5, 5, 5], [100, 100, 100])
    replay = captured(partial(kvcache_with_lse, **arguments, backend=backend))
    for values, faulty in [
        batch(1, [900, 0, 70], [1, 298, 1]),
        batch(2, [900, 40, 70], [LONG, 20, LONG], faulty=[0, 1]),
        batch(3, [0, 1, 900], [0, 0, 300]),
        batch(4, [1000, 1000, 1000], [129, 128, 43]),
    ]:
        overwrite(arguments, values)
        before = copy.deepcopy(arguments)
        results = replay()
        assert_appended(arguments, before)
        assert_attended(*results, arguments, faulty)


@pytest.mark.gpu
@short_and_long
@pytest.mark.parametrize("capture", [False, True], ids=["eager", "captured"])
def test_lengths_written_by_the_kernel_just_before(backend, device, capture, queries):
    """A kernel that may start before its predecessor has ended must wait before it reads anything of the call."""
    arguments = case(device, [700, 0, 37], queries, queries, **PAGED)
    stale = copy.deepcopy(arguments)
    want = check(arguments, backend)
    # The lengths are the last words that one long kernel writes.
    words = torch.zeros(2**24, dtype=torch.int32, device=device)
    source = torch.cat([words[:-4], arguments["cache_seqlens"], words[:1]])

    def step():
        words.zero_()
        torch.add(source, 0, out=words)
        return kvcache_with_lse(**stale | {"cache_seqlens": words[-4:-1]}, backend=backend)

    run = captured(step) if capture else step
    for got in [[x.clone() for x in run()] for _ in range(5)]:
        if backend == "torch":  # in a capture it pads the sequences otherwise, which changes the order of sums
            assert_attended(*got, arguments)
        else:
            assert_same_results(got, want)


@pytest.mark.gpu
@short_and_long
def test_a_side_stream_behind_a_slow_producer(backend, device, queries):
    values = case(device, [700, 0, 37], queries, queries, **PAGED)
    arguments = case(device, [0, 0, 0], queries, queries, capacity=721 + queries, seed=1, **PAGED)
    want = check(copy.deepcopy(values), backend)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        overwrite(arguments, values)
        got = kvcache_with_lse(**arguments, backend=backend)
    torch.cuda.synchronize()
    assert_same_results(got, want)


@pytest.mark.gpu
def test_split_calls_on_two_streams_share_nothing(backend, device):
    calls = [case(device, [6000, 900], 1, 1, num_splits=8, seed=seed, **PAGED) for seed in (0, 1)]
    wanted, streams, results = [check(each, backend) for each in calls], [torch.cuda.Stream() for _ in calls], []
    torch.cuda.synchronize()
    for arguments, stream in zip(calls, streams, strict=True):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(50_000_000)  # so that both have their calls queued before either starts
            results.append([kvcache_with_lse(**arguments, backend=backend) for _ in range(20)])
    torch.cuda.synchronize()
    for want, repeats in zip(wanted, results, strict=True):
        for got in repeats:
            assert_same_results(got, want)
