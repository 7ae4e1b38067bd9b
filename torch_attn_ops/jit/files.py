"""Files that hold code. Each is written whole or not at all, and read only if no stranger can have written it.

Trust goes by the file that was opened, not by its folder, so a folder that anyone may write to is still safe.
"""

import contextlib
import os
import secrets
import shutil
import stat
import time
from pathlib import Path

PRIVATE, SHARED = 0o700, 0o755  # a folder's mode, before the umask. The folder alone decides who can read its files.

_DRAFT = ".draft"
_ABANDONED_SECONDS = 3600  # a draft lives for milliseconds, but the machines that share a folder have their own clocks
_TRIAL_BYTES = 1 << 18  # more than most kernels, so that a nearly full disk fails too
_POSIX = os.name == "posix"  # elsewhere a file's owner and mode say nothing
_TRUSTED_USERS = 0, Path(__file__).stat().st_uid  # root and the package's installer, who could change its code anyway
# A link's owner is not its target's, and opening a pipe would wait for a writer.
_READ_FLAGS = os.O_NOFOLLOW | os.O_NONBLOCK if _POSIX else 0


def expanded(name: str | Path) -> Path:
    """With `~` replaced by the home folder. Raises OSError for a user who has none."""
    try:
        return Path(name).expanduser()
    except RuntimeError as error:
        raise OSError(f"there is no home folder to hold {name}") from error


def read(path: Path) -> bytes:
    """Raises OSError, with the reason, for a file that is missing, unreadable or not to be trusted."""
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | _READ_FLAGS)) as file:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode):
            raise OSError(f"{path} is not a plain file")
        if _POSIX and status.st_uid not in (os.geteuid(), *_TRUSTED_USERS):
            raise PermissionError(f"{path} belongs to another user (id {status.st_uid})")
        if _POSIX and status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            raise PermissionError(f"{path} can be written by other users")
        return file.read()


def write(path: Path, data: bytes, folder_mode: int) -> None:
    """Renames a draft into place, so that racing and killed processes never leave half a file."""
    _make_folder(path.parent, folder_mode)
    _remove_abandoned_drafts(path.parent)
    draft = _new_draft(path.parent)
    try:
        _create(draft, data)
        if path.is_dir() and not path.is_symlink():  # which no rename replaces
            shutil.rmtree(path, ignore_errors=True)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def check_folder(folder: Path, mode: int) -> None:
    """Raises OSError unless a file can be stored there and read back. Some mounts give every file to everyone."""
    _make_folder(folder, mode)
    draft = _new_draft(folder)
    try:
        _create(draft, secrets.token_bytes(_TRIAL_BYTES))  # zeros would take no room on a disk that compresses
        read(draft)
    finally:
        draft.unlink(missing_ok=True)


def _make_folder(folder: Path, mode: int) -> None:
    if folder != folder.parent and not folder.parent.exists():
        _make_folder(folder.parent, SHARED)  # `parents=True` would leave their modes to the umask alone
    folder.mkdir(mode, exist_ok=True)


def _new_draft(folder: Path) -> Path:
    return folder / f"attn-{secrets.token_hex(8)}{_DRAFT}"


def _create(path: Path, data: bytes) -> None:
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o644)) as file:
        file.write(data)


def _remove_abandoned_drafts(folder: Path) -> None:
    for draft in folder.glob(f"attn-*{_DRAFT}"):
        with contextlib.suppress(OSError):  # it is another user's, or has just been renamed
            if time.time() - draft.stat().st_mtime > _ABANDONED_SECONDS:
                draft.unlink()
