"""Decides, when a call runs, which back end and precision serve it."""

from .cache import use_cache, with_alignment
from .choice import Choice, choose
from .gradients import backward, backward_backend, check_backward, foresee, takes_given_lse
from .probe import probe
from .rotary import turn
from .run import forward, stage

__all__ = [
    "Choice",
    "backward",
    "backward_backend",
    "check_backward",
    "choose",
    "foresee",
    "forward",
    "probe",
    "stage",
    "takes_given_lse",
    "turn",
    "use_cache",
    "with_alignment",
]
