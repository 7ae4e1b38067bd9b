"""Reads the manual's pages, and runs their code. Imports no torch, so that `run` can set its environment first."""

import importlib
import multiprocessing
import os
import re
import runpy
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NEEDS_GPU = "<!-- needs a GPU -->"
_FENCED = re.compile(r"^(?P<indent> *)```(?P<language>\w*)\n(?P<code>.*?)^ *```$", re.DOTALL | re.MULTILINE)


def program(text, has_gpu):
    """The Python blocks that this machine can run, with each line at its number in the page."""
    lines = []
    for block in _FENCED.finditer(text):
        needs_gpu = text[: block.start()].rstrip().endswith(NEEDS_GPU)
        if block["language"] == "python" and (has_gpu or not needs_gpu):
            lines += [""] * (text.count("\n", 0, block.start("code")) - len(lines))
            lines += [line.removeprefix(block["indent"]) for line in block["code"].splitlines()]
    return "\n".join(lines)


def broken_links(page):
    """The relative links and images whose file, or whose heading in it, does not exist."""
    prose = re.sub(r"`[^`\n]*`", "", _FENCED.sub("", page.read_text(encoding="utf-8")))
    links = re.findall(r"\]\(([^)\s]+)[^)]*\)", prose)
    return [link for link in links if not re.match(r"\w+:", link) and not _resolves(page, link)]


def _resolves(page, link):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not anchor or anchor in _anchors(target))


def _anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ +(.+)$", _FENCED.sub("", page.read_text(encoding="utf-8")), re.MULTILINE)
    slugs = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    return {slug + (f"-{earlier}" if (earlier := slugs[:i].count(slug)) else "") for i, slug in enumerate(slugs)}


def run(script, fork):
    """The exit status and the output of a script, run in its folder by a process of its own with a user's environment.

    Call it in a spare process: to fork from, that imports what takes seconds and no page can leave a mark on.
    """
    os.environ.pop("TRITON_INTERPRET", None)
    os.environ["PYTHONPATH"] = str(ROOT)
    if fork:
        importlib.import_module("torch._dynamo")
    log = script.with_suffix(".log")
    process = multiprocessing.get_context("fork" if fork else "spawn").Process(target=_as_main, args=(script, log))
    process.start()
    process.join()
    return process.exitcode, log.read_text(encoding="utf-8", errors="replace")


def _as_main(script, log):
    with log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.chdir(script.parent)
    runpy.run_path(str(script), run_name="__main__")
