"""What a call costs beside its arithmetic: the host's time, and compiling on first use."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from . import timing
from .contenders import SDPA, Problem
from .measure import prepare
from .shapes import Shape

TINY = Shape(1, 2, 2, 128, 128, 64)
FIRST_CALL_SIZES = {"cuda": (1, 16, 8192, 128), "cpu": (1, 2, 128, 64)}  # on a GPU, enough for sage to quantize
CACHE_VARIABLES = ("TORCH_ATTN_OPS_CACHE", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")  # NVRTC keeps a cache in the last

# The clock starts after torch and CUDA are up, and before this package is imported, so this cannot be a module of it.
FIRST_CALL = """
import json, sys, time, torch
device, dtype, size, backend = json.loads(sys.argv[1])
q = torch.randn(size, dtype=getattr(torch, dtype), device=device)
wait = torch.get_device_module(q.device).synchronize
wait(q.device)
start = time.perf_counter()
import torch_attn_ops
torch.ops.attn.sage(q, q, q, backend=backend)
wait(q.device)
print(time.perf_counter() - start)
"""


@dataclass(frozen=True)
class Overhead:
    host_seconds: dict[str, float]  # of a tiny eager call, by contender
    first_call_seconds: dict[str, float]  # of sage in a new process, with an "empty_cache" and a "full_cache"
    faults: dict[str, str]


@torch.no_grad()
def measure(names: Sequence[str], device: torch.device, dtype: torch.dtype, backend: str) -> Overhead:
    # Pinning one of SDPA's back ends takes host time of its own, so plain SDPA stands for all of them.
    names = ["sdpa", *(name for name in names if name not in SDPA)]
    entries, faults = prepare(names, Problem(*TINY.inputs(dtype, device), TINY.is_causal, backend))
    host = timing.time_on_host({name: entry.call for name, entry in entries.items()}, device)
    try:
        first_calls = _first_calls(device, dtype, backend)
    except subprocess.CalledProcessError as error:
        first_calls, faults["first call"] = {}, f"{error.stderr.strip()} (exit status {error.returncode})"
    return Overhead(host, first_calls, faults)


def _first_calls(device: torch.device, dtype: torch.dtype, backend: str) -> dict[str, float]:
    arguments = [str(device), str(dtype).removeprefix("torch."), FIRST_CALL_SIZES[device.type], backend]
    command = [sys.executable, "-c", FIRST_CALL, json.dumps(arguments)]
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {name: str(Path(folder, name)) for name in CACHE_VARIABLES}
        environment["PYTHONPATH"] = os.pathsep.join(sys.path)
        return {
            state: float(subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout)
            for state in ("empty_cache", "full_cache")
        }
