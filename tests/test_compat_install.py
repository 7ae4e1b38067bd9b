"""`install()`, and the manual's page on moving from other libraries."""

import importlib
import importlib.util
import re
import sys
from importlib import metadata
from pathlib import Path
from types import ModuleType

import pytest
import torch

from torch_attn_ops import compat
from torch_attn_ops.compat import _install, _passes

from .cases import assert_same_bits
from .test_compat_flash import dense

LIBRARIES = ["sageattention", "flash_attn", "flash_attn_interface", "sgl_kernel"]
PAGE = Path(__file__).parent.parent / "docs" / "migration.md"


@pytest.fixture(autouse=True)
def _undone(monkeypatch):
    """install() lasts for the process, and other tests must not see it."""
    if any(importlib.util.find_spec(name) for name in LIBRARIES):
        pytest.skip("one of the libraries is really installed")
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setattr(_install._FINDER, "provided", {})
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] in LIBRARIES]:
        del sys.modules[name]


@pytest.mark.parametrize(
    ("name", "source", "function"),
    [
        ("sageattention", compat.sageattention, "sageattn"),
        ("sageattention.core", compat.sageattention, "sageattn_qk_int8_pv_fp8_cuda"),
        ("flash_attn", compat.flash_attn, "flash_attn_func"),
        ("flash_attn", compat.flash_attn_fp8, "flash_attn_fp8_func"),
        ("flash_attn.flash_attn_interface", compat.flash_attn, "flash_attn_varlen_func"),
        ("flash_attn.flash_attn_interface", _passes, "_wrapped_flash_attn_forward"),
        ("flash_attn.flash_attn_interface", _passes, "_wrapped_flash_attn_backward"),
        ("flash_attn", compat.flash_attn, "flash_attn_with_kvcache"),
        ("flash_attn.layers.rotary", compat.flash_attn, "apply_rotary_emb"),
        ("flash_attn.bert_padding", compat.flash_attn, "unpad_input"),
        ("flash_attn.flash_attn_triton", compat.flash_attn_triton, "flash_attn_func"),
        ("flash_attn_interface", compat.flash_attn_3, "flash_attn_func"),
        ("sgl_kernel.flash_attn", compat.sgl_kernel, "flash_attn_varlen_func"),
    ],
)
def test_each_module_can_be_found_and_imported(name, source, function):
    assert compat.install() == LIBRARIES
    scope = {}
    exec(f"import {name}\nfrom {name} import {function} as taken\nreached = {name}.{function}", scope)
    assert scope["taken"] is scope["reached"] is getattr(source, function)
    assert importlib.util.find_spec(name).name == name


def test_what_is_not_provided_is_missing_in_the_usual_way():
    compat.install()
    assert importlib.util.find_spec("flash_attn.cute") is None
    for statement in (
        "import flash_attn.ops.triton",
        "from sageattention import _fused",
        "from sgl_kernel import rmsnorm",
    ):
        with pytest.raises(ImportError):
            exec(statement)


def test_a_second_call_changes_nothing():
    first, modules, finders = compat.install(), dict(sys.modules), list(sys.meta_path)
    assert (compat.install(), sys.meta_path) == (first, finders)
    assert all(sys.modules[name] is module for name, module in modules.items())


def test_an_installed_or_imported_library_is_left_alone(tmp_path, monkeypatch):
    (tmp_path / "flash_attn").mkdir()
    (tmp_path / "flash_attn" / "__init__.py").write_text("origin = 'installed'")
    monkeypatch.syspath_prepend(tmp_path)
    sys.modules["sageattention"] = stub = ModuleType("sageattention")

    assert compat.install() == ["flash_attn_interface", "sgl_kernel"]

    assert "flash_attn" not in sys.modules
    assert importlib.import_module("flash_attn").origin == "installed"
    assert importlib.util.find_spec("flash_attn.bert_padding") is None
    assert sys.modules["sageattention"] is stub
    assert not list(metadata.distributions(name="sageattention"))


def test_hosts_get_an_answer_to_each_of_their_questions(tmp_path):
    """diffusers 0.43 and WanGP ask for versions. transformers 5.5 looks up the owner of any module that it finds."""
    compat.install()
    assert metadata.version("sageattention").startswith("2.2.0")
    assert importlib.import_module("flash_attn").__version__ == "2.8.3"
    assert metadata.version("flash_attn") == metadata.version("Flash-Attn") == "2.8.3+torch.attn.ops"
    with pytest.raises(metadata.PackageNotFoundError):
        metadata.version("sgl_kernel")
    owners = metadata.packages_distributions()
    assert (owners["flash_attn"], owners["flash_attn_interface"]) == (["flash_attn"], ["flash_attn_3"])
    assert all(metadata.version(*owners[name]) for name in LIBRARIES)
    assert not list(metadata.distributions(path=[str(tmp_path)]))


def test_code_that_imports_a_library_by_name_compiles(device):
    compat.install()

    def layer(q, k, v):
        import flash_attn
        from sageattention import sageattn

        return flash_attn.flash_attn_func(q, k, v), sageattn(q, k, v, "NHD")

    inputs = dense(device)
    assert_same_bits(torch.compile(layer, fullgraph=True, backend="aot_eager")(*inputs), layer(*inputs))


def test_the_manuals_examples_run():
    examples = re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)
    scope = {}
    for example in examples:
        scope.pop("out", None)
        exec(example, scope)
        assert scope["out"].isfinite().all()
    assert len(examples) >= 5
