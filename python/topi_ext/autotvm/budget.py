"""Shares a search among workloads: the next trials go where the most time can be saved."""

import math
import threading
import time
from collections import defaultdict
from collections.abc import Mapping

from .tuner import Tuner

_FIRST_TRIALS, _LATER_TRIALS = 6, 12
_HEADROOM = 1.25  # The best kernels so far are taken to be this far from the device's limits.


class TrialScheduler:
    """Hands tuners to threads. `counts` says how often each one's workload runs in a step.

    Without `seconds` each tuner gets one turn, of all the trials that it lacks.
    """

    def __init__(self, counts: Mapping[Tuner, int], trials: int | None, seconds: float | None) -> None:
        self.counts, self._trials = counts, trials or math.inf
        self.deadline = math.inf if seconds is None else time.monotonic() + seconds
        self._waiting, self._running = list(counts), 0
        self._changed = threading.Condition()

    def take(self) -> tuple[Tuner, int] | None:
        """A tuner and the trials for its turn, or None once all are done. `give_back` must follow."""
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or not self._running)
            if not self._waiting or time.monotonic() >= self.deadline:
                return None
            tuner, trials = self._waiting[0], self._trials
            if self.deadline < math.inf:
                tuner = self._most_promising()
                trials = min(trials, len(tuner.measured) + (_LATER_TRIALS if tuner.measured else _FIRST_TRIALS))
            self._waiting.remove(tuner)
            self._running += 1
            return tuner, int(max(0, trials - len(tuner.measured)))

    def give_back(self, tuner: Tuner, can_go_on: bool) -> bool:
        """Returns whether the tuner is done."""
        with self._changed:
            self._running -= 1
            if more := can_go_on and len(tuner.measured) < self._trials:
                self._waiting.append(tuner)
            self._changed.notify_all()
            return not more

    def _most_promising(self) -> Tuner:
        if untimed := [tuner for tuner in self._waiting if not tuner.measured]:
            return max(untimed, key=lambda tuner: self.counts[tuner] * tuner.task.workload.nbytes)
        floors = self.floors()

        def promise(tuner: Tuner) -> float:
            # The gain of one more trial falls with those before it, and faster if the latest brought none.
            saving = self.counts[tuner] * (tuner.best_seconds - floors[tuner])
            return saving / (len(tuner.measured) + tuner.trials_since_gain)

        return max(self._waiting, key=promise)

    def floors(self) -> dict[Tuner, float]:
        """The seconds that each workload's bytes or FLOPs take at the best rates seen, which needs no data sheet."""
        rates: dict[str, float] = defaultdict(float)
        amounts = {
            tuner: {"bytes": tuner.task.workload.nbytes, tuner.task.workload.inputs[0].dtype: tuner.task.flop}
            for tuner in self.counts
        }
        for tuner, work in amounts.items():
            for unit, amount in work.items():
                rates[unit] = max(rates[unit], _HEADROOM * amount / tuner.best_seconds)
        return {
            tuner: max(amount / (rates[unit] or math.inf) for unit, amount in work.items())
            for tuner, work in amounts.items()
        }
