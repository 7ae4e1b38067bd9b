"""Two ways to run a command: in this process, which is quick, and in a new one."""

import json
import os
import subprocess
import sys
from pathlib import Path

from typer.testing import CliRunner

from torch_attn_ops.cli.app import app


def run(*arguments, status=0):
    result = CliRunner().invoke(app, [str(word) for word in arguments], env={"COLUMNS": "80"}, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def report(*arguments, status=0):
    return json.loads(run(*arguments, "--json", status=status).stdout, parse_constant=_not_json)


def _not_json(constant):
    raise ValueError(f"{constant} is not JSON")


def run_process(*arguments, status=0, **variables):
    """Its stdout. The process gets a user's environment, which has no Triton interpreter, plus these variables."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment |= {"COLUMNS": "80"} | {name: str(value) for name, value in variables.items()}
    command = [sys.executable, "-m", "torch_attn_ops", *arguments]
    done = subprocess.run(
        command, cwd=Path(__file__).parent.parent, env=environment, capture_output=True, text=True, check=False
    )
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done.stdout
