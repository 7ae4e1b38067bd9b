"""Every function compiles whole, and then gives what it gives eagerly."""

import inspect

import pytest
import torch
from torch._dynamo.utils import counters
from torch.utils._pytree import tree_leaves

from torch_attn_ops import compat
from torch_attn_ops.compat import flash_attn, flash_attn_3, sageattention

from .cases import assert_same_bits, uniform
from .test_compat_flash import SCORES, dense, needs_fp8, packed
from .test_compat_signatures import POSITIONAL

FUNCTIONS = [
    pytest.param(getattr(getattr(compat, library), name), id=f"{library}.{name}", marks=[needs_fp8] * ("fp8" in name))
    for library, names in POSITIONAL.items()
    for name in names
    if name not in ("flash_attn_with_kvcache", "apply_rotary_emb")  # test_compat_cache.py compiles these
]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def arguments_for(function, device):
    """Something for each parameter that has no default, and for the options that change what the wrapper does."""
    name, parameters = function.__name__, inspect.signature(function).parameters
    (q, k, v), packing, _ = packed(device, [21, 9], [21, 9], 4)
    if "varlen" not in name:
        q, k, v = dense(device, 23, 23, 4)
    q, k, v, kv, qkv = (x.requires_grad_() for x in (q, k, v, torch.stack([k, v], -3), torch.stack([q, k, v], -3)))
    known = {"q": q, "k": k, "v": v, "kv": kv, "qkv": qkv, "qkv_list": [q, k, v], "input": q}
    known |= dict(zip(("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"), packing, strict=True))
    known |= {"cu_seqlens": packing[0], "max_seqlen": packing[2], "hidden_states": q, "batch": 2, "seqlen": 4}
    known |= {"attention_mask": uniform(device, 3, 23) > 0.5, "indices": torch.tensor([2, 0, 1], device=device)}
    known |= SCORES | {"alibi_slopes": uniform(device, 4) / 32, "dropout_p": 0.2, "window": 5}
    known |= dict.fromkeys(("is_causal", "return_attn_probs", "return_softmax_lse", "return_lse"), True)
    return {key: value for key, value in known.items() if key in parameters}


def results_and_gradients(function, arguments):
    torch.manual_seed(0)
    results = tree_leaves(function(**arguments))
    if not isinstance(results[0], torch.Tensor):
        return results
    leaves = [x for x in arguments.values() if isinstance(x, torch.Tensor) and x.requires_grad]
    return [*results, *torch.autograd.grad(results[0].sum(), leaves)]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_every_function_compiles_whole(device, function):
    arguments = arguments_for(function, device)
    # The product gives even a function that only looks at shapes a graph to compile.
    caller = torch.compile(lambda x, **given: (function(**given), x * 2), fullgraph=True, backend="aot_eager")
    got = results_and_gradients(lambda **given: caller(torch.ones(1), **given)[0], arguments)
    assert_same_bits(got, results_and_gradients(function, arguments))


def test_the_probabilities_op_traces_as_it_runs(device):
    inputs, packing, lengths = packed(device)
    options = lengths | {"precision": "exact", "dropout_p": 0.2, "seed": torch.tensor([7], device=device)}
    checks = "test_schema", "test_faketensor"
    results = torch.library.opcheck(torch.ops.attn._probabilities, (*inputs, packing[2:]), options, test_utils=checks)
    assert set(results.values()) == {"SUCCESS"}


class Unpadded(torch.nn.Module):
    def forward(self, qkv, mask, window):
        tokens, indices, cu_seqlens, longest, _ = flash_attn.unpad_input(qkv, mask)
        out = flash_attn.flash_attn_varlen_qkvpacked_func(tokens, cu_seqlens, longest, window_size=window)
        return flash_attn.pad_input(out, indices, *mask.shape)


@pytest.mark.parametrize("exported", [False, True])
def test_unpadding_packed_attention_and_a_window_tensor_compile_together(device, exported):
    layer, qkv = Unpadded(), torch.stack(dense(device, 23, 23, 4), 2)
    if exported:
        compiled = torch.export.export(layer, (qkv, uniform(device, 3, 23) > 0.7, torch.tensor([1, 1]))).module()
    else:  # on a CPU, Inductor would need a C++ compiler
        compiled = torch.compile(layer, fullgraph=True, backend="inductor" if device.type == "cuda" else "aot_eager")
    for share, window in (0.5, torch.tensor([4, 2])), (0.2, torch.tensor([-1, 0])):
        mask = uniform(device, 3, 23) > share
        assert_same_bits(compiled(qkv, mask, window), layer(qkv, mask, window))


def test_a_window_and_longest_lengths_of_scalar_tensors_compile(device):
    inputs, packing, _ = packed(device)
    arguments = *inputs, *packing[:2], *torch.tensor(packing[2:]), 0.2
    options = {"window_size": torch.tensor([4, -2]).unbind(), "return_attn_probs": True}
    compiled = torch.compile(flash_attn.flash_attn_varlen_func, fullgraph=True, backend="aot_eager")
    results = []
    for function in compiled, flash_attn.flash_attn_varlen_func:
        torch.manual_seed(0)
        results.append(function(*arguments, **options))
    assert_same_bits(*results)


@pytest.mark.parametrize("function", [sageattention.sageattn, sageattention.sageattn_qk_int8_pv_fp16_cuda])
@pytest.mark.parametrize("return_lse", [False, True])
def test_a_compiled_call_empties_the_list_and_recycles_q(device, function, return_lse):
    inputs, options = dense(device), {"tensor_layout": "NHD", "return_lse": return_lse}
    q, want = inputs[0], function(*inputs, **options)
    got = torch.compile(function, fullgraph=True, backend="aot_eager")(inputs, recycle_q=True, **options)
    assert inputs == []
    assert_same_bits((got, q), (want, want[0] if return_lse else want))


@pytest.mark.parametrize(
    ("function", "options"),
    [
        (flash_attn.flash_attn_func, {"causal": True, "return_attn_probs": True}),
        (flash_attn_3.flash_attn_func, {"window_size": (5, 2)}),
        (sageattention.sageattn, {"tensor_layout": "NHD"}),
    ],
)
def test_one_graph_serves_every_length(device, function, options):
    before = counters["stats"]["unique_graphs"]
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for lengths in (9, 13), (23, 37), (40, 7):
        inputs = dense(device, *lengths)
        assert_same_bits(compiled(*inputs, **options), function(*inputs, **options))
    assert counters["stats"]["unique_graphs"] == before + 1
