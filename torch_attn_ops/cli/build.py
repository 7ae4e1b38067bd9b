"""`build`: compiles kernels into the cache ahead of time, with no GPU."""

import itertools
import re
import stat
import time
from pathlib import Path
from typing import Annotated

import torch
import typer

from ..backends.cuda import ARCHS, catalog
from ..jit import JitError, cache, files
from ..jit.build import fill, missing
from ..jit.nvrtc import Program
from ..meta.call import PRECISIONS
from ..meta.device import parse_arch
from .console import complain, printable, progress_bar, refuse, stderr, stdout
from .options import named, words

DTYPES = ["bfloat16", "float16", "float8_e4m3fn"]
Words = list[str] | None  # an option that may be repeated, and whose words are joined by commas

_KERNELS_A_LINE = 10  # of progress in a log, such as an image's, where no bar can be drawn
_ARCH_NAMES = [f"sm{arch}" for arch in ARCHS]
_DEFAULTS = {
    "--arch": ["sm90"],
    "--dtypes": DTYPES[:2],
    "--head-sizes": ["64", "128"],
    "--precisions": list(PRECISIONS),
    "--passes": ["forward", "backward", "decode"],
    "--options": ["plain", "key_mask", "mask", "packed"],
}


def _option(flag: str, meaning: str) -> object:
    return typer.Option(flag, metavar="LIST", help=meaning, show_default=", ".join(_DEFAULTS[flag]))


def build(
    archs: Annotated[Words, _option("--arch", f"Any of {', '.join(_ARCH_NAMES)}.")] = None,
    dtypes: Annotated[Words, _option("--dtypes", f"Of q: any of {', '.join(DTYPES)}, joined by commas.")] = None,
    head_sizes: Annotated[Words, _option("--head-sizes", "Each is DIM or DIM/VALUE_DIM.")] = None,
    precisions: Annotated[Words, _option("--precisions", "flash needs exact, and sage the first three.")] = None,
    passes: Annotated[Words, _option("--passes", f"Any of {', '.join(catalog.PASSES)}.")] = None,
    options: Annotated[
        Words,
        _option("--options", f"plain, or any of {', '.join(catalog.OPTIONS)}. Join with + those used in one call."),
    ] = None,
    jobs: Annotated[
        int | None, typer.Option("--jobs", "-j", min=1, help="Compilers at a time. By default about one a core.")
    ] = None,
    root: Annotated[
        Path | None, typer.Option("--cache", help="The folder to fill. By default the one that calls read.")
    ] = None,
) -> None:
    """Compile CUDA kernels into the cache, so that no first call has to. Needs no GPU."""
    chosen = [_arch(word) for word in words(archs or _DEFAULTS["--arch"])]
    selection = catalog.Selection(
        [getattr(torch, name) for name in _chosen("--dtypes", dtypes, DTYPES)],
        [_head_size(word) for word in words(head_sizes or _DEFAULTS["--head-sizes"])],
        _chosen("--precisions", precisions, list(PRECISIONS)),
        _chosen("--passes", passes, list(catalog.PASSES)),
        [_together(word) for word in words(options or _DEFAULTS["--options"])],
    )
    try:
        programs = [each.program(arch) for arch in dict.fromkeys(chosen) for each in catalog.variants(selection, arch)]
    except ValueError as error:
        refuse(str(error))
    try:
        named_root = files.expanded(root) if root else cache.named_folder()
        _build(programs, named_root or cache.folder(), jobs, files.SHARED if named_root else files.PRIVATE)
        if named_root and not named_root.stat().st_mode & stat.S_IXOTH:  # as when a call or `doctor` made it
            stdout.print("The folder is closed to other users. To share it, give it mode 755.")
    except (JitError, OSError) as error:
        complain(f"the kernel cache cannot be filled: {error}")
        raise typer.Exit(1) from error


def _build(programs: list[Program], root: Path, jobs: int | None, mode: int) -> None:
    lacking = missing(programs, root)
    stdout.print(f"{len(programs)} kernels, {len(lacking)} to compile, in {printable(str(root))}", soft_wrap=True)
    if not lacking:
        return
    start, finished = time.monotonic(), itertools.count(1)
    with progress_bar("Compiling", len(lacking)) as draw:

        def advance() -> None:
            draw()
            if (count := next(finished)) % _KERNELS_A_LINE == 0 and not stderr.is_terminal:
                stderr.print(f"{count} of {len(lacking)}")

        faults = [outcome.log for outcome in fill(lacking, root, jobs, advance, mode) if not outcome.stored]
    if faults:
        complain(f"{len(faults)} of {len(lacking)} kernels failed. The first:")
        stderr.print("\n".join(map(printable, faults[0].splitlines())), soft_wrap=True)
        raise typer.Exit(1)
    stdout.print(f"Compiled {len(lacking)} in {time.monotonic() - start:.0f} s")


def _chosen(flag: str, texts: Words, known: list[str]) -> list[str]:
    return named(flag, texts or _DEFAULTS[flag], known, {"all": known})


def _arch(word: str) -> int:
    if (arch := parse_arch(word)) is None:
        refuse(f"--arch has {word!r}; it must be written as sm90")
    if arch not in ARCHS:
        refuse(
            f"there are no CUDA kernels for sm{arch}, only for {', '.join(_ARCH_NAMES)}. Other cards from sm80 on use "
            "Triton, which compiles on the card at first use and keeps its own cache, and older ones need no kernels"
        )
    return arch


def _head_size(word: str) -> tuple[int, int]:
    match = re.fullmatch(r"([1-9][0-9]{0,8})(?:/([1-9][0-9]{0,8}))?", word)
    if match is None:
        refuse(f"--head-sizes has {word!r}; it must be DIM or DIM/VALUE_DIM, as 128 or 192/128")
    return int(match[1]), int(match[2] or match[1])


def _together(word: str) -> frozenset[str]:
    return frozenset(named("--options", word.split("+"), list(catalog.OPTIONS), {"plain": []}))
