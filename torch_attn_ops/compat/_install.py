"""Makes these modules importable under the other libraries' own names."""

import re
import sys
from collections.abc import Iterator
from importlib import metadata, util
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from .. import __version__
from . import (
    _padding,
    _passes,
    _rotary,
    flash_attn,
    flash_attn_3,
    flash_attn_fp8,
    flash_attn_triton,
    sageattention,
    sgl_kernel,
)

# For each library, its modules, parents first, and whose public names each of them gets.
_LIBRARIES: dict[str, dict[str, list[ModuleType]]] = {
    "sageattention": {"sageattention": [sageattention], "sageattention.core": [sageattention]},
    "flash_attn": {
        "flash_attn": [flash_attn, flash_attn_fp8],
        "flash_attn.flash_attn_interface": [flash_attn, flash_attn_fp8, _passes],
        "flash_attn.bert_padding": [_padding],
        "flash_attn.flash_attn_triton": [flash_attn_triton],
        "flash_attn.layers": [],
        "flash_attn.layers.rotary": [_rotary],
    },
    "flash_attn_interface": {"flash_attn_interface": [flash_attn_3]},
    "sgl_kernel": {"sgl_kernel": [], "sgl_kernel.flash_attn": [sgl_kernel]},
}
# The distributions that hosts look for before they use a library, with the versions whose interfaces these follow.
_CLAIMED = {
    "sageattention": ("sageattention", sageattention.__version__),
    "flash_attn": ("flash_attn", flash_attn.__version__),
    "flash_attn_interface": ("flash_attn_3", "3.0.0"),
}


class _StandIn(metadata.Distribution):
    """What `importlib.metadata` says of a library that is provided here.

    Every importable name needs an owner, or transformers 5.5 fails with a KeyError. But a host that finds
    sgl_kernel's own distribution expects its many other kernels, so that one is not claimed.
    """

    def __init__(self, library: str) -> None:
        name, version = f"torch-attn-ops-as-{library}", __version__
        if library in _CLAIMED:
            name, version = _CLAIMED[library][0], f"{_CLAIMED[library][1]}+torch.attn.ops"
        self._texts = {
            "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
            "top_level.txt": library,
        }

    def read_text(self, filename: str) -> str | None:
        return self._texts.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parent / path


class _Finder(metadata.DistributionFinder):
    def __init__(self) -> None:
        self.provided: dict[str, _StandIn] = {}

    def find_spec(self, fullname: str, path: object = None, target: object = None) -> None:
        """The modules are in `sys.modules` already."""

    def find_distributions(self, context: Any = None) -> Iterator[_StandIn]:
        context = context or self.Context()
        if context.path is sys.path:  # otherwise the question is about some folder
            for found in self.provided.values():
                if context.name is None or _normalized(context.name) == _normalized(found.name):
                    yield found


def _normalized(distribution: str) -> str:
    return re.sub(r"[-_.]+", "-", distribution).lower()


_FINDER = _Finder()


def install() -> list[str]:
    """Provide `sageattention`, `flash_attn`, `flash_attn_interface` and `sgl_kernel.flash_attn` in this process.

    A library that is installed, or imported already, is left alone with all its submodules. Call this before importing
    code that looks for them; calling it again changes nothing.

    Returns:
        The top-level names that torch_attn_ops provides.
    """
    for library, modules in _LIBRARIES.items():
        if library not in sys.modules and util.find_spec(library) is None:
            for name, sources in modules.items():
                _publish(name, sources, is_package=any(other.startswith(f"{name}.") for other in modules))
            _FINDER.provided[library] = _StandIn(library)
    if _FINDER not in sys.meta_path:
        sys.meta_path.append(_FINDER)
    return list(_FINDER.provided)


def _publish(name: str, sources: list[ModuleType], is_package: bool) -> None:
    module = util.module_from_spec(ModuleSpec(name, None, origin=__package__, is_package=is_package))
    public = {key: getattr(source, key) for source in sources for key in source.__all__}
    vars(module).update(public, __all__=list(public))
    sys.modules[name] = module
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], child, module)
