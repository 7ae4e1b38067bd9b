"""Imports a host when it is first needed."""

import importlib
import importlib.util
from typing import Any


def require(module: str) -> Any:
    """A host's module. Each host has an extra of its own name."""
    host = module.partition(".")[0]
    if importlib.util.find_spec(host) is None:
        message = f'{host} is not installed; install it with: pip install "torch-attn-ops[{host}]"'
        raise ModuleNotFoundError(message, name=host)
    return importlib.import_module(module)
