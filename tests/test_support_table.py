import pytest

from torch_attn_ops.backends import cuda

from . import support_table
from .conftest import HAS_TRITON

pytestmark = pytest.mark.skipif(not HAS_TRITON, reason="the page takes Triton to be installed")


def test_the_page_is_up_to_date():
    assert support_table.PAGE.read_text(encoding="utf-8") == support_table.page(), "run: python -m tests.support_table"


def test_the_page_follows_the_refusals(monkeypatch):
    monkeypatch.setattr(cuda, "refusals", lambda call, card: ["no"] if call.softcap or card.arch == 89 else [])
    page = support_table.page()
    assert "| Softcap | none |" in page
    assert "| Sinks | CPU, sm75 to sm87, sm90 to sm120 |" in page


def test_the_backward_has_refusals_of_its_own(monkeypatch):
    monkeypatch.setattr(cuda, "backward_refusals", lambda call, card: ["no"] * call.deterministic)
    page = support_table.page()
    assert "| `deterministic=True` | none |" in page
    assert "| The gradient of an additive mask | sm80 to sm120 |" in page
