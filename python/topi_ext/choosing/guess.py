"""Where the stock kernel runs as long as nothing has been measured."""

from .. import strategy
from ..autotvm.dispatch import DispatchContext
from ..autotvm.space import ConfigEntity
from .request import Request


def _implementations(request: Request) -> list[strategy.Implementation]:
    return strategy.get_strategy(request.workload, request.target).implementations


def library_reason(request: Request) -> str | None:
    """Why the library that stock calls is likely to be the fastest. It takes far less time than a look-up."""
    libraries = {one.template.name: one.template.library for one in _implementations(request)}
    if recorded := DispatchContext.current.best_record(request.target, request.workload):
        return f"{library} won in the logs" if (library := libraries.get(recorded.implementation)) else None
    if _implementations(request)[0].template.is_extern:
        return "cuDNN suits such layers, and ours is not measured"
    return None


def is_catch_all(request: Request, config: ConfigEntity) -> bool:
    """Whether it is the slow implementation that takes what the others decline."""
    *others, last = _implementations(request)
    return bool(others) and last.template.name == config.implementation


def objection(request: Request, config: ConfigEntity) -> str | None:
    # Of the stock kernels, only the libraries' have deterministic forms.
    is_needed = request.deterministic and not any(one.template.is_extern for one in _implementations(request))
    return (
        f"only the slow {config.implementation} takes it" if is_catch_all(request, config) and not is_needed else None
    )
