"""Hosts are imported when they are asked for, and not before."""

import sys

import pytest

from torch_attn_ops import integrations

from .ops_helpers import run_python

PROGRAM = """
import importlib, pkgutil, sys
import torch, torch.utils.checkpoint

def patched():
    return torch.backends.mha.get_fastpath_enabled, torch.utils.checkpoint.CheckpointFunction.forward

before = patched()
from torch_attn_ops import integrations

public = [m.name for m in pkgutil.iter_modules(integrations.__path__) if not m.name.startswith("_")]
assert sorted(public) == sorted(integrations.__all__), public
assert all(hasattr(integrations, name) for name in public)
for module in pkgutil.walk_packages(integrations.__path__, integrations.__name__ + "."):
    importlib.import_module(module.name)
assert patched() == before and not torch.cuda.is_initialized()

x = torch.ones(2, 8)
with integrations.sdpa.override():
    torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)
print(*sys.modules)
"""
HOSTS = {"transformers", "diffusers", "comfy", "huggingface_hub"}
HEAVY = {"torch._dynamo", "torch._inductor", "torch.distributed.tensor", "typer", "torch_attn_ops.cli"}


def test_importing_every_integration_imports_no_host():
    modules = set(run_python(PROGRAM).split())
    assert "torch_attn_ops.integrations.diffusers" in modules
    assert not modules & (HOSTS | HEAVY)


@pytest.mark.parametrize("host", ["transformers", "diffusers"])
def test_a_missing_host_names_its_extra(host, monkeypatch):
    monkeypatch.setitem(sys.modules, host, None)
    with pytest.raises(ModuleNotFoundError, match=rf'pip install "torch-attn-ops\[{host}\]"'):
        getattr(integrations, host).register()
