"""`demo`: one transformer block on `sage`, run in each of the ways that PyTorch runs a model."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Annotated, NamedTuple

import torch
import typer
from torch import Tensor, nn

from .. import explain, sage
from . import environment, options, reference, timing
from .console import complain, indented, percent, reason, stderr, stdout, table

Outputs = tuple[Tensor, Tensor]


class Setting(NamedTuple):
    tokens: int
    heads: int
    head_dim: int
    dtype: torch.dtype
    precision: str


# On a GPU the call is long enough for "auto" to quantize. On a CPU "auto" never does, so the demo pins int8.
SETTINGS = {"cuda": Setting(8192, 16, 128, torch.bfloat16, "auto"), "cpu": Setting(512, 4, 64, torch.float32, "int8")}


class Block(nn.Module):
    """A pre-norm block. It returns its attention too, whose error the residual stream would hide."""

    def __init__(self, heads: int, head_dim: int, attention: Callable[[Tensor, Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        width = heads * head_dim
        self.heads, self.attention = heads, attention
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )
        nn.init.normal_(self.qkv.get_parameter("1.weight"), std=width**-0.5)  # so that attention is not near uniform

    def project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4).unbind()
        return q, k, v

    def forward(self, x: Tensor) -> Outputs:
        attended = self.attention(*self.project(x))
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x), attended

    def using(self, attention: Callable[[Tensor, Tensor, Tensor], Tensor]) -> "Block":
        twin = copy.deepcopy(self)
        twin.attention = attention
        return twin


def demo(
    device: options.Device = None,
    tokens: Annotated[
        int | None, typer.Option(min=1, max=2**31, help="By default 8192 on a GPU and 512 on a CPU.")
    ] = None,
) -> None:
    """Run a small transformer block with sage: eager, compiled, exported and, on a GPU, captured."""
    where = options.use_device(device)
    setting = SETTINGS[where.type]
    tokens = tokens or setting.tokens
    stdout.print(f"A transformer block on {where}: {environment.title(where)}", style="bold")
    stdout.print(f"{tokens} tokens, {setting.heads} heads of {setting.head_dim}, {setting.dtype}, ", end="")
    stdout.print(f'sage(q, k, v, precision="{setting.precision}")\n')
    try:
        with torch.no_grad(), stderr.status("Compiling and timing", refresh_per_second=2):
            rows = _run(setting._replace(tokens=tokens), where)
    except OSError as error:  # from torch's compiler, which needs a temporary folder and imports any Triton it finds
        complain(f"torch.compile does not work here, though eager calls may: {reason(error)}")
        raise typer.Exit(1) from error
    except (RuntimeError, ValueError) as error:  # out of memory, or a back end that is named and refuses
        complain(reason(error))
        raise typer.Exit(1) from error
    stdout.print(table(["run", "back end", "precision"], ["attention error", "block error", "ms"], rows))
    stdout.print(indented("Errors are relative L1 against the block in float64. Times are the block's."))
    if where.type == "cpu":
        stdout.print(indented("On a CPU int8 shows the GPU kernels' arithmetic, not their speed."))


def _run(setting: Setting, device: torch.device) -> list[list[str]]:
    torch.manual_seed(0)
    block = Block(setting.heads, setting.head_dim, partial(sage, precision=setting.precision))
    block = block.to(device, setting.dtype).eval()
    x = torch.randn(1, setting.tokens, setting.heads * setting.head_dim, dtype=setting.dtype, device=device)
    q, k, v = block.project(x)

    def choice() -> list[str]:
        chosen = explain(sage, q, k, v, precision=setting.precision)
        return [chosen.backend, chosen.precision]

    compiler, compiled = _compiled(block, x)
    calls: dict[str, Callable[[], Outputs]] = {
        "eager": partial(block, x),
        f"compiled ({compiler})": partial(compiled, x),
        "exported": partial(torch.export.export(block, (x,)).module(), x),
    }
    labels = dict.fromkeys(calls, choice())
    if x.is_cuda:
        block(x)  # a capture cannot make cuBLAS's handle
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            outputs: Outputs = block(x)
            labels["captured"] = choice()

        def replay() -> Outputs:
            graph.replay()
            return outputs

        calls["captured"] = replay
    calls["eager, with SDPA"] = partial(block.using(nn.functional.scaled_dot_product_attention), x)
    labels["eager, with SDPA"] = ["", "exact"]

    x.normal_()  # every run now gets an input that it was not traced or captured with
    expected = block.using(reference.attention).double()(x.double())
    errors = {}

    def check(name: str, results: Outputs) -> None:
        errors[name] = [percent(reference.relative_l1(*pair)) for pair in zip(results, expected, strict=True)][::-1]

    times = timing.time_calls(calls, device, seconds=0.2, after_run=check)
    return [[name, *labels[name], *errors[name], f"{times[name] * 1e3:.2f}"] for name in calls]


def _compiled(block: Block, x: Tensor) -> tuple[str, Callable[[Tensor], Outputs]]:
    """The compiler's name and the compiled block.

    Inductor needs a C++ compiler on a CPU, and Triton and a C compiler on a GPU. aot_eager traces the same graph,
    and needs nothing.
    """
    if x.is_cuda:
        try:
            compiled = torch.compile(block, fullgraph=True)
            compiled(x)
            return "inductor", compiled
        except (OSError, RuntimeError) as error:
            stderr.print(f"Inductor does not work here: {reason(error)}", style="yellow")
    return "aot_eager", torch.compile(block, fullgraph=True, backend="aot_eager")
