"""Whatever is wrong with the kernel cache, a call gets the right code and `doctor` gives the true reason."""

import errno
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest

from torch_attn_ops.cli.installation import kernel_cache
from torch_attn_ops.jit import cache, files, nvrtc

from . import breakage
from .test_jit import PROGRAM, without_torch
from .test_jit_build import OTHER


@pytest.fixture(scope="module")
def code():
    return nvrtc.compile_program(PROGRAM).cubin


@pytest.fixture
def compiles(code, monkeypatch):
    """A list that grows with each compile."""
    programs = []
    monkeypatch.setattr(nvrtc, "compile_program", lambda program: programs.append(program) or nvrtc.Compiled(code, ""))
    return programs


@pytest.fixture
def folder(tmp_path, monkeypatch):
    tmp_path.chmod(0o777)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(cache.FOLDER_VARIABLE, "kernels")
    return Path("kernels")


@pytest.fixture
def entry(folder, code):
    path = folder / cache.entry_name(PROGRAM)
    cache.publish(path, code)
    return path


@pytest.mark.parametrize("damage", breakage.DAMAGE)
def test_a_damaged_entry_is_reported_and_built_again_once(entry, code, compiles, damage):
    breakage.DAMAGE[damage](entry)
    assert (entry.name in kernel_cache()) == (damage != "deleted")
    assert cache.cubin(PROGRAM) == cache.cubin(PROGRAM) == code
    assert len(compiles) == 1
    assert kernel_cache() == "kernels, writable"
    assert list(entry.parent.iterdir()) == [entry]


def test_an_unreadable_entry_is_built_again(folder, code, compiles):
    with breakage.bound_by_modes():
        cache.cubin(PROGRAM)
        cache.entries(folder)[0].chmod(0)
        assert "1 of 1 entries will not be used. The first: [Errno 13]" in kernel_cache()
        assert cache.cubin(PROGRAM) == cache.cubin(PROGRAM) == code
    assert len(compiles) == 2


def test_one_kernel_does_not_pass_for_another(entry, code, compiles):
    other = entry.with_name(cache.entry_name(OTHER))
    cache.publish(other, b"another kernel")
    other.replace(entry)
    assert cache.cubin(PROGRAM) == code


def test_a_strangers_entry_is_never_loaded(entry, code, compiles, monkeypatch):
    cache.publish(entry, b"a stranger's code")
    assert cache.cubin(PROGRAM) == b"a stranger's code"
    breakage.give_to_a_stranger(entry, monkeypatch)
    assert "belongs to another user" in kernel_cache()
    assert cache.cubin(PROGRAM) == code


def test_a_link_is_neither_read_nor_written_through(entry, code, compiles):
    target = Path("elsewhere", entry.name)
    cache.publish(target, b"other code")
    entry.unlink()
    entry.symlink_to(target.absolute())
    assert cache.cubin(PROGRAM) == code
    assert cache.read(target) == b"other code"


def test_a_folder_that_is_open_to_all_still_keeps_our_entries(folder, compiles):
    folder.mkdir()
    folder.chmod(0o777)
    with breakage.bound_by_modes(), breakage.umask(0):
        assert cache.cubin(PROGRAM) == cache.cubin(PROGRAM)
    assert len(compiles) == 1


def test_a_read_only_folder_is_read_and_costs_only_the_compiles_that_it_lacks(entry, code, compiles):
    entry.chmod(0o644)
    entry.parent.chmod(0o555)
    with breakage.bound_by_modes():
        assert [cache.cubin(program) for program in (PROGRAM, OTHER, OTHER)] == [code] * 3
        assert "not writable" in kernel_cache()
        assert "Permission denied" in kernel_cache()
    assert compiles == [OTHER, OTHER]


def test_a_folder_that_is_closed_is_named(entry, code, compiles):
    entry.parent.chmod(0)
    with breakage.bound_by_modes():
        assert cache.cubin(PROGRAM) == code
        assert "Permission denied" in kernel_cache()
    entry.parent.chmod(0o700)


@pytest.mark.parametrize("name", ["kernels", "kernels/below", "x" * 300])
def test_a_path_that_cannot_be_a_folder(folder, code, compiles, monkeypatch, name):
    folder.touch()
    monkeypatch.setenv(cache.FOLDER_VARIABLE, name)
    assert cache.cubin(PROGRAM) == code
    assert kernel_cache().startswith(f"{name}, not writable")


@pytest.mark.parametrize("room", [0, 1000])
def test_a_full_disk_is_reported_and_nothing_is_left_on_it(folder, code, compiles, room):
    with breakage.disk_with_room_for(room):
        found, finding = cache.cubin(PROGRAM), kernel_cache()
    assert found == code
    assert "not writable" in finding
    assert not list(folder.iterdir())


@pytest.mark.parametrize("step", ["mkdir", "glob", "replace", "unlink"])
def test_any_step_of_a_write_may_fail(folder, code, compiles, monkeypatch, step):
    def fail(*args, **kwargs):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    with monkeypatch.context() as patch:
        patch.setattr(Path, step, fail)
        assert cache.cubin(PROGRAM) == code
    assert all(cache.read(path) == code for path in folder.glob("*"))


def test_a_mount_that_opens_every_file_to_all_is_reported(folder, monkeypatch):
    create = files._create
    monkeypatch.setattr(files, "_create", lambda path, data: (create(path, data), path.chmod(0o777)))
    assert "can be written by other users" in kernel_cache()


def test_a_process_killed_in_mid_write_leaves_a_draft_that_is_ignored_and_later_removed(folder, code, compiles):
    script = """import resource, signal
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
sys.dont_write_bytecode = True
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
cache.cubin(PROGRAM)"""
    assert subprocess.run(without_torch(script), check=False).returncode == -signal.SIGXFSZ
    (draft,) = folder.iterdir()
    assert draft.stat().st_size == 1000
    assert kernel_cache() == "kernels, writable"
    assert cache.cubin(PROGRAM) == code
    assert draft.exists()  # it could be a living process's
    os.utime(draft, (time.time() - 86400,) * 2)
    cache.cubin(OTHER)
    assert sorted(folder.iterdir()) == cache.entries(folder)


def test_the_folder_is_private_under_any_umask(folder, tmp_path, compiles, monkeypatch):
    monkeypatch.delenv(cache.FOLDER_VARIABLE)
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    with breakage.umask(0):
        cache.cubin(PROGRAM)
    assert breakage.modes(tmp_path) == [0o755, 0o700, 0o644]  # .cache, the folder, the entry


def test_a_user_without_a_home_has_no_cache(folder, tmp_path, code, compiles, monkeypatch):
    breakage.lose_home(monkeypatch)
    assert cache.cubin(PROGRAM) == code
    assert "no home folder" in kernel_cache()
    assert not list(tmp_path.iterdir())


def test_a_tilde_that_no_shell_expanded_is_the_home(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv(cache.FOLDER_VARIABLE, "~/kernels")
    assert cache.folder() == tmp_path / "kernels"
