"""Decides, when a call runs, which back end and precision serve it."""

from .cache import turn, use_cache, with_alignment
from .choice import Choice, choose
from .probe import probe
from .run import backward, forward, stage

__all__ = ["Choice", "backward", "choose", "forward", "probe", "stage", "turn", "use_cache", "with_alignment"]
