"""The other libraries' parameters, in order and with their defaults, as read from their sources."""

import inspect

import pytest

from torch_attn_ops import compat

NEEDED = inspect.Parameter.empty


def needed(names):
    return dict.fromkeys(names.split(), NEEDED)


def none(names):
    return dict.fromkeys(names.split())


QKV = needed("q k v")
PACKING = needed("cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k")
SHARED_PACKING = needed("cu_seqlens max_seqlen")
SOFTMAX = {"softmax_scale": None, "causal": False}
WINDOW, SOFTCAP = {"window_size": (-1, -1)}, {"softcap": 0.0}

# Dao-AILab/flash-attention 2.8.3. The FP8 functions are in its flash_attn_triton_amd/fp8.py.
V2 = {"dropout_p": 0.0} | SOFTMAX | WINDOW | SOFTCAP | none("alibi_slopes")
V2 |= {"deterministic": False, "return_attn_probs": False}
BIAS = {"bias": None, "causal": False, "softmax_scale": None}
# Its hopper/ at commit 0251105, which calls itself 3.0.0.
V3_START = SOFTMAX | none("qv q_descale k_descale v_descale") | WINDOW
V3 = V3_START | {"attention_chunk": 0} | SOFTCAP | {"num_splits": 1, "pack_gqa": None}
V3 |= {"deterministic": False, "sm_margin": 0, "return_attn_probs": False}
V3_VARLEN = QKV | PACKING | none("seqused_q seqused_k")
# sgl-project/sglang at commit 0ac0424, whose last parameter, ver=3, is taken by keyword.
SGL = (
    V3_START | SOFTCAP | {"num_splits": 1, "pack_gqa": None, "sm_margin": 0, "return_softmax_lse": False, "sinks": None}
)
CACHES, ROTARY = needed("q k_cache v_cache") | none("k v"), none("rotary_cos rotary_sin")
PLACES = none("cache_seqlens cache_batch_idx cache_leftpad")
V2_CACHE = CACHES | ROTARY | PLACES | none("block_table") | SOFTMAX | WINDOW | SOFTCAP | {"rotary_interleaved": True}
V2_CACHE |= {"alibi_slopes": None, "num_splits": 0, "return_softmax_lse": False}
V3_CACHE = CACHES | none("qv") | ROTARY | PLACES | none("page_table cu_seqlens_q cu_seqlens_k_new max_seqlen_q")
V3_CACHE |= none("rotary_seqlens q_descale k_descale v_descale") | SOFTMAX | WINDOW
V3_CACHE_END = SOFTCAP | {"rotary_interleaved": True, "scheduler_metadata": None, "num_splits": 0, "pack_gqa": None}
V3_CACHE_END |= {"sm_margin": 0, "return_softmax_lse": False}
APPLY_ROTARY = needed("x cos sin") | {"interleaved": False, "inplace": False, "seqlen_offsets": 0}

# thu-ml/SageAttention 2.2.0. There q, k and v have no defaults, which the list form needs, and the FP8 entries'
# pv_accum_dtype, which does nothing here, is "fp32+fp16" or "fp32+fp32".
SAGE = {"q": NEEDED, "k": None, "v": None, "tensor_layout": "HND"}
CAUSAL, SMOOTH, LSE = {"is_causal": False}, {"smooth_k": True}, {"return_lse": False}
SAGE_CUDA = SAGE | CAUSAL | {"qk_quant_gran": "per_thread", "sm_scale": None, "pv_accum_dtype": "fp32"} | SMOOTH
SAGE_SMOOTH_V = SAGE_CUDA | {"smooth_v": False} | LSE
# deepbeepmeep/Wan2GP at commit 8681e9f has the window, the mask questions and recycle_q; scale_v is from a later copy.
WANGP = {"recycle_q": False, "scale_v": False}
MASKED = none("attn_mask") | WANGP
HINTS = SMOOTH | {"smooth_v": False, "qk_quant_gran": "per_thread", "pv_accum_dtype": "fp32"}
HINTS |= {"quantization_backend": "triton"}  # sageattn swallows these there
SDPA = none("query key value scale") | {"dropout_p": 0.0, "enable_gqa": False}

POSITIONAL = {
    "flash_attn": {
        "flash_attn_func": QKV | V2,
        "flash_attn_kvpacked_func": needed("q kv") | V2,
        "flash_attn_qkvpacked_func": needed("qkv") | V2,
        "flash_attn_varlen_func": QKV | PACKING | V2 | none("block_table"),
        "flash_attn_varlen_kvpacked_func": needed("q kv") | PACKING | V2,
        "flash_attn_varlen_qkvpacked_func": needed("qkv") | SHARED_PACKING | V2,
        "flash_attn_with_kvcache": V2_CACHE,
        "apply_rotary_emb": APPLY_ROTARY | none("cu_seqlens max_seqlen"),
        "index_first_axis": needed("input indices"),
        "pad_input": needed("hidden_states indices batch seqlen"),
        "unpad_input": needed("hidden_states attention_mask") | none("unused_mask"),
    },
    "flash_attn_fp8": {
        "flash_attn_fp8_func": QKV | V2 | none("descale_q descale_k descale_v descale_do"),
        "flash_attn_qkvpacked_fp8_func": needed("qkv") | V2,
        "flash_attn_varlen_fp8_func": QKV | PACKING | V2 | none("block_table"),
        "flash_attn_varlen_qkvpacked_fp8_func": needed("qkv") | SHARED_PACKING | V2,
    },
    "flash_attn_triton": {
        "flash_attn_func": QKV | BIAS,
        "flash_attn_kvpacked_func": needed("q kv") | BIAS,
        "flash_attn_qkvpacked_func": needed("qkv") | BIAS,
    },
    "flash_attn_3": {
        "flash_attn_func": QKV | V3,
        "flash_attn_varlen_func": V3_VARLEN | V3,
        "flash_attn_with_kvcache": V3_CACHE | {"attention_chunk": 0} | V3_CACHE_END,
    },
    "sgl_kernel": {
        "flash_attn_varlen_func": V3_VARLEN | SGL,
        "flash_attn_with_kvcache": V3_CACHE | V3_CACHE_END | none("sinks"),
    },
    "sageattention": {
        "sageattn": SAGE | none("q") | CAUSAL | none("sm_scale") | LSE,
        "sageattn_varlen": QKV | PACKING | CAUSAL | none("sm_scale") | SMOOTH,
        "sageattn_qk_int8_pv_fp16_triton": (
            SAGE | {"quantization_backend": "triton"} | CAUSAL | none("attn_mask sm_scale") | SMOOTH | LSE
        ),
        "sageattn_qk_int8_pv_fp16_cuda": SAGE_SMOOTH_V,
        "sageattn_qk_int8_pv_fp8_cuda": SAGE_SMOOTH_V,
        "sageattn_qk_int8_pv_fp8_cuda_sm90": SAGE_CUDA | LSE,
        "sageattn_qk_int8_pv_fp8_window_cuda": SAGE_SMOOTH_V | {"window": -1},
        "sageattn_supports_attention_mask": none("device qkv_list attn_mask") | {"tensor_layout": "NHD"},
        "sageattn_attention_mask_support_reason": none("qkv_list attn_mask device") | {"tensor_layout": "NHD"},
    },
}
KEYWORD_ONLY = {
    "sageattention.sageattn": MASKED | HINTS | SDPA,
    "sageattention.sageattn_qk_int8_pv_fp16_triton": WANGP,
    "sageattention.sageattn_qk_int8_pv_fp16_cuda": MASKED,
    "sageattention.sageattn_qk_int8_pv_fp8_cuda": MASKED,
    "sageattention.sageattn_qk_int8_pv_fp8_cuda_sm90": MASKED,
    "sageattention.sageattn_qk_int8_pv_fp8_window_cuda": MASKED,
    "sgl_kernel.flash_attn_varlen_func": {"ver": 3},
    "sgl_kernel.flash_attn_with_kvcache": {"ver": 3},
}


@pytest.mark.parametrize("library", POSITIONAL)
def test_functions_take_their_librarys_parameters_and_no_others(library):
    module = getattr(compat, library)
    assert set(module.__all__) - {"__version__"} == set(POSITIONAL[library])
    for name, expected in POSITIONAL[library].items():
        parameters = inspect.signature(getattr(module, name)).parameters.values()
        assert [(p.name, p.default) for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD] == [*expected.items()]
        others = {p.name: p.default for p in parameters if p.kind != p.POSITIONAL_OR_KEYWORD}
        assert others == KEYWORD_ONLY.get(f"{library}.{name}", {}), name
