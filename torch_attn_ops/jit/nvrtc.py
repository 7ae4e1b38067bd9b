"""CUDA source to machine code. Needs no GPU and no toolkit."""

import ctypes
import importlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from . import JitError, binding, checked


class Program(NamedTuple):
    """Everything that decides the machine code, but for the compiler's version."""

    name: str
    source: str
    headers: Mapping[str, str]  # by the name under which they are included
    arch: str  # "sm_90a"

    @property
    def flags(self) -> list[str]:
        return [f"-arch={self.arch}", "-std=c++17", "-default-device", "--ptxas-options=-v"]


class Compiled(NamedTuple):
    cubin: bytes
    log: str  # holds ptxas's count of registers and spills


def version() -> str:
    return ".".join(map(str, _release()))


def check() -> None:
    """Raises JitError unless NVRTC compiles. One that lacks its library of builtins still loads and has a version."""
    _compile(Program("a test", "", {}, "sm_80"))


def has_builtins() -> bool:
    """Whether that library opens as NVRTC will open it. If so, `check` would spend 50 ms to say the same."""
    try:
        ctypes.CDLL(_builtins())
    except OSError:
        return False
    return True


def _builtins() -> str:
    """NVRTC opens it by this name alone."""
    return ("nvrtc-builtins64_{}{}.dll" if os.name == "nt" else "libnvrtc-builtins.so.{}.{}").format(*_release())


def libraries() -> list[str]:
    """The files that another process has to load, in this order, to have this very compiler."""
    builtins = _builtins()
    main = Path(importlib.import_module("cuda.pathfinder").load_nvidia_dynamic_lib("nvrtc").abs_path)
    return [str(path) for path in (main.with_name(builtins), main) if path.exists()]


def _release() -> tuple[int, ...]:
    nvrtc = binding("nvrtc")
    try:
        return tuple(checked(nvrtc.nvrtcVersion()))
    except Exception as error:  # the bindings look for the library on the first call, and import more to do so
        raise JitError(f"NVRTC cannot be loaded: {error}") from error


def compile_program(program: Program) -> Compiled:
    """Every kernel is compiled through this, and nothing else is."""
    return _compile(program)


def _compile(program: Program) -> Compiled:
    nvrtc = binding("nvrtc")
    # From 12.9 on NVRTC also caches in the driver's folder, and what it finds there comes without ptxas's log.
    flags = program.flags + (["--no-cache"] if _release() >= (12, 9) else [])
    names, texts = [name.encode() for name in program.headers], [text.encode() for text in program.headers.values()]
    handle = checked(nvrtc.nvrtcCreateProgram(program.source.encode(), program.name.encode(), len(names), texts, names))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(handle, len(flags), [flag.encode() for flag in flags])
        buffer = bytearray(checked(nvrtc.nvrtcGetProgramLogSize(handle)))
        checked(nvrtc.nvrtcGetProgramLog(handle, buffer))
        log = buffer.decode(errors="replace").rstrip("\0\n")
        if status:
            raise JitError(f"NVRTC {version()} cannot compile {program.name} for {program.arch}: {log or status.name}")
        cubin = bytearray(checked(nvrtc.nvrtcGetCUBINSize(handle)))
        checked(nvrtc.nvrtcGetCUBIN(handle, cubin))
        return Compiled(bytes(cubin), log)
    finally:
        nvrtc.nvrtcDestroyProgram(handle)
