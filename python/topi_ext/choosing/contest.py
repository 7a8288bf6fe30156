"""Times a recurring layer's candidates on its own tensors."""

import contextlib
import math

from .. import strategy
from ..autotvm.candidates import candidates, floor_seconds, library_candidates
from ..runtime.faults import as_machine_error
from . import guess, verdicts
from .pending import Pending
from .request import Bench, Request, Running
from .verdicts import Verdict

# A kernel this near its floor cannot be beaten by much. The second term is what any launch takes.
_NEAR_FLOOR, _LAUNCH_US = 1.1, 4.0
# From so many microseconds a step that could be saved, so many candidates are built.
_BUILDS = ((0.0, 3), (15.0, 6), (60.0, 10))
_ENGINES = 10  # As many as PyTorch's benchmark mode tries.
# Stock wins ties. A kernel that other shapes will share on one shape's evidence must win by more.
_MARGIN, _SHARED_MARGIN = 1.02, 1.1
_LIBRARY_HOST_US = 15.0  # We call a library's engine through Python, where a rerouted call otherwise needs none.


class Contest:
    """It times what runs now, builds candidates if they could save enough, and then times them all."""

    def __init__(self, request: Request, running: Running, builds: list[Pending]) -> None:
        """`builds` are under way already."""
        self.leader, self.is_over = running, False
        self._request, self._builds, self._tries_engines = request, builds, False
        self._entrants = [running] if running.kernel else []
        self._engines: list[Running] = []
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
        for rank, choice in enumerate(candidates(task, most) if most else (), 1):
            if choice.config not in known and not guess.is_catch_all(self._request, choice.config):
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
            self._engines = self._load_engines() if self._tries_engines else []
            self._race(bench)
            self._end()

    def _load_engines(self) -> list[Running]:
        task, found = strategy.create_task(self._request.workload, self._request.target), []
        for config, reason in library_candidates(task, _ENGINES):
            with contextlib.suppress(RuntimeError):
                found.append(Running(self._request.load(task, config), config.implementation, reason, config))
        return found

    def _race(self, bench: Bench) -> None:
        request, ours = self._request, [*self._entrants, *self._engines]
        times = bench.microseconds([None] * request.has_stock + [one.kernel for one in ours])
        stock_us = times.pop(0) if request.has_stock else math.inf
        handicaps = [0.0] * len(self._entrants) + [_LIBRARY_HOST_US * request.replaces_stock] * len(self._engines)
        costs = [time + handicap for time, handicap in zip(times, handicaps)]
        cost, our_us, best = min(zip(costs, times, range(len(ours))), default=(math.inf, math.inf, 0))
        if min(cost, stock_us) < math.inf:  # Else nothing could run, say for want of memory.
            winner = ours[best] if cost * _MARGIN < stock_us else None
            self.leader = measured(winner, *(None if time == math.inf else time for time in (our_us, stock_us)))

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
    return winner._replace(reason="the fastest when measured", our_us=our_us, stock_us=stock_us)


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
