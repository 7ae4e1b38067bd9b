"""Under diffusers' context parallelism, every rank gets what one process gets with native attention."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from .cases import L1_LIMITS

ranks = pytest.importorskip("tests.diffusers_ranks", reason="diffusers is not installed")


@pytest.mark.skipif(sys.platform != "linux", reason="the ranks are forked, and meet on Linux's loopback interface")
def test_outputs_and_gradients(tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", ranks.__name__, tmp_path],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    found = [json.loads(file.read_text()) for file in tmp_path.glob("*.json")]
    for name, (_, precision, _) in ranks.CASES.items():
        results = [each[name] for each in found if name in each]
        assert len(results) == (4 if name.endswith("both") else 2)
        for result in results:
            assert result["served"] == [precision], name
            assert all(
                error <= (1e-5 if precision == "exact" else L1_LIMITS[precision][0]) for error in result["errors"]
            ), name
