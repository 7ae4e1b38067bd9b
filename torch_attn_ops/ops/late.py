"""Registers with a module that is too slow to import here, at the moment that someone else imports it."""

import copy
import importlib
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def when_imported(name: str, register: Callable[[ModuleType], None]) -> None:
    """Call `register` with the module as soon as it has run, or now if it has. A reload calls it again."""
    if sys.modules.get(name) is not None:
        register(importlib.import_module(name))  # which waits, if another thread is still running the module
    else:
        sys.meta_path.insert(0, _Watcher(name, register))


class _Watcher:
    def __init__(self, name: str, register: Callable[[ModuleType], None]) -> None:
        self._name, self._register = name, register

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        later = [finder for finder in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None:
            loader: Any = copy.copy(spec.loader)  # the original may serve other modules
            run = loader.exec_module

            def run_and_register(module: ModuleType) -> None:
                run(module)
                self._register(module)

            loader.exec_module, spec.loader = run_and_register, loader
        return spec
