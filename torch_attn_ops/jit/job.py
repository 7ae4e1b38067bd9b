"""One job of `build`: compiles a program and stores it, in a process that has not imported torch."""

import ctypes
import json
from pathlib import Path

from . import JitError, cache, nvrtc


def describe(program: nvrtc.Program, entry: Path) -> str:
    """What a job is read from."""
    fields = program._replace(headers=dict(program.headers))
    return json.dumps({"program": fields, "entry": str(entry.absolute()), "nvrtc": nvrtc.libraries()})


def main(description: str, log: str) -> int:
    """Writes the compiler's output, or else the fault, to `log`, and returns the exit status."""
    job = json.loads(Path(description).read_bytes())
    try:
        for library in job["nvrtc"]:  # torch's; on their own the bindings might find another NVRTC, or none
            ctypes.CDLL(library)
        compiled = nvrtc.compile_program(nvrtc.Program(*job["program"]))
        cache.publish(Path(job["entry"]), compiled.cubin)
        text, status = compiled.log, 0
    except (JitError, OSError) as error:
        text, status = str(error), 1
    Path(log).write_text(text, encoding="utf-8", errors="backslashreplace")
    return status
