"""The interfaces behind `private/python.py`."""

import enum
import os

from torch_attn_ops.private import python

from .helpers import covers


@covers("python.variable_reader", on="os.environ's _data and encodekey")
def test_a_reader_follows_its_variable(monkeypatch):
    name = "TORCH_ATTN_OPS_UNUSED"
    assert isinstance(os.environ._data, dict)  # or readers would only be slower, and nothing would fail
    read = python.variable_reader(name)
    assert read() is None
    monkeypatch.setenv(name, "set")
    assert read() == "set"
    monkeypatch.delenv(name)
    assert read() is None


def test_a_reader_can_be_made_after_a_program_has_replaced_the_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())  # a dict
    read = python.variable_reader("TORCH_ATTN_OPS_UNUSED")
    os.environ["TORCH_ATTN_OPS_UNUSED"] = "set"
    assert read() == "set"


@covers("python.add_member", on="Enum's _member_map_, _value2member_map_ and _member_names_; _name_ and _value_")
def test_an_enum_takes_a_new_member():
    names = enum.Enum("Names", {"OLD": "old"}, type=str)
    python.add_member(names, "NEW", "new")
    assert names("new") is names.NEW is names["NEW"] is list(names)[1]
    assert (names.NEW.name, names.NEW.value, names.NEW) == ("NEW", "new", "new")
