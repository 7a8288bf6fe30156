"""The weights as the products read them, copied unless they already lie that way."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tvm import tirx

from ...kernels import builder as k
from ...kernels.builder import Array, Expr
from ...kernels.memory import move
from ...kernels.split import correction
from ...runtime.workload import TensorSpec
from .packing import Packing

_NAME = "weights"
_THREADS = 128


class Weights(NamedTuple):
    """A copy of `shape`, whose rows are whole vectors. With no shape, the kernel itself."""

    packing: Packing
    shape: tuple[int, ...] = ()
    # From an index: whether it holds a filter, then which, the tap and the channel of the bundle.
    source: Callable[..., Sequence[Expr]] = lambda *index: (True, *index)
    order: Sequence[int] = ()  # The axes as threads take them, which is best as the kernel has them.
    is_correction: Callable[..., Expr] | None = None  # From an index: whether that row holds the weights' corrections.

    @property
    def scratch(self) -> list[TensorSpec]:
        return [TensorSpec(_NAME, self.shape, self.packing.w.dtype)] if self.shape else []

    def array(self, kernel: Array, scratch: dict[str, Array]) -> Array:
        return scratch[_NAME] if self.shape else kernel

    def pack(self, kernel: Array, scratch: dict[str, Array], wanted: Expr = True) -> Array:
        """`wanted` is tested on the host."""
        if self.shape and wanted is not False:
            with k.when(wanted):
                self._copy(kernel, scratch[_NAME])
        return self.array(kernel, scratch)

    def _copy(self, kernel: Array, out: Array) -> None:
        packing, order = self.packing, self.order or range(len(self.shape))
        run = math.gcd(self.shape[-1], 8)  # In float32, a whole sector where it can be.
        grid = [*self.shape[:-1], self.shape[-1] // run]
        with k.launch(k.ceil_div(math.prod(grid), _THREADS), _THREADS) as (block, thread):
            number = k.let(block * _THREADS + thread)
            with k.when(number < math.prod(grid)):
                taken = dict(zip(order, k.unravel(number, [grid[axis] for axis in order])))
                *row, start = (taken[axis] for axis in range(len(grid)))
                values = k.local("values", run, out.dtype)
                for i in k.unrolled(run):
                    has_filter, *place = self.source(*row, start * run + i)
                    exists, index = packing.weight_index(kernel, *place)
                    value = k.let(k.select(k.all_of(has_filter, exists), kernel[index], tirx.const(0, out.dtype)))
                    values[i] = packing.operand(value)
                    if self.is_correction:
                        word = tirx.reinterpret("float32", correction(value, is_b=True))
                        values[i] = k.select(self.is_correction(*row), word, value)
                move(out, out.offset([*row, start * run], k.row_major(self.shape)), values, 0, run)


def by_filter(packing: Packing) -> Weights:
    """As [filter, tap, channel of the bundle]."""
    w = packing.w
    if packing.is_plain and w.kernel_layout == "OKI":
        return Weights(packing)
    return Weights(packing, (w.filters, w.taps, packing.bundle_width), order=(0, *_in_a_filter(packing, 1, 2)))


def by_column(packing: Packing) -> Weights:
    """As [bundle, tap, channel of the bundle, filter of the bundle], with the filters padded."""
    run = packing.filters.padded_run
    return Weights(
        packing,
        (packing.bundles, packing.w.taps, packing.bundle_width, run),
        lambda bundle, tap, column, member: (*packing.filters.unpacked(bundle * run + member), tap, column),
        (0, 3, *_in_a_filter(packing, 1, 2)),
    )


def _in_a_filter(packing: Packing, tap_axis: int, channel_axis: int) -> tuple[int, int]:
    return (channel_axis, tap_axis) if packing.w.kernel_layout == "OIK" else (tap_axis, channel_axis)
