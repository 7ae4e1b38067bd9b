"""docs/examples/wan_block.py, scaled down."""

import sys

import pytest
import torch

from torch_attn_ops import ops

from .conftest import HAS_GPU

wan_block = pytest.importorskip("wan_block", reason="diffusers is not installed")

SMALL = ["--heads", "1", "--ffn", "64", "--grid", "2", "8", "8", "--text-tokens", "16", "--seconds", "0.001"]


def run(monkeypatch, *attention):
    torch.compiler.reset()
    monkeypatch.setattr(sys, "argv", ["wan_block.py", *SMALL, "--compiler", "eager", "--attention", *attention])
    wan_block.main()


def test_it_prints_each_contenders_time_ratio_and_error(monkeypatch, capsys):
    run(monkeypatch, "flash", "int8")
    machine, size, _, *rows = capsys.readouterr().out.splitlines()
    assert machine.startswith(torch.cuda.get_device_name() if HAS_GPU else "CPU")
    assert "128 tokens" in size
    table = {name: [float(x.rstrip("%")) for x in figures] for name, *figures in map(str.split, rows)}
    assert list(table) == ["sdpa", *["sdpa_cudnn"] * HAS_GPU, "flash", "int8"]
    best = min(table[name][0] for name in table if name.startswith("sdpa"))
    for time, ratio, _ in table.values():  # each is rounded as it is printed
        assert (best - 0.005) / (time + 0.005) - 0.0005 <= ratio <= (best + 0.005) / (time - 0.005) + 0.0005
    assert table["sdpa"][2] == 0
    assert table["flash"][2] < table["int8"][2]


def test_it_fails_if_attention_loses_a_few_keys(monkeypatch):
    flash = ops.flash
    monkeypatch.setattr(ops, "flash", lambda q, k, v, **options: flash(q, k[:, :120], v[:, :120], **options))
    with pytest.raises(SystemExit, match="flash's output is wrong"):
        run(monkeypatch, "flash")
