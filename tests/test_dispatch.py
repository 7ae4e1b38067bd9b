"""The choice of back end and precision, for cards that the machine need not have."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from torch_attn_ops import explain, flash, probe, sage
from torch_attn_ops.cli.shapes import SHAPES, parse
from torch_attn_ops.dispatch import choice
from torch_attn_ops.dispatch.probe import NOT_PROBED, _properties
from torch_attn_ops.meta.device import Capabilities
from torch_attn_ops.meta.staging import Staging

from .cases import dense_call, random_qkv

GPU = torch.device("cuda", 0)
H100 = Capabilities(GPU, "H100", 90, 132, 227 * 1024, 50 << 20, nvrtc_fault=None, capture_fault=None)
UNLISTED = "not one of sm80, sm86, sm87, sm89, sm90, sm100, sm120"


@pytest.fixture
def choose(monkeypatch):
    """What a call of some shape would get on an H100 that differs in the given ways."""

    def choose(shape="1,2,64,64", capturing=False, card=None, job=None, saves=False, **changes):
        monkeypatch.setattr(choice, "probe", lambda device: dataclasses.replace(H100, **(card or {})))
        monkeypatch.setattr(choice, "is_capturing", lambda device: capturing)
        s = parse(shape)
        q = torch.empty(s.batch, s.heads, s.q_len, s.head_dim, dtype=torch.bfloat16, device="meta")
        call = dense_call(q, q.new_empty(s.batch, s.kv_heads, s.k_len, s.head_dim), "auto")
        return choice.choose(job or dataclasses.replace(call, device=GPU, is_causal=s.is_causal, **changes), saves)

    pytest.importorskip("triton")
    return choose


def test_hopper_gets_the_cuda_kernels(choose):
    chosen = choose()
    assert (chosen.backend, chosen.refusals, chosen.warning) == ("cuda", {}, None)
    assert choose(capturing=True).backend == "cuda"


@pytest.mark.parametrize("arch", [80, 86, 87, 89, 100, 120])
def test_other_cards_get_them_but_for_gradients(choose, arch):
    card, why = {"arch": arch}, f"the backward has kernels only for sm90, and the GPU is sm{arch}"
    assert (choose(card=card).backend, choose(card=card).refusals) == ("cuda", {})
    training = choose(card=card, saves=True)
    assert (training.backend, training.precision, training.warning) == ("triton", "exact", None)
    assert training.refusals == {"cuda": [f"the call needs gradients, so it runs where its backward does, and {why}"]}
    assert choose("wan480", card=card, saves=True).backend == "cuda"  # quantized, so the backward runs its own
    assert choose(card=card, saves=True, backend="cuda").backend == "cuda"


def test_gradients_move_no_forward_on_hopper_nor_to_the_torch_back_end(choose, monkeypatch):
    assert choose(saves=True).backend == "cuda"
    assert choose(card={"arch": 89}, saves=True, precision="fp8").backend == "triton"
    assert choose(card={"arch": 89}, saves=True, precision="fp8", dtype=torch.float8_e4m3fn).backend == "cuda"
    monkeypatch.setattr("torch_attn_ops.backends.triton.device_fault", lambda device: "Triton is not installed")
    assert choose(card={"arch": 89}, saves=True).backend == "cuda"


@pytest.mark.parametrize(
    ("card", "reason"),
    [({"arch": 110}, f"the GPU is sm110, {UNLISTED}"), ({"nvrtc_fault": "NVRTC is gone"}, "NVRTC is gone")],
)
def test_triton_is_next(choose, card, reason):
    chosen = choose(card=card)
    assert (chosen.backend, chosen.refusals, chosen.warning) == ("triton", {"cuda": [reason]}, None)


@pytest.mark.parametrize(
    "change", [{"dtype": torch.float32}, {"head_dim": 20}, {"value_dim": 512}, {"scale": 3e38}], ids=str
)
def test_triton_serves_what_cuda_does_not(choose, change):
    chosen = choose(**change)
    assert (chosen.backend, list(chosen.refusals), chosen.warning) == ("triton", ["cuda"], None)


def test_staging_is_dispatched_as_attention_is(choose):
    def chosen(role="k", capturing=False, card=None, **changes):
        staging = Staging(role, GPU, torch.bfloat16, 1, 2, 300, 128, None, 0, False, "auto")
        return choose(capturing=capturing, card=card, job=dataclasses.replace(staging, **changes))

    assert (chosen().backend, chosen().precision, chosen("v").precision) == ("cuda", "int8", "int8_fp8")
    assert (chosen(rotary_dim=24).backend, chosen(rotary_dim=24).warning) == ("triton", None)
    cold = chosen(capturing=True, card={"capture_fault": NOT_PROBED})
    assert (cold.backend, NOT_PROBED in cold.warning) == ("triton", True)
    assert "slow" in chosen(dtype=torch.float64).warning
    with pytest.raises(ValueError, match="backend='cuda' cannot serve this call"):
        chosen(dtype=torch.float32, backend="cuda")
    with pytest.raises(ValueError, match="sm89 or newer, and the GPU is sm86"):
        chosen("v", card={"arch": 86})


def test_reaching_torch_on_a_gpu_warns_unless_it_was_named(choose):
    chosen = choose(dtype=torch.float64)
    (cuda,), (triton,) = chosen.refusals.values()
    assert str(chosen).splitlines() == [
        "torch back end, exact precision, on cuda:0",
        f"  cuda refused: {cuda}",
        f"  triton refused: {triton}",
    ]
    assert "float64" in cuda
    assert "float64" in triton
    assert "slow" in chosen.warning
    assert triton in chosen.warning
    assert choose(backend="torch").warning is None


@pytest.mark.parametrize(
    ("device", "hip", "cuda", "triton"),
    [
        (GPU, None, f"the GPU is sm75, {UNLISTED}", "the GPU is sm75, older than sm80"),
        (GPU, "7.0", "the device is not an NVIDIA GPU", "the device, a card, is not an NVIDIA GPU"),
        (torch.device("mps", 0), None, "the device is not an NVIDIA GPU", "the device, mps, is not an NVIDIA GPU"),
    ],
    ids=["Turing", "ROCm", "MPS"],
)
def test_other_gpus_reach_torch_and_are_told_why(choose, monkeypatch, device, hip, cuda, triton):
    sizes = {"multi_processor_count": 40, "shared_memory_per_block_optin": 64 << 10, "L2_cache_size": 4 << 20}
    major, minor = (9, 0) if hip else (7, 5)  # ROCm reports an MI200 with Hopper's numbers
    card = SimpleNamespace(name="a card", major=major, minor=minor, **sizes)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.delenv("TORCH_ATTN_OPS_ARCH", raising=False)
    chosen = choose("wan480", card=vars(_properties.__wrapped__(device)))
    assert (chosen.backend, chosen.precision) == ("torch", "exact")
    assert chosen.refusals == {"cuda": [cuda], "triton": [triton]}
    assert triton in chosen.warning


@pytest.mark.parametrize("fault", [NOT_PROBED, "the probe's capture experiment failed: it ran"], ids=["cold", "failed"])
def test_a_capture_that_is_not_known_to_be_safe_goes_to_triton(choose, fault):
    card = {"capture_fault": fault}
    assert choose(card=card).backend == "cuda"
    chosen = choose(card=card, capturing=True)
    assert chosen.backend == "triton"
    assert fault in chosen.warning
    with pytest.raises(ValueError, match="cuda refused: the stream is capturing"):
        choose(card=card, capturing=True, backend="cuda")


@pytest.mark.parametrize("name", ["cuda", "triton", "torch"])
@pytest.mark.parametrize("precision", ["int8_fp8", "fp8"])
def test_fp8_is_refused_below_sm89(choose, name, precision):
    with pytest.raises(ValueError, match=f"{name} refused: {precision} needs sm89 or newer, and the GPU is sm86"):
        choose(card={"arch": 86}, precision=precision, backend=name)


def test_the_variable_replaces_auto_only(choose, monkeypatch):
    monkeypatch.setenv("TORCH_ATTN_OPS_BACKEND", "triton")
    assert (choose().backend, choose(backend="cuda").backend) == ("triton", "cuda")
    with pytest.raises(ValueError, match="TORCH_ATTN_OPS_BACKEND='triton' cannot serve this call"):
        choose(dtype=torch.float64)
    monkeypatch.setenv("TORCH_ATTN_OPS_BACKEND", "cudnn")
    with pytest.raises(ValueError, match="TORCH_ATTN_OPS_BACKEND is 'cudnn'; it must be one of"):
        choose()


def test_auto_precision_on_the_benchmark_shapes(choose):
    assert {name: choose(name).precision for name in SHAPES} == {
        **dict.fromkeys(["wan480", "wan720", "llama32k"], "int8_fp8"),
        **dict.fromkeys(["flux", "cogvideo", "llama8k"], "int8"),
        **dict.fromkeys(["sdxl", "cross", "short"], "exact"),
    }


def test_auto_precision_counts_the_work_that_pays_for_quantizing(choose):
    assert choose("64,32,16x131072,128").precision == "exact"  # few queries for each key
    assert choose("1,1,4608,128").precision == "exact"  # too little in all
    assert choose("1,32,4096x131072,128,causal").precision == "int8"
    assert choose("1,32,4096x131072,128,causal", align="top_left").precision == "exact"  # most keys are hidden
    assert choose("wan480", card={"arch": 86}).precision == "int8"  # no FP8
    assert choose("wan480", backend="torch").precision == "exact"
    assert choose("short", precision="int8_fp8").precision == "int8_fp8"


@pytest.mark.parametrize(
    ("arch", "longest"), [(80, "int8"), (86, "int8"), (89, "int8_fp8"), (100, "int8"), (120, "int8_fp8")]
)
def test_the_mma_kernels_have_an_auto_precision_of_their_own(choose, arch, longest):
    def precision(shape, **changes):
        chosen = choose(shape, card={"arch": arch}, **changes)
        assert chosen.backend == "cuda"
        return chosen.precision

    assert [precision(name) for name in ("wan480", "flux", "cross", "short")] == [longest, "int8", "exact", "exact"]
    assert precision("wan480", head_dim=192, value_dim=64) == longest  # which stays exact on Hopper
    assert precision("wan480", options=frozenset({"softcap"})) == "exact"


def test_auto_precision_follows_head_sizes_and_options(choose):
    def precision(*options, **changes):
        return choose("wan480", options=frozenset(options), **changes).precision

    assert [precision(head_dim=d, value_dim=d) for d in (40, 96, 112, 192, 256)] == [
        *("int8_fp8", "int8", "int8_fp8", "exact", "int8")
    ]
    assert precision("attn_mask") == precision("sinks") == "int8_fp8"
    assert precision("attn_mask", dense_bias=True) == precision("softcap") == precision("dropout_p") == "exact"
    assert [precision(window=(side, side)) for side in (500, 3000, 13000)] == ["exact", "int8", "int8_fp8"]
    assert [precision(layout="packed", batch=count) for count in (1, 5, 50)] == ["int8_fp8", "int8", "exact"]


@pytest.mark.parametrize(
    ("rows", "dtype", "is_dense"), [(5, torch.half, True), (1, torch.half, False), (5, bool, False)]
)
def test_only_an_additive_mask_with_rows_is_a_dense_bias(rows, dtype, is_dense):
    q = torch.zeros(1, 1, 5, 8)
    assert explain(sage, q, q, q, attn_mask=torch.ones(rows, 5, dtype=dtype)).call.dense_bias == is_dense


@pytest.mark.parametrize("sizes", [["batch"], ["heads"], ["heads", "kv_heads"], ["q_len"], ["k_len"]], ids=" ".join)
def test_auto_precision_is_exact_for_an_empty_call(choose, sizes):
    assert choose("wan480", **dict.fromkeys(sizes, 0)).precision == "exact"


def test_the_cpu_is_exact_and_plain():
    q = torch.empty(1, 1, 1, 128, dtype=torch.bfloat16).expand(1, 40, 32760, 128)
    chosen = explain(sage, q, q, q)
    assert (chosen.backend, chosen.precision, list(chosen.refusals)) == ("torch", "exact", ["cuda", "triton"])


def test_probe_answers_once_a_device(device):
    assert probe() is probe(device) is probe(device.type)
    assert str(probe("cpu")).startswith("cpu: ")
    with pytest.raises(ValueError, match="device is cuda:99, but torch sees"):
        probe("cuda:99")


@pytest.mark.gpu
def test_a_call_does_not_wait_for_the_gpu(backend, precision, device):
    q, k, v = random_qkv(device, 300, 300)
    sage(q, k, v, backend=backend, precision=precision)
    torch.cuda._sleep(2**31)
    sage(q, k, v, backend=backend, precision=precision)
    assert not torch.cuda.current_stream().query()


@pytest.mark.gpu
def test_a_thread_with_no_context_can_launch(backend, device):
    q, k, v = random_qkv(device, 300, 300)
    want = flash(q, k, v, backend=backend)
    flash(q, k, v, backend=backend)  # leaves an output's memory cached, so that torch has no reason to set a context
    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(flash, q, k, v, backend=backend).result(), want)


def test_too_many_tiles_are_refused(choose):
    with pytest.raises(ValueError, match="tiles of queries, over the limit"):
        choose("1,32,64,64", layout="packed", batch=2**26, backend="cuda")
