"""Takes a request from its first call to its final kernel."""

import contextlib
import itertools
import threading
import warnings
from collections.abc import Iterator

from .. import strategy
from ..autotvm.candidates import recorded_choice
from ..autotvm.dispatch import Choice, DispatchContext
from ..autotvm.task import Task
from ..autotvm.workers import last_line
from ..runtime.measuring import measuring_is_on
from . import builds, contest, guess, verdicts
from .contest import Contest
from .layers import layer_of
from .pending import Pending
from .request import BEING_BUILT, Bench, Request, Running

_RECURRING_CALLS = 3  # After this many calls a shape is worth measuring, and a kernel of its own.
_lock = threading.RLock()
_warned: set[str] = set()


class _Steps:
    """The first request of a program is mostly made once a step, so its calls count the steps."""

    first: "Chooser | None" = None


class Chooser:
    """A request with no stock kernel to run meanwhile waits for its first build."""

    def __init__(self, request: Request) -> None:
        self._request, self._workload, self._calls = request, request.workload, 0
        self._running = BEING_BUILT
        self._pending: Pending | None = None
        self._contest: Contest | None = None
        self._verdict: verdicts.Verdict | None = None
        self._measures = self._is_recorded = self._has_own_kernel = False
        self._is_undecided = False  # Whether there is more to do, should the shape recur.
        self._is_unchecked = False  # Whether a shared kernel has yet to be held to the stock one's time.

    @property
    def is_final(self) -> bool:
        return bool(self._calls) and not (self._pending or self._contest or self._is_undecided or self._is_unchecked)

    def advance(self, bench: Bench) -> Running:
        """Counts a call, and says what is to make it."""
        is_capturing = bench.is_capturing
        with self._guarded():
            if not self._calls:
                self._start()
            self._calls += 1
            # A graph keeps its kernel for good, and a deterministic run must not depend on what the cache holds.
            self.collect(wait=is_capturing or self._request.deterministic)
            if not is_capturing and (bench.may_block or not self._measures):
                self._decide(bench)
        return self._running

    def collect(self, wait: bool = False) -> Running:
        """Takes up a kernel whose build has ended."""
        with self._guarded():
            if self._pending and (running := self._pending.poll(wait)):
                self._pending = None
                self._take(running)
        return self._running

    def _take(self, running: Running) -> None:
        is_verdicts = self._verdict and self._verdict.config == running.own_config
        self._running = contest.measured(running, *self._verdict[1:]) if self._verdict and is_verdicts else running
        self._is_unchecked = self._measures and self._request.replaces_stock and not running.own_config

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        with _lock:
            try:
                yield
            except Exception as error:
                if not (self._request.replaces_stock or self._calls):
                    raise
                self._calls, self._pending, self._contest = self._calls or 1, None, None
                self._is_undecided = self._is_unchecked = False
                if not self._running.kernel:
                    self._running = Running.stock(f"ours cannot run: {last_line(error)}")
                    warn_once(error)

    def _start(self) -> None:
        request, workload, steps = self._request, self._workload, DispatchContext.current.cache(_Steps)
        steps.first = steps.first or self
        self._measures = request.measures and not request.deterministic and measuring_is_on()
        self._verdict = verdicts.find(request, workload) if self._measures else None
        if self._verdict:
            return self._follow(self._verdict)
        reason = guess.library_reason(request)
        is_unproven = bool(reason) and workload.plain is not workload  # The library won without what ours can fuse.
        self._is_recorded = DispatchContext.current.is_logged(request.target, workload) and not is_unproven
        self._is_undecided = not request.deterministic and (self._measures or request.replaces_stock)
        if reason and not request.replaces_stock and request.uses_libraries:
            # A direct call runs a recorded engine itself. Stock would not choose alike in every run if it timed them.
            task = strategy.create_task(workload, request.target)
            choice = recorded_choice(task)
            if choice or not request.has_stock or (request.deterministic and request.stock_times_engines):
                self._is_undecided = self._measures and (is_unproven or not choice)
                return self._fetch(task, choice or DispatchContext.current.choose(task, timed=False))
        if not (self._is_recorded or request.deterministic) and request.replaces_stock:
            reason = reason or request.stock_reason
        if reason and request.has_stock:
            self._running, self._is_undecided = Running.stock(reason), self._measures
        elif self._is_recorded or not (request.deterministic or layer_of(request).shapes_with_own_kernels):
            self._start_on_own_kernel()
        else:
            self._start_on_shared_kernel()

    def _follow(self, verdict: verdicts.Verdict) -> None:
        if verdict.config is None:
            self._running = contest.measured(None, *verdict[1:])
            return
        task = strategy.create_task(self._workload, self._request.target, externs=self._request.uses_libraries)
        if not task.is_legal(verdict.config):
            return self._start_on_own_kernel()
        self._fetch(task, Choice(verdict.config, "measured by an earlier process"))

    def _start_on_own_kernel(self) -> None:
        """Most layers only ever see one shape, so the first gets a kernel of its own, which is faster."""
        request, layer = self._request, layer_of(self._request)
        is_first = not layer.shapes_with_own_kernels
        self._has_own_kernel = self._is_recorded or layer.spend_on_a_shape()
        self._is_undecided &= self._measures and (request.replaces_stock or not self._is_recorded)
        if is_first and not (request.replaces_stock or self._is_recorded):
            # Built meanwhile, this one takes any further size at once.
            task, choice = strategy.select_kernel(self._workload.unaligned(), request.target, externs=False)
            if task.workload.typical is not task.workload:
                layer.shared[task.workload] = task, choice
                builds.submit(task, choice.config)
        self._fetch(*strategy.select_implementation(self._workload, request.target, externs=False))

    def _start_on_shared_kernel(self) -> None:
        request, layer, stand_in = self._request, layer_of(self._request), self._workload.stand_in()
        for task, choice in () if request.deterministic else layer.serving(self._workload):
            if running := Pending(request, task, [choice]).poll():
                self._take(running)
                if task.workload == stand_in or not layer.is_common(stand_in):
                    return
                break
        task, choice = strategy.select_kernel(self._workload, request.target, externs=False)
        if task.workload != self._workload:
            layer.shared[task.workload] = task, choice
        elif self._running.kernel:
            return
        elif not request.deterministic:
            self._has_own_kernel = layer.spend_on_a_shape()
            if request.has_stock and not self._has_own_kernel:
                self._running = Running.stock(
                    "each shape would need a build of its own, and this layer has had too many"
                )
                self._is_undecided = False
                return
        self._fetch(task, choice, may_wait=not (self._measures and request.has_stock))

    def _fetch(self, task: Task, first: Choice, may_wait: bool = True) -> None:
        request = self._request
        if request.replaces_stock and not self._verdict and (reason := guess.objection(request, first.config)):
            self._running = Running.stock(reason)
            return
        others = (one for one in DispatchContext.current.choices(task, timed=False) if one.config != first.config)
        if task.workload != self._workload:
            others = (
                one
                for one in others
                if task.templates[one.config.implementation].resizes(one.config, task.workload, self._workload)
            )
        pending = Pending(request, task, itertools.chain([first], others))
        if may_wait and not (request.replaces_stock or self._running.kernel):
            self._take(pending.build_here())
        else:
            self._pending = pending

    def _decide(self, bench: Bench) -> None:
        request = self._request
        if self._is_unchecked:
            self._running, self._is_unchecked = contest.check_shared(request, self._running, bench), False
        if self._contest:
            self._contest.advance(bench)
        elif self._is_undecided and self._calls >= _RECURRING_CALLS:
            self._is_undecided = False
            if not (self._has_own_kernel or layer_of(request).spend_on_a_shape()):
                return
            if not self._measures:
                if not self._has_own_kernel:
                    self._fetch(*strategy.select_implementation(self._workload, request.target, externs=False))
                return
            awaited = [self._pending] if self._pending and self._pending.own_config else []
            self._pending, self._contest = None, Contest(request, self._running, awaited)
            first = DispatchContext.current.cache(_Steps).first or self
            self._contest.open(bench, max(1.0, self._calls / max(1, first._calls)), self._is_recorded)
        if self._contest:
            self._running = self._contest.leader
            if self._contest.fault:
                raise self._contest.fault
            self._contest = None if self._contest.is_over else self._contest


def warn_once(error: Exception) -> None:
    if not _warned:
        _warned.add(cause := last_line(error))
        warnings.warn(f"topi_ext leaves calls to PyTorch's own kernels: {cause}", stacklevel=2)
