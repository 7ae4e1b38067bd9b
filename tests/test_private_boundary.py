"""Only `private/` touches a private interface, and `tests/private/` tests all that it offers and touches."""

import ast
import importlib
import re
from pathlib import Path

import pytest

from .private.helpers import RESTS_ON

ROOT = Path(__file__).parents[1]
PRIVATE = ROOT / "torch_attn_ops" / "private"
NAMED_TUPLES = {"_asdict", "_field_defaults", "_fields", "_make", "_replace"}
# These have no underscore, but belong to classes that torch does not document.
UNMARKED = {"fake_mode", "from_functional", "node", "raw_repr", "shape_env"}
DOCUMENTED = {"torch.fx.experimental.symbolic_shapes.statically_known_true"}


for tests in (ROOT / "tests" / "private").glob("test_*.py"):
    importlib.import_module(f".private.{tests.stem}", __package__)  # which adds to RESTS_ON


def is_private(name):
    return re.fullmatch(r"_[^\W_]\w*", name) is not None


def is_private_path(path):
    is_experimental = path.startswith("torch.") and "experimental" in path.split(".")
    return path not in DOCUMENTED and (is_experimental or any(map(is_private, path.split("."))))


def private_uses(source):
    """The private names of other libraries that the source mentions, each with its line."""
    nodes = [node for node in ast.walk(ast.parse(source)) if not isinstance(node, ast.Name | ast.expr_context)]
    relative = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.level]
    ours = {"self", "cls", "torch.ops.attn", *(alias.asname or alias.name for node in relative for alias in node.names)}
    ours |= {node.name for node in nodes if isinstance(node, ast.ClassDef)}
    for node in nodes:
        match node:
            case ast.Import(names=names):
                found = [alias.name for alias in names if is_private_path(alias.name)]
            case ast.ImportFrom(module=module, names=names, level=0):
                found = [path for alias in names if is_private_path(path := f"{module}.{alias.name}")]
            case ast.Attribute(value=owner, attr=name) if name in UNMARKED or is_private(name):
                found = [] if name in NAMED_TUPLES or ast.unparse(owner) in ours else [name]
            case ast.Call(func=ast.Name(id="getattr" | "hasattr" | "setattr"), args=[_, ast.Constant(value=name), *_]):
                found = [name] if is_private(name) and name not in NAMED_TUPLES else []
            case ast.Subscript(value=ast.Call(func=ast.Name(id="vars")), slice=ast.Constant(value=name)):
                found = [name] if is_private(name) else []
            case ast.Constant(value=str(text)) if re.fullmatch(r"torch(\.\w+)+", text):
                found = [text] if is_private_path(text) else []
            case _:
                found = []
        yield from ((name, node.lineno) for name in found)


def offered_by(source):
    for node in ast.parse(source).body:
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.AnnAssign(target=ast.Name(id=name)):
                yield name
            case ast.Assign(targets=[ast.Name(id=name)], value=value) if not ast.unparse(value).startswith("TypeVar"):
                yield name


def test_no_other_module_touches_a_private_interface():
    files = {file.resolve() for folder in ("torch_attn_ops", "meta") for file in (ROOT / folder).rglob("*.py")}
    found = [
        f"{file.relative_to(ROOT.resolve())}:{line}: {name}"
        for file in sorted(files)
        if file.parent != PRIVATE.resolve()
        for name, line in private_uses(file.read_text(encoding="utf-8"))
    ]
    assert not found, "wrap these in torch_attn_ops/private/, and test each in tests/private/:\n" + "\n".join(found)


@pytest.mark.parametrize(
    ("source", "found"),
    [
        ("import torch._dynamo.utils", ["torch._dynamo.utils"]),
        ("def f():\n from torch.utils import _pytree as tree", ["torch.utils._pytree"]),
        ("from torch.fx.experimental import proxy_tensor", ["torch.fx.experimental.proxy_tensor"]),
        ("torch._C.f(x._base, size.node.hint, self.op._schema)", ["_C", "_base", "_schema", "node"]),
        ("getattr(x, '_version', 0); vars(f)['_marked'] = True", ["_marked", "_version"]),
        ("import_module('torch._inductor')", ["torch._inductor"]),
        ("from . import inner\ninner._define(self._own, row._replace(), torch.ops.attn._forward, f.__name__)", []),
    ],
)
def test_each_way_to_touch_one_is_found(source, found):
    assert sorted(name for name, _ in private_uses(source)) == found


def test_each_name_on_offer_has_a_test():
    offered = {
        f"{file.stem}.{name}"
        for file in PRIVATE.glob("*.py")
        for name in offered_by(file.read_text(encoding="utf-8"))
        if not is_private(name)
    }
    assert offered == RESTS_ON.keys()


def test_each_private_interface_is_named_by_a_test_of_its_file():
    for file in PRIVATE.glob("*.py"):
        named = " ".join(text for name, text in RESTS_ON.items() if name.startswith(f"{file.stem}."))
        used = {name.rpartition(".")[2] for name, _ in private_uses(file.read_text(encoding="utf-8"))}
        assert used - set(re.findall(r"\w+", named)) == set(), file.name
