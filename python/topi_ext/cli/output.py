"""Progress and tables: drawn on a terminal, and plain lines in a pipe."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress


def printable(text: str) -> str:
    """A file's text with its line breaks and terminal codes escaped."""
    return text if text.isprintable() else repr(text)[1:-1]


@contextlib.contextmanager
def progress(description: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Yields a function that advances the bar. Lines printed meanwhile appear above it."""
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(soft_wrap=True), transient=True, disable=not sys.stdout.isatty()) as bar:
        task = bar.add_task(description, total=total)
        yield lambda steps: bar.advance(task, steps)


class Table:
    """Prints each row as it comes. A column is a title and a width; a negative width aligns it left."""

    def __init__(self, labels: Sequence[str], *columns: tuple[str, int]) -> None:
        titles, self._widths = zip(("layer", -max(map(len, labels))), *columns)
        self.add(*titles)

    def add(self, *cells: object) -> None:
        texts = [f"{cell:.1f}" if isinstance(cell, float) else printable(str(cell)) for cell in cells]
        padded = [text.rjust(width) if width > 0 else text.ljust(-width) for text, width in zip(texts, self._widths)]
        sys.stdout.write("  ".join(padded).rstrip() + "\n")
        sys.stdout.flush()
