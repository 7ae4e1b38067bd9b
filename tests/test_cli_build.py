"""`build` stores exactly the kernels that calls look up, with no GPU."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from rich.console import Console

from torch_attn_ops import probe
from torch_attn_ops.backends.cuda import catalog, variants
from torch_attn_ops.cli import build, console
from torch_attn_ops.jit import cache

from .cli import run
from .conftest import ARCH, HAS_CUDA, HAS_FP8

pytest.importorskip("cuda.bindings")

DEFAULT = {
    "dtypes": ["bfloat16", "float16"],
    "head_sizes": ["64", "128"],
    "precisions": ["exact", "int8", "int8_fp8", "fp8"],
    "passes": ["forward", "backward", "decode"],
    "options": ["plain", "key_mask", "mask", "packed"],
}
ONE_CALL = {
    "dtypes": ["bfloat16"],
    "head_sizes": ["64"],
    "precisions": ["exact"],
    "passes": ["forward"],
    "options": ["plain"],
}
CHANGES = {  # from the default
    "default": {},
    "one call": ONE_CALL,
    "training alone": ONE_CALL | {"precisions": ["int8", "fp8"], "passes": ["backward"]},
    "every option": {
        "dtypes": ["float16"],
        "head_sizes": ["128"],
        "passes": catalog.PASSES,
        "options": [*catalog.OPTIONS, "softcap+key_bias", "packed+alibi+fp8_cache"],
    },
    "other inputs": {
        "dtypes": ["bfloat16", "float8_e4m3fn"],
        "head_sizes": ["80", "192/128", "64/512"],
        "passes": catalog.PASSES,
        "options": ["plain", "qv"],
    },
}
# sm89 has every precision of the mma.sync kernels, and sm80 lacks two.
SELECTIONS = {90: list(CHANGES), 89: ["default", "every option", "other inputs"], 80: ["default"]}


def flags(selection):
    return [word for name, values in selection.items() for word in (f"--{name.replace('_', '-')}", ",".join(values))]


def looked_up_by_calls(mode, selections):
    command = [sys.executable, "-m", "tests.lookups", mode, *map(json.dumps, selections)]
    output = subprocess.run(command, cwd=Path(__file__).parents[1], stdout=subprocess.PIPE, check=True).stdout
    return [set(json.loads(line)) for line in output.splitlines()]


def contents(folder):
    return {path.name: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.iterdir()}


@pytest.fixture(scope="module")
def looked_up():
    """By architecture and selection."""
    found = {}
    for arch, names in SELECTIONS.items():
        entries = looked_up_by_calls(str(arch), [DEFAULT | CHANGES[name] for name in names])
        found |= {(arch, name): each for name, each in zip(names, entries, strict=True)}
    return found


@pytest.mark.parametrize(("arch", "name"), [(arch, name) for arch, names in SELECTIONS.items() for name in names])
def test_a_selection_is_exactly_what_its_calls_look_up(arch, name, looked_up, monkeypatch):
    wanted = []
    monkeypatch.setattr(build, "missing", lambda programs, root: wanted.extend(programs) or [])
    run("build", *["--arch", arch] * (arch != 90), *flags(CHANGES[name]))
    assert sorted(map(cache.entry_name, wanted)) == sorted(looked_up[arch, name])


def test_only_what_is_missing_or_damaged_is_built(tmp_path, looked_up, monkeypatch):
    folder = tmp_path / ("[red] $in 'é'" + ' a:b "|"\n' * (os.name != "nt") + "x")
    command = "build", "--arch", "sm90", "--cache", folder, *flags(ONE_CALL)
    monkeypatch.setattr(console, "stderr", Console(stderr=True, force_terminal=True, force_interactive=True))
    first = run(*command)
    assert f"2 kernels, 2 to compile, in {console.printable(str(folder))}\n" in first.stdout
    assert re.search(r"Compiling.* 50%.*Compiling.*100%", first.stderr, re.DOTALL)
    built = contents(folder)
    assert set(built) == looked_up[90, "one call"]

    monkeypatch.setenv(cache.FOLDER_VARIABLE, str(folder))
    assert "2 kernels, 0 to compile" in run("build", "--arch", "9.0,sm_90a", *flags(ONE_CALL)).stdout
    assert contents(folder) == built

    (forward,), (tiny,) = folder.glob("forward-*"), folder.glob("probe-*")
    monkeypatch.setattr(console, "stderr", build.stderr)
    monkeypatch.setattr(build, "_KERNELS_A_LINE", 1)
    for harm in tiny.unlink, lambda: tiny.write_bytes(built[tiny.name][0][:-1] + b"?"):
        harm()
        assert run(*command, "-j", 1).stderr == "1 of 1\n"
        assert tiny.read_bytes() == built[tiny.name][0]
    assert contents(folder)[forward.name] == built[forward.name]


@pytest.mark.gpu
@pytest.mark.skipif(not HAS_CUDA, reason="needs the cuda back end")
def test_calls_after_a_build_compile_nothing(tmp_path, monkeypatch):
    if probe().real_arch is not None:
        pytest.skip("build compiles for the card that it names, and a stand-in's calls for the card that is present")
    selection = ONE_CALL | {"precisions": ["int8_fp8" if HAS_FP8 else "int8"], "passes": DEFAULT["passes"]}
    monkeypatch.setenv(cache.FOLDER_VARIABLE, str(tmp_path))
    run("build", "--arch", ARCH, *flags(selection))
    assert looked_up_by_calls("gpu", [selection]) == [set(contents(tmp_path))]


def test_a_failure_shows_the_compilers_message(tmp_path, monkeypatch):
    sources = variants._sources() | {"sm90/forward.cu": "int x[2] = [bold];\n"}
    monkeypatch.setattr(variants, "_sources", lambda: sources)
    said = run("build", "--cache", tmp_path, *flags(ONE_CALL), status=1).stderr
    assert re.search(r"1 of 2 kernels failed.*forward.cu\(1\): error.*x\[2\] = \[bold\]", said, re.DOTALL)
    assert [name.split("-")[0] for name in contents(tmp_path)] == ["probe"]


def test_a_cache_that_cannot_be_written_is_an_error(tmp_path):
    (tmp_path / "file").touch()  # permissions would not stop root
    said = run("build", "--cache", tmp_path / "file" / "kernels", *flags(ONE_CALL), status=1).stderr
    assert "cannot be filled" in said
    assert "kernels" in said


def test_a_missing_compiler_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings.nvrtc", None)
    assert "cuda-bindings" in run("build", "--cache", tmp_path, status=1).stderr


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["--arch", "sm90,sm75"], "no CUDA kernels for sm75, only for sm80, sm86, sm87, sm89, sm90, sm100, sm120"),
        (["--arch", "11.0"], "no CUDA kernels for sm110"),
        (["--arch", "[hopper]"], "'[hopper]'"),
        (["--dtypes", "float32"], "not one of bfloat16"),
        (["--head-sizes", "64,100"], "a head size is 100"),
        (["--head-sizes", "512", "--passes", "forward"], "a head size is 512"),
        (["--head-sizes", "0"], "DIM/VALUE_DIM"),
        (["--precisions", "auto"], "not one of exact"),
        (["--options", "softcap+causal"], "'causal'"),
        (["--options", "packed+mask"], "both mask and packed"),
        (["--options", "qv", "--passes", "backward"], "no call combines"),
        (["--jobs", "0"], "jobs"),
    ],
    ids=str,
)
def test_bad_arguments_build_nothing(tmp_path, arguments, named):
    assert named in run("build", "--cache", tmp_path / "kernels", *arguments, status=2).stderr
    assert not list(tmp_path.iterdir())
