"""Finds out what a mask function of transformers hides, by calling it with symbols in the place of indices.

This is all that depends on how transformers writes those functions. An expression that is not matched here is unknown,
and its mask is made dense. Their closures would tell the same, but Dynamo in torch 2.11 cannot read a closure.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode


class Rule:
    """Conditions that must all hold for a query to see a key.

    Attributes:
        left: how far a key may lie before its query, or -1 for any distance. `right` is the same after it.
        sequences: (B, S), numbers that never fall along a row. Both tokens must have the same one.
        chunk: if not 0, both must lie in the same chunk of that size. Each row's chunks start at `origins`, (B,).
        by_position: distances are between position ids, which only within a sequence are those between indices.
    """

    device = None  # `and_masks` moves each condition to the device of the first

    def __init__(self, left: int = -1, right: int = -1, *, known: bool = True, by_position: bool = False) -> None:
        self.left, self.right, self.known, self.by_position = left, right, known, by_position
        self.sequences: Tensor | None = None
        self.origins: Tensor | None = None
        self.chunk = 0

    def to(self, device: None) -> "Rule":
        return self

    def __and__(self, other: "Rule") -> "Rule":
        groupings = [rule for rule in (self, other) if rule.chunk or rule.sequences is not None]
        both = Rule(
            _nearer(self.left, other.left),
            _nearer(self.right, other.right),
            known=self.known and other.known and len(groupings) < 2,
            by_position=self.by_position or other.by_position,
        )
        for rule in groupings:
            both.sequences, both.origins, both.chunk = rule.sequences, rule.origins, rule.chunk
        return both

    def __or__(self, other: "Rule") -> "Rule":
        return Rule(known=False)


def _nearer(a: int, b: int) -> int:
    return max(a, b) if min(a, b) < 0 else min(a, b)


class _Term:
    """An expression such as "k" or "q-n", with the one tensor ("t") and the one number ("n") that it may mention.

    Indices that were looked up in a tensor are written in capitals.
    """

    def __init__(self, text: str, tensor: Tensor | None = None, number: int = 0) -> None:
        self.text, self.tensor, self.number = text, tensor, number

    def new_ones(self, size: Any, dtype: Any) -> Rule:
        return Rule()

    def new_zeros(self, size: Any, dtype: Any) -> Rule:
        return Rule(known=False)

    def __sub__(self, other: "_Term | int") -> "_Term":
        if not isinstance(other, _Term):
            return _Term(f"{self.text}-n", self.tensor, other)
        agree = self.tensor is None or self.tensor is other.tensor
        return _Term(f"{self.text}-{other.text}" if agree else "?", other.tensor)

    def __floordiv__(self, divisor: int) -> "_Term":
        return _Term(f"({self.text})//n", self.tensor, divisor)

    def __abs__(self) -> "_Term":
        return _Term(f"|{self.text}|", self.tensor)

    def __le__(self, other: "_Term | int") -> Rule:
        if isinstance(other, _Term):
            return self._reach(-1, 0, self._with("<=", other) in ("k<=q", "K<=Q"))
        return self._reach(other, other, self.text in ("|q-k|", "|Q-K|") and other >= 0)

    def __gt__(self, other: "_Term") -> Rule:
        return self._reach(other.number - 1, -1, self._with(">", other) in ("k>q-n", "K>Q-n") and other.number > 0)

    def __ge__(self, other: int) -> Rule:
        return self._reach(-1, -1, self.text in ("q", "Q") and isinstance(other, int) and other == 0)

    def __eq__(self, other: "_Term") -> Rule:  # type: ignore[override]
        rule, text = Rule(), self._with("==", other)
        if text == "Q==K":
            rule.sequences = self.tensor
        elif text == "(k-t)//n==(q-t)//n" and self.number == other.number > 0:
            rule.origins, rule.chunk = self.tensor, self.number
        else:
            rule.known = False
        return rule

    __hash__ = object.__hash__

    def _with(self, comparison: str, other: "_Term") -> str:
        return self.text + comparison + other.text if self.tensor is other.tensor else "?"

    def _reach(self, left: int, right: int, known: bool) -> Rule:
        return Rule(left, right, known=known, by_position=self.tensor is not None)


class _Lookups(TorchFunctionMode):
    """Lets a term index a tensor. Dynamo in torch 2.11 would not find the term's own hook inside a tuple of indices."""

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> _Term:
        if function.__name__ not in ("__getitem__", "getitem"):
            return _Term("?")
        indices = args[1] if isinstance(args[1], tuple) else (args[1],)
        text = ",".join([index.text for index in indices])
        return _Term({"b": "t", "b,q": "Q", "b,k": "K"}.get(text, "?"), args[0])


def read_rule(mask_function: Callable[..., Any]) -> Rule | None:
    """None if the function is not understood. It must be one that transformers put together from its own parts."""
    try:
        with _Lookups():
            rule = mask_function(_Term("b"), _Term("h"), _Term("q"), _Term("k"))
    except (AttributeError, TypeError):  # an operation that the symbols lack
        return None
    if not isinstance(rule, Rule) or not rule.known or (rule.by_position and rule.sequences is None):
        return None
    return rule
