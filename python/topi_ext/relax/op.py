"""topi_ext's operators as Relax ops. Each takes the arguments of the TE function of its name."""

from typing import TYPE_CHECKING, Any

from tvm import relax

from .layer import OPS

_FUNCTIONS = {op.function.name: op.function.published(__name__, op.call, relax.Expr) for op in OPS.values()}
globals().update(_FUNCTIONS)
__all__ = sorted(_FUNCTIONS)

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...
