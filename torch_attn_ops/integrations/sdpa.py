"""PyTorch's `scaled_dot_product_attention` on these ops: a function to call in its place, and an override."""

from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor

from ._modes import Override
from ._route import attend, check_route
from ._sdpa_arguments import DECIDED, translate

__all__ = ["override", "scaled_dot_product_attention"]


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    op: str = "sage",
    **options: Any,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, with its arguments and its top-left causal mask.

    Args:
        op: "sage", "flash" or "fp8".
        options: for that op, such as `precision="int8"`.
    """
    check_route(op, options, DECIDED)
    (q, k, v), given, finish = translate(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    return finish(attend(op, q, k, v, **given, **options))


def override(op: str = "sage", **options: Any) -> AbstractContextManager[object]:
    """Inside this context, the thread's calls of PyTorch's SDPA go to `scaled_dot_product_attention`.

    It works round or inside a compiled function, and under `torch.export`. The innermost one wins. What
    `torch.utils.checkpoint` runs under it is recomputed under it, wherever the backward runs.
    """
    check_route(op, options, DECIDED)
    return Override(op, options)
