"""What runs one pass at one shape, and how often: the stock kernel, or one of ours."""

import array
import collections
import contextlib
import functools
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..autotvm.dispatch import DispatchContext
from ..autotvm.workers import last_line
from ..choosing.chooser import Chooser, warn_once
from ..choosing.request import Request, Running
from . import tape
from .kernel import Kernel, Signature
from .tensors import Flags, dtype_name
from .timing import Run, TensorBench

if TYPE_CHECKING:
    from .call import Call

SERVED_DEVICES = {"cuda"}  # Where calls are rerouted. Our CPU schedules are slower than PyTorch's.
_MOST_ROUTES = 20_000
ledger: collections.deque["Route"] = collections.deque(maxlen=_MOST_ROUTES)  # Oldest first.


class Route:
    """`signature` is None where we have no operator for a rerouted call, and `running` then says why."""

    enabled = False  # Whether `enable()` is in force. A compiled graph keeps its rerouted calls after it.

    def __init__(self, call: "Call", flags: Flags, shapes: Any, first: Tensor, signature: Signature | str) -> None:
        self.call, self.flags, self.shapes, self.dtype = call, flags, shapes, dtype_name(first.dtype)
        self.calls = array.array("q", [0, 0])  # On the stock kernel and on ours. Native code counts here too.
        self.reported = (0, 0)  # Those that came before the last `report(clear=True)`.
        self.signature = None if isinstance(signature, str) else signature
        self.op = self.signature.workload.op if self.signature else call.operator.name
        self._chooser: Chooser | None = None
        if isinstance(signature, str):
            self._running = Running.stock(f"not supported: {signature}")
        elif call.rerouted and first.device.type not in SERVED_DEVICES:
            self._running = Running.stock("PyTorch's CPU kernels are faster")
        elif not signature.workload.batch:
            self._running = Running.stock("an empty batch")
        else:
            try:
                self._chooser = Chooser(self._request(signature))
            except Exception as error:  # Such as that the driver is too old.
                if not call.rerouted:
                    raise
                self._running = Running.stock(f"ours cannot run: {last_line(error)}")
                warn_once(error)

    def _request(self, signature: Signature) -> Request:
        call, flags, is_served = self.call, self.flags, signature.device.type in SERVED_DEVICES
        return Request(
            signature.workload,
            signature.target,
            load=functools.partial(Kernel, signature=signature),
            deterministic=flags.deterministic,
            measures=is_served,
            replaces_stock=call.rerouted,
            has_stock=call.rerouted or (is_served and flags.uses_cudnn and call.stock_stands_in(signature.workload)),
            stock_reason=call.stock_reason(signature.workload),
            uses_libraries=flags.uses_cudnn,
            stock_times_engines=flags.benchmarks_cudnn and (call.rerouted or call.stock_stands_in(signature.workload)),
            conditions=[
                call.rerouted,
                signature.extras,
                signature.promised,
                flags.uses_cudnn,
                flags.benchmarks_cudnn,
            ],
            versions=[torch.__version__, torch.backends.cudnn.version() if signature.device.type == "cuda" else None],
        )

    def running(self) -> Running:
        """What the next call would run, once the builds that have ended are taken up."""
        if chooser := self._chooser:
            return chooser.collect()
        return self._running

    def take_call(self, first: Tensor, run: Run) -> Kernel | None:
        """Counts a call, and gives the kernel that is to make it. None stands for the stock one."""
        if self.call.rerouted and not Route.enabled:
            return None
        if chooser := self._chooser:
            with torch.cuda.device(first.device) if first.is_cuda else contextlib.nullcontext():
                self._running = chooser.advance(TensorBench(first, run, self.call.rerouted))
            if chooser.is_final:
                self._chooser = None
        kernel = self._running.kernel
        self.calls[kernel is not None] += 1
        if noted := tape.thread.tape:
            noted.counters.append((self.calls, int(kernel is not None)))
            noted.is_final &= self._chooser is None
        return kernel


class _Known:
    """The routes under one set of logs."""

    def __init__(self) -> None:
        self.by_call: dict[Hashable, Route] = {}  # By all that a call shows of itself.
        self._by_work: dict[Hashable, Route] = {}  # Calls that differ only in strides share one.

    def add(self, key: Hashable, route: Route) -> Route:
        if len(self.by_call) >= _MOST_ROUTES:
            self.by_call.clear()
            self._by_work.clear()
        signature = route.signature
        work = (signature.workload.code_key, signature[1:], route.flags, route.call.rerouted) if signature else key
        if (shared := self._by_work.setdefault(work, route)) is route:
            ledger.append(route)
        return self.by_call.setdefault(key, shared)


def known() -> _Known:
    return DispatchContext.current.cache(_Known)
