"""The ways in which a file, a disk or a user's rights go wrong, for root and for any other user."""

import contextlib
import os
from pathlib import Path

import pytest

resource = pytest.importorskip("resource", reason="needs POSIX's users, modes and limits")

IS_ROOT = os.geteuid() == 0
STRANGER = 54321


def _flip_a_bit(path):
    contents = bytearray(path.read_bytes())
    contents[len(contents) // 2] ^= 1
    path.write_bytes(contents)


def _replace_by_a_folder(path):
    path.unlink()
    (path / "inside").mkdir(parents=True)


DAMAGE = {
    "deleted": Path.unlink,
    "emptied": lambda path: path.write_bytes(b""),
    "truncated": lambda path: os.truncate(path, path.stat().st_size // 2),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),  # as after a power cut
    "flipped bit": _flip_a_bit,
    "a folder": _replace_by_a_folder,
    "a pipe": lambda path: (path.unlink(), os.mkfifo(path)),
    "a dead link": lambda path: (path.unlink(), path.symlink_to("nowhere")),
    "open to its group": lambda path: path.chmod(0o664),
    "open to all": lambda path: path.chmod(0o646),
}


@contextlib.contextmanager
def disk_with_room_for(size):
    """A write fails once its file has this many bytes, in this process and its children."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@contextlib.contextmanager
def bound_by_modes():
    """Root becomes a stranger. The parents of `tmp_path` are closed to one, so use paths relative to it."""
    before = os.geteuid()
    os.seteuid(before or STRANGER)
    try:
        yield
    finally:
        os.seteuid(before)


@contextlib.contextmanager
def umask(mask):
    before = os.umask(mask)
    try:
        yield
    finally:
        os.umask(before)


def give_to_a_stranger(path, monkeypatch):
    """Only root can give a file away. Any other user pretends to be the stranger instead."""
    if IS_ROOT:
        os.chown(path, STRANGER, STRANGER)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: STRANGER)
        monkeypatch.setattr("torch_attn_ops.jit.files._TRUSTED_USERS", (0,))


def lose_home(monkeypatch):
    """As a container's user, who is not in /etc/passwd."""
    for name in "HOME", "XDG_CACHE_HOME", "TORCH_ATTN_OPS_CACHE":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)


def modes(root):
    return [path.stat().st_mode & 0o777 for path in sorted(root.rglob("*"))]
