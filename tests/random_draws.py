"""A variant's draws: which of them a run has, their sources of randomness, and the report of one that fails."""

import os
import random
import re
import traceback
from typing import NamedTuple

import torch

from .random_caches import check_kvcache, check_rotary
from .random_checks import check_backward, check_forward, check_merge, check_staged
from .random_variants import OPS

VARIABLE = "TORCH_ATTN_OPS_RANDOM"
LONGEST_ON_A_GPU, LONGEST_ON_THE_CPU, LONGEST_INTERPRETED = 4100, 300, 140
CHECKS = {
    "forward": check_forward,
    "backward": check_backward,
    "staged": check_staged,
    "merge": check_merge,
    "kvcache": check_kvcache,
    "rotary": check_rotary,
}


class Run(NamedTuple):
    seeds: range = range(len(OPS))
    draws: range | None = None
    longest: int | None = None  # about the most tokens in a sequence. The other sizes' limits follow from it.

    def sized_for(self, backend, device):
        interpreted = (backend, device.type) == ("triton", "cpu")
        longest = (
            LONGEST_INTERPRETED if interpreted else LONGEST_ON_THE_CPU if device.type == "cpu" else LONGEST_ON_A_GPU
        )
        return Run(self.seeds, self.draws or range(1 if interpreted else 6), self.longest or longest)


def wanted_run():
    """From SEEDS,DRAWS or SEEDS,DRAWS,LONGEST. The first two are a number, or a range such as 0-99."""
    if not (text := os.environ.get(VARIABLE)):
        return Run()
    if found := re.fullmatch(r"(\d+)(?:-(\d+))?,(\d+)(?:-(\d+))?(?:,(\d+))?", text):
        seeds, draws = (range(int(found[at]), int(found[at + 1] or found[at]) + 1) for at in (1, 3))
        if seeds and draws and int(found[5] or LONGEST_INTERPRETED) >= LONGEST_INTERPRETED:
            return Run(seeds, draws, found[5] and int(found[5]))
    raise ValueError(
        f"{VARIABLE} is {text!r}, and not like 0-99,0-49 or 7,3,500 with at least {LONGEST_INTERPRETED} last"
    )


class Draw:
    """Its numbers are made on the CPU, so every machine and back end gets the same call, but for dropout's mask."""

    def __init__(self, variant, number, longest, device):
        self.variant, self.number, self.longest, self.device = variant, number, longest, device
        self.rng, self._notes = random.Random(f"draw {variant.seed} {number}"), []
        self._generator = torch.Generator().manual_seed(self.rng.getrandbits(32))

    def normal(self, *shape):
        return torch.randn(shape, generator=self._generator).to(self.device)

    def uniform(self, *shape):
        return torch.rand(shape, generator=self._generator).to(self.device)

    def note(self, **arguments):
        """For the report. They are put in words at once, since after a fault a GPU's tensors cannot be read."""
        self._notes += [f"{name}={_brief(x)}".replace("torch.", "") for name, x in arguments.items()]

    def failure(self, backend):
        """Runs the draw, and says what went wrong, or nothing."""
        try:
            CHECKS[self.variant.op](self, backend)
        except Exception as error:  # the later draws still say much about why
            reason = "".join(traceback.format_exception(error, limit=-1)).partition("\n")[2]
            rerun = f"{VARIABLE}={self.variant.seed},{self.number},{self.longest} pytest tests/test_random.py"
            return f"{rerun} -k 'draws and {backend}'\n  {', '.join(self._notes)}\n{reason}"
        return ""


def _brief(x):
    if not isinstance(x, torch.Tensor):
        return x
    if x.ndim == 1 and x.dtype in (torch.int32, torch.int64):
        return x.tolist()
    return f"{x.dtype}{list(x.shape)} by {list(x.stride())}+{x.storage_offset()}"
