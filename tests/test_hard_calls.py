"""Ways of calling that every public op must survive or refuse: a misspelt keyword, and tracing as the first call."""

import pytest
import torch

import torch_attn_ops

from .cache_cases import rotary_tables
from .conftest import HAS_FP8
from .ops_helpers import qkv, run_python

PUBLIC_OPS = [name for name in torch_attn_ops.__all__ if hasattr(torch.ops.attn, name)]


def good_arguments(name):
    q, k, v = qkv("cpu")
    if name.startswith("sage_staged"):
        q, k, v = [q], torch_attn_ops.quantize_k(k), [v]
    if name.endswith("_out"):
        return q, k, v, qkv("cpu")[0]
    if name.startswith("kvcache"):
        return q, k, v, torch.tensor([3, 4])
    if name.startswith("quantize"):
        return (k,)
    return {"merge": ([q], [torch.zeros(2, 4, 9)]), "rotary": (q, *rotary_tables("cpu", 9, 64))}.get(name, (q, k, v))


@pytest.mark.parametrize("name", PUBLIC_OPS)
def test_a_misspelt_keyword_raises(name):
    for op in getattr(torch_attn_ops, name), getattr(torch.ops.attn, name):
        op(*good_arguments(name), tensor_layout="HND")
        with pytest.raises((RuntimeError, TypeError), match="keyword argument 'tensor_layuot'"):
            op(*good_arguments(name), tensor_layuot="HND")


FIRST_CALL = """
import sys, torch, torch_attn_ops as attn
from tests.cache_cases import rotary_tables
from tests.ops_helpers import qkv

device, backend, has_fp8 = sys.argv[1], sys.argv[2], sys.argv[3] == "True"
how = {"backend": backend}

def every_op(q, k, v, cos, sin, lengths):
    outs = [attn.rotary(q, cos, sin, **how), attn.kvcache(q, k, v, lengths, **how)]
    keys = attn.quantize_k(k, **how)
    parts = [attn.flash_with_lse(q, k, v, **how), attn.sage_staged(attn.quantize_q(q, **how), keys, v, **how)]
    if has_fp8:
        parts += [attn.fp8_with_lse(q, k, v, **how), attn.sage_with_lse(q, k, v, precision="int8_fp8", **how)]
        parts += [attn.sage_staged(q, keys, attn.quantize_v(v, **how), **how)]
    return *outs, *attn.merge([out for out, _ in parts], [lse for _, lse in parts])

compiled = torch.compile(every_op, fullgraph=True, dynamic=True, backend="aot_eager")
for length in 130, 131, 160, 191, 192, 193, 255, 256, 257, 300:
    tables, lengths = rotary_tables(device, 19, 64), torch.tensor([length, 5], device=device)
    inputs = *qkv(device, 9 + length % 10, length, 128), *tables, lengths
    torch.testing.assert_close(compiled(*inputs), every_op(*inputs), rtol=0, atol=0)
print(torch._dynamo.utils.counters["stats"]["unique_graphs"])
"""


@pytest.mark.uninterpreted
def test_a_new_process_traces_every_op_first_and_once_for_ten_lengths(backend, device):
    assert run_python(FIRST_CALL, device, backend, HAS_FP8).split() == ["1"]
