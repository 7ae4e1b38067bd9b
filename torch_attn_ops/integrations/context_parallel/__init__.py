"""Attention over a sequence that is divided among the ranks of a process group.

Each rank holds one run of the tokens of q, k and v, in rank order, and gets the output of its own run of q. The options
are the same on every rank, and mean what they would if the op were called on the whole sequence.
"""

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from ...meta.arguments import Arguments
from ...ops.autocast import autocast
from .._modes import is_kept_exact
from .._route import attend, check_route
from ._ring import ring_attention
from ._runs import survey
from ._ulysses import ulysses_attention

__all__ = ["ring", "ulysses"]

_PRECISIONS = {"flash": {"precision": "exact"}, "fp8": {"precision": "fp8"}, "sage": {}}


def ring(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: "dist.ProcessGroup | None" = None,
    op: str = "sage",
    runs_q: Sequence[int] | None = None,
    runs_k: Sequence[int] | None = None,
    **options: Any,
) -> Tensor:
    """Pass the keys and values round the ranks. Causal work is balanced, and memory is that of a few runs.

    Args:
        q: this rank's run of the queries, laid out as the op takes them. Runs may differ in length, and be empty.
        k: its run of the keys.
        v: its run of the values.
        group: the ranks, all of which make this call and its backward. By default, the world.
        op: "sage", "flash" or "fp8".
        runs_q: every rank's number of queries. Without it the ranks tell each other, and compare their calls. That
            waits for the device, unless the group has a back end for the CPU too.
        runs_k: the same for the keys; `runs_q` by default.
        options: the op's, but for `window_size`, `alibi_slopes` and `dropout_p`. Masks and lengths are those of the
            whole sequence. The gradient of `sinks` or a mask is this rank's share, and the caller adds those up.
    """
    window = options.get("window_size")
    unserved = {
        "window_size": window not in (None, (-1, -1), [-1, -1]),
        "alibi_slopes": options.get("alibi_slopes") is not None,
        "dropout_p": bool(options.get("dropout_p")),
    }
    for name, is_given in unserved.items():
        if is_given:
            raise ValueError(f"{name} is given, but ring does not take it; ulysses does")
    return _divided("ring", q, k, v, group, op, runs_q, runs_k, options)


def ulysses(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: "dist.ProcessGroup | None" = None,
    op: str = "sage",
    runs_q: Sequence[int] | None = None,
    runs_k: Sequence[int] | None = None,
    **options: Any,
) -> Tensor:
    """Trade tokens for heads, so that each rank attends over the whole sequence with some of them, and trade back.

    It takes the arguments of `ring`, with every option of the op, and any numbers of heads.
    """
    return _divided("ulysses", q, k, v, group, op, runs_q, runs_k, options)


def _divided(
    method: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    group: "dist.ProcessGroup | None",
    op: str,
    runs_q: Sequence[int] | None,
    runs_k: Sequence[int] | None,
    options: dict[str, Any],
) -> Tensor:
    check_route(op, options)
    if is_kept_exact():  # the ops below are not the public ones, which `layers.keep_exact` would see
        op, options = "sage", options | {"precision": "exact"}
    if dist.get_rank(group) < 0:
        raise ValueError("group does not hold this rank; only its own ranks may make the call")
    group = dist.group.WORLD if group is None else group
    assert group is not None
    if runs_q is None and runs_k is not None:
        raise ValueError("runs_q is None; it must be given together with runs_k")
    if group.size() == 1 and runs_q is None:
        return attend(op, q, k, v, **options)
    q, k, v = autocast({"q": q, "k": k, "v": v}, options).values()
    arguments = Arguments(**options, **_PRECISIONS[op])  # type: ignore[arg-type]
    runs = survey(method, q, k, v, group, runs_q, runs_q if runs_k is None else runs_k, arguments)
    return (ring_attention if method == "ring" else ulysses_attention)(q, k, v, group, *runs, arguments)
