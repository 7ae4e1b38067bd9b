"""The interfaces behind `private/diffusers.py`."""

import pytest
import torch
import torch.distributed as dist

from torch_attn_ops.private import diffusers, python

from .helpers import covers


@covers("diffusers.register_backend", on="diffusers' _AttentionBackendRegistry, and its _supported_arg_names")
def test_a_back_end_of_diffusers_gets_keywords_that_it_does_not_list():
    dispatch = pytest.importorskip("diffusers.models.attention_dispatch")
    python.add_member(dispatch.AttentionBackendName, "KEYWORDS", "keywords")
    name, x = dispatch.AttentionBackendName("keywords"), torch.ones(1, 2, 1, 4)
    diffusers.register_backend(dispatch, name, lambda **given: given, ["query"])
    given = dispatch.dispatch_attention_fn(x, x, x, attention_kwargs={"novel": 1}, backend=name, parallel_config="ours")
    assert (given["novel"], given["_parallel_config"]) == (1, "ours")


@covers("diffusers.ranks_of", on="diffusers' ContextParallelConfig._flattened_mesh")
def test_diffusers_names_the_ranks_that_share_a_sequence(two_ranks):
    config = pytest.importorskip("diffusers").ContextParallelConfig(ulysses_degree=2)
    mesh = dist.device_mesh.init_device_mesh("cpu", config.mesh_shape, mesh_dim_names=config.mesh_dim_names)
    config.setup(0, 2, torch.device("cpu"), mesh)
    assert dist.get_process_group_ranks(diffusers.ranks_of(config)) == [0, 1]
