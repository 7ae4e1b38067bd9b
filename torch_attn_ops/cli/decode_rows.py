"""The calls on a KV cache that `bench --decode` times, each beside what it should keep up with."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Workload:
    """Several queries are causal. A flat cache has sequences of one length; a paged one has its pages shuffled."""

    sequences: tuple[tuple[int, int], ...]  # so many, of such a length
    queries: int = 1
    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    value_dim: int = 128
    page_size: int | None = None
    fp8: bool = False
    appends: bool = False  # the last token of each sequence, with a rotary
    qv: bool = False

    @property
    def lengths(self) -> list[int]:
        return [length for count, length in self.sequences for _ in range(count)]


@dataclass(frozen=True)
class Row:
    """`kvcache` on the workload, against a baseline."""

    workload: Workload
    baseline: str  # "sdpa_cudnn", "flash", "kvcache", or "copy" for the card's bandwidth
    target: float | None = None  # the speed that it should reach on an H100
    baseline_workload: Workload | None = None  # by default the same
    backend: str | None = None  # by default the one that the command names


def _flat(batch: int, thousands: int) -> Workload:
    return Workload(((batch, thousands * 1024),))


_SHAPES = (1, 2), (1, 32), (1, 128), (16, 4), (64, 8), (256, 1)
_LARGE = _flat(64, 8)
_LATENT = replace(_LARGE, heads=16, kv_heads=1, head_dim=64, value_dim=512, qv=True, page_size=64)
_CHUNK = replace(_flat(1, 32), queries=2048)

ROWS = {f"{batch}x{thousands}k": Row(_flat(batch, thousands), "sdpa_cudnn", 1.0) for batch, thousands in _SHAPES} | {
    "bandwidth": Row(_LARGE, "copy"),
    "pages_16": Row(replace(_LARGE, page_size=16), "kvcache", 0.97, _LARGE),
    "pages_1": Row(replace(_LARGE, page_size=1), "kvcache", 0.9, _LARGE),
    "fp8_cache": Row(replace(_LARGE, fp8=True), "kvcache", 1.7, _LARGE),
    "skewed": Row(Workload(((1, 128 * 1024), (63, 1024)), page_size=16), "copy", 0.75),
    "append": Row(replace(_flat(16, 4), appends=True), "kvcache", 0.93, _flat(16, 4)),
    "qv": Row(_LATENT, "copy", 0.75),
    "triton": Row(_LARGE, "sdpa_cudnn", 0.85, backend="triton"),
    "prefill": Row(replace(_CHUNK, page_size=16), "flash", None, _CHUNK),
    "speculative": Row(replace(_LARGE, queries=4), "kvcache", None, _LARGE),
}
GROUPS = {"all": list(ROWS), "targets": [name for name, row in ROWS.items() if row.target is not None]}
