"""Train a small GPT on the bytes of a text with each kind of attention, and compare the losses with SDPA's.

pip install ".[plot]"
python docs/examples/train_gpt.py [TEXT_FILE] --plot losses.png

Every run starts from the same weights and sees the same batches. The defaults are for a GPU. On a CPU, try
--dtype float32 --width 64 --tokens 64.
"""

import argparse
import copy
import math
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

from torch_attn_ops import flash, fp8, sage

Attend = Callable[..., Tensor]

# All five take (batch, heads, tokens, dim) tensors and `is_causal`, and follow autocast.
ATTENTIONS: dict[str, Attend] = {
    "sdpa": scaled_dot_product_attention,
    "flash": flash,
    "sage_int8": partial(sage, precision="int8"),
    "sage_int8_fp8": partial(sage, precision="int8_fp8"),
    "fp8": fp8,
}
HEAD_DIM = 64
LEARNING_RATE = 2e-3
TENTH = 10  # of the text is held out, of the steps warm up, and of the steps give the final training loss


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width, bias=False))
        self.out = nn.Linear(width, width, bias=False)
        up, down = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)
        self.mlp = nn.Sequential(nn.LayerNorm(width), up, nn.GELU(), down)

    def forward(self, x: Tensor, turns: Tensor, attend: Attend) -> Tensor:
        qk, v = self.qkv(x).unflatten(-1, (3, -1, HEAD_DIM)).permute(2, 0, 3, 1, 4).split([2, 1])
        # The rotary embedding takes each pair of channels as a complex number.
        q, k = torch.view_as_real(torch.view_as_complex(qk.float().unflatten(-1, (-1, 2))) * turns).flatten(-2)
        x = x + self.out(attend(q, k, v.squeeze(0), is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    """Attention is its only way to see earlier bytes, and the scores its only way to tell their order."""

    def __init__(self, width: int, layers: int, tokens: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(256, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(layers))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256, bias=False))
        angles = torch.arange(tokens)[:, None] * 1e3 ** -(torch.arange(0, HEAD_DIM, 2) / HEAD_DIM)
        self.turns = nn.Buffer(torch.polar(torch.ones_like(angles), angles))

    def forward(self, windows: Tensor, attend: Attend, dtype: torch.dtype) -> Tensor:
        """The mean loss of each byte of the (batch, tokens + 1) windows, given those before it."""
        with torch.autocast(windows.device.type, dtype, enabled=dtype != torch.float32):
            x = self.embed(windows[:, :-1])
            for block in self.blocks:
                x = block(x, self.turns, attend)
            return cross_entropy(self.head(x).flatten(0, 1).float(), windows[:, 1:].flatten())


class Data(NamedTuple):
    windows: Tensor  # (starts, tokens + 1): a view of the training text from every byte
    batches: Tensor  # (steps, batch) starts
    held_out: Tensor  # (count, tokens + 1)


class Run(NamedTuple):
    losses: Tensor  # of each step
    final: float  # their mean over the last steps
    held_out: float


def split(text: bytes, steps: int, batch: int, tokens: int, device: str) -> Data:
    if len(text) < TENTH * (tokens + 1):
        raise ValueError(f"the text has {len(text)} bytes; with {tokens} tokens it needs {TENTH * (tokens + 1)}")
    everything, held = torch.frombuffer(bytearray(text), dtype=torch.uint8).to(device), len(text) // TENTH
    windows = everything[:-held].unfold(0, tokens + 1, 1)
    batches = torch.randint(len(windows), (steps, batch)).to(device)
    return Data(windows, batches, everything[-held:].unfold(0, tokens + 1, tokens)[: steps * batch])


def train(start: GPT, attend: Attend, data: Data, dtype: torch.dtype) -> Run:
    """Trains a copy of `start`."""
    model, (steps, batch) = copy.deepcopy(start), data.batches.shape
    parameters, few = list(model.parameters()), math.ceil(steps / TENTH)
    optimizer = torch.optim.AdamW(parameters, LEARNING_RATE, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / few, 1) * (1 - step / steps))
    history = []
    for starts in data.batches:
        loss = model(data.windows[starts].long(), attend, dtype)
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        history.append(loss.detach())  # reading it now would make the host wait for the GPU
    # Every run is tested with SDPA, so that this loss compares the weights alone.
    with torch.no_grad():
        sums = [model(part.long(), ATTENTIONS["sdpa"], dtype) * len(part) for part in data.held_out.split(batch)]
    losses = torch.stack(history).cpu()
    return Run(losses, losses[-few:].mean().item(), torch.stack(sums).sum().item() / len(data.held_out))


def plot(runs: dict[str, Run], path: Path) -> None:
    figure = Figure(figsize=(8, 7), layout="constrained")
    curves, gaps = figure.subplots(2, sharex=True)
    for name, run in runs.items():
        curves.plot(run.losses, label=name, linewidth=0.8)
        gaps.plot(100 * (run.losses / runs["sdpa"].losses - 1), linewidth=0.8)
    curves.set(ylabel="training loss, nats a byte")
    curves.legend()
    gaps.set(xlabel="step", ylabel="distance from SDPA's, %")
    figure.savefig(path)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", nargs="?", type=Path, help="by default the language reference that comes with Python")
    parser.add_argument("--plot", type=Path, default=Path("losses.png"), help="where the curves go")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16", help="of autocast")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--seed", type=int, default=0)
    sizes = {"steps": 300, "batch": 16, "tokens": 512, "layers": 2, "width": 256}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="by default %(default)s")
    args = parser.parse_args(arguments)
    if min(getattr(args, name) for name in sizes) < 1 or args.width % HEAD_DIM:
        parser.error(f"every size must be positive, and --width a multiple of {HEAD_DIM}")
    if not args.plot.parent.is_dir() or args.plot.suffix not in (".png", ".svg", ".pdf"):
        parser.error(f"--plot is {args.plot}; it must be a .png, .svg or .pdf file in an existing folder")

    torch.manual_seed(args.seed)
    try:
        # Some topics are the same text under two names.
        text = args.text.read_bytes() if args.text else "\n".join(dict.fromkeys(topics.values())).encode()
        data = split(text, args.steps, args.batch, args.tokens, args.device)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    start = GPT(args.width, args.layers, args.tokens).to(args.device)

    print(f"{'attention':<14}{'last steps':>11}{'distance':>10}{'held out':>11}{'distance':>10}{'seconds':>9}")
    runs: dict[str, Run] = {}
    for name, attend in ATTENTIONS.items():
        began = time.perf_counter()
        run = runs[name] = train(start, attend, data, getattr(torch, args.dtype))
        pairs = (run.final, runs["sdpa"].final), (run.held_out, runs["sdpa"].held_out)
        cells = "".join(f"{loss:>11.4f}{loss / exact - 1:>+10.2%}" for loss, exact in pairs)
        print(f"{name:<14}{cells}{time.perf_counter() - began:>9.1f}", flush=True)
    plot(runs, args.plot)
    print(f"The curves are in {args.plot}")


if __name__ == "__main__":
    main()
