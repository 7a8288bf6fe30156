"""Exported random operators outside a training step. TVM would draw once at import, or give zeros."""

from typing import Any

from tvm import relax

from ..translation import dtype_of, operator_name


def _refuse(node: Any, importer: Any) -> relax.Expr:
    raise ValueError("a Relax function has no random generator: pass the numbers as an input, or use training_step")


def _bernoulli(node: Any, importer: Any) -> relax.Expr:
    """Channel dropout and stochastic depth divide it by its chance. Like plain dropout, they then drop nothing."""
    like, chance = importer.retrieve_args(node)
    if not all(operator_name(user) == "div" and user.args[1] == chance for user in node.users):
        return _refuse(node, importer)
    return importer.block_builder.emit(relax.op.full_like(like, relax.const(chance, dtype_of(node))))


def _zeros(node: Any, importer: Any) -> relax.Expr:
    like = importer.retrieve_args(node)[0]
    return importer.block_builder.emit(
        relax.op.zeros(like if isinstance(like, list) else like.ty.shape, dtype_of(node))
    )


EXPORTED = dict.fromkeys(("randn.default", "randn_like.default", "exponential.default"), _refuse)
EXPORTED["bernoulli.p"] = _bernoulli
# For a module of which only the layers are wanted.
AS_ZEROS = dict.fromkeys((*EXPORTED, "bernoulli.default", "rand.default", "rand_like.default"), _zeros)
