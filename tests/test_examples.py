"""The programs in docs/examples/ run, and do what they say."""

import runpy
import weakref
from pathlib import Path

import pytest
import torch
from torch.nn.functional import rms_norm

from . import oracle
from .cases import L1_LIMITS, relative_l1

CACHED_PREFIX = str(Path(__file__).parents[1] / "docs" / "examples" / "cached_prefix.py")

pytestmark = pytest.mark.precisions("int8_fp8")


def test_cached_prefix_runs(precision, capsys):
    runpy.run_path(CACHED_PREFIX, run_name="__main__")
    first, *steps = capsys.readouterr().out.splitlines()
    assert first == "prefix: 774 KB, for 1536 KB of keys and values"
    assert [0 < float(line.split()[-1]) < 1 for line in steps] == [True] * 4


@torch.no_grad()
def test_cached_prefix_is_attention_over_all_tokens_and_frees_its_projections(precision, device):
    torch.manual_seed(0)
    layer = runpy.run_path(CACHED_PREFIX)["Attention"](2, 128).to(device, torch.bfloat16)
    history, chunk = (torch.randn(size).to(device, torch.bfloat16) for size in ((1, 150, 256), (2, 70, 256)))
    whole = torch.cat([history.expand(2, -1, -1), chunk], 1)
    q, k, v = (layer.project(linear, whole).double() for linear in (layer.q, layer.k, layer.v))
    cos, sin = (table[:, None].repeat(1, 1, 2) for table in layer.rotary(whole, 0).values())
    q, k = (rms_norm(x, (128,), eps=1e-6) for x in (q, k))
    q, k = (x * cos + torch.cat([-x[..., 64:], x[..., :64]], -1) * sin for x in (q, k))
    want = layer.out(oracle.attention(q[:, 150:], k, v, tensor_layout="NHD")[0].flatten(-2).bfloat16())

    projections = []

    def watch(linear, args, output):
        assert all(earlier() is None for earlier in projections)
        projections.append(weakref.ref(output.untyped_storage()))

    for linear in layer.q, layer.k, layer.v:
        linear.register_forward_hook(watch)
    got = layer(chunk, layer.remember(history))
    assert len(projections) == 5
    assert relative_l1(got - layer.out.bias, want - layer.out.bias) < L1_LIMITS[precision][0]
