"""An attention implementation for Hugging Face transformers: `register()`, then `attn_implementation="attn_ops"`."""

import re
from typing import Any

from ...ops.options import Fp8Options
from .._hosts import require
from .._route import check_route
from ._attention import attention_function
from ._mask import mask_function

__all__ = ["register"]

_DECIDED = Fp8Options.__annotations__.keys() - {"backend", "deterministic"}
# transformers looks for these in a name, and then prepares masks for another implementation or loads it.
_RESERVED = re.compile(r"flash|sdpa|flex_attention|paged|[/|]|^eager$")


def register(name: str = "attn_ops", op: str = "sage", **options: Any) -> None:
    """Make `name` a value of `attn_implementation`, for `from_pretrained` and `set_attn_implementation`.

    Registering a name again replaces it, also in the models that already use it.

    Args:
        name: any that transformers gives no meaning of its own.
        op: "sage", "flash" or "fp8".
        options: that op's `precision`, `backend` and `deterministic`. The model decides the others.
    """
    if not isinstance(name, str) or not name:
        raise ValueError(f"name is {name!r}; it must be a string that is not empty")
    if reserved := _RESERVED.search(name):
        raise ValueError(f"name is {name!r}; transformers treats a name with {reserved[0]!r} as one of its own")
    check_route(op, options, _DECIDED)
    masking = require("transformers.masking_utils")
    require("transformers").AttentionInterface.register(name, attention_function(op, options))
    # Without a mask function of the same name, transformers drops the padding.
    masking.AttentionMaskInterface.register(name, mask_function(masking.sdpa_mask))
