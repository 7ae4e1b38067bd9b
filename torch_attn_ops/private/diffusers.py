"""diffusers' registry of attention back ends, and its context parallelism. Importing this does not import diffusers."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any


def register_backend(dispatch: Any, name: Any, function: Callable[..., Any], keywords: Sequence[str]) -> None:
    """The function is given every keyword of a call. DIFFUSERS_ATTN_CHECKS warns of any that is not among these.

    Args:
        dispatch: the module `diffusers.models.attention_dispatch`.
        name: a member of its `AttentionBackendName`.
    """
    registry = dispatch._AttentionBackendRegistry
    registry.register(name, supports_context_parallel=True)(function)
    registry._supported_arg_names[name] = _EveryKeyword((*keywords, "_parallel_config"))


class _EveryKeyword:
    """The dispatcher drops each keyword that is not in a back end's set. With this for a set, none is."""

    def __init__(self, listed: Sequence[str]) -> None:
        self._listed = listed

    def __contains__(self, keyword: str) -> bool:
        return True

    def __iter__(self) -> Iterator[str]:
        return iter(self._listed)


def ranks_of(config: Any) -> Any:
    """The group that a model's tokens are divided among, in its order."""
    return config._flattened_mesh.get_group()
