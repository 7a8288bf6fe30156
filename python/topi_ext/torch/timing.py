"""Times kernels on the tensors of a call, as `cudnn.benchmark` does."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from . import private, tape
from .kernel import Kernel
from .tensors import is_capturing

_ROUNDS = 5
_HOPELESS = 1.5  # A kernel this much slower than the best is timed no further.
_HEAD_START_CYCLES = 1_000_000  # The host queues a kernel meanwhile, so that its own time is left out.
_SPARE_MEMORY = 0.03  # Beyond the program's peak so far, a trial may take this share of what is in use.
_SLACK = 10  # Times the tolerance. Stock sums some 16-bit gradients in 16 bits.
_COMPARED = 4096  # Elements of a result.
Run = Callable[[Kernel | None], Sequence[Tensor]]


class TensorBench:
    """`run` makes the whole call with a kernel of ours, or with the stock one."""

    def __init__(self, first: Tensor, run: Run, replaces_stock: bool) -> None:
        self._first, self._run, self._replaces_stock = first, run, replaces_stock

    @property
    def is_capturing(self) -> bool:
        return is_capturing(self._first)

    @property
    def may_block(self) -> bool:
        return not (self._first.is_cuda and torch.cuda.get_sync_debug_mode())

    def microseconds(self, kernels: list[Kernel | None]) -> list[float]:
        outer, tape.thread.tape = tape.thread.tape, None
        try:
            with torch.no_grad():
                return self._race(kernels)
        finally:
            tape.thread.tape = outer

    def _race(self, kernels: list[Kernel | None]) -> list[float]:
        used, peak, _ = self._memory()
        room, reference, times = max(peak - used, used * _SPARE_MEMORY), None, {}
        for place, kernel in enumerate(kernels):
            if kernel and not self._fits(kernel, room) and (place or self._replaces_stock):
                continue
            try:
                before = self._memory()[2]
                sample = _sample(self._run(kernel)[0])
            except RuntimeError:  # Such as for want of memory.
                continue
            if reference is None:  # What the program ran anyway, and so has room for.
                reference, room = sample, max(room, self._memory()[2] - before)
            if not kernel or _agree(sample, reference, kernel.signature.workload.tolerance):
                times[place] = list[float]()
        self._time_all(kernels, times, room)
        # The second best, as a busy host or another stream only ever adds time.
        return [sorted(own)[len(own) > 2] if (own := times.get(place)) else math.inf for place in range(len(kernels))]

    def _fits(self, kernel: Kernel, room: float) -> bool:
        """A direct call has no stock peak to keep to, so it only stays in proportion."""
        workload = kernel.signature.workload
        needed = kernel.scratch_bytes + sum(spec.nbytes for spec in workload.outputs)
        return not kernel.scratch_bytes or needed <= max(room, 4 * workload.nbytes * (not self._replaces_stock))

    def _time_all(self, kernels: list[Kernel | None], times: dict[int, list[float]], room: float) -> None:
        flush, racing = self._flush(room), list(times)
        for _ in range(_ROUNDS if racing else 0):
            for place, time in zip(racing, self._time([kernels[place] for place in racing], flush)):
                times[place].append(time)
            best = min(min(times[place]) for place in racing)
            racing = [place for place in racing if min(times[place]) <= _HOPELESS * best or len(times[place]) < 2]

    def _flush(self, room: float) -> Tensor | None:
        """Reading it empties the L2, as the rest of a step does. A program too small to spare it may well fit there."""
        size = 2 * torch.cuda.get_device_properties(self._first.device).L2_cache_size
        try:
            return self._first.new_zeros(size // 4, dtype=torch.float32) if 2 * size <= room else None
        except torch.OutOfMemoryError:
            return None

    def _time(self, kernels: list[Kernel | None], flush: Tensor | None) -> list[float]:
        events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in kernels]
        failed = set()
        for place, (kernel, (start, end)) in enumerate(zip(kernels, events)):
            private.sleep(_HEAD_START_CYCLES)
            if flush is not None:
                flush.sum()
            start.record()
            try:
                self._run(kernel)
            except torch.OutOfMemoryError:
                failed.add(place)
            end.record()
        events[-1][1].synchronize()
        return [math.inf if at in failed else start.elapsed_time(end) * 1e3 for at, (start, end) in enumerate(events)]

    def _memory(self) -> tuple[int, int, int]:
        """The bytes in use, their peak, and all that were ever allocated."""
        counts = torch.cuda.memory_stats_as_nested_dict(self._first.device)["allocated_bytes"]["all"]
        return counts["current"], counts["peak"], counts["allocated"]


def _sample(output: Tensor) -> Tensor:
    """Values from all over it, whatever its strides."""
    places = torch.linspace(0, output.numel() - 1, _COMPARED, dtype=torch.float64, device=output.device).long()
    return output.take(places).cpu()


def _agree(got: Tensor, want: Tensor, tolerance: float) -> bool:
    """Two right results may each be off. Where a step overflowed or underflowed, they may differ freely."""
    if not (want.is_floating_point() and want.isfinite().all()):
        return want.is_floating_point() or torch.equal(got, want)
    least = torch.finfo(want.dtype).tiny * _COMPARED**0.5
    return bool((got.double() - want.double()).norm() <= _SLACK * tolerance * want.double().norm() + least)
