"""Fills a cache folder ahead of time, with one ninja job for each program. Needs no GPU.

Ninja's syntax cannot hold every path, so its file names none: jobs are numbered files in a temporary folder.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import ninja

from . import cache, files, job
from .nvrtc import Program

_FINISHED = "finished: "
# As a package of its own, `jit` is imported without its parent and torch, which take longer than a compile.
_LAUNCHER = "import sys\nsys.path[:] = {paths!a}\nfrom jit import job\nsys.exit(job.main(*sys.argv[1:]))\n"


class Outcome(NamedTuple):
    stored: bool
    log: str  # the compiler's output, or why there is no entry


def missing(programs: Sequence[Program], root: Path) -> list[Program]:
    """Those whose entries are absent or cannot be used."""
    return [program for program in programs if cache.fault(root / cache.entry_name(program))]


def fill(
    programs: Sequence[Program],
    root: Path,
    jobs: int | None = None,
    advance: Callable[[], None] = lambda: None,
    mode: int = files.SHARED,
) -> list[Outcome]:
    """Compiles each program into `root`, whatever becomes of the others. Raises OSError if nothing can be stored.

    `jobs` run at a time, or as many as ninja chooses. `advance` is called as each one ends. `mode` is that of a new
    `root`: an image is often run by another user than built it.
    """
    files.check_folder(root, mode)
    entries = [root / cache.entry_name(program) for program in programs]
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        for number, (program, entry) in enumerate(zip(programs, entries, strict=True)):
            (work / f"{number}.json").write_text(job.describe(program, entry), encoding="ascii")
        paths = [str(path.absolute()) for path in (Path(__file__).parents[1], *map(Path, sys.path))]
        (work / "launch.py").write_text(_LAUNCHER.format(paths=paths), encoding="ascii")
        (work / "build.ninja").write_text(_ninja_file(len(programs)), encoding="utf-8")
        remarks = _run_ninja(work, jobs, advance)
        return [_outcome(entry, work / f"{number}.log", remarks) for number, entry in enumerate(entries)]


def _outcome(entry: Path, log: Path, remarks: str) -> Outcome:
    """A job that was killed has no log, and one that met a full disk may have an empty one."""
    text = log.read_text(encoding="utf-8", errors="replace") if log.exists() else ""
    return Outcome(cache.fault(entry) is None, text or remarks)


def _ninja_file(count: int) -> str:
    # On Windows a command has no shell to expand a variable, and a path has no newline.
    python = subprocess.list2cmdline([sys.executable]) if os.name == "nt" else '"$JOB_PYTHON"'
    rule = f"rule compile\n  command = {python.replace('$', '$$')} launch.py $in $out\n"
    return rule + "".join(f"build {number}.log: compile {number}.json\n" for number in range(count))


def _run_ninja(work: Path, jobs: int | None, advance: Callable[[], None]) -> str:
    """All that it prints but its progress. That is the only trace of a job that was killed, or could not start."""
    command = [str(Path(ninja.BIN_DIR, "ninja")), "-k0", *([f"-j{jobs}"] if jobs else [])]
    variables = os.environ | {"JOB_PYTHON": sys.executable, "NINJA_STATUS": _FINISHED}
    remarks = []
    with subprocess.Popen(command, cwd=work, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as run:
        assert run.stdout is not None
        for line in run.stdout:
            if line.startswith(_FINISHED.encode()):
                advance()
            else:
                remarks.append(line.decode(errors="backslashreplace"))
    return "".join(remarks).strip()
