"""Compiled kernels on disk. An entry is a SHA-256 digest followed by the machine code that it covers."""

import contextlib
import hashlib
import json
import os
import tempfile
from pathlib import Path

from . import nvrtc

FOLDER_VARIABLE = "TORCH_ATTN_OPS_CACHE"
_DIGEST_BYTES = hashlib.sha256().digest_size


def folder() -> Path:
    if named := os.environ.get(FOLDER_VARIABLE):
        return Path(named)
    home = os.path.expanduser("~/.cache")  # noqa: PTH111  # pathlib raises for a user who has no home
    return Path(os.environ.get("XDG_CACHE_HOME") or home, "torch_attn_ops")


def write_fault() -> str | None:
    """Why new entries cannot be stored, or None if they can."""
    try:
        check_writable(folder())
    except OSError as error:
        return str(error)
    return None


def check_writable(root: Path) -> None:
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=root, buffering=0) as file:
        file.write(b"\0")


def cubin(program: nvrtc.Program) -> bytes:
    """The program's machine code. A missing or damaged entry is built again; one that cannot be stored is not kept."""
    path = folder() / entry_name(program)
    if (code := read(path)) is None:
        code = nvrtc.compile_program(program).cubin
        with contextlib.suppress(OSError):
            publish(path, code)
    return code


def entry_name(program: nvrtc.Program) -> str:
    identity = json.dumps([program.source, dict(program.headers), program.flags, nvrtc.version()], sort_keys=True)
    return f"{program.name}-{hashlib.sha256(identity.encode()).hexdigest()[:32]}.bin"


def read(path: Path) -> bytes | None:
    """An entry's machine code; None if the entry is missing or damaged."""
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    digest, code = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    return code if hashlib.sha256(code).digest() == digest else None


def publish(path: Path, code: bytes) -> None:
    """Renames the entry into place, so that racing and killed processes never leave half of one."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as drafts:
        draft = Path(drafts, path.name)
        draft.write_bytes(hashlib.sha256(code).digest() + code)
        draft.replace(path)
