"""Runs tiny models under diffusers' context parallelism, on gloo ranks. Each writes its errors in a folder."""

import json
import sys
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from diffusers.models.attention_dispatch import dispatch_attention_fn
from torch.distributed.device_mesh import init_device_mesh

from torch_attn_ops.integrations.diffusers import register

from .cases import relative_l1
from .diffusers_models import Tiny, diffusers, ltx, qwen_image, route, wan, watch_precisions


def uneven():
    """Its 11 tokens of text do not divide. The image's must, for diffusers to gather the output on gloo."""
    model, inputs = qwen_image()
    return model, inputs | {name: inputs[name][:, :11] for name in inputs if name.startswith("encoder")}


RING, ULYSSES = {"ring_degree": 2}, {"ulysses_degree": 2}
CASES = {  # the model, the precision and the configuration
    "wan ring": (wan, "exact", RING),
    "wan ulysses int8": (wan, "int8", ULYSSES),
    "qwen ring": (qwen_image, "exact", RING),
    "qwen ulysses": (qwen_image, "exact", ULYSSES),
    "ltx ring": (ltx, "exact", RING),
    "uneven ring": (uneven, "exact", RING | {"ring_anything": True}),
    "uneven ulysses": (uneven, "exact", ULYSSES | {"ulysses_anything": True}),
    "qwen both": (qwen_image, "exact", RING | ULYSSES),
}


def divide(model, settings):
    config = diffusers.ContextParallelConfig(**settings)
    config.mesh = init_device_mesh("cpu", config.mesh_shape, mesh_dim_names=config.mesh_dim_names)
    with mock.patch.object(torch.accelerator, "device_count", return_value=1):  # diffusers divides by it
        model.enable_parallelism(config=config)


def measure(make, precision, settings):
    tiny = Tiny.build(make, "cpu", torch.float32)
    want = tiny.results()
    register(**route(precision))
    tiny.model.set_attention_backend("attn_ops")
    divide(tiny.model, settings)
    with pytest.MonkeyPatch.context() as monkeypatch:
        served = watch_precisions(monkeypatch)
        got = tiny.results()
    for gradient in got[1:]:
        dist.all_reduce(gradient)
    return {"errors": [relative_l1(*pair) for pair in zip(got, want, strict=True)], "served": sorted(set(served))}


def check_calls():
    """What no model here sends: a compiled causal call, and arguments that are refused."""
    model, _ = wan()
    divide(model, RING)
    register(op="flash")
    route = {"backend": diffusers.AttentionBackendName("attn_ops"), "parallel_config": model._parallel_config}
    torch.manual_seed(0)
    whole, keep = torch.randn(3, 2, 12, 2, 8), torch.arange(12) % torch.tensor([[3], [4]]) != 1
    visible = keep[:, None, None] & torch.ones(12, 12, dtype=torch.bool).tril()
    want = dispatch_attention_fn(*whole, visible).chunk(2, 1)[dist.get_rank()]
    own, keep = whole.chunk(2, 2)[dist.get_rank()], keep.chunk(2, 1)[dist.get_rank()]
    compiled = torch.compile(dispatch_attention_fn, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*own, keep, is_causal=True, **route), want)
    for message, arguments in (
        ("this rank's keys alone", {"attn_mask": torch.zeros(2, 1, 6, 6)}),
        ("this rank's keys alone", {"attn_mask": torch.zeros(2, 6, requires_grad=True)}),
        ("gives no lse", {"attention_kwargs": {"return_lse": True}}),
    ):
        with pytest.raises(ValueError, match=message):
            dispatch_attention_fn(*own, **arguments, **route)


def run_rank(rank, size, folder):
    store = dist.FileStore(str(folder / f"store{size}"), size)
    dist.init_process_group("cpu:gloo", store=store, rank=rank, world_size=size, timeout=timedelta(seconds=120))
    found = {name: measure(*case) for name, case in CASES.items() if name.endswith("both") == (size == 4)}
    if size == 2:
        check_calls()
    (folder / f"{size}-{rank}.json").write_text(json.dumps(found))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    for make in wan, qwen_image, ltx:  # the forks then share what these import
        make()
    for size in 2, 4:
        torch.multiprocessing.start_processes(run_rank, (size, Path(sys.argv[1])), size, start_method="fork")
