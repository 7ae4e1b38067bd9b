"""TORCH_ATTN_OPS_ARCH makes a GPU stand in for another card. A mock plays the GPU."""

import dataclasses
import importlib
from types import SimpleNamespace

import pytest
import torch

from torch_attn_ops.backends.triton import tiles
from torch_attn_ops.cli import environment
from torch_attn_ops.dispatch import choice
from torch_attn_ops.meta.device import SHARED_MEMORY

from .cases import dense_call, random_qkv

probing = importlib.import_module("torch_attn_ops.dispatch.probe")
GPU = torch.device("cuda", 0)


@pytest.fixture
def probed(monkeypatch):
    """What the probe says of a card of the `real` architecture, with the variable set to `word`."""

    def probed(word, real=90):
        sizes = {"multi_processor_count": 132, "L2_cache_size": 50 << 20}
        sizes["shared_memory_per_block_optin"] = SHARED_MEMORY.get(real, 64 << 10)
        card = SimpleNamespace(name="a card", major=real // 10, minor=real % 10, **sizes)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
        monkeypatch.setenv(probing.ARCH_VARIABLE, word)
        return probing._properties.__wrapped__(GPU)

    return probed


def call_on_gpu():
    return dataclasses.replace(dense_call(*random_qkv("cpu", 4, 4, 128)[:2], "exact"), device=GPU)


@pytest.mark.parametrize("word", ["sm89", "sm_89", "8.9", "89"])
def test_the_card_has_the_others_limits_and_its_own_size(probed, word):
    card = probed(word)
    assert (card.arch, card.real_arch, card.shared_memory, card.fp8) == (89, 90, 99 << 10, True)
    assert (card.multiprocessors, card.l2_cache) == (132, 50 << 20)


@pytest.mark.parametrize("arch", [75, 80, 86, 87, 100, 120])
def test_hopper_stands_in_for_every_card(probed, arch):
    card = probed(f"sm{arch}")
    assert (card.arch, card.real_arch, card.fp8) == (arch, 90, arch >= 89)


@pytest.mark.parametrize(("word", "real"), [("", 90), ("sm90a", 90), ("sm86", 86), ("sm121", 121)])
def test_a_card_does_not_stand_in_for_itself(probed, word, real):
    card = probed(word, real)
    assert (card.arch, card.real_arch) == (real, None)
    assert "standing in" not in str(card)


@pytest.mark.parametrize(
    ("word", "real", "cause"),
    [
        ("ada", 90, "it must be one of sm75, sm80, sm86"),
        ("sm88", 90, "it must be one of"),
        ("sm90", 100, "cuda:0 is sm100, which cannot stand in for sm90: it lacks wgmma$"),
        ("sm89", 80, "it lacks FP8 tensor cores$"),
        ("sm80", 89, "it lacks 163 KB of shared memory a block$"),
        ("sm120", 89, "it lacks TMA$"),
        ("sm86", 75, "it lacks the matrix instructions .* of sm80, 99 KB"),
    ],
)
def test_what_cannot_be_played_is_refused(probed, word, real, cause):
    with pytest.raises(ValueError, match=f"^TORCH_ATTN_OPS_ARCH is '{word}'.*{cause}"):
        probed(word, real)


def test_the_cpu_is_left_alone(monkeypatch):
    monkeypatch.setenv(probing.ARCH_VARIABLE, "sm80")
    assert probing._properties.__wrapped__(torch.device("cpu")).arch is None


def test_the_probe_knows_nvrtcs_release_where_it_loads(probed, monkeypatch):
    def gone():
        raise probing.JitError("NVRTC cannot be loaded")

    for version, release in (lambda: "12.8", (12, 8)), (gone, None):
        monkeypatch.setattr(probing.nvrtc, "version", version)
        assert probed("").nvrtc_release == release


def test_the_probe_explain_and_reports_say_so(probed, monkeypatch):
    card, note = probed("sm80"), "(sm90 standing in for sm80)"
    for module in choice, environment:
        monkeypatch.setattr(module, "probe", lambda device: card)
    monkeypatch.setattr(choice, "is_capturing", lambda device: False)
    monkeypatch.setattr(environment, "versions", dict)
    assert str(card).splitlines()[0] == f"cuda:0: a card {note}"
    assert str(choice.choose(call_on_gpu())) == f"cuda back end, exact precision, on cuda:0 {note}"
    header = environment.header(GPU)
    assert (header["card"], header["arch"], header["real_arch"]) == (f"a card {note}", "sm80", "sm90")


def test_triton_takes_the_other_cards_tiles_and_loads(probed):
    memory = pytest.importorskip("torch_attn_ops.backends.triton.memory")
    k = torch.zeros(1, 1, 64, 128, dtype=torch.bfloat16)
    for word, table, has_descriptors in ("", tiles.HOPPER, True), ("sm89", tiles.OTHER_CARDS, False):
        card = probed(word)
        assert tiles.forward_tiles(call_on_gpu(), card, False) == table["16 bits"][128]
        assert isinstance(memory.streamed(k, card, 64, 128), memory.TensorDescriptor) == has_descriptors
