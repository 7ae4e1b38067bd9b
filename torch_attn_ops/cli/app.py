"""The command line's table of contents."""

import typer

from .accuracy import accuracy
from .bench import bench
from .build import build
from .demo import demo
from .doctor import doctor

app = typer.Typer(
    help="Fast exact and quantized attention for PyTorch.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (demo, doctor, bench, accuracy, build):
    app.command()(command)
