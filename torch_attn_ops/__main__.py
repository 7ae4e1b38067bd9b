"""`python -m torch_attn_ops`."""

import io
import sys

from .cli.app import app

if __name__ == "__main__":
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # its encoding may lack a letter of some path
    app(prog_name="python -m torch_attn_ops")
