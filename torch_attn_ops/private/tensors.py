"""What tensors keep to themselves: their storage, how they were made views, and a jagged one's bounds."""

from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor


def storage_of(tensor: Tensor) -> int:
    """A number that only tensors on the same storage share. Traced ones have no address to tell them by."""
    return int(tensor.untyped_storage()._cdata)


def functional_base(tensor: Tensor) -> Tensor | None:
    """The tensor that this one was made a view of inside the graph that is being made functional, if any."""
    if not isinstance(tensor, FunctionalTensor):
        return None
    base: Tensor | None = tensor._inference_mode_base if torch.is_inference_mode_enabled() else tensor._base
    return base


def hides_its_base(tensor: Tensor) -> bool:
    """Whether the graph that is being made functional made this view in a way that `functional_base` cannot follow.

    Those are a change of dtype, and detaching what is a view already.
    """
    if not isinstance(tensor, FunctionalTensor):
        return False

    def steps(view: Any) -> list[str]:
        return [type(step).__name__ for step in torch._C._functionalization.get_view_meta_sequence(view.elem)]

    base = functional_base(tensor)
    unknown = [step for step in steps(tensor if base is None else base) if not step.startswith(("detach", "alias"))]
    return bool(unknown) or any(step.startswith("view_dtype") for step in steps(tensor))


def jagged_like(nested: Any, values: Tensor) -> Tensor:
    """A jagged tensor with another's sequences. Its known bounds on their lengths decide how far it is padded."""
    return torch.nested.nested_tensor_from_jagged(
        values, nested.offsets(), nested.lengths(), 1, nested._maybe_min_seqlen, nested._maybe_max_seqlen
    )
