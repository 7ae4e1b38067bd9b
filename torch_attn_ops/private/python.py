"""The insides of Python's own library."""

import os
from collections.abc import Callable
from typing import Any


def variable_reader(name: str) -> Callable[[], str | None]:
    """`os.environ.get(name)`, without the two exceptions that it raises and catches for a variable that is not set.

    For the variables that every call reads, so that a change to one takes effect at once.
    """
    environ: Any = os.environ
    if not hasattr(environ, "_data"):  # a program has put its own mapping there
        return lambda: os.environ.get(name)
    stored, key = environ._data, environ.encodekey(name)
    return lambda: environ.get(name) if key in stored else None


def add_member(names: Any, label: str, value: str) -> None:
    """Add to an Enum of strings, which has no way to grow."""
    member: Any = str.__new__(names, value)
    member._name_, member._value_ = label, value
    setattr(names, label, member)  # an Enum refuses this once the label is in its map
    names._member_map_[label] = names._value2member_map_[value] = member
    names._member_names_.append(label)
