"""Output pixels in small patches, whose samples lie close together and so share the cache."""

import math

from ...kernels import builder as k
from ...kernels.builder import Expr
from ...kernels.registers import held
from ...runtime.lengths import typical

_SQUARE, _LEAST = 64, 16  # A patch is pieces of such a size side by side, which leaves fewer pixels over at the edges.


class Patches:
    """Patches of `size` pixels, a power of two. Lines are counted through all the images."""

    def __init__(self, images: Expr, out_size: tuple[Expr, ...], size: int) -> None:
        self.size = size
        self._lengths = (images * math.prod(out_size[:-1]), out_size[-1])
        self.width, row = min(size, 8), typical(out_size[-1])
        while k.round_up(row, self.width) > (1.04 if self.width > 4 else 1.2) * row:
            self.width //= 2
        lines, self._piece = typical(self._lengths[0]), min(size, _SQUARE)
        while self._piece > max(_LEAST, 2 * self.width) and k.round_up(lines, self._piece // self.width) > 1.03 * lines:
            self._piece //= 2
        self._shape = (self._piece // self.width, self.width)
        self._grid = [k.ceil_div(length, side) for length, side in zip(self._lengths, self._shape)]
        self.count = k.ceil_div(math.prod(self._grid) * self._piece, size)
        self.use = typical(math.prod(self._lengths)) / typical(self.count * size)

    def pixel(self, patch: Expr, member: Expr) -> tuple[Expr, Expr]:
        """Whether a patch has this pixel, and its flat index through the images, or else that of a neighbour."""
        pieces = self.size // self._piece
        piece, *within = k.unravel(held(member), [pieces, *self._shape])
        corner = k.unravel(held(patch * pieces + piece if pieces > 1 else patch), self._grid)
        line, x = (held(block * side + at) for block, side, at in zip(corner, self._shape, within))
        lines, width = self._lengths
        ragged = width % self.width != 0
        flat = k.minimum(line, lines - 1) * width + (k.minimum(x, width - 1) if ragged else x)
        return k.all_of(line < lines, k.any_of(not ragged, x < width)), held(flat)
