"""A process that has run out of memory, has only a part of the card, or shares it with a capture."""

import copy
import importlib
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest
import torch

import torch_attn_ops as attn
from torch_attn_ops.backends.cuda import attention, experiments, variants
from torch_attn_ops.jit import driver

from .cache_cases import assert_unchanged, case
from .cases import DIM, assert_same_bits, random_qkv, uniform
from .conftest import HAS_CUDA, HAS_HOPPER
from .load_cases import QUANTIZED, memory_in_use, steady_calls, training_step

pytestmark = pytest.mark.gpu
needs_cuda = pytest.mark.skipif(not HAS_CUDA, reason="needs the cuda back end")


@contextmanager
def room_for(more):
    """torch's allocator may take only so many more bytes."""
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + more) / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.parametrize("family", ["sage", pytest.param("training", marks=pytest.mark.backward), "decoding"])
def test_out_of_memory_is_torchs_error_and_the_next_call_works(backend, device, family):
    given = dict(zip("qkv", random_qkv(device, 2048, 2048, DIM, heads=48), strict=True))
    if family == "sage":
        given["attn_mask"] = uniform(device, 2048, 2048) > 0.2
        call = partial(attn.sage_with_lse, precision=QUANTIZED)
    elif family == "training":
        call = training_step
    else:
        given, call = case(device, (40,) * 200, 32, 32, heads=32, page_size=16), attn.kvcache_with_lse
    want, kept = call(**given, backend=backend), copy.deepcopy(given)

    # Each further few megabytes let the call get further, and fail at a later allocation.
    in_use, refused = memory_in_use()["tensors"], []
    for room in (int(2**20 * 1.3**step) for step in range(40)):
        try:
            with room_for(room):
                got = call(**given, backend=backend)
            break
        except torch.OutOfMemoryError:
            refused.append(room)
        assert_unchanged(given, kept)
    assert refused
    assert_same_bits(got, want)
    del got
    assert memory_in_use()["tensors"] == in_use


@needs_cuda
def test_a_card_too_full_to_load_a_kernel_is_not_given_up(device, monkeypatch):
    api, probing = driver.api(), importlib.import_module("torch_attn_ops.dispatch.probe")
    call = partial(attn.flash, *random_qkv(device, 70, 70, DIM), backend="cuda")
    want = call()
    for probed in {}, probing._probed:
        monkeypatch.setattr(probing, "_probed", probed)
        variants.load.cache_clear(), attention._plan.cache_clear()
        with monkeypatch.context() as full:
            full.setattr(api, "cuModuleLoadData", lambda cubin: (api.CUresult.CUDA_ERROR_OUT_OF_MEMORY, None))
            with pytest.raises(torch.OutOfMemoryError, match="no room to load"):
                attn.probe(device), call()
        assert_same_bits(call(), want)


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
def test_a_card_too_full_for_triton_raises_the_same_error(backend, device, monkeypatch):
    def refuse(*_, **how):
        raise RuntimeError("Triton Error [CUDA]: out of memory")

    monkeypatch.setattr("triton.JITFunction.run", refuse)
    with pytest.raises(torch.OutOfMemoryError, match="no room to load"):
        attn.flash(*random_qkv(device, 70, 70, DIM), backend=backend)


def test_a_new_thread_whose_first_work_is_a_call(backend, device):
    call = partial(attn.flash, *random_qkv(device, 300, 300, DIM), backend=backend)
    want = call()
    call()  # so the thread's result needs no new memory, which would give it a context
    with ThreadPoolExecutor(1) as pool:
        assert_same_bits(pool.submit(call).result(), want)


@needs_cuda
def test_the_probe_spoils_no_capture_of_another_thread(device):
    card, count = attn.probe(device), torch.zeros(1, device=device)
    variants.load.cache_clear()
    with ThreadPoolExecutor(1) as pool, torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        count += 1
        faults = pool.submit(experiments.run, card).result()
    graph.replay()
    assert (faults, count.item()) == ((None, None), 1)


def on_a_part_of_the_card(backend, current):
    """Behind a slow producer, on 8 multiprocessors: too few for the largest clusters, or for all resident blocks."""
    calls = steady_calls("cuda", backend)
    q, k, v = random_qkv("cuda", 300, 2048, 256)
    calls["clusters"] = partial(attn.sage_with_lse, q, k, v, precision=QUANTIZED, backend=backend)
    want, true_q = {name: call() for name, call in calls.items()}, q.clone()
    q.zero_()
    torch.cuda.synchronize()
    part = torch.cuda.green_contexts.GreenContext.create(num_sms=8, device_id=0)
    if current:
        part.set_context()
        torch.autograd.set_multithreading_enabled(False)  # autograd's thread would not have the context
    with torch.cuda.stream(None if current else part.Stream()):
        torch.cuda._sleep(10**8)
        q.copy_(true_q)
        for name, call in reversed(calls.items()):
            assert_same_bits(call(), want[name])
    if current:
        part.pop_context()


@pytest.mark.skipif(not HAS_HOPPER, reason="needs Hopper")
@pytest.mark.parametrize("current", [False, True], ids=["its stream", "made current"])
@pytest.mark.parametrize("name", ["cuda", "triton"])
def test_a_green_context(name, current):
    program = f"from {__name__} import *; on_a_part_of_the_card({name!r}, {current})"
    subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parents[1], check=True, timeout=300)
