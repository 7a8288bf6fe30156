"""The one way in which the gather templates store their sums: through the epilogue, then narrowed."""

from collections.abc import Callable, Sequence

from ...kernels import builder as k
from ...kernels.builder import Array, Expr
from ...kernels.images import RegisterRow
from ...kernels.memory import move, vector_width
from .. import epilogue
from ..epilogue import Reads
from ..outlet import Outlet


class RowStore:
    """Stores rows of a run of channels from `channel`, of which only `channels_left` may exist.

    It loads the run's part of each vector when it is made, once for all its rows.
    """

    def __init__(self, outlet: Outlet, row: RegisterRow, channel: Expr, channels_left: Expr | None = None) -> None:
        self._outlet, self._row, self._channel, self._left = outlet, row, channel, channels_left
        self._kinds = epilogue.operand_kinds(outlet.steps)
        self._vectors = {
            place: self._load_vector(outlet.operands[place])
            for place, kind in enumerate(self._kinds)
            if kind is Reads.CHANNELS
        }

    def _load_vector(self, array: Array) -> Array:
        row, held = self._row, k.local("vector", self._row.channels, array.dtype)
        width = vector_width(array.dtype, row.channels, row.channel_step, row.image.channels)
        for start in range(0, row.channels, width):
            move(held, start, array, self._channel + start, width, self._left is None or start < self._left)
        return held

    def write(self, image: Expr, pixel: Sequence[Expr], value: Callable[[Expr, Expr], Expr]) -> None:
        """The row from `pixel`, whose sums are `value(column, channel in the run)`."""
        row, (result, steps, operands), corner = self._row, self._outlet, [image, self._channel, *pixel]
        loaded = dict(self._vectors)
        for place in (place for place, kind in enumerate(self._kinds) if kind is Reads.IMAGE):
            loaded[place] = k.local("operand", row.size, operands[place].dtype)
            row.load(loaded[place], 0, operands[place], corner, True, self._left)
        done = k.local("done", row.size, result.dtype)
        for column in k.unrolled(row.size // row.channels):
            for c in k.unrolled(row.channels):
                at = row.index(column, c)
                own = [loaded[place][c if kind is Reads.CHANNELS else at] for place, kind in enumerate(self._kinds)]
                done[at] = epilogue.apply(steps, value(column, c), own)
        row.store(result, corner, done, self._left)
