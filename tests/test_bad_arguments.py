"""Spoils one argument of a valid call. The error must name it, and no tensor or generator may have changed.

`BAD_ARGUMENT_ROUNDS=50` makes 50 times as many draws.
"""

import contextlib
import functools
import logging
import os
import re

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_leaves, tree_map_only

import torch_attn_ops

from .bad_calls import Draw
from .bad_ways import WAYS, schema
from .conftest import HAS_GPU, is_offered

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested", "ignore:Sparse")

ROUNDS = int(os.environ.get("BAD_ARGUMENT_ROUNDS", "1"))
OPS = [name for name in torch_attn_ops.__all__ if not name.startswith("_") and hasattr(torch.ops.attn, name)]
# With gradients a call goes through the inner ops, as a traced one does.
MODES = "plain", "gradients", "autocast", "inference", "explain", "fake"
FAKED = 0.2  # the share of the cases that run on fake tensors, which are slow
UNSPOILABLE = dict.fromkeys(
    ("is_causal", "deterministic", "interleaved", "rotary_interleaved"), "both values are valid in every call"
)


@pytest.fixture(autouse=True)
def checked(monkeypatch, caplog):
    monkeypatch.setenv("TORCH_ATTN_OPS_CHECK", "1")
    caplog.set_level(logging.CRITICAL, "torch._subclasses.fake_tensor")  # it logs each TypeError's traceback


def draw(op, seed, device, backend, mode):
    with torch.autocast(device.type, enabled=False):  # or forms would not have the dtype that was drawn
        call = Draw(op, seed, device, backend)
    if mode == "gradients" and op != "sage_out":
        tree_leaves(call.arguments[next(iter(schema(op)))])[-1].requires_grad_()
    return call


def spoiled(call):
    """(argument, way, changed arguments) for each way that applies."""
    for name in schema(call.op):
        for way in WAYS:
            if (changes := WAYS[way].spoil(call, name)) is not None:
                yield name, way, changes


@contextlib.contextmanager
def running(op, mode, device):
    """Gives a function that calls the op in this mode."""
    function = getattr(torch.ops.attn, op)

    def faked(fake, /, **arguments):
        arguments = tree_map_only(torch.Tensor, fake.from_tensor, arguments)
        with fake:
            function(**arguments)

    with torch.autocast(device.type, enabled=mode == "autocast"), torch.inference_mode(mode == "inference"):
        if mode == "fake":
            yield functools.partial(faked, FakeTensorMode())
        else:
            yield functools.partial(torch_attn_ops.explain, function) if mode == "explain" else function


class Watch:
    """Over all the memory that the arguments' tensors lie in."""

    def __init__(self, arguments, device):
        tensors = [x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor) and x.device == device]
        storages = [x.untyped_storage() for x in tensors if x.layout == torch.strided and not x.is_nested]
        self.views = [torch.empty(0, dtype=torch.uint8, device=device).set_(x) for x in storages]
        self.last = self.read()

    def read(self):
        return [x.cpu().numpy().tobytes() for x in self.views]

    def saw_change(self):
        before, self.last = self.last, self.read()
        return before != self.last


def complaints(run, call, watch, name, way, changes):
    generator = torch.cuda.default_generators[call.device.index] if HAS_GPU else torch.default_generator
    watches, state = [watch, Watch(changes, call.device)], generator.get_state()
    try:
        run(**call.arguments | changes)
    except Exception as error:
        is_named = re.search(rf"\b{name}\b" if way.relative else rf"^{name}\b", str(error))
        if not (type(error) in (ValueError, TypeError) and is_named and way.says in str(error)):
            yield f"{type(error).__name__}: {str(error)[:200]}"
    else:
        yield "it was accepted"
    yield from ["a tensor changed" for watch in watches if watch.saw_change()]
    if not torch.equal(state, generator.get_state()):
        yield "the generator moved"


def faults(op, seed, device, backend, mode):
    with running(op, mode, device) as run:
        # On a twin, or a bad call that stored the same tokens again would go unseen.
        run(**draw(op, seed, device, backend, mode).arguments)
        call = draw(op, seed, device, backend, mode)
        watch = Watch(call.arguments, device)
        for name, way, changes in spoiled(call):
            if mode == "fake" and (WAYS[way].real or call.rng.random() > FAKED):
                continue
            for complaint in complaints(run, call, watch, name, WAYS[way], changes):
                yield f"{op} seed {seed}, {name}, {way}: {complaint}"


def served(ops):
    return [op for op in ops if is_offered("fp8" if op == "quantize_v" else op)]


@pytest.mark.parametrize("mode", MODES)
def test_every_option_in_every_mode(device, mode):
    """A round gives each op six seeds in a row, one for each mode."""
    found = []
    for at, op in enumerate(served(OPS)):
        if (op, mode) == ("merge", "explain"):
            continue
        for turn in range(ROUNDS):
            seed = turn * len(MODES) + (MODES.index(mode) + turn + at) % len(MODES)
            found += faults(op, seed, device, "torch", mode)
    assert not found, "\n".join(found)


def test_every_backend(device, backend):
    """Seed 0 is dense, with FP8 inputs or a flat FP8 cache. Seed 1 is packed, with a paged cache."""
    found = []
    for op in served(op for op in OPS if not op.endswith("_with_lse") and f"{op}_out" not in OPS):
        for seed in range(2 * ROUNDS if op in ("flash", "kvcache") else ROUNDS):
            found += faults(op, seed, device, backend, "plain")
    assert not found, "\n".join(found)


def test_every_argument_is_spoiled_and_every_way_used(device):
    used = set()
    for op in served(OPS):
        cases = [case[:2] for seed in range(len(MODES)) for case in spoiled(Draw(op, seed, device, "torch"))]
        assert schema(op).keys() - {name for name, _ in cases} == schema(op).keys() & UNSPOILABLE, op
        used |= {way for _, way in cases}
    assert WAYS.keys() - used <= {"opaque", "cannot_serve_the_device" if HAS_GPU else "on_the_host"}


def test_value_of_another_type_gets_the_dispatchers_error(device):
    for op in served(OPS):
        arguments = Draw(op, 1, device, "torch").arguments
        for name, argument in schema(op).items():
            with pytest.raises(RuntimeError, match=f"for argument '{name}'"):
                getattr(torch.ops.attn, op)(**arguments | {name: 1.5 if str(argument.type) == "str" else "no"})
