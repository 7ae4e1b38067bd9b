"""Clocks and memory gauges for functions that run on the CPU or on the current GPU."""

import statistics
from collections.abc import Callable, Mapping
from typing import Generic, TypeVar

import torch

from ..integrations._measuring import ROUNDS, SECONDS, run_on_cpu, taking_turns, time_calls

__all__ = ["ROUNDS", "SECONDS", "Replay", "peak_memory", "time_calls", "time_on_host"]

T = TypeVar("T")

HOST_CALLS = 50  # few enough that the GPU's queue never fills and blocks the host


class Replay(Generic[T]):
    """A function, captured in a CUDA graph. Calling this replays it, and gives the tensors that it wrote."""

    def __init__(self, function: Callable[[], T]) -> None:
        self._function = function  # keeps alive the tensors that the graph reads
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph):
            self._result = function()

    def __call__(self) -> T:
        self._graph.replay()
        return self._result


def time_on_host(calls: Mapping[str, Callable[[], object]], device: torch.device, rounds: int = 20) -> dict[str, float]:
    """Each function's median time until it returns, in seconds, whatever the GPU still has to do."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for name in taking_turns(list(calls), rounds):
        torch.get_device_module(device).synchronize()
        samples[name] += run_on_cpu(calls[name], HOST_CALLS)[0]
    return {name: statistics.median(times) for name, times in samples.items()}


def peak_memory(call: Callable[[], object]) -> int:
    """The most bytes of GPU memory that a call holds at once, its result included."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before
