"""An NVRTC that is there but does not work is refused by the probe, with the reason that `doctor` gives."""

import contextlib
import importlib

import pytest
import torch

from torch_attn_ops.backends.cuda import experiments
from torch_attn_ops.cli import installation
from torch_attn_ops.jit import JitError, nvrtc
from torch_attn_ops.meta.device import Capabilities

bindings = pytest.importorskip("cuda.bindings.nvrtc")
probing = importlib.import_module("torch_attn_ops.dispatch.probe")


@pytest.fixture
def probed(monkeypatch):
    """The probe's answer for a mock GPU, on which its own kernel comes from the cache and runs."""
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(probing, "_probed", {})
    monkeypatch.setattr(probing, "_properties", lambda device: Capabilities(device, "a card", 90))
    monkeypatch.setattr(probing, "is_capturing", lambda device: False)
    monkeypatch.setattr(experiments.driver, "beside_captures", contextlib.nullcontext)
    monkeypatch.setattr(experiments, "_capture_fault", lambda device: None)
    return lambda: probing.probe(0)


def test_a_whole_nvrtc_passes(probed):
    assert probed().nvrtc_fault is None


def test_builtins_that_only_nvrtc_finds_are_no_fault(probed, monkeypatch):
    monkeypatch.setattr(nvrtc, "_builtins", lambda: "no-such-builtins")
    assert not nvrtc.has_builtins()
    assert probed().nvrtc_fault is None


def lacks_builtins(*arguments):
    return (bindings.nvrtcResult.NVRTC_ERROR_BUILTIN_OPERATION_FAILURE,)


def lacks_its_finder():
    raise ModuleNotFoundError("No module named 'cuda.pathfinder'")


@pytest.mark.parametrize(
    ("function", "broken", "reason"),
    [("nvrtcCompileProgram", lacks_builtins, "BUILTIN_OPERATION"), ("nvrtcVersion", lacks_its_finder, "pathfinder")],
)
def test_a_broken_nvrtc_is_named(probed, monkeypatch, function, broken, reason):
    monkeypatch.setattr(bindings, function, broken)
    if broken is lacks_builtins:
        monkeypatch.setattr(nvrtc, "_builtins", lambda: "no-such-builtins")
    assert reason in probed().nvrtc_fault
    with pytest.raises(JitError, match=reason):
        installation.cuda_compiler()
