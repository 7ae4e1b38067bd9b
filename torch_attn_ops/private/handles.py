"""Streams and process groups, as a launch or an op's schema holds them."""

from typing import Any

import torch


def current_stream(device: torch.device) -> int:
    """`torch.cuda.current_stream(device).cuda_stream`, without making a Stream for every launch."""
    return torch._C._cuda_getCurrentRawStream(device.index)


def group_named(name: Any) -> Any:
    """The process group that has this `group_name`, which is how an op's schema holds one."""
    return torch.distributed.distributed_c10d._resolve_process_group(name)
