"""Tiny models of each family, against transformers' eager attention."""

import itertools

import pytest
import torch

from .ops_helpers import bounds, relative_error
from .transformers_models import (
    NAME,
    assert_same,
    build,
    generated,
    logits_and_gradients,
    padding,
    positions,
    register,
    tokens,
    transformers,
    using,
)

DECODERS = ["llama", "mistral", "gemma2", "gpt_oss", "deepseek_v3", "llama4"]


@pytest.fixture(autouse=True)
def _the_ops_ran(backends_run):
    yield
    assert backends_run


def check(model, shown=..., reference="eager", **inputs):
    want = logits_and_gradients(using(model, reference), shown, **inputs)
    assert_same(logits_and_gradients(using(model, NAME), shown, **inputs), want)
    return want


@pytest.mark.parametrize("side", ["left", "right", None])
@pytest.mark.parametrize("family", [*DECODERS, "doge", "bert", "modernbert"])
def test_logits_and_gradients(device, family, side):
    mask = side and padding(device, side, 21)
    shown = mask.bool() if side else ...
    compared = check(build(family, device), shown, input_ids=tokens(device, 3, 21), attention_mask=mask)
    assert family != "gpt_oss" or compared["model.layers.0.self_attn.sinks"].any()


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_cross_attention_and_position_bias(device, family):
    source = {"input_ids": tokens(device, 3, 21), "attention_mask": padding(device, "right", 21)}
    target = {"decoder_input_ids": tokens(device, 3, 13), "decoder_attention_mask": padding(device, "right", 13)}
    compared = check(build(family, device), **source, **target)
    assert sum("relative_attention_bias" in name for name in compared) == 2 * (family == "t5")


# In transformers 5.17, `generate` cannot make a chunked mask for a static cache, whatever the attention.
@pytest.mark.parametrize(
    ("family", "cache"),
    [
        case
        for case in itertools.product([*DECODERS, "t5", "bart"], ["dynamic", "static"])
        if case != ("llama4", "static")
    ],
)
def test_generation(device, family, cache):
    """The prompt is shorter than the windows and chunks, and the answer outgrows them."""
    model = build(family, device)
    inputs = {"input_ids": tokens(device, 3, 7), "attention_mask": padding(device, "holes", 7)}
    want = generated(model, **inputs)
    assert relative_error(generated(using(model, NAME), cache_implementation=cache, **inputs), want) < 1e-4


@pytest.mark.parametrize("side", ["left", None])
@pytest.mark.parametrize("cache", ["DynamicCache", "StaticCache"])
@pytest.mark.parametrize("family", ["gemma2", "llama4"])
@torch.no_grad()
def test_a_prompt_in_pieces(device, family, cache, side):
    model, ids, mask = build(family, device), tokens(device, 3, 22), side and padding(device, side, 22)
    want = model(ids, attention_mask=mask).logits
    past = getattr(transformers, cache)(config=model.config, **{"max_cache_len": 30} if cache == "StaticCache" else {})
    pieces = [
        using(model, NAME)(ids[:, start:end], attention_mask=side and mask[:, :end], past_key_values=past).logits
        for start, end in itertools.pairwise([0, 3, 6, 7, 12, 13, 22])
    ]
    shown = mask.bool() if side else ...
    assert relative_error(torch.cat(pieces, 1)[shown], want[shown]) < 1e-4


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize("rows", [[(9, 1, 12), (22,)], [(200, 1, 290, 40, 9), (500, 40)]], ids=["short", "long"])
def test_position_ids_that_restart(device, family, rows):
    ids = positions(device, *rows)
    check(build(family, device), input_ids=tokens(device, *ids.shape), position_ids=ids, use_cache=False)


@pytest.mark.parametrize("extra", ["nothing", "a cache", "a padding mask"])
def test_cu_seq_lens(device, extra):
    """Eager attention ignores them, and finds the sequences only with neither a cache nor a mask."""
    model, lengths = build("gemma2", device), (9, 1, 12)
    inputs = {"input_ids": tokens(device, 1, 22), "position_ids": positions(device, lengths), "use_cache": False}
    want = logits_and_gradients(model, **inputs)
    inputs |= dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), bounds(lengths, device))
    inputs |= {"max_length_q": 12, "max_length_k": 12, "use_cache": extra == "a cache"}
    if extra == "a padding mask":
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    assert_same(logits_and_gradients(using(model, NAME), **inputs), want)


@pytest.mark.parametrize("kind", ["bool", "additive"])
def test_a_mask_of_the_user_is_obeyed_over_causality_and_the_window(device, kind):
    values = torch.randn(3, 1, 21, 21, generator=torch.Generator().manual_seed(0)).to(device)
    mask = values > -0.5 if kind == "bool" else values
    check(build("mistral", device), reference="sdpa", input_ids=tokens(device, 3, 21), attention_mask=mask)


def test_the_mask_is_obeyed_over_the_layer(device):
    model, ids = build("gemma2", device), tokens(device, 3, 21)
    for layer in model.model.layers:
        layer.self_attn.is_causal, layer.self_attn.sliding_window = False, 3
    check(model, input_ids=ids)
    check(build("gemma2", device, is_causal=False), input_ids=ids)


def test_a_model_with_an_attention_of_its_own_is_unharmed(device, backends_run):
    inputs = {"input_ids": tokens(device, 3, 21), "attention_mask": padding(device, "left", 21)}
    want = build("bloom", device)(**inputs).logits
    assert torch.equal(build("bloom", device, attn_implementation=NAME)(**inputs).logits, want)
    assert not backends_run
    build("llama", device, attn_implementation=NAME)(**inputs)


@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_is_replayed_by_gradient_checkpointing(device, reentrant):
    model, mask = using(build("llama", device, attention_dropout=0.3), NAME), padding(device, "right", 21)

    def run(seed):
        torch.manual_seed(seed)
        return logits_and_gradients(model, input_ids=tokens(device, 3, 21), attention_mask=mask, use_cache=False)

    assert torch.equal(run(0)["logits"], run(1)["logits"])
    model.train()
    want = run(0)
    assert relative_error(run(1)["logits"], want["logits"]) > 0.1
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same(run(0), want)


def test_autocast(device):
    """The rotary leaves q and k in fp32, while v is in bf16."""
    model, mask = build("llama", device), padding(device, "left", 21)
    inputs = {"input_ids": tokens(device, 3, 21), "attention_mask": mask}

    def run():
        return logits_and_gradients(model, mask.bool(), **inputs) | {"steps": generated(model, **inputs, **forced)}

    forced = {"prefix_allowed_tokens_fn": lambda row, so_far: [len(so_far)]}  # rounding must not choose other tokens
    want = run()
    with torch.autocast(device.type, torch.bfloat16):
        using(model, "sdpa")
        theirs = run()
        using(model, NAME)
        ours = run()
    assert ours["logits"].dtype == torch.bfloat16
    for name, x in want.items():
        assert relative_error(ours[name], x) < 2 * relative_error(theirs[name], x), name


@pytest.mark.precisions("int8", "int8_fp8", "fp8")
@torch.no_grad()
def test_each_precision_is_used(device, precision):
    model, mask = build("llama", device), padding(device, "left", 21)
    inputs = {"input_ids": tokens(device, 3, 21), "attention_mask": mask}
    want = model(**inputs).logits[mask.bool()]
    register("pinned", **{"op": "fp8"} if precision == "fp8" else {"precision": precision})
    error = relative_error(using(model, "pinned")(**inputs).logits[mask.bool()], want)
    assert 1e-3 < error < {"int8": 0.06, "int8_fp8": 0.12, "fp8": 0.3}[precision]


@torch.no_grad()
def test_bridgetower_is_bidirectional_whatever_its_layers_say(device):
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 32}
    vision = {"hidden_size": 64, "num_hidden_layers": 2, "image_size": 32}
    inputs = {"input_ids": tokens(device, 2, 8), "pixel_values": torch.randn(2, 3, 32, 32, device=device)}
    register()
    features = []
    for name in "eager", NAME:
        torch.manual_seed(0)
        config = transformers.BridgeTowerConfig(text_config=sizes | {"vocab_size": 256}, vision_config=vision, **sizes)
        model = transformers.AutoModel.from_config(config, attn_implementation=name).to(device).eval()
        features.append(model(**inputs).image_features)
    assert 0 < relative_error(*features) < 1e-3


@torch.no_grad()
def test_a_write_through_a_view_of_the_mask_counts(device):
    model, ids, logits = build("llama", device), tokens(device, 1, 9), []
    for name in "eager", NAME:
        config, embeddings = using(model, name).config, model.get_input_embeddings()(ids)
        mask = transformers.masking_utils.create_causal_mask(config, embeddings, None, past_key_values=None)
        mask[..., :4].fill_(0)
        logits.append(model(ids, attention_mask=mask).logits)
    assert relative_error(*logits) < 1e-4
    assert relative_error(logits[0], model(ids).logits) > 0.01
