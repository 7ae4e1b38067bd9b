"""Stored forms stay usable. A file in data/ was written by the release that brought its version: never rewrite one."""

from pathlib import Path

import pytest
import torch
from torch.nn.functional import pad

from torch_attn_ops import quantize_k, quantize_q, quantize_v, sage_staged

from .cases import assert_right, relative_l1


@pytest.fixture(params=[0, 1], ids=["fp16", "bf16"])
def stored(request, device):
    """[q, k, v] and their forms of version 1. The stored widths, 128 and 192, have the two sizes of rotation."""
    case = torch.load(Path(__file__).parent / "data" / "forms_v1.pt", device, weights_only=True)[request.param]
    return case["sources"], case["forms"]


@pytest.mark.precisions("int8_fp8")
def test_version_1_is_attended_to_rightly(stored, backend, precision):
    sources, (queries, keys, values) = stored
    assert_right(*sage_staged(queries, keys, values, backend=backend), *sources, precision)


@pytest.mark.precisions("int8_fp8")
def test_version_1_mixes_with_new_forms(stored, precision):
    sources, forms = stored
    for at, quantize in enumerate((quantize_q, quantize_k, quantize_v)):
        mixed = *forms[:at], quantize(sources[at], backend="torch"), *forms[at + 1 :]
        assert_right(*sage_staged(*mixed, backend="torch"), *sources, precision)


def test_version_1_decodes_as_the_manual_says(stored):
    sources, forms = stored
    q, k, v = (x[0, 0].double().cpu() for x in sources)
    (q_data, q_scale), (k_data, k_scale, mean), (v_data, v_scale, center) = (
        [x[0, 0].cpu().double() for x in form[:-1]] for form in forms
    )
    assert [form[-1].shape for form in forms] == [(*x.shape, 1, 0) for x in sources]

    width = q_data.shape[-1]
    n = 64 if width % 128 else 128
    signs = [[(-1) ** ((r & c).bit_count() + (r & r >> 1 & 0b10101).bit_count()) for c in range(n)] for r in range(n)]
    rotation = torch.block_diag(*[torch.tensor(signs).double() / n**0.5] * (width // n))
    j, order = torch.arange(len(k)), torch.tensor([0, 1, 8, 9, 2, 3, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15])
    slot = j % 128 - j % 16 + order.argsort()[j % 16]

    def rotated(x):
        return pad(x, (0, width - x.shape[-1])) @ rotation

    assert (q_data - rotated(q) / q_scale[:, None]).abs().max() < 0.501
    assert (k_data[j] - rotated(k - mean) / k_scale[j // 128, None]).abs().max() < 0.501
    assert relative_l1(v_data[j // 128, : v.shape[-1], slot] * v_scale, v - center) < 0.03
