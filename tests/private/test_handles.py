"""The interfaces behind `private/handles.py`."""

import pytest
import torch
import torch.distributed as dist

from torch_attn_ops.private import handles

from .helpers import covers


@covers("handles.current_stream", on="torch._C._cuda_getCurrentRawStream")
def test_the_raw_stream_is_the_current_one(device):
    if not torch.backends.cuda.is_built():
        pytest.skip("needs a CUDA build of torch")
    assert callable(torch._C._cuda_getCurrentRawStream)
    if device.type == "cuda":
        with torch.cuda.stream(side := torch.cuda.Stream(device)):
            assert handles.current_stream(device) == side.cuda_stream
        assert handles.current_stream(device) == torch.cuda.current_stream(device).cuda_stream


@covers("handles.group_named", on="torch.distributed.distributed_c10d._resolve_process_group")
def test_a_group_is_found_by_its_name(two_ranks):
    for group in dist.group.WORLD, dist.new_group([0]):
        assert handles.group_named(group.group_name) is group
