"""One suite for every machine: with no GPU the Triton kernels run in the interpreter, and `gpu` tests are skipped."""

import importlib
import importlib.util
import os
import warnings
from collections import defaultdict

import pytest
import torch

from torch_attn_ops.backends.cuda import ARCHS
from torch_attn_ops.dispatch.probe import _properties

HAS_GPU = torch.cuda.is_available()
HAS_TRITON = importlib.util.find_spec("triton") is not None
# As the probe will report it, so that TORCH_ATTN_OPS_ARCH counts, but without its experiments. None for no NVIDIA GPU.
ARCH = _properties(torch.device("cuda", torch.cuda.current_device())).arch if HAS_GPU else None
HAS_CUDA = ARCH in ARCHS
HAS_HOPPER = ARCH == 90
HAS_FP8 = ARCH is None or ARCH >= 89
BACKENDS = ["torch"] + ["triton"] * (HAS_TRITON and (not HAS_GPU or (ARCH or 0) >= 80)) + ["cuda"] * HAS_CUDA
TRAINING_BACKEND = [name for name in BACKENDS if name != "cuda" or HAS_HOPPER][-1]  # the best that has a backward

os.environ.pop("TORCH_ATTN_OPS_BACKEND", None)
# For this process and its children. With a thread a core each, pytest-xdist's workers would take twice as long.
torch.set_num_threads(int(os.environ.setdefault("OMP_NUM_THREADS", "1")))
# Inductor's caches would keep serving graphs that were traced from older source.
os.environ["TORCHINDUCTOR_FX_GRAPH_CACHE"] = os.environ["TORCHINDUCTOR_AUTOGRAD_CACHE"] = "0"

if HAS_TRITON and not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it as it is imported
    importlib.import_module(".interpreter", __package__).repair()


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs an NVIDIA GPU")
    config.addinivalue_line("markers", "long: takes minutes, and runs only under `-m long`")
    config.addinivalue_line("markers", "needs_fp8: multiplies in FP8, which a GPU does from sm89 on")
    config.addinivalue_line("markers", "backward: runs its back end's backward, which `cuda` has only on sm90")
    config.addinivalue_line("markers", "precisions(*names): what the `precision` fixture takes, if not sage's three")
    config.addinivalue_line("markers", "thinned: Triton's interpreter runs each case at one precision, in rotation")
    config.addinivalue_line("markers", "uninterpreted: too slow for Triton's interpreter, so on Triton it needs a GPU")


def pytest_generate_tests(metafunc):
    named = [mark.args[0] for mark in metafunc.definition.iter_markers("parametrize")]
    if "precision" in metafunc.fixturenames and not any("precision" in names for names in named):
        marker = metafunc.definition.get_closest_marker("precisions")
        metafunc.parametrize("precision", marker.args if marker else ["exact", "int8", "int8_fp8"], indirect=True)


@pytest.hookimpl(tryfirst=True)  # before -m and -k select
def pytest_collection_modifyitems(items):
    tests = defaultdict(lambda: defaultdict(list))  # by function, then by case: its items, one for each precision
    for item in items:
        params = item.callspec.params if hasattr(item, "callspec") else {}
        if params.get("backend") == "triton" and item.get_closest_marker("uninterpreted"):
            item.add_marker("gpu")
        if (
            params.get("backend") == "triton"
            and item.get_closest_marker("thinned")
            and not item.get_closest_marker("gpu")
        ):
            case = repr({name: value for name, value in params.items() if name != "precision"})
            tests[item.originalname][case].append(item)
    for name, cases in tests.items():
        for turn, case in enumerate(cases.values(), len(name)):  # so that tests of one case do not all pick the first
            del case[turn % len(case)]
            for item in case:
                item.add_marker("gpu")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")
    if item.get_closest_marker("long") and "long" not in item.config.option.markexpr:
        pytest.skip("runs only under `-m long`")
    # Before any fixture is set up, because some fail a test that made no call.
    params = item.callspec.params if hasattr(item, "callspec") else {}
    skip_without_fp8("fp8" if item.get_closest_marker("needs_fp8") else str(params.get("precision")))
    if item.get_closest_marker("backward") and params.get("backend") == "cuda" and not HAS_HOPPER:
        pytest.skip("the cuda back end has a backward only on sm90")


def is_offered(name):
    """Whether the device has what this precision, or the op of this name, multiplies with."""
    return HAS_FP8 or "fp8" not in name


def with_fp8(*values, id=None):
    return pytest.param(*values, marks=pytest.mark.needs_fp8, id=id)


def offered(names):
    """The names of precisions or ops as parameters, with those in FP8 marked."""
    return [with_fp8(name) if "fp8" in name else name for name in names]


def skip_without_fp8(name):
    if not is_offered(name):
        pytest.skip("needs FP8 tensor cores")


@pytest.fixture
def device():
    yield torch.device("cuda", torch.cuda.current_device()) if HAS_GPU else torch.device("cpu")
    if HAS_GPU:
        torch.cuda.empty_cache()  # parallel test processes share the card


@pytest.fixture
def backends_run(monkeypatch):
    """The back end of each pass so far. Calls with no work in them always go to `torch`, and are left out."""
    names = []

    def watch(name, entry, has_work):
        module = importlib.import_module(f"torch_attn_ops.backends.{name}")
        serve = getattr(module, entry)

        def watched(call, device, tensors, out, *rest):
            if has_work(call, tensors, out):
                names.append(name)
            serve(call, device, tensors, out, *rest)

        monkeypatch.setattr(module, entry, watched)

    def attends(call, tensors, out):
        return call.batch and call.k_len and out.numel()

    def uses_cache(call, tensors, out):
        written = [x for x in (out, tensors.k, tensors.v) if x is not None]
        return call.batch and call.k_len and call.pages and any(x.numel() for x in written)

    for name in BACKENDS:
        watch(name, "forward", attends)
        watch(name, "backward", lambda call, tensors, results: attends(call, tensors, results.grad_out))
        watch(name, "use_cache", uses_cache)
        watch(name, "turn", lambda rotary, tensors, out: rotary.batch and out.numel())
    return names


@pytest.fixture(params=BACKENDS)
def backend(request, backends_run):
    """Each back end that this machine runs. Pass it as `backend=`: the test fails if another one serves a call."""
    yield request.param
    assert set(backends_run) <= {request.param}


@pytest.fixture
def precision(request):
    return request.param


@pytest.fixture
def poisoned_allocations():
    """In deterministic mode torch fills new memory with NaN, or with the largest integer."""
    torch.set_deterministic_debug_mode("warn")  # use_deterministic_algorithms would spend seconds importing Inductor
    assert torch.empty(1).isnan().all()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*[Dd]eterministic")
        yield
    torch.set_deterministic_debug_mode("default")


@pytest.fixture
def unchecked(monkeypatch, device):
    """As on a GPU, where nothing reads the lengths before the back end does."""
    monkeypatch.delenv("TORCH_ATTN_OPS_CHECK", raising=False)
    if device.type == "cpu":
        monkeypatch.setattr("torch_attn_ops.meta.lengths._may_read", lambda device: False)


@pytest.fixture
def one_backend(monkeypatch):
    """For a test that compares the bits of calls with and without gradients, which off Hopper have two back ends."""
    if HAS_CUDA and not HAS_HOPPER:
        monkeypatch.setenv("TORCH_ATTN_OPS_BACKEND", TRAINING_BACKEND)
