"""Writes the programs that data/exported/ lacks. Run it with the oldest supported torch, whose files the others read.

python -m tests.export_fixtures

A file there stands for what users have stored, so this never writes over one, and neither should anyone else.
"""

import io
import zipfile
from pathlib import Path

import torch

from .export_programs import PROGRAMS

FOLDER = Path(__file__).parent / "data" / "exported"
FORMS = "whole", "decomposed"


def path_of(name, form):
    return FOLDER / f"{name}-{form}.pt2"


def write(program, path):
    """Deflated, and without the example inputs or the traces that name the writer's files."""
    program.example_inputs = None
    for module in program.graph_module.modules():
        for node in module.graph.nodes:
            node.meta = {key: value for key, value in node.meta.items() if key == "val"}
    saved = io.BytesIO()
    torch.export.save(program, saved)
    with zipfile.ZipFile(saved) as plain, zipfile.ZipFile(path, "x") as small:
        for member in plain.namelist():
            small.writestr(zipfile.ZipInfo(member), plain.read(member), zipfile.ZIP_DEFLATED, 9)


def main():
    FOLDER.mkdir(exist_ok=True)
    for name, module in PROGRAMS.items():
        for form in FORMS:
            if not (path := path_of(name, form)).exists():
                program = module().exported("cpu")
                write(program if form == "whole" else program.run_decompositions(), path)
                print(f"wrote {path.name}")


if __name__ == "__main__":
    main()
