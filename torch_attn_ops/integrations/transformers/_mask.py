"""The mask function, and the mask that it hands to a model."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...meta.symbols import surely
from ._plans import TILE, Band, Chunks, Packed, Plan, Step, reach
from ._rules import Rule, read_rule


class Mask:
    """A (B, 1, Sq, Sk) mask that holds a plan in the place of its entries.

    To a model that computes with it, it is the additive mask of eager attention: the one kind that every model takes.

    Attributes:
        dense: makes the bool mask.
        plan: None once the entries have been handed out, because they may then be written to, through any view.
        packed: the options that give the same pattern within each of some packed sequences, if there are such.
        is_sized: whether the plan is right only for tensors of the mask's own sizes.
    """

    ndim = 4

    def __init__(
        self,
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        dense: Callable[[], Tensor],
        plan: Plan | None,
        packed: dict[str, Any] | None = None,
        is_sized: bool = True,
    ) -> None:
        self.sizes, self.dtype, self.device = tuple(shape), dtype, device
        self.dense, self.plan, self.packed, self.is_sized = dense, plan, packed, is_sized
        self.entries: Tensor | None = None

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.sizes)

    def __len__(self) -> int:
        return self.sizes[0]

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.sizes[dim]

    def to(self, *args: Any, **kwargs: Any) -> "Mask | Tensor":
        """A model that is spread over devices moves its mask for every layer."""
        like = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        if like.dtype != self.dtype or self.plan is None:
            return self.additive().to(*args, **kwargs)
        return Mask(self.sizes, self.dtype, like.device, self.dense, self.plan, self.packed, self.is_sized)

    def additive(self, writes: bool = False) -> Tensor:
        entries = self.entries
        if entries is None:
            zero = torch.zeros((), dtype=self.dtype, device=self.device)
            entries = torch.where(self.dense().to(self.device), zero, torch.finfo(self.dtype).min)
        if writes or not torch.compiler.is_compiling():  # a compiled checkpoint allows no side effect
            self.entries, self.plan, self.packed = entries, None, None
        return entries

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        return function(*_as_tensors(args), **{name: _as_tensors(x) for name, x in (kwargs or {}).items()})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"a mask has no attribute {name!r}")
        return getattr(self.additive(writes=name.endswith("_")), name)

    def __setitem__(self, index: Any, value: Any) -> None:
        self.additive(writes=True)[index] = value


def _as_tensors(x: Any) -> Any:
    if isinstance(x, Mask):
        return x.additive()
    return type(x)([_as_tensors(item) for item in x]) if type(x) in (list, tuple) else x


def _forward(operator: str) -> None:
    def method(self: Mask, *args: Any) -> Any:
        return getattr(self.additive(), operator)(*_as_tensors(args))

    setattr(Mask, operator, method)


for _name in "getitem neg add radd sub rsub mul rmul truediv eq ne lt le gt ge".split():  # noqa: SIM905
    _forward(f"__{_name}__")


def mask_function(sdpa_mask: Callable[..., Tensor]) -> Callable[..., Mask]:
    """What `AttentionMaskInterface` takes. `sdpa_mask` is transformers' own, which defines what a mask means."""

    def make_mask(
        batch_size: int,
        q_length: int,
        kv_length: int,
        *,
        mask_function: Callable[..., Any],
        q_offset: int | Tensor = 0,
        kv_offset: int = 0,
        attention_mask: Tensor | Mask | None = None,
        use_vmap: bool = False,
        dtype: torch.dtype = torch.float32,
        device: torch.device | str = "cpu",
        **hints: Any,
    ) -> Mask:
        if isinstance(attention_mask, Mask):  # made ahead, by `generate` or by an enclosing model
            return attention_mask
        if isinstance(q_offset, Tensor):
            q_offset = q_offset.clone()  # a static cache advances it in place

        def evaluate(function: Callable[..., Any] = mask_function, queries: int = q_length) -> Tensor:
            where = {"q_offset": q_offset, "kv_offset": kv_offset, "device": device}
            how = {"attention_mask": attention_mask, "use_vmap": use_vmap, "allow_is_causal_skip": False}
            return sdpa_mask(batch_size, queries, kv_length, mask_function=function, **where, **how)

        sizes = batch_size, 1, q_length, kv_length
        mask = functools.partial(Mask, sizes, dtype, torch.device(device), evaluate)
        rule = None if use_vmap else read_rule(mask_function)  # vmap is for a model's own functions
        is_padded = attention_mask is not None
        if attention_mask is not None and _only_pads(rule, attention_mask, sizes, q_offset, kv_offset):
            return mask(Step(attention_mask[:, None, None]))
        if rule is not None and rule.left < 0 and rule.right < 0 and not rule.chunk and rule.sequences is None:
            keys = evaluate(queries=1) if is_padded else None
            plan = Step(keys) if keys is not None and q_length == 1 else Band(keys)
            return mask(plan, None if is_padded else {}, is_sized=False)
        if q_length == 1:
            return mask(Step(evaluate()))
        if rule is None:
            return mask(Band(evaluate()))

        padding = evaluate(_any_key, 1) if is_padded or rule.chunk else None
        is_square = not isinstance(q_offset, Tensor) and q_offset == kv_offset and q_length == kv_length
        packed = reach(rule.left, rule.right) if is_square and padding is None else None
        compact: Plan | None
        if rule.sequences is not None:
            is_compact = packed is not None and not surely(q_length <= TILE)
            compact = Packed(rule.sequences, **reach(rule.left, rule.right)) if is_compact else None
        elif rule.chunk and (isinstance(q_offset, Tensor) or not surely(q_offset + q_length <= rule.chunk)):
            assert rule.origins is not None
            assert padding is not None
            is_compact = (rule.left, rule.right) == (-1, 0) and not surely(q_length <= TILE)
            compact = Chunks(rule.chunk, rule.origins, padding, q_length, q_offset, kv_offset) if is_compact else None
        else:
            compact = _band(rule, padding, q_length, kv_length, q_offset - kv_offset)
        return mask(Band(evaluate()) if compact is None else compact, packed)

    return make_mask


def _only_pads(rule: Rule | None, padding: Tensor, sizes: Sequence[int], query: int | Tensor, first_key: int) -> bool:
    """Whether this is an eager, causal step that sees all that is not padding. Evaluating that takes a dozen ops."""
    if torch.compiler.is_compiling() or rule is None or isinstance(query, Tensor) or padding.dtype != torch.bool:
        return False
    batch, _, queries, keys = sizes
    is_causal = (rule.left, rule.right, rule.chunk) == (-1, 0, 0) and rule.sequences is None
    return is_causal and (queries, first_key, query + 1) == (1, 0, keys) and padding.shape == (batch, keys)


def _any_key(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
    return key >= 0


def _band(rule: Rule, padding: Tensor | None, queries: int, keys: int, diagonal: int | Tensor) -> Band | None:
    """`diagonal` is the key that stands where the first query does. Those past the last query's are a cache's room."""
    options, end = reach(rule.left, rule.right), diagonal + queries
    if isinstance(end, Tensor):
        return Band(padding, used=end.reshape(1), **options) if rule.right == 0 else None
    if end == keys:
        return Band(padding, **options)
    if rule.right == 0 and 0 <= end < keys:
        return Band(padding, keys=end, **options)
    return Band(padding, align="top_left", **options) if diagonal == 0 else None
