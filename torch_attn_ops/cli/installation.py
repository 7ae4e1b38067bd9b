"""What `doctor` says of the driver, the compilers and their caches. Each check raises if its subject is broken."""

import importlib
import os
from pathlib import Path

import torch

from ..jit import cache, files, nvrtc


def gpus() -> str:
    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as error:  # a build without CUDA; no driver, an old one, or no card
        return f"none: {error}"
    return str(torch.cuda.device_count())


def cuda_compiler() -> str:
    nvrtc.check()
    return f"version {nvrtc.version()} loads and compiles"


def triton() -> str:
    imported = f"version {importlib.import_module('triton').__version__} imports"
    if not torch.cuda.is_available():
        return f"{imported}, but has no GPU to run on"
    from ..backends.triton.selfcheck import lack  # which imports Triton

    return f"{imported}, but runs only when named, and only what it has cached. {why}" if (why := lack()) else imported


def kernel_cache() -> str:
    try:
        folder = cache.folder()
    except OSError as error:
        return f"none, so each process compiles: {error}. Set {cache.FOLDER_VARIABLE}"
    finding = _folder(folder, files.PRIVATE)
    entries = cache.entries(folder) if os.access(folder, os.R_OK) else []
    if faults := [fault for entry in entries if (fault := cache.fault(entry))]:
        finding += f"\n    {len(faults)} of {len(entries)} entries will not be used. The first: {faults[0]}"
    return finding


def triton_cache() -> str:
    from ..backends.triton import disk  # which imports Triton

    try:
        return _folder(disk.folder(), files.SHARED)
    except OSError as error:
        return f"none, so each process compiles: {error}. Set TRITON_CACHE_DIR"


def _folder(folder: Path, mode: int) -> str:
    try:
        files.check_folder(folder, mode)
    except OSError as error:
        return f"{folder}, not writable, so each process compiles what it lacks: {error}"
    return f"{folder}, writable"
