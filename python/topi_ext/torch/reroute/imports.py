"""Reaches another library's modules whether they were imported before `enable()` or are after it."""

import contextlib
import importlib.machinery
import re
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any


def for_modules(undo: contextlib.ExitStack, names: re.Pattern[str], change: Callable[[ModuleType], None]) -> None:
    """Changes each module with such a name now, and each later one as soon as it has run, until `undo` is closed."""
    for name, module in list(sys.modules.items()):
        if names.fullmatch(name) and isinstance(module, ModuleType):
            change(module)
    sys.meta_path.insert(0, watcher := _Watcher(names, change))
    undo.callback(watcher.stop)


class _Watcher:
    """A finder that leaves the finding to the others."""

    def __init__(self, names: re.Pattern[str], change: Callable[[ModuleType], None]) -> None:
        self._names, self._change = names, change

    def stop(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if not self._names.fullmatch(name) or self not in sys.meta_path:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(
            filter(None, (one.find_spec(name, path, target) for one in later if hasattr(one, "find_spec"))), None
        )
        if spec and isinstance(spec.loader, importlib.machinery.SourceFileLoader):  # Other loaders may be shared.
            self._watch(spec.loader)
        return spec

    def _watch(self, loader: Any) -> None:
        execute = loader.exec_module

        def execute_and_change(module: ModuleType) -> None:
            loader.exec_module = execute
            execute(module)
            if self in sys.meta_path:
                self._change(module)

        loader.exec_module = execute_and_change
