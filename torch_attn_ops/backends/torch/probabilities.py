"""The whole matrix of probabilities, with dropout's mask in its signs: a debugging aid, quadratic in memory."""

from torch import Tensor

from ...meta.call import Call, Tensors
from ...meta.device import is_capturing
from .arithmetic import without_autocast
from .operands import operands
from .parts import Part, parts
from .scores import bias_and_hide, capped_scores, dropout_factors, sink_logits, softmax, tiles


def probabilities(call: Call, tensors: Tensors, probs: Tensor) -> None:
    """Write into zeros of shape (B, H, queries, keys), in which each sequence starts at the top left."""
    with without_autocast(call.device):
        for part in parts(call, tensors):
            sizes = part.queries.padded, part.keys.padded
            for side, size, room in zip("qk", sizes, probs.shape[2:], strict=True):
                if size > room and not is_capturing(call.device):  # in a capture, sizes are only upper bounds
                    raise ValueError(f"max_seqlen_{side} is {room}; it must be at least {size}, a sequence's length")
            _write(call, tensors, part, probs[:, part.queries.heads])


def _write(call: Call, tensors: Tensors, part: Part, probs: Tensor) -> None:
    q, k, _, offset, _ = operands(call, tensors, part)
    sinks = sink_logits(tensors, part.queries.heads, q.dtype)
    for tile in tiles(call, part):
        row = softmax(bias_and_hide(call, tensors, part, tile, capped_scores(call, tile, q, k, offset)), sinks)
        p = row.normalize(row.total())
        if (factors := dropout_factors(call, tensors, part, tile, q.dtype)) is not None:
            p = p.where(factors > 0, -p)
        window = probs[:, :, tile.rows, tile.keys]
        window[part.sequences] = p[:, :, : window.shape[2], : window.shape[3]].to(probs.dtype)
