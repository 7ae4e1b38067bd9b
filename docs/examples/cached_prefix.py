"""Denoise a chunk of video that attends to earlier chunks, which are kept between steps in their quantized forms.

python docs/examples/cached_prefix.py
"""

import torch
from torch import Tensor, nn

import torch_attn_ops as attn

Prefix = tuple[list[Tensor], list[Tensor]]  # the forms of K and V
NORM_EPS = 1e-6


class Attention(nn.Module):
    """Self-attention with a per-head RMS norm and rotary. No two of q, k and v are ever held at full size."""

    def __init__(self, heads: int, head_dim: int) -> None:
        super().__init__()
        self.heads, self.head_dim = heads, head_dim
        self.q, self.k, self.v, self.out = (nn.Linear(heads * head_dim, heads * head_dim) for _ in range(4))
        self.q_norm, self.k_norm = (nn.Parameter(torch.ones(head_dim)) for _ in range(2))

    def project(self, linear: nn.Linear, x: Tensor) -> Tensor:
        return linear(x).unflatten(-1, (self.heads, self.head_dim))

    def rotary(self, x: Tensor, start: int) -> dict[str, Tensor]:
        positions = torch.arange(start, start + x.shape[1], device=x.device)
        angles = positions[:, None] * 1e4 ** -(torch.arange(0, self.head_dim, 2, device=x.device) / self.head_dim)
        return {"cos": angles.cos(), "sin": angles.sin()}

    def remember(self, x: Tensor, start: int = 0, mean: Tensor | None = None) -> Prefix:
        """The forms of x's keys and values. Each projection is a temporary, freed as soon as it is quantized."""
        fused = {"norm_eps": NORM_EPS, "norm_weight": self.k_norm, **self.rotary(x, start)}
        keys = attn.quantize_k(self.project(self.k, x), tensor_layout="NHD", mean=mean, **fused)
        return keys, attn.quantize_v(self.project(self.v, x), tensor_layout="NHD")

    def forward(self, x: Tensor, prefix: Prefix) -> Tensor:
        _, _, mean, tag = prefix[0]
        start = tag.shape[2]
        # With one mean for both parts, what rounding does to q·mean is the same in both, and cancels in the merge.
        own = self.remember(x, start, mean)
        fused = {"norm_eps": NORM_EPS, "norm_weight": self.q_norm, **self.rotary(x, start)}
        q = self.project(self.q, x)
        queries = attn.quantize_q(q, tensor_layout="NHD", **fused)
        own_out, own_lse = attn.sage_staged_out(queries, *own, q, tensor_layout="NHD")  # q's memory takes the result
        del own, q
        past_out, past_lse = attn.sage_staged(queries, *prefix, tensor_layout="NHD")  # batch 1 serves x's batch
        del queries
        out, _ = attn.merge([past_out, own_out], [past_lse, own_lse], tensor_layout="NHD")
        return self.out(out.flatten(-2))


@torch.inference_mode()
def main() -> None:
    torch.manual_seed(0)
    device, heads, head_dim, steps = "cuda" if torch.cuda.is_available() else "cpu", 4, 128, 4
    layer = Attention(heads, head_dim).to(device, torch.bfloat16)
    history = torch.randn(1, 768, heads * head_dim, device=device, dtype=torch.bfloat16)
    prefix = layer.remember(history)
    kept = sum(x.nbytes for form in prefix for x in form)
    print(f"prefix: {kept // 1024} KB, for {2 * history.nbytes // 1024} KB of keys and values")

    latents = torch.randn(2, 256, heads * head_dim, device=device, dtype=torch.bfloat16)  # two guidance branches
    for step in range(steps):
        update = layer(latents, prefix)
        latents -= update / steps
        print(f"step {step}: mean update {update.abs().mean():.4f}")


if __name__ == "__main__":
    main()
