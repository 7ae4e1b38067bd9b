"""Tiny random models of transformers, and ways to compare two attention implementations on one."""

import pytest
import torch

from torch_attn_ops.integrations.transformers import register

from .ops_helpers import relative_error

transformers = pytest.importorskip("transformers")

NAME = "attn_ops"
VOCABULARY = 50
# The weights are large enough for attention to be far from uniform. One head size keeps a GPU's variants few.
_COMMON = {"vocab_size": VOCABULARY, "hidden_size": 128, "intermediate_size": 32, "num_hidden_layers": 2}
_COMMON |= {"num_attention_heads": 2, "initializer_range": 0.15, "pad_token_id": 0, "bos_token_id": 1}
_DECODER = _COMMON | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "eos_token_id": None}
_MIXED = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2, "experts_implementation": "eager"}
_LATENT = {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "kv_lora_rank": 16, "q_lora_rank": 16}
_T5 = {"d_model": 128, "d_kv": 64, "d_ff": 32, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0}
_BART = {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in (("layers", 1), ("attention_heads", 2))}
_ENDLESS = {"vocab_size": VOCABULARY, "eos_token_id": None}

FAMILIES = {
    "llama": ("LlamaForCausalLM", _DECODER),
    "mistral": ("MistralForCausalLM", _DECODER | {"sliding_window": 8}),
    "gemma2": ("Gemma2ForCausalLM", _DECODER | _MIXED | {"attn_logit_softcapping": 2.0}),
    "gpt_oss": ("GptOssForCausalLM", _DECODER | _MIXED | _EXPERTS),
    "deepseek_v3": ("DeepseekV3ForCausalLM", _COMMON | _LATENT | _ENDLESS | {"num_key_value_heads": 2}),
    "llama4": (
        "Llama4ForCausalLM",
        _DECODER | {"attention_chunk_size": 8, "moe_layers": [], "intermediate_size_mlp": 32, "no_rope_layers": [1, 0]},
    ),
    "doge": ("DogeForCausalLM", _DECODER),  # computes with its mask
    "bloom": ("BloomForCausalLM", _COMMON),  # the same, in an attention of its own
    "bert": ("BertForMaskedLM", _COMMON | {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}),
    "modernbert": ("ModernBertForMaskedLM", _COMMON | {"local_attention": 6, "eos_token_id": 2}),
    "t5": ("T5ForConditionalGeneration", _T5 | _ENDLESS | {"dropout_rate": 0.0}),
    "bart": (
        "BartForConditionalGeneration",
        _BART | _ENDLESS | {"d_model": 128, "init_std": 0.15, "dropout": 0.0, "forced_eos_token_id": None},
    ),
}


def build(family, device, **changes):
    """In eval mode, with eager attention. It also puts the default route back."""
    register()
    torch.manual_seed(0)
    name, settings = FAMILIES[family]
    kind = getattr(transformers, name)
    return kind(kind.config_class(**{"attn_implementation": "eager"} | settings | changes)).to(device).eval()


def tokens(device, *shape):
    return torch.randint(3, VOCABULARY, shape, generator=torch.Generator().manual_seed(0)).to(device)


def padding(device, side, length):
    """For three rows, one of them whole."""
    shown = torch.arange(length, device=device) >= torch.tensor([[5], [0], [length // 2]], device=device)
    if side == "holes":
        shown[:, 2], shown[0, -3] = torch.tensor([True, False, True], device=device), False
    return (shown.flip(1) if side == "right" else shown).long()


def positions(device, *rows):
    """The position ids of rows that are packed with sequences of these lengths."""
    return torch.stack([torch.cat([torch.arange(n) for n in lengths]) for lengths in rows]).to(device)


def using(model, name):
    for module in model.modules():  # set_attn_implementation misses T5's stacks, which copy the config
        if isinstance(module, transformers.PreTrainedModel):
            module.set_attn_implementation(name)
    return model


def logits_and_gradients(model, shown=..., **inputs):
    logits = model(**inputs).logits[shown]
    weights = torch.randn(logits.shape, generator=torch.Generator().manual_seed(0)).to(logits)
    model.zero_grad()
    (logits * weights).sum().backward()
    return {"logits": logits} | {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_same(got, want, limit=1e-4):
    """A gradient that cancels, as that of a bias on the keys does, is held to the size of the largest one."""
    assert got.keys() == want.keys()
    assert relative_error(got["logits"], want["logits"]) < limit
    floor = max(x.norm() for x in want.values()) / 100
    assert [name for name, x in want.items() if not (got[name] - x).norm() < limit * max(x.norm(), floor)] == []


def generated(model, **inputs):
    """The logits of each greedy step."""
    how = {"max_new_tokens": 6, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    return torch.stack(model.generate(**{"disable_compile": True} | how | inputs).logits)
