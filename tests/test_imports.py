"""Imports go one way, as docs/architecture.md has it."""

import ast
import importlib.util
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGE = "torch_attn_ops"
# A part may import only those of later layers. `backends` is what the back ends share.
LAYERS = [
    ["__main__"],
    ["cli"],
    ["__init__"],
    ["integrations", "compat", "lowering"],
    ["ops"],
    ["dispatch"],
    ["backends.cuda", "backends.triton", "backends.torch"],
    ["backends"],
    ["jit"],
    ["meta"],
    ["private", "__version__"],
]
DEPTH = {part: depth for depth, layer in enumerate(LAYERS) for part in layer}


def part_of(names):
    """Of a dotted name below the package. Any other name there is one that the package itself exports."""
    return next((part for part in (".".join(names[:2]), *names[:1]) if part in DEPTH), "__init__")


def imported_by(source, package):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        if isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def wrong_imports(path, source):
    """`path` is relative to the package."""
    own = part_of(path.with_suffix("").parts)
    names = (name.split(".") for name in imported_by(source, ".".join((PACKAGE, *path.parent.parts))))
    parts = {part_of(name[1:]) for name in names if name[0] == PACKAGE}
    return sorted(part for part in parts - {own} if DEPTH[part] <= DEPTH[own])


def test_every_import_goes_down():
    files = {file.relative_to(ROOT / PACKAGE): file for file in (ROOT / PACKAGE).rglob("*.py")}
    files |= {file.relative_to(ROOT): file for file in (ROOT / "meta").glob("*.py")}
    assert {path.with_suffix("").parts[0] for path in files} == {part.split(".")[0] for part in DEPTH} - {"__version__"}
    found = {str(path): wrong_imports(path, file.read_text(encoding="utf-8")) for path, file in files.items()}
    assert {path: parts for path, parts in found.items() if parts} == {}


def test_imports_that_go_up_or_sideways_are_found():
    source = "import torch_attn_ops.ops\nfrom ...jit import cache\nfrom ... import sage\ndef f(): from .. import triton"
    assert wrong_imports(Path("backends/cuda/some.py"), source) == ["__init__", "backends.triton", "ops"]
