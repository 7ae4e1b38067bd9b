"""Lowers a `sage` call into a package that needs only torch, and times it beside the library. Needs a GPU."""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

import torch_attn_ops
from torch_attn_ops.cli.timing import time_calls


class Attention(nn.Module):
    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return torch_attn_ops.sage(q, k, v)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--heads", type=int, default=40)
    parser.add_argument("--tokens", type=int, default=32760)
    args = parser.parse_args()
    device = torch.device("cuda")
    inputs = tuple(torch.randn(1, args.heads, args.tokens, 128, dtype=torch.bfloat16, device=device) for _ in "qkv")

    sizes = {2: torch.export.Dim("tokens", max=2**17)}
    program = torch_attn_ops.lower_to_triton(torch.export.export(Attention(), inputs, dynamic_shapes=[sizes] * 3))
    with tempfile.TemporaryDirectory() as folder:
        path = torch._inductor.aoti_compile_and_package(program, package_path=str(Path(folder, "sage.pt2")))
        package = torch._inductor.aoti_load_package(path)

    calls = {
        "sdpa": partial(nn.functional.scaled_dot_product_attention, *inputs),
        "package": partial(package, *inputs),
        "triton": partial(torch_attn_ops.sage, *inputs, backend="triton"),
        "library": partial(torch_attn_ops.sage, *inputs),
    }
    want, errors = calls["sdpa"]().float(), dict.fromkeys(calls, 0.0)

    def compare(name: str, out: Tensor) -> None:
        errors[name] = float((out - want).abs().sum() / want.abs().sum())
        if not errors[name] < 0.05:
            sys.exit(f"{name}'s output is wrong, so its time means nothing")

    times = time_calls(calls, device, rounds=4, seconds=1.0, after_run=compare)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for name, time in times.items():
        print(f"{name:10}{time * 1e3:10.3f} ms{times['sdpa'] / time:8.2f} of SDPA's speed{errors[name]:8.2%} from it")


if __name__ == "__main__":
    main()
