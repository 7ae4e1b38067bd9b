"""What hosts do with FlashAttention once `install()` has reported it."""

import importlib.util

import pytest

from .ops_helpers import run_python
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
