"""Tells a fault of the machine, which any kernel would meet, from a kernel's own."""

import contextlib
import re
from collections.abc import Iterator

# TVM, the linker and CUDA report these only as text.
_MACHINE_FAULT = re.compile(
    r"no space left on device|disk quota exceeded|file too large|file size limit exceeded|read-only file system"
    r"|no usable temporary directory|too many open files|resource temporarily unavailable|input/output error"
    r"|out[ _]of[ _]memory|cannot allocate memory|memory exhausted|MemoryError|bad_alloc|ALLOC_FAILED"
    r"|failed to map segment|busy or unavailable|uncorrectable ECC"
    r"|needs NVRTC|failed to open libnvrtc|invalid value for --gpu-architecture",
    re.IGNORECASE,
)


class MachineError(RuntimeError):
    """The machine lacks something, such as space, memory or a compiler. Another kernel would fare no better."""


class CacheError(MachineError):
    """The build cache cannot be created, written, trusted or loaded from."""


def names_machine_fault(message: str) -> bool:
    return bool(_MACHINE_FAULT.search(message))


def as_machine_error(error: BaseException) -> MachineError | None:
    """None if `error` is the kernel's own."""
    if isinstance(error, MachineError):
        return error
    if isinstance(error, MemoryError):
        return MachineError("the machine is out of memory")
    # A worker's traceback quotes source code on indented lines.
    causes = (line for line in str(error).splitlines() if not line.startswith("  ") and names_machine_fault(line))
    return MachineError(cause[:300]) if (cause := next(causes, None)) else None


@contextlib.contextmanager
def blaming(kind: type[MachineError], what_failed: str) -> Iterator[None]:
    """Turns an OSError into a `kind` of error, with its cause."""
    try:
        yield
    except OSError as error:
        raise kind(f"{what_failed}: {error.strerror or error}") from error
