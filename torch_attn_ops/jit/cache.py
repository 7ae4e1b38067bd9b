"""Compiled kernels on disk. An entry is a SHA-256 digest of its name and its machine code, and then that code."""

import contextlib
import hashlib
import json
import os
from pathlib import Path

from . import files, nvrtc

FOLDER_VARIABLE = "TORCH_ATTN_OPS_CACHE"
_DIGEST_BYTES = hashlib.sha256().digest_size
_KEY_DIGITS = 32


def named_folder() -> Path | None:
    """The folder that the user has chosen, if any."""
    return files.expanded(name) if (name := os.environ.get(FOLDER_VARIABLE)) else None


def folder() -> Path:
    """Raises OSError for a user who has named none and has no home."""
    return named_folder() or files.expanded(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "torch_attn_ops"


def cubin(program: nvrtc.Program) -> bytes:
    """The program's machine code. An entry that cannot be used is built again, and kept if that is possible."""
    name = entry_name(program)
    with contextlib.suppress(OSError):
        return read(folder() / name)
    code = nvrtc.compile_program(program).cubin
    with contextlib.suppress(OSError):
        publish(folder() / name, code)
    return code


def entry_name(program: nvrtc.Program) -> str:
    identity = json.dumps([program.source, dict(program.headers), program.flags, nvrtc.version()], sort_keys=True)
    return f"{program.name}-{hashlib.sha256(identity.encode()).hexdigest()[:_KEY_DIGITS]}.bin"


def entries(root: Path) -> list[Path]:
    return sorted(root.glob(f"*-{'[0-9a-f]' * _KEY_DIGITS}.bin"))


def read(path: Path) -> bytes:
    """An entry's machine code. Raises OSError if the entry is missing, damaged or not to be trusted."""
    entry = files.read(path)
    digest, code = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    if digest != _digest(path, code):
        raise OSError(f"{path} is damaged")
    return code


def fault(path: Path) -> str | None:
    """Why an entry cannot be used, or None if it can."""
    try:
        read(path)
    except OSError as error:
        return str(error)
    return None


def publish(path: Path, code: bytes) -> None:
    files.write(path, _digest(path, code) + code, files.PRIVATE)


def _digest(path: Path, code: bytes) -> bytes:
    """It covers the name, so that one kernel cannot be renamed to pass for another."""
    return hashlib.sha256(os.fsencode(path.name) + code).digest()
