"""`python -m torch_attn_ops`."""

from .cli.app import app

if __name__ == "__main__":
    app(prog_name="python -m torch_attn_ops")
