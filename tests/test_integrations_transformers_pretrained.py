"""Published weights, in fp32, against SDPA."""

import pytest
import torch

from . import transformers_pretrained as real
from .transformers_pretrained import LANGUAGE, SPEECH, VISION, at

pytestmark = pytest.mark.needs_fp8


def load(name, device):
    import huggingface_hub

    try:
        huggingface_hub.hf_hub_download(name, "model.safetensors")
    except huggingface_hub.errors.LocalEntryNotFoundError as error:
        pytest.skip(f"the Hugging Face Hub cannot be reached: {error}")
    return real.load(name, device)


def test_greedy_tokens_of_a_left_padded_batch(device, backends_run):
    model, inputs = load(LANGUAGE, device), real.prompts(device)
    assert inputs["attention_mask"][:, 0].tolist() == [0, 0, 1]
    want, got = (at(model, name).generate(**inputs, max_new_tokens=12, do_sample=False) for name in ("sdpa", "exact"))
    assert torch.equal(got, want)
    assert len(backends_run) == 12 * model.config.num_hidden_layers


def test_perplexity(device):
    model, text = load(LANGUAGE, device), real.prose(device, 1, 1024)
    want = real.perplexity(at(model, "sdpa"), text)
    assert want < 40  # the model understands the text
    for precision, limit in ("int8", 0.005), ("int8_fp8", 0.015):
        assert 0 < abs(real.perplexity(at(model, precision), text) / want - 1) < limit


@pytest.mark.parametrize("name", [VISION, SPEECH])
def test_outputs(device, backends_run, name):
    errors = real.errors(load(name, device), real.INPUTS[name](device))
    assert errors["exact"] < 1e-4 < errors["int8"] < 0.02
    assert errors["int8"] < errors["int8_fp8"] < 0.05
    assert len(backends_run) == 3 * 12


@pytest.mark.parametrize(("name", "calls"), [(LANGUAGE, 1), (VISION, 1), (SPEECH, 3)])
def test_compiling_adds_no_graph_break(device, name, calls):
    """Layers are alike, so one of each kind is traced. Making Whisper's cache breaks the graph under SDPA too."""
    model, inputs = load(name, device), real.INPUTS[name](device)
    if name == SPEECH:
        inputs["use_cache"] = False
    for module in list(model.modules()):
        if isinstance(module, torch.nn.ModuleList):
            del module[1:]
    assert real.trace(at(model, "exact"), inputs) == (0, calls)
