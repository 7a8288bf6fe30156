"""Takes a route from its first call to its final kernel."""

import collections
import contextlib
import itertools
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from .. import strategy
from ..autotvm.dispatch import Choice, DispatchContext
from ..autotvm.task import Task
from ..autotvm.workers import last_line
from . import builds
from .kernel import Signature
from .pending import Pending, Running
from .tensors import Flags, is_capturing

if TYPE_CHECKING:
    from .call import Call

_RECURRING_CALLS = 3  # After this many calls a shape is worth a kernel of its own.
_SHAPES_PER_LAYER = 8  # No more of a layer's shapes get one.
_CATCH_ALL_PRIORITY = 1
_lock = threading.RLock()
_warned: set[str] = set()


class _OwnKernels(collections.Counter[Any]):
    """How many of each layer's shapes have been given a kernel of their own."""


class Chooser:
    """A direct call waits for its first kernel. A rerouted one runs the stock kernel meanwhile, and if ours fails."""

    def __init__(self, call: "Call", flags: Flags, signature: Signature) -> None:
        self._call, self._flags, self._signature, self._workload = call, flags, signature, signature.workload
        self._running = Running.stock("ours is being built")
        self._pending: Pending | None = None
        self._calls, self._has_started, self._may_specialise = 0, False, False

    @property
    def is_final(self) -> bool:
        return self._has_started and not (self._pending or self._may_specialise)

    def advance(self, one: Any, tensors: Sequence[torch.Tensor], shapes: Sequence[Any]) -> Running:
        in_graph = is_capturing(tensors[0])
        with self._guarded():
            if not self._has_started:
                self._choose_first()
            self._calls += 1
            if self._may_specialise and self._calls >= _RECURRING_CALLS and not (self._pending or in_graph):
                self._may_specialise = False
                if self._may_have_own_kernel():
                    self._fetch(*strategy.select_implementation(self._workload, self._signature.target))
        # A graph would keep the stock kernel for good, and a deterministic run must not depend on what the cache holds.
        return self.collect(wait=in_graph or self._flags.deterministic)

    def collect(self, wait: bool = False) -> Running:
        with self._guarded():
            if self._pending and (running := self._pending.poll(wait)):
                self._running, self._pending = running, None
        return self._running

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        with _lock:
            try:
                yield
            except Exception as error:
                if not (self._call.rerouted or self._running.kernel):
                    raise
                self._has_started, self._pending, self._may_specialise = True, None, False
                if not self._running.kernel:
                    self._running = Running.stock(f"ours cannot run: {last_line(error)}")
                    warn_once(error)

    def _choose_first(self) -> None:
        workload, target = self._workload, self._signature.target
        is_logged = DispatchContext.current.is_logged(target, workload)
        if self._call.rerouted and not is_logged and (reason := self._stock_reason()):
            self._running = Running.stock(reason)
        elif is_logged or (not self._flags.deterministic and self._is_first_shape()):
            self._fetch(*strategy.select_implementation(workload, target))
            if not (is_logged or self._call.rerouted):
                shared, choice = strategy.select_kernel(workload, target)
                if shared.workload != workload:
                    builds.submit(shared, choice.config)
        else:
            shared, choice = strategy.select_kernel(workload, target)
            is_own = shared.workload == workload
            if is_own and self._call.rerouted and not (self._flags.deterministic or self._may_have_own_kernel()):
                self._running = Running.stock(
                    "each shape would need a build of its own, and this layer has had too many"
                )
            else:
                self._fetch(shared, choice)
                self._may_specialise = self._call.rerouted and not (is_own or self._flags.deterministic)
        self._has_started = True

    def _stock_reason(self) -> str | None:
        if strategy.get_strategy(self._workload, self._signature.target).implementations[0].template.is_extern:
            return "cuDNN suits such layers, and no record says that ours is faster"
        return None if self._flags.deterministic else self._call.stock_reason(self._workload)

    def _fetch(self, task: Task, first: Choice) -> None:
        if self._call.rerouted and (reason := self._objection(task, first)):
            self._running, self._may_specialise = Running.stock(reason), False
            return
        others = (choice for choice in DispatchContext.current.choices(task) if choice.config != first.config)
        if task.workload != self._workload:
            others = (one for one in others if task.templates[one.config.implementation].resizable)
        pending = Pending(task, itertools.chain([first], others), self._signature)
        if self._call.rerouted:
            self._pending = pending
            self.collect()
        else:
            self._running = pending.build_here()

    def _objection(self, task: Task, choice: Choice) -> str | None:
        known = strategy.get_strategy(self._workload, task.target).implementations
        template, priority = next(one for one in known if one.template.name == choice.config.implementation)
        if template.is_extern:
            return "cuDNN is our choice too"
        # Of the stock kernels, only cuDNN's have deterministic forms.
        is_needed = self._flags.deterministic and not any(one.template.is_extern for one in known)
        if priority <= _CATCH_ALL_PRIORITY and len(known) > 1 and not is_needed:
            return f"only the slow {template.name} takes it"
        return None

    def _is_first_shape(self) -> bool:
        """Most layers only ever see one, so it gets a kernel of its own, which is faster."""
        return not DispatchContext.current.cache(_OwnKernels)[self._workload.layer_key] and self._may_have_own_kernel()

    def _may_have_own_kernel(self) -> bool:
        spent = DispatchContext.current.cache(_OwnKernels)
        spent[self._workload.layer_key] += 1
        return spent[self._workload.layer_key] <= _SHAPES_PER_LAYER


def warn_once(error: Exception) -> None:
    if not _warned:
        _warned.add(cause := last_line(error))
        warnings.warn(f"topi_ext leaves calls to PyTorch's own kernels: {cause}", stacklevel=2)
