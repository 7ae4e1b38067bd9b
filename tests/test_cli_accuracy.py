import fractions
import os

import pytest
import torch

from torch_attn_ops.cli import reference, shapes

from . import oracle
from .cases import attend
from .cli import report, run
from .conftest import is_offered

OFFERED = list(filter(is_offered, ["exact", "int8", "int8_fp8", "fp8"]))


def tensors(q_len=70, k_len=90):
    generator = torch.Generator().manual_seed(0)
    shapes = {"q": (2, 4, q_len, 64), "k": (2, 2, k_len, 64), "v": (2, 2, k_len, 64)}
    return {name: torch.randn(shape, generator=generator).bfloat16() for name, shape in shapes.items()}


def saved(path, contents):
    torch.save(contents, path)
    return path


@pytest.mark.parametrize("lengths", [(70, 90), (90, 70)])
@pytest.mark.parametrize("options", [{}, {"is_causal": True, "scale": -0.3}])
def test_the_blocked_reference_equals_the_oracle(monkeypatch, lengths, options):
    monkeypatch.setattr(reference, "BLOCK_SCORES", 1000)
    q, k, v = tensors(*lengths).values()
    expected, _ = oracle.attention(q, k, v, **options)
    rows = torch.tensor([0, 33, 69])
    torch.testing.assert_close(reference.attention(q, k, v, **options), expected)
    torch.testing.assert_close(reference.attention(q, k, v, rows=rows, **options), expected[:, :, rows])


def gradients_of(function, q, k, v, **options):
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]
    out = function(*leaves, **options)
    return torch.autograd.grad(out, leaves, shapes.incoming_gradient(q.bfloat16(), v).to(out.dtype))


def exact_gradients(q, k, v, **options):
    return gradients_of(lambda *x: oracle.attention(*x, **options)[0], q.double(), k.double(), v.double())


@pytest.mark.parametrize("lengths", [(70, 90), (90, 70)])
@pytest.mark.parametrize("options", [{}, {"is_causal": True, "scale": -0.3}])
def test_the_blocked_reference_gradients_equal_the_oracles(monkeypatch, lengths, options):
    monkeypatch.setattr(reference, "BLOCK_SCORES", 1000)
    q, k, v = tensors(*lengths).values()
    expected, grad_out = exact_gradients(q, k, v, **options), shapes.incoming_gradient(q, v)
    rows = torch.tensor([0, 33, 69])
    torch.testing.assert_close(reference.gradients(q, k, v, grad_out, **options), expected)
    torch.testing.assert_close(reference.gradients(q, k, v, grad_out, rows=rows, **options)[0], expected[0][:, :, rows])


def test_gradient_errors_are_those_of_the_ops_against_the_oracle(tmp_path):
    scales = 0.2, 0.1
    paths = [saved(tmp_path / f"{scale}.pt", tensors() | {"causal": True, "scale": scale}) for scale in scales]
    found = report("accuracy", *paths, "--gradients", "--device", "cpu")
    expected = exact_gradients(**tensors(), is_causal=True, scale=0.2)
    assert list(found["mean"]) == ["exact", "int8", "int8_fp8", "fp8"]
    for precision, mean in found["mean"].items():
        first, second = (file["results"][precision]["gradients"] for file in found["files"])
        ours = gradients_of(attend, **tensors(), is_causal=True, scale=0.2, precision=precision)
        errors = [float((x - y).abs().sum() / y.abs().sum()) for x, y in zip(ours, expected, strict=True)]
        assert first == pytest.approx(dict(zip(["dq", "dk", "dv"], errors, strict=True)))
        assert mean["gradients"] == pytest.approx({name: (first[name] + second[name]) / 2 for name in first})


def test_random_tensors_need_no_file_and_stay_out_of_the_mean(tmp_path):
    arguments = "--randn", "1,4/2,40x50,64/32,causal", "--gradients", "--device", "cpu"
    found = report("accuracy", saved(tmp_path / "a.pt", tensors()), *arguments)
    assert found["mean"] == found["files"][0]["results"]
    errors = found["randn"][0]["results"]["exact"]["gradients"]
    assert all(0 < error < 0.005 for error in errors.values())
    last_table = run("accuracy", *arguments).stdout.partition("The same for dv")[2]
    assert f" {errors['dv']:.2%} " in last_table
    assert "nothing to measure" in run("accuracy", "--gradients", status=2).stderr
    assert "shape '1,2'" in run("accuracy", "--randn", "1,2", status=2).stderr


@pytest.mark.parametrize("layout", ["HND", "NHD"])
def test_errors_are_those_of_the_ops_against_the_oracle(tmp_path, device, layout):
    stored = {name: x if layout == "HND" else x.transpose(1, 2).contiguous() for name, x in tensors().items()}
    path = saved(tmp_path / "layer.pt", stored | {"causal": True, "scale": 0.2, "model": "ignored"})
    (file,) = report("accuracy", path, "--layout", layout, "--backend", "torch")["files"]
    q, k, v = (x.to(device) for x in tensors().values())
    expected, _ = oracle.attention(q, k, v, is_causal=True, scale=0.2)
    assert list(file["results"]) == OFFERED
    for precision, score in file["results"].items():
        out = attend(q, k, v, is_causal=True, scale=0.2, precision=precision, backend="torch")
        error = float((out - expected).abs().sum() / expected.abs().sum())
        assert score == {
            "backend": "torch",
            "error": pytest.approx(error, rel=1e-2),
            "sage2_ratio": None,
            "gradients": None,
        }


def test_the_mean_ratio_covers_the_files_that_have_sage2_error(tmp_path):
    extras = [{"sage2_error": 0.01}, {"sage2_error": 0.04, "scale": 0.5}, {"scale": 1.0}]
    found = report("accuracy", *(saved(tmp_path / f"{i}.pt", tensors() | extra) for i, extra in enumerate(extras)))
    scores = [file["results"]["int8"] for file in found["files"]]
    errors = [score["error"] for score in scores]
    assert [score["sage2_ratio"] for score in scores] == [errors[0] / 0.01, errors[1] / 0.04, None]
    assert found["mean"]["int8"]["error"] == pytest.approx(sum(errors) / 3)
    assert found["mean"]["int8"]["sage2_ratio"] == pytest.approx(sum(errors[:2]) / 0.05)


@pytest.mark.needs_fp8
def test_an_offset_is_added_to_v_and_sage2_error_no_longer_applies(tmp_path):
    moved = tensors() | {"v": tensors()["v"] + 4}
    found = report("accuracy", saved(tmp_path / "a.pt", tensors() | {"sage2_error": 0.01}), "--v-offset", 4)
    assert found["mean"] == report("accuracy", saved(tmp_path / "b.pt", moved))["mean"]
    assert found["mean"]["fp8"]["error"] < 0.01
    assert "--v-offset is nan" in run("accuracy", tmp_path / "a.pt", "--v-offset", "nan", status=2).stderr


def test_a_bad_file_does_not_cost_the_others_their_rows(tmp_path):
    result = run("accuracy", tmp_path / "[bold]gone.pt", saved(tmp_path / "[red]a.pt", tensors()), status=1)
    assert "[red]a.pt" in result.stdout
    assert result.stdout.count("%") == len(OFFERED)
    assert "[bold]gone.pt" in result.stderr
    assert "No such file" in result.stderr


def test_running_out_of_memory_does_not_cost_the_others_their_rows(tmp_path):
    huge = dict.fromkeys("qkv", torch.ones(1).expand(1, 1, 2**50, 64))
    first, second = report("accuracy", saved(tmp_path / "a.pt", huge), saved(tmp_path / "b.pt", tensors()), status=1)[
        "files"
    ]
    assert "allocate" in first["faults"]["file"]
    assert list(second["results"]) == OFFERED


def test_a_back_end_that_refuses_gives_its_reason(tmp_path):
    result = run("accuracy", saved(tmp_path / "a.pt", tensors()), "--backend", "cuda", "--device", "cpu", status=1)
    assert "cuda refused" in result.stderr


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k": None}, "no tensor named k"),
        ({"q": torch.ones(3, 4)}, "q has shape (3, 4)"),
        ({"q": torch.ones(2, 4, 0, 64)}, "not be empty"),
        ({"v": torch.ones(2, 2, 90, 64)}, "torch.float32"),
        ({"q": torch.ones(2, 3, 70, 64).bfloat16()}, "heads"),
        ({"v": torch.full((2, 2, 90, 64), torch.nan).bfloat16()}, "v holds NaN"),
        ({"v": torch.ones(2, 2, 90, 64, device="meta")}, "v is a sparse, nested or meta tensor"),
        ({"sage2_error": 1e-320}, "sage2_error is 1e-320"),
        ({"scale": "big"}, "scale is 'big'"),
        ({"causal": "no"}, "causal is 'no'"),
        ({"sage2_error": 0}, "sage2_error is 0"),
        ({"extra": fractions.Fraction(1, 2)}, "only tensors and plain values"),
    ],
)
def test_bad_contents(tmp_path, change, message):
    assert message in run("accuracy", saved(tmp_path / "a.pt", tensors() | change), status=1).stderr


def test_files_of_other_kinds(tmp_path):
    whole = saved(tmp_path / "whole.pt", tensors()).read_bytes()
    for contents in (b"", b"hello, world", b"J", whole[: len(whole) // 2]):
        (tmp_path / "a.pt").write_bytes(contents)
        assert "not a whole torch.save file" in run("accuracy", tmp_path / "a.pt", status=1).stderr
    assert "holds a list" in run("accuracy", saved(tmp_path / "a.pt", [1]), status=1).stderr
    assert str(tmp_path) in run("accuracy", tmp_path, status=1).stderr


def test_a_file_cannot_run_code(tmp_path, monkeypatch):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")  # which turns torch's default off
    said = run("accuracy", saved(tmp_path / "a.pt", tensors() | {"extra": MakesAFolder()}), status=1).stderr
    assert "only tensors and plain values" in said
    assert not (tmp_path / "made").exists()
