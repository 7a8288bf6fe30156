"""Checks and times built candidates on a device. It runs in the runner's worker process."""

import collections
import functools
import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tvm
from cuda.bindings import driver
from tvm import te, tirx
from tvm.target import Target

from ..runtime.build import Program
from ..runtime.cache import Library, cached_library, load_module
from ..runtime.schedule import schedule_rest, to_schedule
from ..runtime.target import is_cuda, local_device
from ..runtime.workload import TensorSpec, Workload, accumulator, relative_error
from .record import MeasureErrorNo, MeasureResult

_SLOW_SECONDS = 0.03  # A run this long is timed well enough with few repeats.
_COLUMNS = 1 << 18
_FLUSH = TensorSpec("flush", (32 << 20,), "float32")  # 128 MiB: more than any L2.


class Timing(NamedTuple):
    number: int
    repeat: int
    min_repeat_ms: int
    flush_cpu_cache: bool = False


class Problem(NamedTuple):
    """What all trials of a task share."""

    key: str
    target: str
    sample_inputs: Callable[[np.random.Generator], list[np.ndarray]]
    outputs: tuple[TensorSpec, ...]
    tolerance: float
    sizes: dict[str, int]
    oracle: Library
    comparers: tuple[Library, ...]


def describe_problem(workload: Workload, target: Target, oracle: Library) -> Problem:
    outputs, limits = workload.outputs, (workload.tolerance, workload.runtime_sizes)
    comparers = tuple(_comparer(spec, target) for spec in outputs)
    return Problem(
        f"{oracle.path} {hash(workload)}", str(target), workload.sample_inputs, outputs, *limits, oracle, comparers
    )


def _column_maxima(spec: TensorSpec, count: int, value: Callable[..., Any], target: Target) -> Program:
    """A function from `count` tensors to the maxima of `value` over interleaved slices, for the host to finish."""
    tensors = [spec._replace(name=f"tensor{i}").placeholder() for i in range(count)]
    columns, wide = min(_COLUMNS, spec.size), accumulator(spec.dtype)
    row = te.reduce_axis((0, -(-spec.size // columns)), "row")

    def largest(column: Any) -> Any:
        flat = te.min(row.astype("int64") * columns + column, tirx.const(spec.size - 1, "int64"))
        at = [flat // math.prod(spec.shape[axis + 1 :]) % length for axis, length in enumerate(spec.shape)]
        found = te.abs(value(*(tensor(*at).astype(wide) for tensor in tensors)))
        return te.max(te.if_then_else(te.isnan(found), te.max_value(wide), found), row)

    maxima = te.compute((columns,), largest, "maxima")
    return Program(schedule_rest(to_schedule([*tensors, maxima]), target).mod["main"], (TensorSpec.of(maxima),))


def _comparer(spec: TensorSpec, target: Target) -> Library:
    return cached_library(["compare", *spec[1:]], target, lambda: _column_maxima(spec, 2, lambda a, b: a - b, target))


class Site:
    """A device of this machine."""

    def __init__(self, target: Target, index: int) -> None:
        self.target, self.device = target, local_device(target, index)

    def module(self, path: Path) -> Any:
        return load_module(path)

    def empty(self, spec: TensorSpec) -> Any:
        return tvm.runtime.empty(spec.shape, spec.dtype, self.device)

    def upload(self, array: np.ndarray) -> Any:
        return tvm.runtime.tensor(array, self.device)

    def zeros(self, spec: TensorSpec) -> Any:
        return self.upload(np.zeros(spec.shape, spec.dtype))

    def poisoned(self, spec: TensorSpec) -> Any:
        return self.upload(spec.poison())

    def time(self, module: Any, args: Sequence[Any], timing: Timing) -> Sequence[float]:
        cold = {"cache_flush_bytes": _FLUSH.nbytes} if is_cuda(self.target) or timing.flush_cpu_cache else {}
        timer = module.time_evaluator("main", self.device, timing.number, timing.repeat, timing.min_repeat_ms, **cold)
        return timer(*args).results


class GpuSite(Site):
    """Times with a busy queue. TVM's timer starts from an idle one, which adds the host's cost to every launch."""

    def __init__(self, target: Target, index: int) -> None:
        super().__init__(target, index)
        # Reading leaves no dirty lines in the L2 for the timed kernel to write back, as a copy would.
        reader = cached_library("flush", target, lambda: _column_maxima(_FLUSH, 1, lambda a: a, target))
        self._flush = functools.partial(reader.load(), *(self.empty(spec) for spec in (_FLUSH, *reader.scratch)))
        self._flush()
        self._events = [driver.cuEventCreate(0)[1] for _ in range(2)]

    def _filled(self, spec: TensorSpec, byte: int) -> Any:
        """Uploading a large scratch tensor would take longer than the rest of a trial."""
        tensor = self.empty(spec)
        driver.cuMemsetD8(tensor.data_ptr(), byte, spec.nbytes)
        return tensor

    def zeros(self, spec: TensorSpec) -> Any:
        return self._filled(spec, 0)

    def poisoned(self, spec: TensorSpec) -> Any:
        return self._filled(spec, 0x7F if np.dtype(spec.dtype).kind == "i" else 0xFF)  # Huge, or NaN.

    def time(self, module: Any, args: Sequence[Any], timing: Timing) -> Sequence[float]:
        if timing.min_repeat_ms:
            return super().time(module, args, timing)
        run, (start, end), found = module["main"], self._events, []
        for _ in range(timing.repeat):
            for _ in range(4):  # The host queues the rest meanwhile.
                self._flush()
            driver.cuEventRecord(start, 0)
            for _ in range(timing.number):
                run(*args)
            driver.cuEventRecord(end, 0)
            self.device.sync()
            found.append(driver.cuEventElapsedTime(start, end)[1] / 1e3 / timing.number)
        return found


class Bench:
    """One problem's inputs and right outputs, kept on the device so that a trial copies nothing large."""

    def __init__(self, problem: Problem, site: Site, seed: int = 0) -> None:
        self.problem, self.site = problem, site
        self.inputs = [site.upload(array) for array in problem.sample_inputs(np.random.default_rng(seed))]
        self.poison = [site.poisoned(spec) for spec in problem.outputs]
        self.outputs = [site.empty(spec) for spec in problem.outputs]
        self.expected = [site.empty(spec) for spec in problem.outputs]
        scratch = [site.empty(spec.sized(problem.sizes)) for spec in problem.oracle.scratch]
        site.module(problem.oracle.path)["main"](*self.inputs, *self.expected, *scratch)
        self._comparers = [(site.module(made.path)["main"], site.empty(*made.scratch)) for made in problem.comparers]
        zeros = [site.zeros(spec) for spec in problem.outputs]
        self._scales = [largest or 1.0 for largest in self._differences(zeros)]

    def _differences(self, tensors: Sequence[Any]) -> list[float]:
        found = []
        for (compare, maxima), got, want in zip(self._comparers, tensors, self.expected):
            compare(got, want, maxima)
            found.append(float(maxima.numpy().max()))
        return found

    def trial(self, library: Library, timing: Timing) -> MeasureResult:
        module = self.site.module(library.path)
        scratch = [self.site.poisoned(spec.sized(self.problem.sizes)) for spec in library.scratch]
        args = [*self.inputs, *self.outputs, *scratch]
        for poison, output in zip(self.poison, self.outputs):
            poison.copyto(output)
        start = time.perf_counter()
        module["main"](*args)
        error = max(found / scale for found, scale in zip(self._differences(self.outputs), self._scales))
        if not error <= self.problem.tolerance:
            return MeasureResult.now((), MeasureErrorNo.WRONG_ANSWER, f"relative error {min(error, 1e30):.3g}")
        if time.perf_counter() - start > _SLOW_SECONDS:
            timing = timing._replace(number=1, repeat=min(2, timing.repeat), min_repeat_ms=0)
        return MeasureResult.now(self.site.time(module, args, timing))


_benches: collections.OrderedDict[str, Bench] = collections.OrderedDict()
_gpu_index = 0


def use_gpu(index: int) -> None:
    """Chooses this process's GPU, before its first trial."""
    global _gpu_index
    _gpu_index = index


@functools.cache
def _local_site(target: str) -> Site:
    return (GpuSite if is_cuda(Target(target)) else Site)(Target(target), _gpu_index)


def open_device(target: str) -> None:
    _local_site(target)


def footprint(workload: Workload) -> int:
    """The bytes that its `Bench` takes."""
    return workload.nbytes + 3 * sum(spec.nbytes for spec in workload.outputs)


def free_benches() -> None:
    _benches.clear()


def prepare_locally(problem: Problem, keep: int) -> None:
    """Makes sure that the problem's bench is among the `keep` latest."""
    if problem.key not in _benches:
        while len(_benches) >= keep:
            _benches.popitem(last=False)
        _benches[problem.key] = Bench(problem, _local_site(problem.target))
    _benches.move_to_end(problem.key)


def run_locally(key: str, library: Library, timing: Timing) -> MeasureResult:
    return _benches[key].trial(library, timing)


def reference_error(workload: Workload, target: str, library: Library) -> float:
    """How far a library is from the NumPy reference, on inputs that no trial has seen."""
    site, inputs = _local_site(target), workload.sample_inputs(np.random.default_rng())
    specs = [spec.sized(workload.runtime_sizes) for spec in (*workload.outputs, *library.scratch)]
    written = [site.poisoned(spec) for spec in specs]
    library.load()(*map(site.upload, inputs), *written)
    got = [tensor.numpy() for tensor in written[: len(workload.outputs)]]
    return relative_error(got, workload.reference(*inputs))
