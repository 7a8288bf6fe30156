"""Times a recurring layer's candidates on its own tensors."""

import contextlib
import math

from .. import strategy
from ..autotvm.candidates import candidates, default_beside, floor_seconds, library_candidates
from ..autotvm.task import Task
from ..runtime.faults import as_machine_error
from . import guess, verdicts
from .pending import Pending
from .request import Bench, Request, Running
from .verdicts import Verdict

# A kernel this near its floor cannot be beaten by much. The second term is what any launch takes.
_NEAR_FLOOR, _LAUNCH_US = 1.1, 4.0
# From so many microseconds a step that could be saved, so many candidates are built.
_BUILDS = ((0.0, 3), (15.0, 6), (60.0, 10))
_DEFAULT_FROM_US = 15.0  # From so many, the first candidate's implementation also enters its default.
_ENGINES = 10  # As many as PyTorch's benchmark mode tries.
# Stock wins ties. A kernel that other shapes will share on one shape's evidence must win by more.
_MARGIN, _SHARED_MARGIN = 1.02, 1.1
_PYTHON_HOST_US = 15.0  # Some engines are called through Python, where a rerouted call otherwise needs none.
# The others may be the very kernels that stock runs, by a shorter way. So they win ties, to within the timer's noise.
_NOISE_US = 0.5


class Contest:
    """It times what runs now, builds candidates if they could save enough, and then times them all."""

    def __init__(self, request: Request, running: Running, builds: list[Pending]) -> None:
        """`builds` are under way already."""
        self.leader, self.is_over = running, False
        self._request, self._builds, self._tries_engines = request, builds, False
        self._entrants = [running] if running.kernel else []
        self._native_engines = self._load_engines(call_python=False) if request.uses_libraries else []
        self._python_engines: list[Running] = []
        self.fault: Exception | None = None  # Of the machine, which kept a candidate from being built.

    def open(self, bench: Bench, calls_a_step: float, is_recorded: bool) -> None:
        """A record's kernel won a search, so none of our others is built to beat it."""
        request = self._request
        self._race(bench)
        best = min(time or math.inf for time in (self.leader.our_us, self.leader.stock_us))
        floor = floor_seconds(request.workload, request.target) * 1e6 * _NEAR_FLOOR + _LAUNCH_US
        if (saving := calls_a_step * (best - floor)) > 0:
            self._tries_engines = request.uses_libraries and not request.stock_times_engines
            self._build_candidates(0 if is_recorded else max(n for least, n in _BUILDS if saving >= least), saving)
        if self._builds or self._tries_engines:
            self.advance(bench)
        else:
            self._end()

    def _build_candidates(self, most: int, saving: float) -> None:
        task = strategy.create_task(self._request.workload, self._request.target, externs=False)
        known = {entrant.own_config for entrant in self._entrants} | {build.own_config for build in self._builds}
        choices = candidates(task, most) if most else []
        if choices and saving >= _DEFAULT_FROM_US and (default := default_beside(task, choices[0])):
            choices.append(default)
        for rank, choice in enumerate(choices, 1):
            if choice.config not in known and not guess.is_catch_all(self._request, choice.config):
                known.add(choice.config)
                self._builds.append(Pending(self._request, task, [choice], worth=saving / rank))

    def advance(self, bench: Bench) -> None:
        """Ends it, once every build has."""
        for build in list(self._builds):
            try:
                if not (running := build.poll()):
                    continue
                self._entrants.append(running)
            except Exception as error:  # The others remain.
                self.fault = self.fault or as_machine_error(error)
            self._builds.remove(build)
        if not self._builds:
            self._python_engines = self._load_engines(call_python=True) if self._tries_engines else []
            self._race(bench)
            self._end()

    def _load_engines(self, call_python: bool) -> list[Running]:
        workload, target, found = self._request.workload, self._request.target, []
        templates = (one.template for one in strategy.get_strategy(workload, target).implementations)
        task = Task(workload, target, [one for one in templates if one.is_extern and one.calls_python == call_python])
        for config, reason in library_candidates(task, _ENGINES):
            with contextlib.suppress(RuntimeError):
                found.append(Running(self._request.load(task, config), config.implementation, reason, config))
        return found

    def _race(self, bench: Bench) -> None:
        request, ours = self._request, [*self._entrants, *self._native_engines, *self._python_engines]
        times = bench.microseconds([None] * request.has_stock + [one.kernel for one in ours])
        stock_us = times.pop(0) if request.has_stock else math.inf
        if min([stock_us, *times]) == math.inf:  # Nothing could run, say for want of memory.
            return
        costs = [
            time + _PYTHON_HOST_US * (request.replaces_stock and one in self._python_engines)
            for one, time in zip(ours, times)
        ]
        ranked = sorted(zip(costs, times, ours), key=lambda entry: entry[0])
        winners = ((one, time) for cost, time, one in ranked if self._displaces_stock(one, cost, stock_us))
        winner, our_us = next(winners, (None, ranked[0][1] if ranked else math.inf))
        self.leader = measured(winner, *(None if time == math.inf else time for time in (our_us, stock_us)))

    def _displaces_stock(self, one: Running, cost: float, stock_us: float) -> bool:
        if self._request.replaces_stock and one in self._native_engines:
            return cost < stock_us * _MARGIN + _NOISE_US
        return cost * _MARGIN < stock_us

    def _end(self) -> None:
        self.is_over, (kernel, _, _, config, our_us, stock_us) = True, self.leader
        # Nothing is kept that a fault of the machine decided, nor a shared kernel, which has no config for this shape.
        if (config or not kernel) and (our_us or stock_us) and not self.fault:
            verdicts.keep(self._request, self._request.workload, Verdict(config, our_us, stock_us))


def measured(winner: Running | None, our_us: float | None, stock_us: float | None) -> Running:
    if winner is None:
        winner = Running.stock(
            "ours was no faster when measured" if our_us else "measured, and there is little to gain"
        )
        return winner._replace(our_us=our_us, stock_us=stock_us)
    is_tie = our_us and stock_us and our_us * _MARGIN >= stock_us
    reason = "as fast as stock when measured, and quicker to launch" if is_tie else "the fastest when measured"
    return winner._replace(reason=reason, our_us=our_us, stock_us=stock_us)


def check_shared(request: Request, shared: Running, bench: Bench) -> Running:
    """A bucket's kernel is timed against stock on the first of its shapes that runs it."""
    stand_in = request.workload.stand_in()
    if not (verdict := verdicts.find(request, stand_in)):
        stock_us, our_us = bench.microseconds([None, shared.kernel])
        if math.inf in (stock_us, our_us):
            return Running.stock("ours failed its trial")
        verdicts.keep(request, stand_in, verdict := Verdict(None, our_us, stock_us))
    if float(verdict.our_us or math.inf) * _SHARED_MARGIN < float(verdict.stock_us or 0):
        return shared
    return Running.stock("our kernel for any size was no faster, on a like shape")
