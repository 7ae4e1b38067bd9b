"""`build` on a broken machine, and who can read what it makes."""

import tempfile
from pathlib import Path

import pytest

from torch_attn_ops.backends.cuda import catalog, variants
from torch_attn_ops.jit import build, cache, nvrtc

from . import breakage
from .cli import run
from .test_jit import PROGRAM
from .test_jit_build import OTHER


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """An empty one, in which `build` makes only the probe's tiny kernel."""
    monkeypatch.setattr(catalog, "variants", lambda selection, arch: [variants.Probe()])
    monkeypatch.delenv(cache.FOLDER_VARIABLE, raising=False)
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    tmp_path.chmod(0o755)
    return tmp_path


def test_the_default_folder_is_private(home):
    with breakage.umask(0):
        run("build")
    assert breakage.modes(home) == [0o755, 0o700, 0o644]


@pytest.mark.parametrize("by_variable", [False, True])
def test_others_can_read_a_named_folder_but_not_write_to_it(home, monkeypatch, by_variable):
    if by_variable:
        monkeypatch.setenv(cache.FOLDER_VARIABLE, "opt/kernels")
    with breakage.umask(0):
        assert "closed" not in run("build", *["--cache", "opt/kernels"] * (not by_variable)).stdout
    assert breakage.modes(home) == [0o755, 0o755, 0o644]

    Path("opt").rename("shipped")
    monkeypatch.setenv(cache.FOLDER_VARIABLE, "shipped/kernels")
    monkeypatch.delattr(nvrtc, "compile_program")
    program = variants.Probe().program(90)
    with breakage.bound_by_modes():
        assert cache.cubin(program).startswith(b"\x7fELF")


def test_a_named_folder_that_was_private_stays_so_and_build_says_it(home):
    Path("kernels").mkdir(0o700)
    assert "closed to other users" in run("build", "--cache", "kernels").stdout
    assert breakage.modes(home)[0] == 0o700


def test_a_user_without_a_home_is_told(home, monkeypatch):
    breakage.lose_home(monkeypatch)
    assert "no home folder" in run("build", status=1).stderr
    assert not list(home.iterdir())


def test_a_full_disk_is_named(home, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(home))
    with breakage.disk_with_room_for(1000):
        said = run("build", "--cache", home, status=1).stderr
    assert "cannot be filled: [Errno 27]" in said
    assert not list(home.iterdir())


def test_a_disk_that_fills_during_a_job_is_named(home, monkeypatch):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))\n"
    monkeypatch.setattr(build, "_LAUNCHER", limit + build._LAUNCHER)
    (outcome,) = build.fill([PROGRAM], home)
    assert not outcome.stored
    assert "File too large" in outcome.log
    assert not list(home.iterdir())


def test_a_killed_job_costs_only_its_own_kernel(home, monkeypatch):
    kill = "import os, sys\nif sys.argv[1] == '0.json': os.replace = lambda *_: os.kill(os.getpid(), 9)\n"
    with monkeypatch.context() as patch:
        patch.setattr(build, "_LAUNCHER", kill + build._LAUNCHER)
        killed, built = build.fill([PROGRAM, OTHER], home, jobs=1)
    assert (killed.stored, built.stored) == (False, True)
    assert "FAILED" in killed.log
    assert build.missing([PROGRAM, OTHER], home) == [PROGRAM]
    assert build.fill([PROGRAM], home)[0].stored


def test_an_entry_that_became_a_folder_is_built_again(home):
    (home / cache.entry_name(PROGRAM) / "inside").mkdir(parents=True)
    assert build.fill(build.missing([PROGRAM], home), home)[0].stored
