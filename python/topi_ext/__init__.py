"""Fast, repeatable gradient and vision operators for TVM, as tensor expressions in the style of TOPI."""

from typing import TYPE_CHECKING, Any

from . import _cudart, autotvm, cuda, strategy  # noqa: F401  The first must come before TVM.
from ._version import VERSION as __version__
from .ops.catalog import OPERATORS as _OPERATORS

_FUNCTIONS = {one.name: one.published(__name__, one.define) for operator in _OPERATORS for one in operator.functions}
globals().update(_FUNCTIONS)
__all__ = ["__version__", "autotvm", "cuda", "strategy"]
__all__ += sorted(_FUNCTIONS)


def _extract_from_relax(*args: Any) -> list[autotvm.task.Task]:
    from .relax.extract import extract_tasks  # On first use, since importing it registers ops with TVM.

    return extract_tasks(*args)


autotvm.task.EXTRACTORS["relax"] = _extract_from_relax

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...
