"""A hand-written stage whose kernels pass their results on in scratch memory."""

from collections.abc import Callable, Sequence

from tvm import te

from ..runtime.workload import TensorSpec, Workload
from . import builder as k
from .builder import Array


def with_scratch(
    w: Workload, inputs: Sequence[te.Tensor], scratch: Sequence[TensorSpec], body: Callable[..., None]
) -> list[te.Tensor]:
    """The workload's outputs, from body(*inputs, *outputs, scratch by name)."""
    own = len(inputs) + len(w.outputs)

    def emit(*arrays: Array) -> None:
        body(*arrays[:own], {spec.name: array for spec, array in zip(scratch, arrays[own:])})

    return k.extern(w.op, inputs, [*w.outputs, *scratch], emit)[: len(w.outputs)]
