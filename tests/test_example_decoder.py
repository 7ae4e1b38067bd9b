"""docs/examples/decoder.py, against a model with no cache and, with real weights, against transformers."""

import copy
import dataclasses
import json
import shutil
import sys

import decoder
import pytest
import torch
from decoder_cache import PagedCache
from decoder_model import Config, Llama, load
from torch._dynamo.utils import counters

from . import cache_oracle, oracle
from .cases import on_gpu
from .conftest import HAS_CUDA, HAS_GPU

TINY = Config(vocabulary=300, width=128, mlp_width=192, layers=2, heads=4, kv_heads=2, head_dim=64, positions=64)
PROMPTS = [[(7 * i * i + n) % 300 for i in range(n)] for n in (21, 1, 8)]
NEW = 12
SETTINGS = {"model_type": "llama", "vocab_size": 300, "hidden_size": 128, "intermediate_size": 192, "head_dim": 64}
SETTINGS |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64}


def random_model(device, dtype=torch.float32):
    torch.manual_seed(0)
    model = Llama(TINY).requires_grad_(False)
    for layer in model.layers:  # so that attention is sharp, and counts for more than the token itself
        for linear in layer.self_attn.children():
            linear.weight *= 2.5
    return model.to(device, dtype)


def without_cache(model, tokens, dtype):
    """The logits after each of one sequence's tokens."""
    model = copy.deepcopy(model).to(dtype)
    x = model.embed_tokens(torch.tensor([tokens], device=model.lm_head.weight.device))
    angles = torch.outer(torch.arange(len(tokens)), TINY.rope_theta ** -(torch.arange(32).double() / 32)).to(x.device)
    for layer in model.layers:
        normed, attention = layer.input_layernorm(x), layer.self_attn
        q, k, v = (f(normed).unflatten(-1, (-1, 64)) for f in (attention.q_proj, attention.k_proj, attention.v_proj))
        q, k = (cache_oracle.rotary(y, angles.cos(), angles.sin(), tensor_layout="NHD") for y in (q, k))
        out, _ = oracle.attention(q, k, v, dtype=dtype, is_causal=True, tensor_layout="NHD")
        x = x + attention.o_proj(out.flatten(-2))
        x = x + layer.mlp(layer.post_attention_layernorm(x))
    return model.lm_head(model.norm(x))[0].double()


def check_generation(model, mode):
    """Holds each step's logits to the error of plain PyTorch in the model's dtype. It ends one sequence early."""
    model.config, steps = dataclasses.replace(TINY, end_tokens=(0,)), []

    def recorded(step):
        assert not steps
        step = mode(step)

        def run():
            steps.append(step().clone())
            logits = steps[-1].clone()
            logits[:, 0] = -torch.inf
            logits[0, 0] = torch.inf if len(steps) == 6 else -torch.inf
            return logits

        return run

    answers = decoder.generate(model, PROMPTS, NEW, recorded, page_size=4)
    assert [len(answer) for answer in answers] == [7, NEW, NEW]
    for row, (prompt, answer) in enumerate(zip(PROMPTS, answers, strict=True)):
        dtypes = torch.float64, model.lm_head.weight.dtype
        want, plain = (without_cache(model, prompt + answer[:-1], dtype)[len(prompt) - 1 :] for dtype in dtypes)
        limit = 2 * (plain - want).abs().max() + 2e-5 * want.abs().max()
        got = torch.stack(steps)[: len(answer) - 1, row]
        assert (got - want[1:]).abs().max() <= limit
        assert answer[1:-1] == (got[:-1, 1:].argmax(-1) + 1).tolist()
        assert want[0].max() - want[0, answer[0]] <= 2 * limit


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    counters.clear()


@pytest.mark.parametrize(
    ("name", "dtype", "mode"),
    [
        ("torch", torch.float32, "eager"),
        *[
            on_gpu(name, dtype, mode)
            for name, dtype in (("triton", torch.float32), ("cuda", torch.bfloat16))
            for mode in ("captured", "compiled")
        ],
    ],
    ids=str,
)
def test_logits_are_those_of_a_model_with_no_cache(device, monkeypatch, backends_run, name, dtype, mode):
    if name == "cuda" and not HAS_CUDA:
        pytest.skip("needs the cuda back end")
    monkeypatch.setenv("TORCH_ATTN_OPS_BACKEND", name)
    check_generation(random_model(device, dtype), decoder.MODES[mode])
    assert set(backends_run) == {name}
    if mode != "eager":  # replays do not go through Python, where even a compiled step is only three calls a layer
        assert len(backends_run) < TINY.layers * NEW
    assert counters["inductor"]["cudagraph_skips"] == 0


@pytest.mark.skipif(HAS_GPU, reason="the GPU's cases cover it")
@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler for the CPU")
def test_the_compiled_step_is_one_graph_on_the_cpu():
    with torch._inductor.config.patch({"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False}):  # quicker
        check_generation(random_model("cpu"), decoder.compiled)
    assert counters["stats"]["unique_graphs"] == 1


def test_pages_are_handed_out_as_sequences_grow_and_come_back():
    cache = PagedCache(TINY, batch=2, longest=12, pages=4, page_size=4, device="cpu", dtype=torch.float32)
    cache.make_room([4, 5])
    assert (cache.page_table.tolist(), cache.lengths.tolist()) == ([[1, -1, -1], [2, 3, -1]], [0, 0])
    cache.make_room([1, 1])
    assert (cache.page_table.tolist(), cache.lengths.tolist()) == ([[1, 4, -1], [2, 3, -1]], [4, 5])
    with pytest.raises(ValueError, match="need 1 more pages; the pool has 0 left"):
        cache.make_room([4, 1])
    cache.release(1)
    cache.make_room([4, 0])
    assert (cache.page_table.tolist(), cache.lengths.tolist()) == ([[1, 4, 3], [0, -1, -1]], [5, 0])
    with pytest.raises(ValueError, match="13 tokens; the cache takes 12"):
        cache.make_room([4, 0])


@pytest.mark.parametrize(
    ("message", "prompts", "max_new"),
    [("empty", [[1], []], 3), ("a prompt", [], 3), ("max_new", [[1]], 0), ("65 tokens.*64 positions", [[1, 2]], 64)],
)
def test_a_request_that_cannot_be_served_is_refused(message, prompts, max_new):
    with pytest.raises(ValueError, match=message):
        decoder.generate(random_model("cpu"), prompts, max_new)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("rope_scaling", {"rope_scaling": {"rope_type": "llama3", "factor": 8.0}}),
        ("rope_type", {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4}}),
        ("rope_type", {"rope_parameters": {"type": "linear", "factor": 2.0}}),
        ("partial_rotary_factor", {"rope_parameters": {"partial_rotary_factor": 0.5}}),
        ("model_type", {"model_type": "granite"}),
        ("hidden_act", {"hidden_act": "gelu"}),
        ("attention_bias", {"attention_bias": True}),
        ("quantization_config", {"quantization_config": {"quant_method": "fp8"}}),
    ],
)
def test_a_config_that_is_not_implemented_is_refused(name, change):
    assert Config.from_settings(SETTINGS) == TINY
    with pytest.raises(ValueError, match=f"^{name} is"):
        Config.from_settings(SETTINGS | change)


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers", reason="transformers is not installed")


def greedy(model, prompt, max_new):
    tokens = torch.tensor([prompt])
    result = model.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=max_new, do_sample=False)
    return result[0, len(prompt) :].tolist()


def test_a_folder_of_shards_that_transformers_saved(transformers, tmp_path):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**SETTINGS, rope_theta=500.0, rms_norm_eps=0.01, initializer_range=0.1)
    theirs, folder = transformers.LlamaForCausalLM(config).eval(), tmp_path / "a [model]"
    theirs.generation_config.eos_token_id = [299, greedy(theirs, PROMPTS[0], NEW)[5]]
    theirs.save_pretrained(folder, max_shard_size="500KB")
    assert len(json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]) > 1

    answers = decoder.generate(load(str(folder), "cpu", torch.float32), PROMPTS, NEW)

    assert answers == [greedy(theirs, prompt, NEW) for prompt in PROMPTS]
    assert len(answers[0]) <= 6


@pytest.fixture
def pretrained(transformers):
    """The default model's name, once its files are here."""
    import huggingface_hub

    try:
        huggingface_hub.hf_hub_download(decoder.MODEL, "model.safetensors")
    except huggingface_hub.errors.LocalEntryNotFoundError as error:
        pytest.skip(f"the Hugging Face Hub cannot be reached: {error}")
    return decoder.MODEL


def test_greedy_tokens_equal_those_of_transformers_and_the_program_prints_them(
    transformers, pretrained, monkeypatch, capsys
):
    runs, generate = [], decoder.generate
    monkeypatch.setattr(decoder, "generate", lambda *args: runs.append((args[1], generate(*args))) or runs[-1][1])
    monkeypatch.setattr(sys, "argv", ["decoder.py", "--mode", "eager", "--dtype", "float32", "--max-new", "20"])
    decoder.main()

    ((prompts, answers),) = runs
    theirs = transformers.AutoModelForCausalLM.from_pretrained(pretrained, dtype=torch.float32)
    assert answers == [greedy(theirs, prompt, 20) for prompt in prompts]
    assert len({len(prompt) for prompt in prompts}) == len(prompts)
    assert min(map(len, answers)) < max(map(len, answers))
    assert "> What is the capital of France?\nThe capital of France is Paris." in capsys.readouterr().out
