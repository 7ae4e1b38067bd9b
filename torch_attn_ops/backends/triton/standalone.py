"""Turns a launch into one that Inductor can put in a package.

Inductor takes only tensors and numbers as a kernel's arguments, and ours take named tuples. So each launch gets a small
generated kernel that builds those tuples and calls the real one.
"""

import functools
import hashlib
import linecache
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

# Gives the buffer that a tensor is a view of, and how many of the tensor's elements lie before it there.
Locate = Callable[[Tensor], tuple[Tensor, int]]

_TRITON_NAMES = {"float8_e4m3fn": "float8e4nv", "float8_e5m2": "float8e5"}


class Standalone:
    """`kernel` is to be launched with `arguments`, and writes the buffers that `written` names."""

    def __init__(self, kernel: Any, arguments: Sequence[Any], options: Mapping[str, int], locate: Locate) -> None:
        self.arguments: dict[str, Any] = {}
        self.written: list[str] = []
        self._locate, self._writes = locate, tuple(f"{path}." for path in kernel.written)
        self._modules = {__name__}
        texts = [
            self._constant(value) if "constexpr" in str(annotation) else self._text(value, name)
            for (name, annotation), value in zip(kernel.fn.__annotations__.items(), arguments, strict=False)
        ]
        name, call = f"attn_{kernel.fn.__name__}_triton", f"{self._imported(kernel.fn)}({', '.join(texts)})"
        definition = f"def {name}({', '.join(self.arguments)}):\n    {call}\n"
        jit: Any = type(kernel)  # the interpreter has its own
        self.kernel = _compiled(jit, name, definition, tuple(sorted(self._modules)), **options)

    def _text(self, value: Any, path: str) -> str:
        if isinstance(value, tuple):
            fields = [self._text(x, f"{path}.{name}") for name, x in value._asdict().items()]  # type: ignore[attr-defined]
            return f"{self._imported(type(value))}({', '.join(fields)})"
        if isinstance(value, Tensor):
            return self._pointer(value, path)
        if isinstance(value, int | torch.SymInt):
            # Inductor makes a constant of any 1, and Triton 3.6 crashes on the dead loops that a constant size leaves.
            return (
                self._parameter(value) if "stride" in path else f"tl.cast({self._parameter(value + 2)}, tl.int32) - 2"
            )
        if isinstance(value, float):
            return f"tl.full((), {self._constant(value)}, tl.float32)"
        return self._constant(value)

    def _constant(self, value: Any) -> str:
        if isinstance(value, tl.constexpr):
            return f"tl.constexpr({self._constant(value.value)})"
        if isinstance(value, torch.SymBool | torch.SymInt):  # guards on it, unless it is known already
            value = bool(value) if isinstance(value, torch.SymBool) else int(value)
        return f"float('{value}')" if isinstance(value, float) else repr(value)

    def _pointer(self, tensor: Tensor, path: str) -> str:
        buffer, offset = self._locate(tensor)
        text = name = next((name for name, x in self.arguments.items() if x is buffer), None) or self._parameter(buffer)
        if f"{path}.".startswith(self._writes) and name not in self.written:
            self.written.append(name)
        if tensor.dtype != buffer.dtype:
            dtype = str(tensor.dtype).removeprefix("torch.")
            text += f".to(tl.pointer_type(tl.{_TRITON_NAMES.get(dtype, dtype)}))"
        if not isinstance(offset, int):
            return f"{text} + {self._parameter(offset)}"
        return f"{text} + {offset}" if offset else text

    def _parameter(self, value: Any) -> str:
        name = f"x{len(self.arguments)}"
        self.arguments[name] = value
        return name

    def _imported(self, thing: Any) -> str:
        self._modules.add(thing.__module__)
        return f"{_alias(thing.__module__)}.{thing.__name__}"


def _alias(module: str) -> str:
    return module.removeprefix(f"{__package__}.").replace(".", "_") + "_module"


@functools.cache
def _compiled(jit: Any, name: str, definition: str, modules: tuple[str, ...], **options: int) -> Any:
    """Equal launches share a kernel, so that a model's layers compile it once."""
    imports = "".join(f"import {module} as {_alias(module)}\n" for module in modules)

    class Kernel(jit):  # type: ignore[misc]
        # Inductor compiles a copy of this text in a module of its own, to which nothing else can add an import.
        src = f"{definition}{imports}{_alias(__name__)}.forbid_fusion(globals())\n"

        def run(self, *args: Any, **kwargs: Any) -> Any:
            return super().run(*args, enable_fp_fusion=False, **kwargs)

    filename = f"<{name} {hashlib.sha256(definition.encode()).hexdigest()}>"
    linecache.cache[filename] = len(definition), None, definition.splitlines(keepends=True), filename  # for Triton
    names = {_alias(module): pkgutil.resolve_name(module) for module in modules}
    names |= {"__name__": __name__, "triton": triton, "tl": tl}
    exec(compile(definition, filename, "exec"), names)
    return triton.autotune([triton.Config({}, **options)], key=[])(Kernel(names.pop(name)))


def forbid_fusion(module: Mapping[str, Any]) -> None:
    """Gives Inductor's copy of a kernel the option that `launch` passes. Inductor 2.11 offers no way to ask for it."""
    (kernel,) = (value for value in module.values() if hasattr(value, "triton_meta"))
    kernel.triton_meta["enable_fp_fusion"] = False
