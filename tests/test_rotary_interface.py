"""`rotary`'s schemas, errors, gradient and tracing."""

import pytest
import torch
from expecttest import assert_expected_inline
from torch._subclasses import FakeTensorMode
from torch.export import Dim

from torch_attn_ops import explain, rotary

from .ops_helpers import bounds, randn


def sample(device, packed=False, tokens=5, dtype=torch.bfloat16, dim=64):
    (x,) = randn((2 * tokens, 3, dim) if packed else (2, 3, tokens, dim), device=device, dtype=dtype, grad=True)
    options = {"offsets": torch.tensor([1, 6], device=device)}
    if packed:
        options |= {"cu_seqlens": bounds([3, 5], device), "interleaved": True}
    return (x, *randn(*[(20, dim // 4)] * 2, device=device, seed=1)), options


def test_schemas_are_those_that_stored_programs_hold():
    shared = (
        'Tensor? offsets=None, Tensor? cu_seqlens=None, bool interleaved=False, str tensor_layout="HND", '
        'str backend="auto"'
    )
    assert [str(op.default._schema) for op in (torch.ops.attn.rotary, torch.ops.attn._rotary)] == [
        f"attn::rotary(Tensor x, Tensor cos, Tensor sin, *, {shared}) -> Tensor",
        f"attn::_rotary(Tensor x, Tensor cos, Tensor sin, {shared}, bool inverse=False) -> Tensor",
    ]


def test_errors_name_their_cause():
    lines = []
    for change in [
        {"x": torch.zeros(2, 3, 5, 8, dtype=torch.int32)},
        {"x": torch.zeros(3, 5, 8)},
        {"cos": torch.zeros(9, 4, dtype=torch.int64)},
        {"cos": torch.zeros(9, 5)},
        {"sin": torch.zeros(8, 4)},
        {"sin": torch.zeros(9, 4, device="meta")},
        {"sin": torch.zeros(9, 4, requires_grad=True)},
        {"offsets": torch.zeros(3, dtype=torch.int32)},
        {"offsets": torch.zeros(2)},
        {"cu_seqlens": torch.tensor([0, 2])},
        {"x": torch.zeros(5, 3, 8), "cu_seqlens": torch.tensor([0, 6])},
        {"tensor_layout": "BHSD"},
    ]:
        given = {"x": torch.zeros(2, 3, 5, 8), "cos": torch.zeros(9, 4), "sin": torch.zeros(9, 4)} | change
        with pytest.raises((ValueError, TypeError)) as raised:
            rotary(**given)
        with pytest.raises(raised.type) as explained:
            explain(rotary, **given)
        assert str(explained.value) == str(raised.value)
        lines.append(f"{raised.typename[0]}: {raised.value}".replace("torch.", ""))
    assert_expected_inline(
        "\n".join(lines),
        """\
T: x has dtype int32; it must be one of float16, bfloat16, float32, float64
V: x has shape (3, 5, 8); with tensor_layout='HND' it must be (batch, heads, tokens, dim), unless cu_seqlens is given
T: cos has dtype int64; it must have a float dtype of 8 bits or more
V: cos has shape (9, 5); it must be (positions, pairs), with at most 4 pairs
V: sin has shape (8, 4); it must be that of cos = (9, 4)
V: sin is on meta; it must be on x's device, cpu
V: sin requires grad, but rotary has a gradient for x only; detach it
V: offsets has shape (3,); it must be (batch,) = (2,), or one for all = (1,), or a scalar = ()
T: offsets has dtype float32; it must be one of int32, int64
V: x has shape (2, 3, 5, 8); with cu_seqlens it must be (tokens, heads, dim)
V: cu_seqlens[1] is 6; it must never fall, and stay from 0 to the 5 tokens of x
V: tensor_layout is 'BHSD'; it must be one of 'HND', 'NHD'""",
    )


@pytest.mark.parametrize("packed", [False, True])
def test_first_and_second_gradients(device, packed):
    (x, cos, sin), options = sample(device, packed, dtype=torch.float64, dim=8)
    for check in torch.autograd.gradcheck, torch.autograd.gradgradcheck:
        assert check(lambda x: rotary(x, cos, sin, **options, backend="torch"), x, fast_mode=True)


def test_a_backward_after_its_offsets_changed_raises(device):
    inputs, options = sample(device)
    out = rotary(*inputs, **options)
    options["offsets"].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_forward_mode_raises(device):
    (x, cos, sin), _ = sample(device)
    with pytest.raises(NotImplementedError, match="no forward-mode derivatives"):
        torch.func.jvp(lambda x: rotary(x, cos, sin), (x.detach(),), (x.detach(),))


def test_autocast_changes_nothing(device):
    inputs, options = sample(device)
    with torch.autocast(device.type, torch.float16):
        out = rotary(*inputs, **options)
    torch.testing.assert_close(out, rotary(*inputs, **options), rtol=0, atol=0)


@pytest.mark.parametrize(("name", "packed"), [("rotary", True), ("_rotary", False)])
def test_opcheck(device, name, packed):
    torch.library.opcheck(getattr(torch.ops.attn, name).default, *sample(device, packed))


def test_results_are_contiguous_when_fake_too(device):
    (x, cos, sin), _ = sample(device)
    x = x.detach().transpose(1, 2)
    with FakeTensorMode(allow_non_fake_inputs=True):
        fake = rotary(x, cos, sin, tensor_layout="NHD")
    assert fake.stride() == rotary(x, cos, sin, tensor_layout="NHD").stride() == x.contiguous().stride()


class Turn(torch.nn.Module):
    def forward(self, x, cos, sin, offsets):
        return rotary(x, cos, sin, offsets=offsets)


def test_compiled_and_exported_with_any_length(device):
    def with_gradient(function, tokens):
        inputs, options = sample(device, tokens=tokens)
        out = function(*inputs, options["offsets"])
        return out, *torch.autograd.grad(out, inputs[0], out.detach())

    torch.compiler.reset()
    inputs, options = sample(device)
    sizes = {2: Dim.DYNAMIC}, None, None, None
    exported = torch.export.export(Turn(), (*inputs, options["offsets"]), dynamic_shapes=sizes).run_decompositions()
    for traced in torch.compile(Turn(), fullgraph=True, dynamic=True), exported.module():
        for tokens in 5, 9:
            torch.testing.assert_close(with_gradient(traced, tokens), with_gradient(Turn(), tokens), rtol=0, atol=0)
