"""Time one compiled block of Wan 2.1's 14B video transformer, with SDPA and with this library's attention.

python docs/examples/wan_block.py

The block is diffusers' own, with random weights. The default size is that of an 81-frame 480p video.
"""

import argparse
import copy
import math
import sys
from collections.abc import Callable
from functools import partial

import diffusers
import torch
from diffusers.models.transformers.transformer_wan import WanRotaryPosEmbed, WanTransformerBlock
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from torch_attn_ops.cli.timing import time_calls
from torch_attn_ops.integrations.diffusers import register

HEAD_DIM = 128
OURS = {
    "sage": {"op": "sage"},
    "flash": {"op": "flash"},
    "fp8": {"op": "fp8"},
    "int8": {"op": "sage", "precision": "int8"},
    "int8_fp8": {"op": "sage", "precision": "int8_fp8"},
}
# Of the relative L1 distance from SDPA, in what the block adds to its input.
EXACT_LIMIT, QUANTIZED_LIMIT = 0.02, 0.08


def random_block(heads: int, ffn: int, tokens: int, text_tokens: int) -> nn.Module:
    block = WanTransformerBlock(heads * HEAD_DIM, ffn, heads, cross_attn_norm=True).eval()
    for linear in block.modules():
        if isinstance(linear, nn.Linear):
            linear.bias.zero_()
            linear.bfloat16()
    block.scale_shift_table.zero_()  # it stays in fp32 with the layer norms, as when diffusers loads the model
    for attention, keys in (block.attn1, tokens), (block.attn2, text_tokens):
        attention.bfloat16()
        # An average of so many random values is tiny. Unscaled, a wrong one would be lost in the residual's rounding.
        attention.to_out[0].weight *= math.sqrt(keys)
    return block


def random_inputs(heads: int, grid: list[int], text_tokens: int) -> tuple[Tensor, Tensor, Tensor, tuple[Tensor, ...]]:
    width = heads * HEAD_DIM
    video, text = (torch.randn(1, length, width, dtype=torch.bfloat16) for length in (math.prod(grid), text_tokens))
    # The time step's shift, scale and gate: for self-attention, then for the feed-forward layer.
    modulation = torch.tensor([0, 0, 1, 0, 0, 1], dtype=torch.bfloat16)[None, :, None].repeat(1, 1, width)
    rotary = WanRotaryPosEmbed(HEAD_DIM, (1, 1, 1), max(grid))(torch.empty(1, 0, *grid))
    return video, text, modulation, rotary


def with_backend(block: nn.Module, name: str) -> nn.Module:
    block = copy.deepcopy(block)
    for attention in block.attn1, block.attn2:
        attention.set_attention_backend(name)
    return block


def on_cudnn(block: nn.Module) -> Callable[..., Tensor]:
    """diffusers' own cuDNN back end copies q, k and v first, which this spares it."""

    def run(*inputs: Tensor) -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return block(*inputs)

    return run


def contenders(block: nn.Module, ours: list[str], device: torch.device) -> dict[str, Callable[..., Tensor]]:
    blocks: dict[str, Callable[..., Tensor]] = {"sdpa": with_backend(block, "native")}
    if device.type == "cuda":
        blocks["sdpa_cudnn"] = on_cudnn(blocks["sdpa"])
    for name in ours:
        register(f"wan_block_{name}", **OURS[name])
        blocks[name] = with_backend(block, f"wan_block_{name}")
    return blocks


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--attention", nargs="+", choices=OURS, default=["sage", "flash"], help="timed beside SDPA")
    parser.add_argument("--heads", type=int, default=40, help=f"of {HEAD_DIM} channels each")
    parser.add_argument("--ffn", type=int, default=13824, help="the feed-forward layer's width")
    parser.add_argument("--grid", type=int, nargs=3, default=[21, 30, 52], help="tokens in time, height and width")
    parser.add_argument("--text-tokens", type=int, default=512)
    parser.add_argument("--seconds", type=float, default=3.0, help="of timed calls for each contender")
    parser.add_argument("--compiler", default="inductor", help="torch.compile's back end")
    return parser.parse_args()


@torch.no_grad()
def main() -> None:
    args = parse_arguments()
    device, tokens = torch.device("cuda" if torch.cuda.is_available() else "cpu"), math.prod(args.grid)
    torch.manual_seed(0)
    with device:
        block = random_block(args.heads, args.ffn, tokens, args.text_tokens)
        inputs = random_inputs(args.heads, args.grid, args.text_tokens)
    calls = {
        name: partial(torch.compile(each, fullgraph=True, dynamic=False, backend=args.compiler), *inputs)
        for name, each in contenders(block, args.attention, device).items()
    }

    want = calls["sdpa"]().float()
    added = (want - inputs[0]).abs().sum()
    distances: dict[str, list[Tensor]] = {name: [] for name in calls}

    def compare(name: str, out: Tensor) -> None:
        distances[name].append((out - want).abs().sum() / added)

    times = time_calls(calls, device, rounds=6, seconds=args.seconds, after_run=compare)
    errors = {name: torch.stack(each).max().item() for name, each in distances.items()}
    best_sdpa = min(time for name, time in times.items() if name not in OURS)

    card = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
    print(f"{card}, torch {torch.__version__}, diffusers {diffusers.__version__}, compiled by {args.compiler}")
    print(f"{args.heads} heads of {HEAD_DIM}, ffn {args.ffn}, {tokens} tokens, {args.text_tokens} text tokens, bf16")
    print(f"{'attention':12}{'ms a block':>12}{'speed-up on the best SDPA':>28}{'distance from SDPA':>21}")
    for name, time in times.items():
        print(f"{name:12}{time * 1e3:12.2f}{best_sdpa / time:28.3f}{errors[name]:21.2%}")
    for name, error in errors.items():
        if not error <= (QUANTIZED_LIMIT if name in OURS and name != "flash" else EXACT_LIMIT):
            sys.exit(f"{name}'s output is wrong, so its time means nothing")


if __name__ == "__main__":
    main()
