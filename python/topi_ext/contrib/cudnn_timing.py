"""Times cuDNN's engines on random values. Its first suggestion can take 70 times as long as its best."""

import contextlib
import functools
import logging
from typing import NamedTuple

import numpy as np

from ..runtime.gpu import current_device, is_capturing
from ..runtime.stopwatch import Stopwatch
from ..runtime.workload import TensorSpec, relative_error
from . import cudnn

_RANDOM_VALUES = 100_003  # An input repeats so many. It is a prime, so that the repeats line up with no axis.
_STRETCHES, _STRETCH = 64, 1024  # Results are compared on so many stretches of so many elements.
_log = logging.getLogger(__name__)


class _Trial(NamedTuple):
    engine: str
    seconds: float
    sample: np.ndarray


def fastest(problem: cudnn.Problem, most: int, limit: int | None, tolerance: float) -> str | None:
    """The best of the first `most` engines that fit `limit`. None if none ran, or if this is no time to measure."""
    device = current_device()
    if is_capturing(device):
        return None
    try:
        return _fastest(problem, device, most, limit, tolerance)
    except (MemoryError, cudnn.CudnnError) as error:
        _log.info("cuDNN's engines were not timed on %s: %s", problem, error)
        return None


@functools.cache
def _fastest(problem: cudnn.Problem, device: int, most: int, limit: int | None, tolerance: float) -> str | None:
    offered = cudnn.engines(problem, most if limit is None else 4 * most)  # The lean ones come late.
    engines = [(name, size) for name, size in offered if limit is None or size <= limit][:most]
    dtypes, rng = (problem.dtype, problem.dtype, problem.out_dtype), np.random.default_rng(0)
    *inputs, out = specs = [TensorSpec("", shape, dtype) for shape, dtype in zip(problem.shapes, dtypes)]
    trials = []
    with Stopwatch(device) as watch:
        pointers = [watch.enter_context(watch.memory(spec.nbytes)) for spec in specs]
        for spec, pointer in zip(inputs, pointers):
            values = spec._replace(shape=(_RANDOM_VALUES,)).random(rng, 0.25)  # Small, so that a long sum fits float16.
            watch.fill(pointer, spec.nbytes, values)
        for name, size in engines:
            with contextlib.suppress(MemoryError, cudnn.CudnnError), watch.memory(size) as workspace:
                run = functools.partial(cudnn.run_engine, problem, name, pointers, workspace)
                watch.poison(pointers[-1], out.nbytes)
                run()
                if np.isfinite(sample := _sample(watch, pointers[-1], out)).all():
                    trials.append(_Trial(name, watch.seconds(run), sample))
    return min(_agreeing(trials, tolerance), key=lambda trial: trial.seconds).engine if trials else None


def _sample(watch: Stopwatch, pointer: int, result: TensorSpec) -> np.ndarray:
    """From its first element to its last. Copying all of it would take far longer than the timing."""
    stretches = np.empty((_STRETCHES, min(_STRETCH, result.size)), result.dtype)
    for stretch, start in zip(stretches, np.linspace(0, result.size - stretches.shape[1], _STRETCHES, dtype=int)):
        watch.download(pointer + int(start) * stretch.itemsize, stretch)
    return stretches.ravel().astype(np.float64)


def _agreeing(trials: list[_Trial], tolerance: float) -> list[_Trial]:
    """The most that give one result, and among as many, those that side with cuDNN's earlier suggestion."""
    # Two right results may each be off by the tolerance.
    sides = (
        [one for one in trials if relative_error([one.sample], [other.sample]) <= 2 * tolerance] for other in trials
    )
    return max(sides, key=len)
