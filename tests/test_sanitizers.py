"""compute-sanitizer's four tools, on every family of kernels."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from .conftest import HAS_HOPPER
from .sanitizer_calls import FAMILIES

ROOT = Path(__file__).parents[1]
each_tool = pytest.mark.parametrize("tool", ["memcheck", "initcheck", "synccheck", "racecheck"])
on_hopper = pytest.mark.skipif(not HAS_HOPPER, reason="needs Hopper, which runs the other cards' kernels too")
# The back end and the card. sm89 has the mma.sync kernels in every precision, and no backward.
KERNELS = {"sm90": ("cuda", "sm90"), "sm89": ("cuda", "sm89"), "triton": ("triton", "sm90")}
WATCHED = [
    (kernels, family) for kernels in KERNELS for family in FAMILIES if (kernels, family) != ("sm89", "gradients")
]


# A warp syncs, and then one of its lanes arrives at a barrier for all. racecheck may count that only for the one lane.
# Hopper's backward has three such reports, and one race that is meant. Each row has the two parties.
EXPLAINED_RACES = [
    # The inspector is done before the computing warps start, and they release the stage to the loader.
    ("inspect_queries|RunFacts<.*>::clear", "Loader::load_queries|load_bytes|attn_backward_sm90"),
    # They release it to the loader, whose next tile the inspector waits for.
    ("Scores<.*>::of|Gradient::step", "inspect_queries|RunFacts<.*>::clear"),
    # One warpgroup hands its share to an adding warp, which releases the buffer to the other.
    ("QueryGradient::hand_in", "QueryGradient::hand_in"),
    # An adding warp guesses its next destination early, and reads it again after the barrier.
    ("add_sums", "Loader::load_queries"),
]


def unexplained_races(output):
    def is_explained(*parties):
        orders = parties, parties[::-1]
        return any(all(map(re.search, race, order)) for race in EXPLAINED_RACES for order in orders)

    reports = [re.findall(r"access at (.*)", report) for report in output.split("Race reported between")[1:]]
    return [(first, other) for first, *others in reports for other in others if not is_explained(first, other)]


def sanitized(tool, *arguments, arch="sm90"):
    # The bindings ask the driver for functions that it may not have, which would count as errors of the API.
    options = {"memcheck": ["--report-api-errors=no", "--padding=1024"]}.get(tool, [])
    command = ["compute-sanitizer", f"--tool={tool}", *options, "--print-limit=0", "--show-backtrace=device"]
    command += ["--target-processes=application-only", sys.executable, "-m", *arguments]
    variables = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "TORCH_ATTN_OPS_ARCH": arch}
    return subprocess.run(command, env=variables, cwd=ROOT, capture_output=True, text=True, check=False)


@pytest.mark.long
@pytest.mark.gpu
@on_hopper
@each_tool
@pytest.mark.parametrize(("kernels", "family"), WATCHED)
def test_nothing_is_reported(tool, kernels, family):
    backend, arch = KERNELS[kernels]
    run = sanitized(tool, "tests.sanitizer_calls", family, backend, arch=arch)
    shown = run.stdout[:6000] + run.stdout[-500:] + run.stderr[-2000:]
    assert run.returncode == 0, shown
    assert "all calls are done" in run.stdout, shown
    if (tool, kernels, family) == ("racecheck", "sm90", "gradients"):
        assert not unexplained_races(run.stdout)
    else:
        assert re.search(r"SUMMARY: 0 (errors|hazards)", run.stdout), shown


@pytest.mark.long
@pytest.mark.gpu
@on_hopper
@each_tool
def test_a_planted_fault_is_reported(tool):
    run = sanitized(tool, "tests.sanitizer_faults", tool)
    assert "faulty+0x" in run.stdout, run.stdout + run.stderr
    assert re.search(r"SUMMARY: [1-9]", run.stdout)
    assert tool != "racecheck" or unexplained_races(run.stdout)


LIST_KERNELS = """
from tests import lookups, sanitizer_calls

class Listed(lookups.driver.Kernel):
    def __init__(self, cubin, name, *sizes, **how):
        super().__init__(cubin, name, *sizes, **how)
        self.launch = lambda *_, **how: print(name)

lookups.cache.cubin, lookups.variants.Kernel = lambda program: b"", Listed
lookups.pretend_to_be(90)
for family in sanitizer_calls.FAMILIES.values():
    list(family("cpu", "cuda"))
"""


def test_the_calls_launch_every_cuda_kernel():
    launched = subprocess.check_output([sys.executable, "-c", LIST_KERNELS], cwd=ROOT, text=True).split()
    sources = "".join(path.read_text() for path in (ROOT / "csrc").rglob("*.cu*"))
    assert {name.partition("_sm90")[0] for name in launched} == set(re.findall(r"NAMED\((\w+)\)", sources))
