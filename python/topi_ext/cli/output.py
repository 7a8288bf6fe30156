"""Progress and tables: drawn on a terminal, and plain lines in a pipe."""

import contextlib
import shutil
import sys
import textwrap
from collections.abc import Callable, Iterator, Sequence

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from ..runtime.workload import Workload

_INDENT = "  "
REST_BY_ONLY = "the rows above are final; to go on, choose the others with --only"


def printable(text: str) -> str:
    """A file's text with its line breaks and terminal codes escaped."""
    return text if text.isprintable() else repr(text)[1:-1]


def workload_label(workload: Workload) -> str:
    """A workload in one line: its tensors, and then the attributes that they do not show."""
    *read, written = ("x".join(map(str, spec.shape)) for spec in (*workload.inputs[:2], workload.outputs[0]))
    fields = workload.to_json()
    extras = (str(fields[name]) for name in ("layout", "method") if name in fields)
    flags = (name for name, value in fields.items() if value is True)
    return " ".join([workload.op, *read, ">", written, workload.inputs[0].dtype, *extras, *flags])


def print_fitted(line: str, indent: str = 2 * _INDENT) -> None:
    """On a terminal, a long line breaks between words. In a pipe it stays whole, for the program that reads it."""
    if sys.stdout.isatty():
        line = textwrap.fill(line, shutil.get_terminal_size().columns, subsequent_indent=indent, break_on_hyphens=False)
    sys.stdout.write(line + "\n")
    sys.stdout.flush()


@contextlib.contextmanager
def if_interrupted(advice: str) -> Iterator[None]:
    """Has Ctrl-C say how to go on."""
    try:
        yield
    except KeyboardInterrupt:
        raise KeyboardInterrupt(advice) from None


@contextlib.contextmanager
def progress(description: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Yields a function that advances the bar. Lines printed meanwhile appear above it."""
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(soft_wrap=True), transient=True, disable=not sys.stdout.isatty()) as bar:
        task = bar.add_task(description, total=total)
        yield lambda steps: bar.advance(task, steps)


class Table:
    """Prints each row as it comes. A column is a title and a width; a negative width aligns it left.

    On a terminal that is too narrow for that, a row's label gets a line of its own.
    """

    def __init__(self, labels: Sequence[str], *columns: tuple[str, int]) -> None:
        titles, self._widths = zip(("layer", -max(map(len, labels))), *columns)
        needed = sum(abs(width) + len(_INDENT) for width in self._widths)
        self._is_stacked = sys.stdout.isatty() and needed > shutil.get_terminal_size().columns
        self.add(*titles)

    def add(self, *cells: object) -> None:
        texts = [f"{cell:.1f}" if isinstance(cell, float) else printable(str(cell)) for cell in cells]
        padded = [text.rjust(width) if width > 0 else text.ljust(-width) for text, width in zip(texts, self._widths)]
        if self._is_stacked:
            print_fitted(texts[0])
            padded = ["", *(cell.rstrip() or cell for cell in padded[1:])]
        print_fitted(_INDENT.join(padded).rstrip())
