"""Groups of processes on loopback. Each is started once, and then runs one function after another on all its ranks."""

import datetime
import importlib
import multiprocessing
import os
import socket
import traceback
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist

TIMEOUT = 240  # seconds; a rank may have to wait while another compiles on a busy machine
OURS = "torch_attn_ops.backends.triton", "torch_attn_ops.backends.cuda", f"{__package__}.parallel_cases"

needs_gloo = pytest.mark.skipif(not (dist.is_available() and dist.is_gloo_available()), reason="needs gloo")


def _context():
    """Forked from a server that has imported them, ranks do not each spend seconds on these. CUDA survives no fork."""
    if torch.cuda.is_available() or "forkserver" not in multiprocessing.get_all_start_methods():
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        [f"{__package__}.conftest", "torch.distributed.tensor", "torch._inductor.compile_fx", *OURS]
    )
    return context


def join(rank, size, backend, store):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = loopback
    os.environ["NCCL_IB_DISABLE"] = "1"
    timeout = datetime.timedelta(seconds=TIMEOUT)
    dist.init_process_group(backend, store=dist.FileStore(store, size), rank=rank, world_size=size, timeout=timeout)


def _serve(pipe, *how):
    importlib.import_module(".conftest", __package__)  # repairs Triton's interpreter
    torch.set_num_threads(1)
    join(*how)
    while task := pipe.recv():
        try:
            pipe.send((task[0](*task[1], **task[2]), None))
        except BaseException:  # pytest's own failures are not Exceptions
            pipe.send((None, traceback.format_exc()))
    dist.destroy_process_group()


class Ranks:
    def __init__(self, size, tmp_path_factory, backend="gloo"):
        self.size, self.backend, self.folders, self.pipes, self.processes = size, backend, tmp_path_factory, [], []

    def __call__(self, function, *args, **kwargs):
        """Runs a module's function on every rank, and returns what each gave. The first failure ends them all."""
        if not self.processes:
            self._start()
        for pipe in self.pipes:
            pipe.send((function, args, kwargs))
        results = {}
        try:
            while waiting := [pipe for pipe in self.pipes if pipe not in results]:
                ready = wait(waiting, TIMEOUT)
                assert ready, f"ranks {[self.pipes.index(pipe) for pipe in waiting]} hang"
                results[ready[0]], failure = ready[0].recv()
                if failure:
                    pytest.fail(f"on rank {self.pipes.index(ready[0])}:\n{failure}", pytrace=False)
        except BaseException:
            self._end(patience=0)
            raise
        return [results[pipe] for pipe in self.pipes]

    def _start(self):
        context, store = _context(), str(self.folders.mktemp("ranks") / "store")
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, rank, self.size, self.backend, store))
            process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)

    def _end(self, patience):
        for process in self.processes:
            process.join(patience)
            process.kill()
            process.join()
        self.pipes, self.processes = [], []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for pipe in self.pipes:
            pipe.send(None)
        self._end(patience=10)


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    with Ranks(2, tmp_path_factory) as ranks:
        yield ranks


@pytest.fixture(scope="module")
def four(tmp_path_factory):
    with Ranks(4, tmp_path_factory) as ranks:
        yield ranks


@pytest.fixture(params=["two", "four"])
def ranks(request):
    return request.getfixturevalue(request.param)
