"""The shapes that `bench` times."""

import re
from dataclasses import dataclass

import torch
from torch import Tensor

SYNTAX = "BATCH,HEADS[/KV_HEADS],QUERIES[xKEYS],DIM[/VALUE_DIM][,causal]"
_SIZE = "([1-9][0-9]{0,17})"  # fits in int64
_PATTERN = re.compile(f"{_SIZE},{_SIZE}(?:/{_SIZE})?,{_SIZE}(?:x{_SIZE})?,{_SIZE}(?:/{_SIZE})?(,causal)?")


@dataclass(frozen=True)
class Shape:
    batch: int
    heads: int
    kv_heads: int
    q_len: int
    k_len: int
    head_dim: int
    is_causal: bool = False
    value_dim: int | None = None  # where it is not head_dim

    @property
    def flops(self) -> int:
        """Of both products. A causal mask, aligned bottom-right, takes away half of the square on its diagonal."""
        scores = self.q_len * self.k_len
        if self.is_causal:
            side = min(self.q_len, self.k_len)
            scores = side * self.k_len - side * side // 2
        return 2 * self.batch * self.heads * scores * (self.head_dim + (self.value_dim or self.head_dim))

    def inputs(self, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        """Seeded normal q, k and v, laid out (batch, tokens, heads, dim)."""
        generator = torch.Generator(device).manual_seed(0)

        def draw(tokens: int, heads: int, dim: int | None = None) -> Tensor:
            size = self.batch, tokens, heads, dim or self.head_dim
            return torch.randn(size, dtype=dtype, device=device, generator=generator)

        keys = self.k_len, self.kv_heads
        return draw(self.q_len, self.heads), draw(*keys), draw(*keys, self.value_dim)

    def __str__(self) -> str:
        heads = f"{self.heads}" if self.heads == self.kv_heads else f"{self.heads}/{self.kv_heads}"
        tokens = f"{self.q_len}" if self.q_len == self.k_len else f"{self.q_len}x{self.k_len}"
        dims = f"{self.head_dim}" if self.value_dim is None else f"{self.head_dim}/{self.value_dim}"
        return f"{self.batch},{heads},{tokens},{dims}{',causal' if self.is_causal else ''}"


SHAPES = {
    "wan480": Shape(1, 40, 40, 32760, 32760, 128),
    "wan720": Shape(1, 40, 40, 75600, 75600, 128),
    "flux": Shape(1, 24, 24, 4608, 4608, 128),
    "cogvideo": Shape(2, 30, 30, 17776, 17776, 64),
    "sdxl": Shape(2, 10, 10, 4096, 4096, 64),
    "cross": Shape(1, 40, 40, 32760, 512, 128),
    "llama8k": Shape(1, 32, 8, 8192, 8192, 128, is_causal=True),
    "llama32k": Shape(1, 32, 8, 32768, 32768, 128, is_causal=True),
    "short": Shape(16, 16, 16, 1024, 1024, 128, is_causal=True),
}


def incoming_gradient(q: Tensor, v: Tensor) -> Tensor:
    """A seeded normal gradient for the output, independent of `Shape.inputs`."""
    generator = torch.Generator(q.device).manual_seed(1)
    return torch.randn((*q.shape[:3], v.shape[3]), dtype=q.dtype, device=q.device, generator=generator)


def parse(text: str) -> Shape:
    """A shape from its name, or from its sizes written as in SYNTAX."""
    if text in SHAPES:
        return SHAPES[text]
    match = _PATTERN.fullmatch(text)
    if match is None:
        raise ValueError(f"shape {text!r} is neither one of {', '.join(SHAPES)}, nor positive sizes as in {SYNTAX}")
    batch, heads, kv_heads, q_len, k_len, dim, value_dim, causal = match.groups()
    sizes = int(batch), int(heads), int(kv_heads or heads), int(q_len), int(k_len or q_len), int(dim)
    shape = Shape(*sizes, is_causal=bool(causal), value_dim=int(value_dim) if value_dim else None)
    if shape.heads % shape.kv_heads:
        raise ValueError(f"shape {text!r} has {shape.kv_heads} KV heads, which do not divide its {shape.heads} heads")
    return shape
