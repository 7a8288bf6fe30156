"""The choices that a Relax graph has no attribute for."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import NamedTuple

from ..ops import arguments


class Settings(NamedTuple):
    externs: bool = True
    allow_tf32: bool = False
    deterministic: bool = False
    chunk: int = 8
    channels_last: bool | None = None  # With None, the network decides.


_settings = contextvars.ContextVar("settings", default=Settings())  # noqa: B039  It is immutable.
current = _settings.get


@contextlib.contextmanager
def options(
    *,
    externs: bool | None = None,
    allow_tf32: bool | None = None,
    deterministic: bool | None = None,
    chunk: int | None = None,
    channels_last: bool | None = None,
) -> Iterator[None]:
    """Changes how the modules that are compiled or searched for tasks inside it get their kernels.

    `externs=False` leaves out cuDNN and cuBLAS. `chunk` is the number of images that one launch takes from a symbolic
    batch. `channels_last` says whether a channels-first network runs in that layout, as a 16-bit one does by default.
    `allow_tf32=True` lets tensor cores round float32 operands to TF32, and `deterministic=True` keeps to kernels that
    give the same bits on every run. An option that is left out keeps its value.
    """
    flags = {
        "externs": externs,
        "allow_tf32": allow_tf32,
        "deterministic": deterministic,
        "channels_last": channels_last,
    }
    changes: dict = {name: arguments.flag(name, value) for name, value in flags.items() if value is not None}
    if chunk is not None:
        changes["chunk"] = arguments.integer("chunk", chunk, 1)
    token = _settings.set(current()._replace(**changes))
    try:
        yield
    finally:
        _settings.reset(token)
