"""The environment variables that every call reads, so that a change to one takes effect at once."""

import os
from collections.abc import Callable
from typing import Any


def reader(name: str) -> Callable[[], str | None]:
    """`os.environ.get(name)`, without the two exceptions that it raises and catches for a variable that is not set."""
    environ: Any = os.environ
    stored, key = environ._data, environ.encodekey(name)
    return lambda: environ[name] if key in stored else None
