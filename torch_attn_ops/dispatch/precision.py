"""What `precision="auto"` means for a call: the fastest precision, where a less accurate one must lead by about 5%."""

import functools
from typing import NamedTuple

from ..meta.call import BACKENDS, Call
from ..meta.device import EMULATING_FP8, Capabilities


class Work(NamedTuple):
    """The three things that pay for quantizing."""

    scores_per_key: float  # for the passes over K and V
    scores_per_query: float  # for rounding Q
    flops: float  # for the host's time in the extra launches


# The least work from which each precision wins, least accurate first, by family of kernels and by the first range that
# both head sizes lie in. The rows for wgmma and Triton were measured on an H100; docs/precision.md says how. Triton's
# serve other cards too.
_WINS_FROM = {
    "wgmma": {
        range(8, 65): {"int8_fp8": Work(32_000, 32_000, 2e11), "int8": Work(12_000, 12_000, 2e11)},
        range(65, 97): {"int8": Work(6_000, 4_000, 2e11)},
        range(97, 129): {"int8_fp8": Work(24_000, 16_000, 2e11), "int8": Work(3_000, 2_000, 6.5e10)},
        range(193, 257): {"int8": Work(3_000, 1_000, 6.5e10)},
    },
    # Estimates, not measured on the cards that they serve.
    "mma.sync": {
        range(8, 65): {"int8_fp8": Work(8_000, 8_000, 2e10), "int8": Work(4_000, 4_000, 2e10)},
        range(8, 257): {"int8_fp8": Work(8_000, 8_000, 2e10), "int8": Work(2_000, 2_000, 2e10)},
    },
    "triton": {
        range(33, 65): {"int8_fp8": Work(16_000, 16_000, 5e11), "int8": Work(16_000, 16_000, 5e11)},
        range(65, 129): {"int8_fp8": Work(8_000, 2_000, 5e11), "int8": Work(8_000, 2_000, 5e11)},
        range(193, 257): {"int8": Work(16_000, 16_000, 5e11)},
    },
}
# With these the work on each score sets the pace, and faster products gain little or nothing.
_SCORE_BOUND = frozenset({"softcap", "alibi_slopes", "dropout_p"})


def fastest_precision(call: Call, backend: str, device: Capabilities) -> str:
    if device.arch is None or 0 in (call.batch, call.kv_heads, call.q_len, call.k_len):
        return "exact"
    if call.dense_bias or call.options & _SCORE_BOUND:
        return "exact"
    family = backend if backend != "cuda" else "wgmma" if device.arch == 90 else "mma.sync"
    has_fp8 = device.fp8 and not (family == "mma.sync" and device.arch in EMULATING_FP8)
    rows = (row for dims, row in _WINS_FROM.get(family, {}).items() if call.head_dim in dims and call.value_dim in dims)
    work = _work(call)
    for precision, least in next(rows, {}).items():
        if (has_fp8 or precision != "int8_fp8") and all(has >= needs for has, needs in zip(work, least, strict=True)):
            return precision
    return "exact"


@functools.lru_cache(maxsize=1024)
def is_surely_exact(call: Call, device: Capabilities) -> bool:
    """Whether "auto" is exact on every back end, and so whichever one served the call."""
    return all(fastest_precision(call, backend, device) == "exact" for backend in BACKENDS)


def _work(call: Call) -> Work:
    """Lengths on the device cannot be read, so packed sequences count as equally long, which is the least work."""
    sequences = call.batch if call.layout == "packed" else 1
    q_len, k_len = call.q_len / sequences, call.k_len / sequences
    scores = q_len * k_len
    if call.is_causal:
        side = min(q_len, k_len)
        scores = side * (k_len if call.align == "bottom_right" else q_len) - side * side / 2
    left, right = call.reach
    if left is not None and right is not None:
        scores = min(scores, q_len * (left + right + 1))
    return Work(
        scores * call.heads / (k_len * call.kv_heads),
        scores / q_len,
        2 * call.batch * call.heads * scores * (call.head_dim + call.value_dim),
    )
