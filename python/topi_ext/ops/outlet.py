"""Where a kernel's sums go: through the epilogue, into the result."""

from collections.abc import Sequence
from typing import NamedTuple

from ..kernels import builder as k
from ..kernels.builder import Array, Expr
from . import epilogue
from .epilogue import Epilogue, Reads


class Outlet(NamedTuple):
    """A kernel's result, and the operands of its epilogue."""

    result: Array
    steps: Epilogue
    operands: Sequence[Array]

    @classmethod
    def of(cls, steps: Epilogue, arrays: Sequence[Array]) -> "Outlet":
        """From a kernel's last arguments."""
        return cls(arrays[-1], steps, arrays[:-1])

    def finished(self, value: Expr, exists: Expr, channel: Expr, index: Expr) -> Expr:
        """The epilogue of one sum, which goes to `index` of the result if it `exists`."""
        operands = [
            k.select(exists, array[channel if kind is Reads.CHANNELS else index], k.cast(0, array.dtype))
            for array, kind in zip(self.operands, epilogue.operand_kinds(self.steps))
        ]
        return epilogue.apply(self.steps, value, operands)
