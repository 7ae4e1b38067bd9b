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
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder(), buffering=0) as file:
            file.write(b"\0")
    except OSError as error:
        return str(error)
    return None


def cubin(program: nvrtc.Program) -> bytes:
    """The program's machine code. A missing or damaged entry is built again; one that cannot be stored is not kept."""
    identity = json.dumps([program.source, dict(program.headers), program.flags, nvrtc.version()], sort_keys=True)
    path = folder() / f"{program.name}-{hashlib.sha256(identity.encode()).hexdigest()[:32]}.bin"
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        digest, code = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
        if hashlib.sha256(code).digest() == digest:
            return code
    code = nvrtc.compile_program(program).cubin
    with contextlib.suppress(OSError):
        _publish(path, hashlib.sha256(code).digest() + code)
    return code


def _publish(path: Path, entry: bytes) -> None:
    """Renames the entry into place, so that racing and killed processes never leave half of one."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as drafts:
        draft = Path(drafts, path.name)
        draft.write_bytes(entry)
        draft.replace(path)
