"""Compute and schedule pairs, as in old TOPI. Each gives the implementation that the logs in force choose.

Every function `f` of `topi_ext` has its pair here, as `f` and `schedule_f`.
"""

from typing import TYPE_CHECKING, Any

from .ops.catalog import OPERATORS

_FUNCTIONS = [function for operator in OPERATORS for function in (*operator.functions, *operator.other_pairs)]
_PAIRS = {
    **{function.name: function.published(__name__, function.compute) for function in _FUNCTIONS},
    **{f"schedule_{function.name}": function.schedule for function in _FUNCTIONS},
}
globals().update(_PAIRS)
__all__ = sorted(_PAIRS)

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...
