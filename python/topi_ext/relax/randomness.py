"""Dropout and other draws in a function that has no generator: a hash of its arguments takes that one's place."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from tvm import relax, te, tirx

from ..runtime.workload import accumulator
from .translation import dtype_of, exported_arguments

_SAMPLES = 64  # Elements of each argument that enter the seed.
_FACTOR = 0x45D9F3B


def _mixed(bits: Any) -> Any:
    """A hash of an int64's low 32 bits. No product overflows, as TVM's simplifier takes for granted."""
    low = tirx.const(2**32 - 1, "int64")
    bits = bits & low
    for _ in range(2):
        bits = ((bits ^ (bits >> 16)) * _FACTOR) & low
    return bits ^ (bits >> 16)


def _element(tensor: te.Tensor, flat: Any) -> Any:
    shape = [int(length) for length in tensor.shape]
    return tensor(*(flat // math.prod(shape[axis + 1 :]) % length for axis, length in enumerate(shape)))


def _seed(*tensors: te.Tensor) -> te.Tensor:
    sample = te.reduce_axis((0, _SAMPLES), "sample")
    place, hashes = sample.var.astype("int64"), []
    for number, tensor in enumerate(tensors):
        count = math.prod(map(int, tensor.shape))
        # At even steps they could all be the same corner of each image, which padding makes constant.
        flat = place * count // _SAMPLES + _mixed(place + 1) % max(1, count // _SAMPLES)
        value = _element(tensor, flat).astype("float32")
        bits = tirx.reinterpret("int32", value).astype("int64")
        hashes.append(_mixed(bits + (place + number * _SAMPLES) * _FACTOR))
    return te.compute((1,), lambda _: te.sum(sum(hashes), sample), "seed")


def _uniform(seed: te.Tensor, shape: Sequence[int], draw: int) -> te.Tensor:
    key = te.compute((1,), lambda _: _mixed(seed[0] + tirx.const(draw * _FACTOR, "int64")), "key")

    def element(*at: Any) -> Any:
        steps = (one.astype("int64") * math.prod(shape[axis + 1 :]) for axis, one in enumerate(at))
        bits = _mixed(_mixed(sum(steps, tirx.const(0, "int64"))) + key[0])
        return (bits >> 8).astype("float32") * tirx.const(2.0**-24, "float32")

    return te.compute(shape, element, "uniform")


class Draws:
    """Converters for an exported program's random operators. `sources` names the arguments that make the seed."""

    def __init__(self, sources: Sequence[str]) -> None:
        self._sources, self._count = sources, 0
        self._seed: relax.Var | None = None

    def converters(self) -> dict[str, Callable[..., relax.Expr]]:
        return {
            "native_dropout.default": self._dropout,
            **dict.fromkeys(("bernoulli.p", "bernoulli.default"), self._bernoulli),
            **dict.fromkeys(("rand.default", "rand_like.default"), self._rand),
            **dict.fromkeys(("randn.default", "randn_like.default"), self._randn),
            "exponential.default": self._exponential,
        }

    def _draw(self, like: Any, importer: Any) -> relax.Expr:
        """float32 in [0, 1)."""
        bb = importer.block_builder
        if self._seed is None:
            named = {node.name: value for node, value in importer.env.items()}
            self._seed = bb.emit_te(_seed, *(named[name] for name in self._sources), primfunc_name_hint="seed")
        self._count += 1
        uniform = functools.partial(_uniform, shape=list(like.shape), draw=self._count)
        return bb.emit(relax.op.grad.no_grad(bb.emit_te(uniform, self._seed, primfunc_name_hint="uniform")))

    def _rand(self, node: Any, importer: Any) -> relax.Expr:
        like = node.meta["val"]
        return importer.block_builder.emit(relax.op.astype(self._draw(like, importer), dtype_of(node)))

    def _unit_exponential(self, node: Any, importer: Any) -> relax.Expr:
        """Finite and above zero, since a Gumbel draw takes its logarithm."""
        return -relax.op.log(relax.op.maximum(self._draw(node.meta["val"], importer), relax.const(2.0**-25)))

    def _exponential(self, node: Any, importer: Any) -> relax.Expr:
        rate = relax.const(exported_arguments(node, importer)["lambd"], "float32")
        return importer.block_builder.emit(
            relax.op.astype(self._unit_exponential(node, importer) / rate, dtype_of(node))
        )

    def _randn(self, node: Any, importer: Any) -> relax.Expr:
        """By Box and Muller's transform."""
        radius = relax.op.sqrt(self._unit_exponential(node, importer) * relax.const(2.0))
        angle = self._draw(node.meta["val"], importer) * relax.const(math.tau)
        return importer.block_builder.emit(relax.op.astype(radius * relax.op.cos(angle), dtype_of(node)))

    def _bernoulli(self, node: Any, importer: Any) -> relax.Expr:
        given, like = exported_arguments(node, importer), node.meta["val"]
        chance = relax.const(given["p"], "float32") if "p" in given else relax.op.astype(given["input"], "float32")
        is_one = relax.op.less(self._draw(like, importer), chance)
        return importer.block_builder.emit(relax.op.astype(is_one, dtype_of(node)))

    def _dropout(self, node: Any, importer: Any) -> relax.Expr:
        given, bb = exported_arguments(node, importer), importer.block_builder
        x, rate = given["input"], given["p"] if given["train"] is not False else 0.0
        is_kept = bb.emit(
            relax.op.greater_equal(self._draw(node.meta["val"][0], importer), relax.const(rate, "float32"))
        )
        scale = relax.op.astype(is_kept, "float32") * relax.const(1 / (1 - rate) if rate < 1 else 0, "float32")
        wide = accumulator(str(x.ty.dtype))
        kept = relax.op.astype(relax.op.astype(x, wide) * relax.op.astype(scale, wide), x.ty.dtype)
        return relax.Tuple([bb.emit(kept), is_kept])
