"""The ComfyUI node, driven by stand-ins for ComfyUI's loader, model and attention wrapper."""

import copy
import re
from pathlib import Path

import pytest
import torch

from torch_attn_ops.integrations.comfyui import NODE_CLASS_MAPPINGS, NODE_DISPLAY_NAME_MAPPINGS

from . import oracle
from .cases import assert_right
from .ops_helpers import randn, run_python

(NODE,) = NODE_CLASS_MAPPINGS.values()
B, H, SQ, SK, D = 2, 4, 33, 50, 64


class Model:
    def __init__(self, options=None):
        self.model_options = options or {"transformer_options": {"patches": {"attn1_patch": []}}}

    def clone(self):
        return Model(copy.deepcopy(self.model_options))

    def attend(self, *arguments, **keywords):
        """What ComfyUI does with a model's call of attention, once there is an override."""
        options = self.model_options["transformer_options"]
        keywords |= {"transformer_options": options, "_inside_attn_wrapper": True}
        return options["optimized_attention_override"](never, *arguments, **keywords)


def never(*arguments, **keywords):
    raise AssertionError("ComfyUI's own attention ran")


def patch(model, **choices):
    """ComfyUI passes every input by name, and starts each widget at its default."""
    inputs = NODE.INPUT_TYPES()["required"]
    defaults = {name: spec[1]["default"] for name, spec in inputs.items() if name != "model"}
    (patched,) = getattr(NODE(), NODE.FUNCTION)(model=model, **defaults | choices)
    return patched


def hnd(device, kv_heads=H, kv_batch=B):
    return randn((B, H, SQ, D), *[(kv_batch, kv_heads, SK, D)] * 2, device=device, dtype=torch.bfloat16)


def joined(x):
    return x.transpose(1, 2).flatten(2)


def split(x):
    return x.view(B, SQ, H, D).transpose(1, 2)


def test_what_saved_workflows_store():
    inputs = NODE.INPUT_TYPES()["required"]
    assert list(NODE_CLASS_MAPPINGS) == list(NODE_DISPLAY_NAME_MAPPINGS) == ["TorchAttnOpsPatchAttention"]
    assert [(name, spec[0]) for name, spec in inputs.items()] == [
        ("model", "MODEL"),
        ("op", ["sage", "flash", "fp8"]),
        ("precision", ["auto", "int8", "int8_fp8", "exact"]),
    ]
    assert NODE.RETURN_TYPES == ("MODEL",)


def test_the_original_is_left_alone_and_the_last_patch_wins():
    model, inputs = Model(), [joined(x) for x in hnd("cpu")]
    first = patch(model, precision="int8")
    before = first.attend(*inputs, H)
    second = patch(first, op="flash")
    assert model.model_options == Model().model_options
    assert second.model_options["transformer_options"]["patches"] == {"attn1_patch": []}
    assert torch.equal(first.attend(*inputs, H), before)
    assert torch.equal(second.attend(*inputs, H), patch(model, op="flash").attend(*inputs, H))
    assert not torch.equal(second.attend(*inputs, H), before)


@pytest.mark.precisions("exact", "int8", "int8_fp8", "fp8")
@torch.inference_mode()
def test_each_choice_reaches_its_op(precision, device):
    inputs = hnd(device)
    op, options = ("fp8", {}) if precision == "fp8" else ("sage", {"precision": precision})
    out = split(patch(Model(), op=op, **options).attend(*map(joined, inputs), heads=H))
    assert torch.equal(out, getattr(torch.ops.attn, op)(*inputs, **options))


@pytest.mark.parametrize("skip_reshape", [False, True])
@pytest.mark.parametrize("skip_output_reshape", [False, True])
@pytest.mark.parametrize("keys", [{}, {"kv_heads": 2}, {"kv_batch": 1}], ids=str)
def test_layouts(device, skip_reshape, skip_output_reshape, keys):
    q, k, v = hnd(device, **keys)
    inputs = (q, k, v) if skip_reshape else map(joined, (q, k, v))
    flags = {"skip_reshape": skip_reshape, "skip_output_reshape": skip_output_reshape}
    out = patch(Model()).attend(*inputs, H, scale=0.2, enable_gqa="kv_heads" in keys, **flags)
    assert out.shape == ((B, H, SQ, D) if skip_output_reshape else (B, SQ, H * D))
    assert out.is_contiguous()  # models call view on it
    k, v = (x.expand(B, -1, -1, -1) for x in (k, v))
    assert_right(out if skip_output_reshape else split(out), None, q, k, v, "exact", scale=0.2)


@pytest.mark.parametrize("kind", ["bool", "-finfo.max"])
@pytest.mark.parametrize(
    ("shape", "meaning"),
    [
        ((SQ, SK), (1, 1, SQ, SK)),
        ((B, 1, SK), (B, 1, 1, SK)),
        ((B, SQ, SK), (B, 1, SQ, SK)),
        ((B, 1, 1, SK), (B, 1, 1, SK)),
        ((1, H, SQ, SK), (1, H, SQ, SK)),
    ],
    ids=str,
)
def test_masks(device, shape, meaning, kind):
    inputs, keep = hnd(device), randn(shape, device=device, seed=1)[0] > -0.5
    mask = keep if kind == "bool" else (keep.bfloat16() - 1) * torch.finfo(torch.bfloat16).max
    out = patch(Model(), precision="int8").attend(*map(joined, inputs), H, mask)
    assert_right(split(out), None, *inputs, "int8", attn_mask=keep.view(meaning))


@pytest.mark.parametrize("demand", [{"low_precision_attention": False}, {"attn_precision": torch.float32}], ids=str)
@pytest.mark.parametrize("choice", [{"precision": "int8"}, {"op": "fp8"}], ids=str)
def test_a_layer_that_asks_for_precision_is_exact(device, demand, choice):
    inputs = hnd(device)
    out = patch(Model(), **choice).attend(*map(joined, inputs), H, **demand)
    assert_right(split(out), None, *inputs, "exact")


def test_it_compiles_whole_and_has_gradients(device):
    torch.compiler.reset()
    inputs = [x.requires_grad_() for x in hnd(device)]
    attend = torch.compile(patch(Model()).attend, fullgraph=True, backend="aot_eager")
    outs = split(attend(*inputs, H, skip_reshape=True)), oracle.attention(*inputs)[0]
    got, want = ([out, *torch.autograd.grad(out.square().sum(), inputs)] for out in outs)
    for ours, theirs in zip(got, want, strict=True):
        assert (ours - theirs).abs().sum() < 0.01 * theirs.abs().sum()


@pytest.mark.parametrize(
    ("message", "choices"),
    [
        ("op is 'sdpa'", {"op": "sdpa"}),
        ("precision is 'int4'; sage takes", {"precision": "int4"}),
        ("precision is 'int8'; flash takes 'auto', 'exact'", {"op": "flash", "precision": "int8"}),
        ("precision is 'exact'; fp8 takes 'auto'", {"op": "fp8", "precision": "exact"}),
    ],
)
def test_a_choice_that_cannot_be_honoured_raises(message, choices):
    with pytest.raises(ValueError, match=message):
        patch(Model(), **choices)


def test_an_unknown_keyword_raises():
    with pytest.raises(TypeError, match="passes 'sparsity'"):
        patch(Model()).attend(*hnd("cpu"), H, skip_reshape=True, sparsity=0.5)


LOADER = """
import importlib.util, os, sys, types
import torch

sys.modules.update(dict.fromkeys(["fcntl", "grp", "pwd", "resource", "termios", "triton"]))  # Windows has none of them
name = os.path.splitext(sys.argv[1])[0]  # ComfyUI names the module by its whole path
spec = importlib.util.spec_from_file_location(name, sys.argv[1])
module = sys.modules[name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(module)
((key, node),) = module.NODE_CLASS_MAPPINGS.items()
node.RELATIVE_PYTHON_MODULE = "custom_nodes.attn_ops"
clone = types.SimpleNamespace(model_options={"transformer_options": {}})
node().patch(types.SimpleNamespace(clone=lambda: clone), "sage", "int8")
x = torch.ones(1, 3, 8)
out = clone.model_options["transformer_options"]["optimized_attention_override"](None, x, x, x, 2)
print(module.NODE_DISPLAY_NAME_MAPPINGS[key], torch.allclose(out, x, rtol=0.01))
"""


def test_the_manuals_one_line_loads_as_a_custom_node(tmp_path):
    page = (Path(__file__).parents[1] / "docs" / "diffusion.md").read_text(encoding="utf-8")
    (line,) = re.findall(r"^from \S+comfyui import .*$", page, re.MULTILINE)
    file = tmp_path / "ComfyUI 0.3 (é)" / "custom_nodes" / "attn_ops.py"
    file.parent.mkdir(parents=True)
    file.write_text(f"{line}\n", encoding="utf-8-sig", newline="\r\n")  # as Notepad may save it
    assert run_python(LOADER, file) == "Patch Attention (torch-attn-ops) True\n"
