"""A Llama-style model whose attention is one `kvcache` call a layer, and its loader. decoder.py generates with it."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

import torch_attn_ops as attn

if TYPE_CHECKING:
    from decoder_cache import PagedCache

# Settings of config.json that change the arithmetic, each with the one value that is implemented here.
IMPLEMENTED = {
    "model_type": "llama",
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "rope_scaling": None,
    "rope_type": "default",
    "rope_interleaved": False,
    "partial_rotary_factor": 1.0,
    "sliding_window": None,
    "quantization_config": None,
}


@dataclass(frozen=True, kw_only=True)
class Config:
    vocabulary: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    positions: int
    rope_theta: float = 1e4
    norm_eps: float = 1e-6
    tied: bool = False  # whether the embedding is the output layer too
    end_tokens: tuple[int, ...] = ()

    @classmethod
    def from_settings(cls, settings: dict[str, Any]) -> "Config":
        """From the contents of a config.json. Raises ValueError if they ask for what this model does not do."""
        rope = settings.get("rope_parameters") or {}  # where transformers 5 keeps what were top-level settings
        settings = settings | {"rope_type": rope.get("type", "default")} | rope
        for name, value in IMPLEMENTED.items():
            if settings.get(name, value) != value:
                raise ValueError(f"{name} is {settings[name]!r}; this example implements only {value!r}")
        width, heads, end = settings["hidden_size"], settings["num_attention_heads"], settings.get("eos_token_id")
        return cls(
            vocabulary=settings["vocab_size"],
            width=width,
            mlp_width=settings["intermediate_size"],
            layers=settings["num_hidden_layers"],
            heads=heads,
            kv_heads=settings.get("num_key_value_heads") or heads,
            head_dim=settings.get("head_dim") or width // heads,
            positions=settings["max_position_embeddings"],
            rope_theta=settings.get("rope_theta", cls.rope_theta),
            norm_eps=settings.get("rms_norm_eps", cls.norm_eps),
            tied=settings.get("tie_word_embeddings", cls.tied),
            end_tokens=(end,) if isinstance(end, int) else tuple(end or ()),
        )


# The modules' attributes are named as the checkpoints name their weights.
class Attention(nn.Module):
    def __init__(self, config: Config, layer: int) -> None:
        super().__init__()
        self.layer, self.head_dim = layer, config.head_dim
        self.q_proj = nn.Linear(config.width, config.heads * config.head_dim, bias=False)
        self.k_proj = nn.Linear(config.width, config.kv_heads * config.head_dim, bias=False)
        self.v_proj = nn.Linear(config.width, config.kv_heads * config.head_dim, bias=False)
        self.o_proj = nn.Linear(config.heads * config.head_dim, config.width, bias=False)

    def forward(self, x: Tensor, cache: "PagedCache", cu_seqlens: Tensor | None) -> Tensor:
        q, k, v = (linear(x).unflatten(-1, (-1, self.head_dim)) for linear in (self.q_proj, self.k_proj, self.v_proj))
        # This turns q and k, writes k and v into their pages, and attends.
        out = attn.kvcache(
            q,
            cache.keys[self.layer],
            cache.values[self.layer],
            cache.lengths,
            k=k,
            v=v,
            page_table=cache.page_table,
            cu_seqlens_q=cu_seqlens,
            cu_seqlens_k_new=cu_seqlens,
            rotary_cos=cache.cos,
            rotary_sin=cache.sin,
            rotary_interleaved=False,
            is_causal=True,
            tensor_layout="NHD",
        )
        return self.o_proj(out.flatten(-2))


class FeedForward(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.gate_proj, self.up_proj = (nn.Linear(config.width, config.mlp_width, bias=False) for _ in range(2))
        self.down_proj = nn.Linear(config.mlp_width, config.width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(silu(self.gate_proj(x)) * self.up_proj(x))


class Layer(nn.Module):
    def __init__(self, config: Config, layer: int) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(config.width, config.norm_eps)
        self.self_attn = Attention(config, layer)
        self.post_attention_layernorm = nn.RMSNorm(config.width, config.norm_eps)
        self.mlp = FeedForward(config)

    def forward(self, x: Tensor, cache: "PagedCache", cu_seqlens: Tensor | None) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), cache, cu_seqlens)
        return x + self.mlp(self.post_attention_layernorm(x))


class Llama(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.embed_tokens = nn.Embedding(config.vocabulary, config.width)
        self.layers = nn.ModuleList(Layer(config, layer) for layer in range(config.layers))
        self.norm = nn.RMSNorm(config.width, config.norm_eps)
        self.lm_head = nn.Linear(config.width, config.vocabulary, bias=False)
        if config.tied:
            self.lm_head.weight = self.embed_tokens.weight

    def forward(self, tokens: Tensor, cache: "PagedCache", cu_seqlens: Tensor | None = None) -> Tensor:
        """Store the new tokens, (batch, count) or packed, and give the logits that follow each sequence's last."""
        x = self.embed_tokens(tokens)
        for layer in self.layers:
            x = layer(x, cache, cu_seqlens)
        return self.lm_head(self.norm(x[:, -1] if cu_seqlens is None else x[cu_seqlens[1:] - 1]))


def load(name: str, device: torch.device | str, dtype: torch.dtype) -> Llama:
    """The model in a folder, or of that name on the Hugging Face Hub."""
    from huggingface_hub import errors, hf_hub_download
    from safetensors.torch import load_file

    def fetch(file: str) -> Path:
        """By name, since not every mirror of the Hub can list a model's files."""
        return Path(name, file) if Path(name).is_dir() else Path(hf_hub_download(name, file))

    def optional(file: str, key: str, default: Any) -> Any:
        try:
            return json.loads(fetch(file).read_bytes()).get(key, default)
        except (FileNotFoundError, errors.EntryNotFoundError):
            return default

    settings = json.loads(fetch("config.json").read_bytes())
    settings["eos_token_id"] = optional("generation_config.json", "eos_token_id", settings.get("eos_token_id"))
    config = Config.from_settings(settings)  # before the weights, which are the long download

    shards = optional("model.safetensors.index.json", "weight_map", {}).values()
    files = [fetch(file) for file in sorted(set(shards)) or ["model.safetensors"]]
    weights = {key.removeprefix("model."): x.to(device, dtype) for file in files for key, x in load_file(file).items()}
    if config.tied:
        weights.setdefault("lm_head.weight", weights["embed_tokens.weight"])
    with torch.device("meta"):
        model = Llama(config)
    model.load_state_dict(weights, assign=True)
    return model
