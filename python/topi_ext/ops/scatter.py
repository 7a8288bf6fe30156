"""What a definition needs to add terms into places that depend on its inputs, which no tensor expression can."""

import contextlib
from collections.abc import Iterator

from tvm.target import Target
from tvm.tirx.script import builder as T

from ..kernels import builder as k
from ..kernels.builder import Expr
from ..runtime.schedule import LEAST_PARALLEL_WORK
from ..runtime.target import is_cuda


def is_for_gpu() -> bool:
    """With no target in force, a scatter is written for the CPU."""
    target = Target.current(allow_none=True)
    return target is not None and is_cuda(target)


@contextlib.contextmanager
def in_parallel(count: int, work: int, on_gpu: bool) -> Iterator[Expr]:
    """Yields the number of one of `count` independent jobs, which make `work` additions in all."""
    if on_gpu:
        with k.launch(k.ceil_div(count, 32), 32) as (block, thread), k.when(block * 32 + thread < count):
            yield block * 32 + thread
    else:
        with (T.serial if work < LEAST_PARALLEL_WORK else T.parallel)(count) as index:
            yield index
