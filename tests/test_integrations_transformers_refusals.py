"""What cannot be honoured raises."""

import pytest
import torch

from .cases import random_qkv
from .ops_helpers import bounds
from .transformers_models import NAME, build, register, tokens, transformers, using


@pytest.mark.parametrize(
    "name", ["my_flash", "sdpa", "fast_sdpa", "eager", "flex_attention", "paged|mine", "owner/repo", "", None]
)
def test_a_name_that_transformers_treats_specially(name):
    before = dict(transformers.AttentionInterface()), dict(transformers.AttentionMaskInterface())
    with pytest.raises(ValueError, match=r"^name is"):
        register(name)
    assert (dict(transformers.AttentionInterface()), dict(transformers.AttentionMaskInterface())) == before


@pytest.mark.parametrize(
    ("route", "error", "message"),
    [
        ({"op": "kvcache"}, ValueError, "op is 'kvcache'"),
        ({"op": "flash", "precision": "int8"}, TypeError, "no option 'precision'"),
        ({"precision": "int4"}, ValueError, "precision is 'int4'"),
        ({"is_causal": True}, ValueError, "is_causal cannot be given"),
        ({"alibi_slopes": torch.ones(2)}, ValueError, "alibi_slopes cannot be given"),
    ],
)
def test_a_bad_route(route, error, message):
    with pytest.raises(error, match=message):
        register("refused", **route)
    assert "refused" not in transformers.AttentionInterface()


@pytest.mark.parametrize(
    "keyword", ["head_mask", "layer_head_mask", "indices", "block_indices", "sinks", "block_table", "read_index"]
)
def test_a_keyword_that_would_change_the_result(keyword):
    register()
    attention, inputs = transformers.AttentionInterface()[NAME], random_qkv("cpu", 3, 3)
    attention(None, *inputs, None, **{keyword: None}, output_attentions=False, num_items_in_batch=torch.tensor(3))
    with pytest.raises(ValueError, match=f"^{keyword} cannot be honoured"):
        attention(None, *inputs, None, **{keyword: torch.ones(1)})


def test_what_a_model_passes_on_from_its_caller():
    model, ids = using(build("llama", "cpu"), NAME), tokens("cpu", 1, 4)
    with pytest.raises(ValueError, match=r'^output_attentions cannot be honoured.*"eager"'):
        model(ids, output_attentions=True)
    with pytest.raises(ValueError, match="only one of cu_seq_lens_q and cu_seq_lens_k"):
        model(ids, cu_seq_lens_q=bounds([4], "cpu"))
    with pytest.raises(TypeError, match="attention_mask is a BlockMask"):
        model(ids, attention_mask=torch.nn.attention.flex_attention.BlockMask.from_kv_blocks(*one_block()))


def test_bounds_that_reach_a_call_which_they_do_not_describe():
    model, ids = using(build("llama", "cpu"), NAME), tokens("cpu", 1, 4)
    packing = dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), bounds([4], "cpu"))
    with pytest.raises(ValueError, match="reached a step of decoding"):
        model.generate(ids, min_new_tokens=2, max_new_tokens=2, **packing)
    with pytest.raises(ValueError, match="such as a vision tower's"):
        transformers.AttentionInterface()[NAME](torch.nn.Module(), *random_qkv("cpu", 4, 4), None, **packing)


def one_block():
    return torch.ones(1, 1, 1, dtype=torch.int32), torch.zeros(1, 1, 1, 1, dtype=torch.int32)


@pytest.mark.parametrize(("route", "keywords"), [({"deterministic": True}, {}), ({}, {"deterministic": True})])
def test_determinism_is_passed_on_whoever_asks(monkeypatch, route, keywords):
    asked = []
    monkeypatch.setattr("torch_attn_ops.ops.sage", lambda q, k, v, **options: asked.append(options["deterministic"]))
    register("steady", **route)
    transformers.AttentionInterface()["steady"](None, *random_qkv("cpu", 3, 3), None, **keywords)
    assert asked == [True]
