"""Tiny diffusers models with random weights and heads of 64, and how their results are compared."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch

from torch_attn_ops.dispatch import gradients

from .conftest import BACKENDS
from .ops_helpers import randn

diffusers = pytest.importorskip("diffusers", reason="diffusers is not installed")

HEADS = {"num_attention_heads": 2, "attention_head_dim": 64, "num_layers": 1}
TEXT_MASK = torch.tensor([[1] * 5 + [0] * 7, [1] * 12], dtype=torch.bool)  # the first rank of two holds all it keeps


def wan():
    model = diffusers.WanTransformer3DModel(
        **HEADS, in_channels=4, out_channels=4, text_dim=16, freq_dim=16, ffn_dim=32, rope_max_seq_len=8
    )
    return model, sample((2, 4, 2, 12, 6), (2, 12, 16))


def flux():
    sizes = {"in_channels": 16, "joint_attention_dim": 16, "pooled_projection_dim": 8, "axes_dims_rope": (16, 24, 24)}
    model = diffusers.FluxTransformer2DModel(**HEADS, **sizes, num_single_layers=1)
    places = torch.cartesian_prod(torch.zeros(1), torch.arange(6.0), torch.arange(6.0))
    others = {"pooled_projections": torch.ones(2, 8), "img_ids": places, "txt_ids": torch.zeros(12, 3)}
    return model, sample((2, 36, 16), (2, 12, 16)) | others


def qwen_image():
    """The text comes first, so its padding is a hole in the keys."""
    sizes = {"in_channels": 16, "out_channels": 4, "joint_attention_dim": 16, "axes_dims_rope": (16, 24, 24)}
    others = {"encoder_hidden_states_mask": TEXT_MASK, "img_shapes": [[(1, 6, 6)]] * 2}
    return diffusers.QwenImageTransformer2DModel(**HEADS, **sizes), sample((2, 36, 16), (2, 12, 16)) | others


def ltx():
    """It turns the text's mask into an additive one for each head."""
    sizes = {"in_channels": 16, "out_channels": 16, "cross_attention_dim": 128, "caption_channels": 16}
    others = {"encoder_attention_mask": TEXT_MASK, "num_frames": 1, "height": 6, "width": 6}
    return diffusers.LTXVideoTransformer3DModel(**HEADS, **sizes), sample((2, 36, 16), (2, 12, 16)) | others


def unet():
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [128]}
    model = diffusers.UNet2DConditionModel(**blocks, layers_per_block=1, cross_attention_dim=16, attention_head_dim=2)
    inputs = sample((2, 4, 6, 6), (2, 12, 16))
    return model, {"sample": inputs.pop("hidden_states"), **inputs}


def vae():
    """Its decoder, as a pipeline uses it. Attention has one head, as wide as the model."""
    model = diffusers.AutoencoderKL(block_out_channels=[64], layers_per_block=1)
    model.encoder, model.forward = None, model.decode
    return model, {"z": randn((2, 4, 6, 6), device="cpu")[0]}


def sample(latents, text):
    latents, text = randn(latents, text, device="cpu")
    return {"hidden_states": latents, "encoder_hidden_states": text, "timestep": torch.tensor([1.0, 0.5])}


@dataclass
class Tiny:
    model: torch.nn.Module
    inputs: dict

    @classmethod
    def build(cls, make: Callable, device, dtype):
        """Weights and inputs are rounded to bf16, so that every dtype has the same ones."""
        torch.manual_seed(0)
        model, inputs = make()
        for name, parameter in model.named_parameters():
            # So that attention shows in the output beside the residual, as it already does in the VAE.
            gain = 16 if make is not vae and name.endswith(("to_v.weight", "add_v_proj.weight")) else 1
            parameter.data = (parameter.data * gain).bfloat16().to(dtype)
        for name, x in inputs.items():
            if isinstance(x, torch.Tensor):
                inputs[name] = (x.bfloat16().to(dtype) if x.is_floating_point() else x).to(device)
        return cls(model.to(device), inputs)

    def run(self, model=None):
        return (self.model if model is None else model)(**self.inputs, return_dict=False)[0]

    def results(self, model=None):
        """The output, and the gradients of the projections of q, of k and of v."""
        out = self.run(model)
        self.model.zero_grad()
        out.backward(randn(out.shape, device=out.device, dtype=torch.bfloat16, seed=1)[0].to(out))
        weights = dict(self.model.named_parameters())
        names = ([name for name in weights if name.endswith(f"to_{x}.weight")] for x in "qkv")
        return [out.detach(), *(torch.cat([weights[name].grad.flatten() for name in each]) for each in names)]


def watch_precisions(monkeypatch):
    """A list that gains the precision of each forward pass that a back end serves, but for a backward's own."""
    precisions = []

    def repeated(*args, run=gradients.forward):
        run(*args)
        precisions.pop()

    monkeypatch.setattr(gradients, "forward", repeated)
    for name in BACKENDS:
        module = importlib.import_module(f"torch_attn_ops.backends.{name}")

        def watched(call, *rest, serve=module.forward):
            precisions.append(call.precision)
            serve(call, *rest)

        monkeypatch.setattr(module, "forward", watched)
    return precisions


def route(precision):
    return {"op": "fp8"} if precision == "fp8" else {"op": "sage", "precision": precision}
