"""Programs that earlier releases exported on a CPU still load, and run rightly on this machine's device."""

import re
import zipfile

import pytest
import torch

from . import export_fixtures
from .export_fixtures import FOLDER, FORMS, path_of
from .export_programs import PROGRAMS, runnable
from .ops_helpers import run_python


def contents(path):
    with zipfile.ZipFile(path) as archive:
        return b"\n".join(name.encode() + archive.read(name) for name in archive.namelist())


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", runnable(PROGRAMS))
def test_a_stored_program_runs(device, name, form):
    PROGRAMS[name]().assert_runs(torch.export.load(path_of(name, form)).module(), device)


def test_every_op_is_in_a_stored_program_and_every_program_is_run():
    """For a new op, add a module to export_programs.py and run export_fixtures.py."""
    paths = set(FOLDER.iterdir())
    assert paths == {path_of(name, form) for name in PROGRAMS for form in FORMS}
    stored = {op.decode() for path in paths for op in re.findall(rb"torch\.ops\.attn\.(\w+)\.", contents(path))}
    # In a new process, where no integration has added ops of its own.
    names = run_python("import torch, torch_attn_ops; print(*torch._C._dispatch_get_all_op_names())").split()
    assert stored == {name.removeprefix("attn::") for name in names if name.startswith("attn::")}


def test_no_stored_program_names_a_file():
    assert not [path.name for path in FOLDER.iterdir() if re.search(rb"\.py\b|site-packages", contents(path))]


def test_the_generator_adds_what_is_missing_and_leaves_the_rest(tmp_path, monkeypatch):
    monkeypatch.setattr(export_fixtures, "FOLDER", tmp_path)
    monkeypatch.setattr(export_fixtures, "PROGRAMS", {"probabilities": PROGRAMS["probabilities"]})
    path_of("probabilities", "decomposed").write_bytes(b"stored")
    export_fixtures.main()
    assert path_of("probabilities", "decomposed").read_bytes() == b"stored"
    written = contents(path_of("probabilities", "whole"))
    assert b"attn._probabilities" in written
    assert b".py" not in written
