"""The code in README.md and docs/ runs, and their links lead somewhere. `-k kvcache` selects one page."""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest

from . import manual
from .conftest import HAS_GPU

PROGRAMS = {page.stem: manual.program(page.read_text(encoding="utf-8"), HAS_GPU) for page in manual.PAGES}


@pytest.fixture(scope="module")
def runner():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield pool


@pytest.fixture
def run(runner, tmp_path):
    def run_program(source):
        script = tmp_path / "manual_page.py"
        script.write_text(source, encoding="utf-8")
        return runner.submit(manual.run, script, sys.platform == "linux" and not HAS_GPU).result()  # CUDA cannot fork

    return run_program


@pytest.mark.parametrize("name", [name for name, source in PROGRAMS.items() if source])
def test_code_runs(name, run):
    status, output = run(PROGRAMS[name])
    assert status == 0, f"line numbers in manual_page.py are those of {name}.md\n{output}"


@pytest.mark.parametrize("page", manual.PAGES, ids=lambda page: page.stem)
def test_links_resolve(page):
    assert manual.broken_links(page) == []


def test_a_wrong_claim_fails_at_its_line(run):
    page = (
        f"```python\nx = 1\n```\n{manual.NEEDS_GPU}\n```python\nx = 2\n```\n- Item\n  ```python\n  assert x == 2\n  ```"
    )
    assert "x = 2" in manual.program(page, has_gpu=True)
    status, output = run(manual.program(page, has_gpu=False))
    assert status == 1
    assert 'manual_page.py", line 10' in output


def test_a_dead_link_is_found(tmp_path):
    page = tmp_path / "page.md"
    links = "[a](#why-auto-waits) [b](page.md#why-auto-waits-1) [`c`](#code) ![d](plot.svg) `e[0](f)` [g](https://g)"
    page.write_text(f"# Why `auto` waits?\n## Why auto waits\n```\n# code\n```\n{links}")
    assert manual.broken_links(page) == ["#code", "plot.svg"]
