"""The options that several commands share."""

import re
from typing import Annotated, Literal

import torch
import typer

from .console import refuse

Device = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N. By default the GPU, if there is one.")]
Backend = Annotated[
    Literal["auto", "cuda", "triton", "torch"], typer.Option(help="The back end of this library's ops.")
]
Json = Annotated[bool, typer.Option("--json", help="Write a JSON report to stdout, and the tables to stderr.")]


def use_device(name: str | None) -> torch.device:
    """The device that --device names. A GPU is made current, so that events and graphs are recorded on it."""
    if name == "cpu" or (name is None and not torch.cuda.is_available()):
        return torch.device("cpu")
    match = re.fullmatch(r"cuda(?::([0-9]+))?", "cuda" if name is None else name)
    if match is None:
        refuse(f"--device is {name!r}; it must be cpu, cuda or cuda:N")
    index, count = int(match[1] or 0), torch.cuda.device_count()
    if index >= count:
        refuse(f"--device is {name!r}, but torch sees {count} GPUs")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def words(texts: list[str] | None) -> list[str]:
    """Of an option that may be repeated, and whose words are joined by commas."""
    return [word.strip() for text in texts or [] for word in text.split(",")]


def named(option: str, texts: list[str] | None, known: list[str], groups: dict[str, list[str]]) -> list[str]:
    """The known names that an option lists, each once, with each group spelt out."""
    for word in words(texts):
        if word not in known and word not in groups:
            refuse(f"{option} has {word!r}, which is not one of {', '.join([*known, *groups])}")
    return list(dict.fromkeys(name for word in words(texts) for name in groups.get(word, [word])))
