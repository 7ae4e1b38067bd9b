"""Triton's disk cache, made safe for this library's kernels.

Triton loads whatever it finds, and raises if it cannot store. So damage stays for good, as an error, a crash or wrong
numbers, and a full disk ends a call. Here each file has a checksum beside it, one that fails counts as missing, and
what the folder does not take goes to a temporary one. The layout is Triton's, and other kernels are left alone.
"""

import contextlib
import functools
import hashlib
import json
import os
import tempfile
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from triton import knobs
from triton.runtime.cache import CacheManager, FileCacheManager

from ...jit import files

_GUARDED = ContextVar("guarded", default=False)


@contextlib.contextmanager
def guarded() -> Iterator[None]:
    """What this thread has Triton compile meanwhile goes through `CheckedCache`, unless the user has set a manager."""
    if knobs.cache.manager_class is None:
        knobs.cache.manager_class = _manager  # it stays, because another thread may be compiling when this one leaves
    token = _GUARDED.set(True)
    try:
        yield
    finally:
        _GUARDED.reset(token)


def folder() -> Path:
    """Raises OSError if there is none."""
    if not knobs.cache.dir:
        raise OSError("TRITON_CACHE_DIR is empty")
    return files.expanded(knobs.cache.dir)


class CheckedCache(CacheManager):  # type: ignore[misc]
    """The files under one key: a kernel's stages and metadata, or a module that Triton built from C."""

    def __init__(self, key: str) -> None:
        self._key = key
        self._spilled: dict[str, str] = {}  # the paths of those that are in the temporary folder, by name

    def get_file(self, filename: str) -> str | None:
        with contextlib.suppress(OSError):
            path = folder() / self._key / filename
            if files.read(_beside(path)) == self._checksum(filename, files.read(path)):
                return str(path)
        return self._spilled.get(filename)

    def put(self, data: Any, filename: str, binary: bool = True) -> str:
        contents = data if isinstance(data, bytes) else str(data).encode()
        try:
            path = folder() / self._key / filename
            files.write(path, contents, files.SHARED)
            files.write(_beside(path), self._checksum(filename, contents), files.SHARED)
        except OSError:
            path = Path(_spare_folder().name, f"{self._key}-{filename}")
            files.write(path, contents, files.PRIVATE)
            self._spilled[filename] = str(path)
        return str(path)

    def get_group(self, filename: str) -> dict[str, str | None] | None:
        if (listing := self.get_file(f"__grp__{filename}")) is None:
            return None
        # By name, because the listed paths are absolute and the folder may have been moved.
        group = {name: self.get_file(name) for name in json.loads(Path(listing).read_bytes())["child_paths"]}
        return group if all(group.values()) else None

    def put_group(self, filename: str, group: dict[str, str]) -> None:
        if not self._spilled:  # a list that names temporary files would outlive them
            self.put(json.dumps({"child_paths": group}), f"__grp__{filename}")

    def _checksum(self, filename: str, contents: bytes) -> bytes:
        return hashlib.sha256(os.fsencode(f"{self._key}/{filename}") + contents).hexdigest().encode()


def _beside(path: Path) -> Path:
    """Where a file's checksum lies."""
    return path.with_name(f"{path.name}.sha256")


def _manager(key: str, **purpose: bool) -> CacheManager:
    """`purpose` marks the folders that Triton dumps to and overrides from, which are not caches."""
    theirs = type(knobs.cache)().manager_class  # new knobs read TRITON_CACHE_MANAGER, which this function hides
    if theirs is None and _GUARDED.get() and not purpose:
        return CheckedCache(key)
    return (theirs or FileCacheManager)(key, **purpose)


@functools.cache
def _spare_folder() -> tempfile.TemporaryDirectory[str]:
    """Removed when the process ends."""
    return tempfile.TemporaryDirectory(prefix="torch_attn_ops-", ignore_cleanup_errors=True)
