"""What hosts do with FlashAttention once `install()` has reported it."""

import importlib.util

import pytest
import torch

import torch_attn_ops
from torch_attn_ops.compat import _passes, flash_attn

from . import oracle
from .cases import assert_same_bits, relative_l1, uniform
from .ops_helpers import randn, run_python
from .test_compat_flash import dense
from .test_compat_install import LIBRARIES

TRANSFORMERS = """
import os
os.environ["HF_HUB_OFFLINE"] = "1"  # if it finds no FlashAttention, transformers downloads one
import torch
from torch_attn_ops import compat, ops
compat.install()
import transformers

# It offers FlashAttention only beside a GPU, but then runs it on any device.
transformers.utils.import_utils.is_torch_cuda_available = lambda: True
calls, flash = [], ops.flash
ops.flash = lambda *inputs, **options: calls.append(0) or flash(*inputs, **options)

tokens = torch.randint(50, (2, 9), generator=torch.Generator().manual_seed(0))
padding = (torch.arange(9) >= torch.tensor([[0], [4]])).long()
for name in "eager", "flash_attention_2", "flash_attention_3":
    torch.manual_seed(0)
    config = transformers.MistralConfig(
        vocab_size=50, hidden_size=64, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4,
        num_key_value_heads=2, sliding_window=6, initializer_range=0.2, eos_token_id=None, pad_token_id=0,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=name)
    calls.clear()
    result = model.generate(
        tokens, attention_mask=padding, max_new_tokens=4, output_logits=True, return_dict_in_generate=True
    )
    logits = torch.stack(result.logits)
    if name == "eager":
        want = logits
    print(name, len(calls), torch.allclose(logits, want, atol=1e-4))
"""


@pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="transformers is not installed")
def test_transformers_generates_with_flash_attention_2_and_3():
    if any(importlib.util.find_spec(name) for name in LIBRARIES):
        pytest.skip("one of the libraries is really installed")
    assert run_python(TRANSFORMERS).splitlines() == [
        "eager 0 True",
        "flash_attention_2 8 True",
        "flash_attention_3 8 True",
    ]


def test_the_two_passes_give_what_autograd_does(device):
    inputs = [x.requires_grad_() for x in dense(device, 37, 23)]  # so that some rows see no key
    (weights,), slopes = randn(inputs[0].shape, device=device, dtype=torch.bfloat16), uniform(device, 3, 4) / 32
    torch.manual_seed(0)
    want = flash_attn.flash_attn_func(*inputs, 0.2, 0.11, True, (13, -1), 5.0, slopes, True, True)
    options, gradients = (0.2, 0.11, True, 13, -1, 5.0, slopes), [torch.empty_like(x) for x in inputs]

    torch.manual_seed(0)
    out, lse, probs, state = _passes._wrapped_flash_attn_forward(*inputs, *options, True)
    delta = _passes._wrapped_flash_attn_backward(weights, *inputs, out, lse, *gradients, *options, True, state)

    assert_same_bits((out, lse, probs), want)
    assert_same_bits(gradients, list(torch.autograd.grad(want[0], inputs, weights)))
    torch.testing.assert_close(delta, torch.einsum("bshd,bshd->bhs", weights.float(), out.float()), atol=1e-4, rtol=0)
    with pytest.raises(ValueError, match=r"^rng_state is None"):
        _passes._wrapped_flash_attn_backward(weights, *inputs, out, lse, *gradients, *options, True)


def test_the_backward_pass_takes_out_and_lse_over_more_keys_as_in_ring_attention(device):
    q, k, v = inputs = dense(device)
    (weights,), options = randn(q.shape, device=device, dtype=q.dtype), (0.0, 0.11, False, -1, -1, 0.0, None)
    parts = list(zip(k.split(25, 1), v.split(25, 1), strict=True))
    results = [_passes._wrapped_flash_attn_forward(q, *part, *options, False) for part in parts]
    merged = torch_attn_ops.merge([x[0] for x in results], [x[1] for x in results], tensor_layout="NHD")

    shares = [[torch.empty_like(x) for x in (q, *part)] for part in parts]
    for part, share in zip(parts, shares, strict=True):
        _passes._wrapped_flash_attn_backward(weights, q, *part, *merged, *share, *options, False)

    dq, dk, dv = zip(*shares, strict=True)
    exact = [x.double().requires_grad_() for x in inputs]
    want = torch.autograd.grad(oracle.attention(*exact, scale=0.11, tensor_layout="NHD")[0], exact, weights.double())
    for ours, theirs in zip((sum(dq), torch.cat(dk, 1), torch.cat(dv, 1)), want, strict=True):
        assert relative_l1(ours, theirs) < 0.01
