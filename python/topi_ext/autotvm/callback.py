"""Functions for `Tuner.tune` to call after each trial."""

import os
import sys
import time
from collections.abc import Sequence
from typing import TextIO

from . import record
from .record import MeasureInput, MeasureResult
from .tuner import Callback, Tuner

__all__ = ["log_to_file", "progress_bar"]


def log_to_file(file_out: str | os.PathLike | TextIO) -> Callback:
    """Appends every trial, failed ones too, to a log."""

    def log(tuner: Tuner, inputs: Sequence[MeasureInput], results: Sequence[MeasureResult]) -> None:
        if isinstance(file_out, str | os.PathLike):
            record.append(file_out, zip(inputs, results))
        else:
            file_out.writelines(record.encode(*pair) + "\n" for pair in zip(inputs, results))
            file_out.flush()

    return log


def progress_bar(total: int, prefix: str = "") -> Callback:
    """Shows the latest and the best time: on one line on a terminal, and a line a trial in a pipe."""
    start, done = time.monotonic(), 0

    def show(tuner: Tuner, inputs: Sequence[MeasureInput], results: Sequence[MeasureResult]) -> None:
        nonlocal done
        done += len(results)
        line = (
            f"{prefix} Current/Best: {results[-1].seconds * 1e6:9.1f}/{tuner.best_seconds * 1e6:9.1f} us"
            f" | Progress: ({done}/{total}) | {time.monotonic() - start:.1f} s"
        )
        print(line.lstrip(), end="\r" if sys.stdout.isatty() and done < total else "\n", flush=True)

    return show
