"""Fixtures that the tests of several subjects take."""

import sys

import pytest
import torch
import torch.distributed as dist


@pytest.fixture
def define(request):
    """Makes an op from one tensor to another, with a kernel for each of the keys that are given."""
    library = torch.library.Library("private_tests", "FRAGMENT")

    def op_with(with_keyset=False, **kernels):
        name = request.node.name
        library.define(f"{name}(Tensor x) -> Tensor")
        for key, kernel in kernels.items():
            library.impl(name, kernel, key, with_keyset=with_keyset)
        return getattr(torch.ops.private_tests, name).default

    yield op_with
    library._destroy()


@pytest.fixture
def two_ranks(monkeypatch):
    """This process as the first of two, with a back end that sends nothing."""
    if not dist.is_available():
        pytest.skip("needs torch.distributed")
    from torch.testing._internal.distributed.fake_pg import FakeStore

    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # which a new group replaces
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    yield
    dist.destroy_process_group()
