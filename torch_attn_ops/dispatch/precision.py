"""What `precision="auto"` means for a call: the fastest precision, where a less accurate one has to win by 5%."""

from typing import NamedTuple

from ..meta.call import Call
from ..meta.device import Capabilities


class Work(NamedTuple):
    """The three things that pay for quantizing."""

    scores_per_key: float  # for the passes over K and V
    scores_per_query: float  # for rounding Q
    flops: float  # for the host's time in the extra launches


# The least work from which each precision wins, by (back end, head size), least accurate first. Measured on an H100;
# docs/precision.md says how. Triton's rows serve other cards too.
_WINS_FROM = {
    ("cuda", 64): {"int8_fp8": Work(16_000, 16_000, 2e11), "int8": Work(8_000, 8_000, 2e11)},
    ("cuda", 128): {"int8_fp8": Work(12_000, 8_000, 2e11), "int8": Work(4_000, 2_000, 1.3e11)},
    ("triton", 64): {"int8_fp8": Work(16_000, 16_000, 5e11), "int8": Work(16_000, 16_000, 5e11)},
    ("triton", 128): {"int8_fp8": Work(8_000, 2_000, 5e11), "int8": Work(8_000, 2_000, 2.5e11)},
}


def fastest_precision(call: Call, backend: str, device: Capabilities) -> str:
    if device.arch is None or 0 in (call.kv_heads, call.q_len, call.k_len):
        return "exact"
    work = _work(call)
    for precision, least in _WINS_FROM.get((backend, call.head_dim), {}).items():
        if (device.fp8 or precision != "int8_fp8") and all(
            has >= needs for has, needs in zip(work, least, strict=True)
        ):
            return precision
    return "exact"


def _work(call: Call) -> Work:
    scores = call.q_len * call.k_len
    if call.is_causal:
        side = min(call.q_len, call.k_len)
        scores = side * (call.k_len if call.align == "bottom_right" else call.q_len) - side * side // 2
    return Work(
        scores * call.heads / (call.k_len * call.kv_heads),
        scores / call.q_len,
        4 * call.batch * call.heads * scores * call.head_dim,
    )
