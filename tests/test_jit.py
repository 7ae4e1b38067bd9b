"""NVRTC and its disk cache, which need no GPU."""

import subprocess
import sys
from pathlib import Path

import pytest

from torch_attn_ops.jit import JitError, cache, nvrtc

pytest.importorskip("cuda.bindings")

SOURCE = '#include "a/value.cuh"\nextern "C" __global__ void fill(int* x) { *x = VALUE; }'
PROGRAM = nvrtc.Program("fill", SOURCE, {"a/value.cuh": "#define VALUE 7"}, "sm_90a")


def without_torch(script):
    """The command that runs a script with PROGRAM and the modules of `jit`, imported on its own to spare it torch."""
    start = f"import sys; sys.path.append({str(Path(cache.__file__).parents[1])!r}); from jit import cache, nvrtc"
    compiler = f"import ctypes; list(map(ctypes.CDLL, {nvrtc.libraries()!r}))"  # torch would have loaded it
    return [sys.executable, "-c", f"{start}\n{compiler}\nPROGRAM = nvrtc.{PROGRAM!r}\n{script}"]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    path = tmp_path / "kernels of 'Zoë' $HOME"
    monkeypatch.setenv(cache.FOLDER_VARIABLE, str(path))
    return path


@pytest.fixture
def compiled(monkeypatch):
    """The programs that have reached the compiler."""
    programs, compile_program = [], nvrtc.compile_program
    monkeypatch.setattr(nvrtc, "compile_program", lambda program: programs.append(program) or compile_program(program))
    return programs


def test_a_program_is_compiled_once(folder, compiled):
    first = cache.cubin(PROGRAM)
    assert first.startswith(b"\x7fELF")
    assert cache.cubin(PROGRAM) == first
    assert len(compiled) == len(list(folder.iterdir())) == 1


@pytest.mark.parametrize(
    "change",
    [
        {"source": SOURCE.replace("= VALUE", "= -VALUE")},
        {"headers": {"a/value.cuh": "#define VALUE 8"}},
        {"arch": "sm_80"},
    ],
    ids=["source", "header", "flags"],
)
def test_the_key_covers_the_program(folder, change):
    assert cache.cubin(PROGRAM) != cache.cubin(PROGRAM._replace(**change))


def test_the_key_covers_the_compiler(folder, compiled, monkeypatch):
    cache.cubin(PROGRAM)
    monkeypatch.setattr(nvrtc, "version", lambda: "99.0")
    cache.cubin(PROGRAM)
    assert len(compiled) == 2


def test_eight_processes_compile_at_once(folder, compiled):
    # They all start compiling when their input ends.
    command = without_torch("nvrtc.version(); sys.stdin.read(); sys.stdout.buffer.write(cache.cubin(PROGRAM))")
    racers = [subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in range(8)]
    for racer in racers:
        racer.stdin.close()
    results = set()
    for racer in racers:
        with racer:
            results.add(racer.stdout.read())
    assert results == {cache.cubin(PROGRAM)}
    assert not compiled
    assert len(list(folder.iterdir())) == 1


def test_a_compile_error_shows_the_log(folder):
    with pytest.raises(JitError, match=r'(?s)cannot compile fill for sm_90a.*"VALUE" is undefined'):
        cache.cubin(PROGRAM._replace(headers={"a/value.cuh": ""}))
    assert not folder.exists()


def test_missing_bindings_are_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings.nvrtc", None)
    with pytest.raises(JitError, match="the cuda-bindings package cannot be imported"):
        nvrtc.version()
