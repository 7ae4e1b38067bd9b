"""Names that a terminal, an encoding or a file system cannot take as they are."""

import sys

import pytest
import torch

from .cli import run, run_process

CONTENTS = dict.fromkeys("qkv", torch.ones(1, 1, 4, 8))
TORCH_ON_CPU = ("--device", "cpu", "--backend", "torch")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
@pytest.mark.parametrize(("name", "shown"), [("a\udcff.pt", r"a\udcff.pt"), ("a\x1b[2J\n.pt", r"a\x1b[2J\n.pt")])
def test_unprintable_names_are_spelt_out(tmp_path, name, shown):
    assert shown in run("accuracy", tmp_path / name, status=1).stderr.partition("FileNotFoundError")[0]
    with (tmp_path / name).open("wb") as file:
        torch.save(CONTENTS, file)
    assert shown in run("accuracy", tmp_path / name, *TORCH_ON_CPU).stdout


def test_a_name_outside_the_encoding_of_stdout(tmp_path):
    torch.save(CONTENTS, tmp_path / "é.pt")
    assert r"\xe9.pt" in run_process("accuracy", tmp_path / "é.pt", *TORCH_ON_CPU, PYTHONIOENCODING="ascii")


def test_a_plot_that_cannot_be_written_is_refused_before_any_timing(tmp_path):
    (tmp_path / "link.png").symlink_to(tmp_path / "gone" / "speed.png")
    (tmp_path / "folder.png").mkdir()
    for name in "link.png", "folder.png", "x" * 300 + ".png":
        result = run("bench", "1,1,8,8", "--plot", tmp_path / name, status=2)
        assert "can be written" in result.stderr
        assert result.stdout == ""


def test_a_run_that_fails_leaves_the_plot_as_it_was(tmp_path):
    (tmp_path / "old.png").write_bytes(b"old")
    for name in "old.png", "new.png":
        run("bench", "1,1,8,600", "-c", "sage", "--plot", tmp_path / name, status=1)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"old.png": b"old"}
