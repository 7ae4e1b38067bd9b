"""Triton with a cache that is damaged, full or read-only, and without the tools that it compiles with."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import pytest

triton = pytest.importorskip("triton")

from triton.runtime.build import compile_module_from_src  # noqa: E402
from triton.runtime.cache import FileCacheManager, get_cache_manager, get_dump_manager  # noqa: E402

from torch_attn_ops.backends.triton import availability, disk, selfcheck  # noqa: E402
from torch_attn_ops.cli.installation import triton_cache  # noqa: E402

from . import breakage  # noqa: E402
from .triton_compiler import AbsentCard  # noqa: E402

KERNEL = {"k.cubin": b"\x7fELF" * 500, "k.json": b'{"name": "k"}'}
MODULE = """#include <Python.h>
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "built", "from C"};
PyMODINIT_FUNC PyInit_built(void) { return PyModule_Create(&definition); }
"""


class TheirManager(FileCacheManager):
    pass


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    tmp_path.chmod(0o777)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRITON_CACHE_DIR", "cache")
    return Path("cache")


def store():
    """As Triton's compiler does. Gives what it then reads back."""
    manager = disk.CheckedCache("KEY")
    group = {name: manager.put(contents, name) for name, contents in KERNEL.items()}
    manager.put_group("k.json", group)
    return contents_of(group)


def look_up(manager=disk.CheckedCache):
    group = manager("KEY").get_group("k.json")
    return group and contents_of(group)


def contents_of(group):
    return {name: Path(path).read_bytes() for name, path in group.items()}


@pytest.mark.parametrize("damage", breakage.DAMAGE)
def test_damage_to_any_file_is_a_miss_and_is_mended(folder, damage):
    store()
    paths = list(folder.glob("KEY/*"))
    assert len(paths) == 6
    for path in paths:
        breakage.DAMAGE[damage](path)
        assert look_up() is None, path
        assert store() == look_up() == KERNEL


def test_a_strangers_file_is_a_miss(folder, monkeypatch):
    store()
    breakage.give_to_a_stranger(folder / "KEY" / "k.cubin", monkeypatch)
    assert look_up() is None


def test_one_kernel_does_not_pass_for_another(folder):
    store()
    (folder / "KEY").rename(folder / "OTHER")
    assert disk.CheckedCache("OTHER").get_group("k.json") is None


def test_triton_can_read_the_folder_and_it_can_be_shipped(folder, monkeypatch):
    with breakage.umask(0):
        store()
    assert look_up(FileCacheManager) == KERNEL
    assert set(breakage.modes(Path())) == {0o755, 0o644}
    monkeypatch.setenv("TRITON_CACHE_DIR", str(folder.rename("shipped")))
    with breakage.bound_by_modes():
        assert look_up() == KERNEL


@pytest.mark.parametrize("name", ["file", "file/below", "", "~/.triton/cache"])
def test_a_path_that_cannot_be_a_folder_only_costs_a_compile(tmp_path, monkeypatch, name):
    Path("file").touch()
    breakage.lose_home(monkeypatch)
    monkeypatch.setenv("TRITON_CACHE_DIR", name)
    assert store() == KERNEL
    assert look_up() is None
    assert "each process compiles" in triton_cache()
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_a_disk_that_fills_half_way_keeps_no_part_of_a_kernel(folder, monkeypatch):
    write = disk.files.write

    def write_to_a_small_disk(path, *rest):
        with breakage.disk_with_room_for(1000 if folder in path.parents else 10**6):
            write(path, *rest)

    monkeypatch.setattr(disk.files, "write", write_to_a_small_disk)
    assert store() == KERNEL
    assert look_up() is look_up(FileCacheManager) is None


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs a C compiler")
def test_a_truncated_module_is_built_again(folder, tmp_path, monkeypatch):
    with disk.guarded():
        compile_module_from_src(MODULE, "built")
        # A copy, because this process has the first one mapped. Loading half a library ends in SIGBUS.
        monkeypatch.setenv("TRITON_CACHE_DIR", str(shutil.copytree(folder, tmp_path / "copy")))
        (library,) = tmp_path.glob("copy/*/*.so")
        size = library.stat().st_size
        breakage.DAMAGE["truncated"](library)
        assert compile_module_from_src(MODULE, "built").__doc__ == "from C"
    assert library.stat().st_size == size


def test_other_kernels_and_other_managers_are_left_alone(monkeypatch):
    def manager():
        return type(get_cache_manager("00"))

    monkeypatch.setenv("TRITON_DUMP_DIR", "dump")
    elsewhere = []
    with disk.guarded():
        assert manager() is disk.CheckedCache
        assert type(get_dump_manager("00")) is FileCacheManager
        thread = threading.Thread(target=lambda: elsewhere.append(manager()))
        thread.start()
        thread.join()
    assert [manager(), *elsewhere] == [FileCacheManager] * 2
    monkeypatch.setenv("TRITON_CACHE_MANAGER", f"{__name__}:TheirManager")
    with disk.guarded():
        assert manager() is TheirManager


LAUNCHES = """
import json, os, sys, torch, triton
from pathlib import Path
from tests.breakage import DAMAGE
from tests.triton_compiler import capabilities, compiling_for
from torch_attn_ops.backends.triton.launch import launch
from torch_attn_ops.backends.triton.selfcheck import _square

hits, cubins, folder = [], set(), Path(os.environ["TRITON_CACHE_DIR"])
triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)

def as_a_new_process():
    _square.device_caches.clear()
    with compiling_for(90) as kernels:
        launch(_square, capabilities(90), 1, torch.empty(256, dtype=torch.bfloat16), torch.empty(256), 16)
    cubins.add(kernels[0].asm["cubin"])

as_a_new_process()
for pattern, damage in ("*.cubin", "flipped bit"), ("_square.json", "truncated"), ("__grp__*.json", "emptied"):
    DAMAGE[damage](next(folder.glob(f"*/{pattern}")))
    as_a_new_process()
as_a_new_process()
os.environ["TRITON_CACHE_DIR"] = sys.executable
as_a_new_process()
print(json.dumps([hits, len(cubins)]))
"""


def test_launches_compile_the_same_kernel_whatever_the_cache_holds(tmp_path):
    (tmp_path / "tmp").mkdir()
    variables = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path / "cache"), "TMPDIR": str(tmp_path / "tmp")}
    command = [sys.executable, "-c", LAUNCHES]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[1], env=os.environ | variables)
    assert json.loads(output) == [[False, False, False, False, True, False], 1]
    assert not list(tmp_path.glob("tmp/torch_attn_ops-*"))


@pytest.fixture
def lack(monkeypatch):
    """Why "auto" passes the back end over, on a GPU whose driver module Triton has in its cache."""
    monkeypatch.setattr(triton.runtime.driver, "_active", AbsentCard(90))
    monkeypatch.setattr(selfcheck, "_square", triton.JITFunction(selfcheck._square.fn))
    monkeypatch.setenv("CC", sys.executable)

    def asked():
        assert availability._start_fault.__wrapped__(on_cpu=False) is None  # so a call that names it may still run
        return selfcheck.lack()

    assert asked() is None
    return asked


def test_without_room_for_temporary_files_the_back_end_is_passed_over(lack, monkeypatch):
    with breakage.disk_with_room_for(1000):
        fault = lack()
    assert "temporary folder" in fault
    monkeypatch.setattr(tempfile, "tempdir", "gone")
    assert "temporary folder" in lack()


def test_a_triton_that_builds_launchers_is_passed_over_without_a_c_compiler(lack, monkeypatch):
    monkeypatch.setattr(selfcheck.driver, "make_launcher", None, raising=False)
    assert lack() is None
    monkeypatch.setenv("CC", "no-such-compiler")
    assert "needs a C compiler" in lack()
    monkeypatch.delenv("CC")
    monkeypatch.setenv("PATH", "")
    assert "needs a C compiler" in lack()
