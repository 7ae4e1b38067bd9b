"""Filling a cache through ninja."""

import json
import os
import sys
import tempfile
from pathlib import Path

from torch_attn_ops.jit import build, cache, nvrtc

from .test_jit import PROGRAM

ODD = "$in $HOME 'é' [a] (b); c&d" + ' "e": |\\\n#' * (os.name != "nt")
OTHER = PROGRAM._replace(headers={"a/value.cuh": "#define VALUE 8"})


def test_calls_find_what_was_built_wherever_things_lie(tmp_path, monkeypatch):
    home = tmp_path / ODD
    home.mkdir()
    if os.name != "nt":
        (home / "python").symlink_to(sys.executable)
        monkeypatch.setattr(sys, "executable", str(home / "python"))
    monkeypatch.setattr(tempfile, "tempdir", str(home))
    monkeypatch.chdir(home)
    monkeypatch.setenv(cache.FOLDER_VARIABLE, ODD)
    ticks = []

    outcomes = build.fill([PROGRAM, OTHER], Path(ODD), 2, lambda: ticks.append(1))

    assert [(each.stored, "registers" in each.log) for each in outcomes] == [(True, True)] * 2, outcomes
    assert len(ticks) == 2
    assert {path.name for path in home.iterdir()} <= {"python", ODD}
    expected = [nvrtc.compile_program(program).cubin for program in (PROGRAM, OTHER)]
    monkeypatch.delattr(nvrtc, "compile_program")
    assert [cache.cubin(PROGRAM), cache.cubin(OTHER)] == expected


def test_a_failure_does_not_stop_the_others(tmp_path):
    wrong = PROGRAM._replace(headers={"a/value.cuh": ""})
    failed, built = build.fill([wrong, PROGRAM], tmp_path, jobs=1)
    assert (failed.stored, built.stored) == (False, True)
    assert '"VALUE" is undefined' in failed.log
    assert build.missing([wrong, PROGRAM], tmp_path) == [wrong]


def test_a_job_that_cannot_start_leaves_a_reason(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "no-python"))
    (outcome,) = build.fill([PROGRAM], tmp_path)
    assert not outcome.stored
    assert "no-python" in outcome.log


def test_a_job_has_this_compiler_and_no_torch(tmp_path, monkeypatch):
    report = tmp_path / "job.json"
    found = "[sorted(sys.modules), sys.modules['jit.nvrtc'].libraries()]"
    at_exit = f"lambda: json.dump({found}, open({str(report)!r}, 'w'))"
    monkeypatch.setattr(build, "_LAUNCHER", f"import atexit, json; atexit.register({at_exit})\n{build._LAUNCHER}")
    assert build.fill([PROGRAM], tmp_path)[0].stored
    modules, libraries = json.loads(report.read_bytes())
    assert "torch" not in modules
    assert Path(libraries[-1]).samefile(nvrtc.libraries()[-1])
