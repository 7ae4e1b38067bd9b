"""What a user installs, from a wheel, an sdist or a git URL: it is whole, and works away from the checkout."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import torch_attn_ops

ROOT = Path(__file__).parent.parent
LINKED = ("csrc", "meta")
# `python -m torch_attn_ops`, which then says where each of its modules came from.
COMMAND_LINE = """
import atexit, runpy, sys
ours = lambda: [module for name, module in sys.modules.items() if name.split(".")[0] == "torch_attn_ops"]
atexit.register(lambda: print(*(f"module: {module.__file__}" for module in ours()), sep="\\n"))
runpy.run_module("torch_attn_ops", run_name="__main__")
"""


def source_files():
    """Every source file, by its path in an installed package."""
    files = {path.relative_to(ROOT) for name in (*LINKED, "torch_attn_ops") for path in (ROOT / name).rglob("*")}
    installed = {path if path.parts[0] == "torch_attn_ops" else "torch_attn_ops" / path: ROOT / path for path in files}
    return {
        path.as_posix()
        for path, source in installed.items()
        if source.is_file() and path.name not in LINKED and not re.search(r"__pycache__|/\.", path.as_posix())
    }


def run(*command, folder, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("GIT_", "TRITON_INTERP"))}
    done = subprocess.run(command, cwd=folder, env=environment | variables, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run_installed(site, *arguments):
    output = run(sys.executable, "-c", COMMAND_LINE, *arguments, folder=site.parent, PYTHONPATH=str(site), COLUMNS="80")
    modules = [Path(path) for path in re.findall(r"^module: (.*)$", output, re.MULTILINE)]
    assert site / "torch_attn_ops" / "meta" / "call.py" in modules
    assert [path for path in modules if not path.is_relative_to(site)] == []
    return output


def build(kind, folder):
    run(sys.executable, "-c", f"from setuptools import build_meta; build_meta.build_{kind}('dist')", folder=folder)
    (built,) = (folder / "dist").iterdir()
    return built


def git_url(folder):
    if shutil.which("git") is None:
        pytest.skip("needs git")
    git = "git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"
    for arguments in ["init"], ["add", "."], ["commit", "-m", "Everything"]:
        run(*git, *arguments, folder=folder)
    return f"git+{folder.as_uri()}"


@pytest.fixture
def clone(tmp_path):
    folder = tmp_path / "clone"
    for name in (*LINKED, "torch_attn_ops"):
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    return folder


def test_the_wheel_is_small_pure_python_and_whole_even_from_a_clone_without_links(clone):
    for name in LINKED:  # git then writes each link's target into a plain file
        (clone / "torch_attn_ops" / name).unlink()
        (clone / "torch_attn_ops" / name).write_text(f"../{name}")

    wheel = build("wheel", clone)

    assert wheel.name == f"torch_attn_ops-{torch_attn_ops.__version__}-py3-none-any.whl"
    assert wheel.stat().st_size < 1_000_000
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    ours = {name for name in names if ".dist-info/" not in name}
    assert ours == source_files()
    assert {Path(name).suffix for name in ours} == {".py", ".cu", ".cuh", ".typed"}
    assert any(name.endswith("/LICENSE") for name in names)


@pytest.mark.parametrize("origin", ["wheel", "sdist", "git"])
def test_the_demo_runs_from_an_installed_copy(tmp_path, clone, origin):
    site, requirement = tmp_path / "site packages", git_url(clone) if origin == "git" else build(origin, clone)
    offline = "--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--disable-pip-version-check"
    run(
        sys.executable, "-m", "pip", "install", *offline, "--no-compile", "--target", site, requirement, folder=tmp_path
    )
    clone.rename(tmp_path / "gone")

    installed = (path for path in (site / "torch_attn_ops").rglob("*") if path.is_file())
    assert {path.relative_to(site).as_posix() for path in installed} == source_files()
    demo = run_installed(site, "demo", "--device", "cpu", "--tokens", "64")
    assert re.findall(r"^(\w+).* torch +int8 +[01]\.\d+%", demo, re.MULTILINE) == ["eager", "compiled", "exported"]
    if origin == "wheel" and sys.platform != "darwin":  # a demo on the CPU reads no CUDA source
        one_call = "--dtypes=float16", "--head-sizes=64", "--precisions=exact", "--passes=forward", "--options=plain"
        assert "Compiled 2 " in run_installed(site, "build", *one_call, "--cache", "kernels")
