"""What the commands print with. Markup is off, so that a path or an error message is always plain text."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

import typer
from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.progress import Progress
from rich.table import Column, Table

stdout = Console(markup=False, emoji=False, highlight=False)
stderr = Console(markup=False, emoji=False, highlight=False, stderr=True)


def printable(text: str) -> str:
    """With control characters, and a path's undecodable bytes, spelt out as escapes."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def complain(message: str) -> None:
    stderr.print(f"error: {printable(message)}", style="red", soft_wrap=True)


def refuse(message: str) -> NoReturn:
    """End the command over a bad argument."""
    complain(message)
    raise typer.Exit(2)


def reason(error: BaseException) -> str:
    """An exception on one line."""
    text = "; ".join(line.strip() for line in str(error).splitlines() if line.strip())
    return text if isinstance(error, ValueError) else f"{type(error).__name__}: {text}"


def indented(text: str) -> Padding:
    return Padding(text, (0, 0, 0, 2), expand=False)


def percent(fraction: float) -> str:
    return f"{fraction:.2%}"


def table(labels: Sequence[str], figures: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    """Columns of words, then columns of numbers. A cell that does not fit is folded, never cut."""
    columns = [Column(name, overflow="fold") for name in labels]
    columns += [Column(name, justify="right", overflow="fold") for name in figures]
    result = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for row in rows:
        result.add_row(*map(printable, row))
    return result


@contextmanager
def progress_bar(title: str, steps: int) -> Iterator[Callable[[], None]]:
    """Yields the function that advances the bar. Only that call draws: a drawing thread would disturb a timing."""
    with Progress(console=stderr, transient=True, auto_refresh=False, disable=not stderr.is_terminal) as progress:
        task = progress.add_task(title, total=steps)
        yield lambda: progress.update(task, advance=1, refresh=True)
