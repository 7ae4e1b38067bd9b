"""What a user installs: the wheel, and the README's example."""

import re
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

import torch_attn_ops

ROOT = Path(__file__).parent.parent
LINKED = ("csrc", "meta")


def source_files():
    """Every source file, by its path in an installed package."""
    files = {path.relative_to(ROOT) for name in (*LINKED, "torch_attn_ops") for path in (ROOT / name).rglob("*")}
    installed = {path if path.parts[0] == "torch_attn_ops" else "torch_attn_ops" / path: ROOT / path for path in files}
    return {
        path.as_posix()
        for path, source in installed.items()
        if source.is_file() and path.name not in LINKED and not re.search(r"__pycache__|/\.", path.as_posix())
    }


def build(kind, folder):
    script = f"from setuptools import build_meta; build_meta.build_{kind}('dist')"
    subprocess.run([sys.executable, "-c", script], cwd=folder, check=True)
    (built,) = (folder / "dist").iterdir()
    return built


@pytest.mark.parametrize("origin", ["clone", "clone without links", "sdist"])
def test_wheel_is_pure_python_and_holds_every_source_file(tmp_path, origin):
    folder = tmp_path / "clone"
    for name in (*LINKED, "torch_attn_ops"):
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    if origin == "clone without links":  # git then writes each link's target into a plain file
        for name in LINKED:
            (folder / "torch_attn_ops" / name).unlink()
            (folder / "torch_attn_ops" / name).write_text(f"../{name}")
    if origin == "sdist":
        with tarfile.open(build("sdist", folder)) as sdist:
            sdist.extraction_filter = getattr(tarfile, "data_filter", None)  # Python has it from 3.10.12
            sdist.extractall(tmp_path / "unpacked")
        (folder,) = (tmp_path / "unpacked").iterdir()

    wheel = build("wheel", folder)

    assert wheel.name == f"torch_attn_ops-{torch_attn_ops.__version__}-py3-none-any.whl"
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    assert {name for name in names if ".dist-info/" not in name} == source_files()
    assert {Path(name).suffix for name in names} >= {".py", ".cu", ".cuh", ".typed"}
    assert any(name.endswith("/LICENSE") for name in names)


def test_readme_example_runs(capsys):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.DOTALL)
    scope = {}
    exec(example, scope)
    assert scope["out"].shape == scope["q"].shape
    assert "back end" in capsys.readouterr().out
