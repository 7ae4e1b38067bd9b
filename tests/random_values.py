"""Random ranges of values, kept to those in which a right kernel meets the suite's tolerances."""

from typing import NamedTuple

import torch


class Range(NamedTuple):
    """Turns normal numbers, shaped (..., tokens, heads, dim), into one operand's."""

    gain: float = 1
    offset: float = 0
    tokens: float = 1  # the factor of a few outlying tokens
    channels: float = 1  # and that of a few outlying channels
    phase: int = 0  # which those are

    def __call__(self, normal):
        x = normal * self._outliers(normal, -3, 61, self.tokens)[:, None, None] if self.tokens != 1 else normal
        if self.offset:
            x = x + self.offset * self._outliers(x, -1, 3, -1)
        return x * (self.gain * self.by_channel(x))

    def __repr__(self):
        changed = [f"{name}={x:g}" for name, x in self._asdict().items() if x != self._field_defaults[name]]
        return f"({', '.join(changed)})"

    def by_channel(self, x):
        """V's are powers of two, and are divided out of the results, where they would hide the others' errors."""
        return self._outliers(x, -1, 29, self.channels)

    def growth(self, normal):
        """By how much the longest row grows, apart from the offset, which quantization takes out."""
        before, after = (x.norm(dim=-1).max().item() for x in (normal, self._replace(offset=0)(normal)))
        return after / before

    def _outliers(self, x, axis, period, factor):
        return torch.where(torch.arange(x.shape[axis], device=x.device) % period == self.phase % period, factor, 1.0)


class Ranges(NamedTuple):
    q: Range
    k: Range
    v: Range
    grad: Range


def draw_ranges(rng, variant):
    q, k = _draw_scores(rng, variant)
    v, grad = _draw_values(rng, variant)
    return Ranges(q, k, v, grad)


def may_be_flat(variant):
    """Equal weights all round one way in FP8, and beside a sink the division by their sum does not undo that."""
    return not (variant.has("sinks") and "fp8" in variant.precision)


def _draw_scores(rng, variant):
    narrow, quantized = variant.dtype == torch.float16, variant.precision != "exact"
    if variant.op == "staged" and variant.has("rotary"):  # its norm would undo them
        return Range(), Range()
    # A sink or dropout can leave a row only weights far below its largest. Those underflow in fp16 and FP8, and a
    # row that rests on one shows its score's rounding whole.
    fragile = variant.has("sinks", "dropout") and (narrow or quantized)
    # tanh is approximated to a share of the score, and fp32 is held to little more than the rounding of its scores.
    grows = not (fragile or variant.has("softcap") or variant.dtype == torch.float32)
    q, k, phase = Range(gain=0.5 if fragile and quantized else 1), Range(), rng.choice([0, rng.randrange(61)])
    kinds = ["normal", "normal", *["flat"] * may_be_flat(variant)]
    # Nothing takes the mean out of e4m3 inputs, and q's form meets it rounded.
    if grows and not variant.has("e4m3") and (variant.op != "staged" or variant.has("plain_q")):
        kinds += ["offset"]
    if grows and (variant.op, variant.precision) != ("backward", "fp8"):  # whose limits are for ordinary scores
        kinds += ["peaked", "peaked", "queries", "keys", "channels"]
    match rng.choice(kinds):
        case "flat":
            q = Range(gain=rng.choice([0, 1 / 64, 1 / 8]))
        case "offset":
            k = Range(offset=rng.choice([-3, 8, 20]), phase=phase)
        case "peaked":
            q = Range(gain=rng.uniform(1.5, 3 if quantized else 8))
        case "queries":
            q = Range(tokens=rng.uniform(2, 4 if quantized else 10), phase=phase)
        case "keys":
            k = Range(tokens=rng.uniform(2, 4 if quantized else 10), phase=phase)
        case "channels":
            q, k = (Range(channels=rng.choice(factors), phase=phase) for factors in ([1, 2], [3, 6]))
    shift = 1 if variant.has("e4m3_cache") else _draw_power(rng, *(-2, 2) if narrow else (-20, 20))
    return q._replace(gain=q.gain * shift), k._replace(gain=1 / shift)


def _draw_values(rng, variant):
    narrow, backward = variant.dtype == torch.float16, variant.op == "backward"
    if variant.has("qv"):  # V is part of the scores
        return Range(), Range()
    # In fp16 the results must stay normal numbers, and so must dS, which goes by V times the incoming gradient.
    exponents = (-24, 24) if not narrow else (-1, 2) if backward else (0 if variant.has("sinks", "dropout") else -5, 6)
    v, grad = (Range(_draw_power(rng, *exponents), phase=rng.choice([0, rng.randrange(61)])) for _ in range(2))
    kinds = ["normal", "offset"]
    if not backward:  # the size of a gradient's terms takes V's channels to be alike
        kinds += ["channels"]
    if "fp8" not in variant.precision:  # a row that rests on one key shows its weight's rounding whole
        kinds += ["tokens", *["gradients"] * backward]
    match rng.choice(kinds):
        case "offset":
            v = v._replace(offset=rng.choice([-1, 4] if backward else [-1, 4, 30]))
        case "channels":
            v = v._replace(channels=32 if narrow or variant.has("e4m3", "e4m3_cache") else 2**17)
        case "tokens":
            v = v._replace(tokens=rng.uniform(4, 16))
        case "gradients":
            grad = grad._replace(tokens=rng.uniform(4, 16))
    return v, grad


def _draw_power(rng, lowest, highest):
    return rng.choice([1, 1, 2.0**lowest, 2.0**highest, 2 ** rng.uniform(lowest, highest)])
