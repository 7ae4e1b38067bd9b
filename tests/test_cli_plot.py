"""The figure of `bench --plot` is fit for a page of the manual."""

import re

import pytest

from torch_attn_ops.cli.measure import Comparison, Result
from torch_attn_ops.cli.shapes import SHAPES

pytest.importorskip("matplotlib")

SPEEDUPS = {"sdpa_cudnn": 1.0, "sage": 1.72, "flash": 1.24, "fp8": 1.73}


@pytest.mark.parametrize("suffix", [".svg", ".png", ".pdf"])
def test_it_is_small_and_holds_no_date(tmp_path, monkeypatch, suffix):
    from torch_attn_ops.cli.plot import save

    results = {name: Result(None, None, 1.0, 500 * speedup, speedup, 0.0, None) for name, speedup in SPEEDUPS.items()}
    comparisons = {name: Comparison(shape, "sdpa_cudnn", results, {}) for name, shape in SHAPES.items()}
    paths = [tmp_path / f"{name}{suffix}" for name in ("first", "second")]
    for days, path in enumerate(paths, 1):
        monkeypatch.setenv("SOURCE_DATE_EPOCH", str(86400 * days))
        save(comparisons, "Some $card$, bfloat16", path)
    first, second = (path.read_bytes() for path in paths)
    assert first == second
    assert len(first) < 60_000
    if suffix == ".svg":
        texts = re.findall(r">([^<>]+)</text>", first.decode())
        assert {"Some $card$, bfloat16", *SPEEDUPS, *SHAPES} <= set(texts)
        assert texts.count("1.72x") == len(SHAPES)
