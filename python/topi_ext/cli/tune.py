"""The tune command: several workloads at once, sharing the builders, the devices and the cost model."""

import argparse
import math
import queue
import statistics
import threading
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from tvm.target import Target

from .. import autotvm, strategy
from ..autotvm import record, trial
from ..autotvm.budget import TrialScheduler
from ..autotvm.cost_model import XGBoostCostModel
from ..autotvm.dispatch import user_log
from ..autotvm.measure import DeviceLostError, LocalBuilder, LocalRunner, MeasureOption
from ..autotvm.tuner import Tuner
from ..autotvm.workers import cores, last_line
from ..runtime.faults import MachineError
from ..runtime.target import device_model, is_cuda, local_indices, require_memory
from ..runtime.workload import Workload
from .output import Table, if_interrupted, print_fitted, progress
from .workload_file import LayerPass, distinct_workloads, workload_counts

DEFAULT_TRIALS = 24
_PLAN_SIZE = 6
_GRACE_SECONDS = 30  # Past the deadline, for the trials in progress.
# NumPy takes about a second at these sizes. Larger winners have passed the tuner's check against the definition.
_REFERENCE_FLOPS, _REFERENCE_ELEMENTS = 1e9, 12e6
_COLUMNS = [
    ("default us", 10),
    ("tuned us", 10),
    ("speed-up", 8),
    ("trials", 6),
    ("implementation", -24),
    ("check", -22),
]


def tracker_runners(tracker: tuple[str, int], key: str) -> list[autotvm.RPCRunner]:
    """One for each worker that the key has now."""
    return [autotvm.RPCRunner(key, *tracker) for _ in range(autotvm.RPCRunner(key, *tracker).workers())]


class Session:
    """Searches on all `runners`, and appends each trial to `log`."""

    def __init__(
        self, target: Target, builder: LocalBuilder, runners: Sequence[LocalRunner], log: Path, kind: str
    ) -> None:
        self.target, self.builder, self.runners, self.log, self.kind = target, builder, runners, log, kind
        self.history = record.by_workload(record.load_destination(log))
        record.append(log, [])  # Fails now if it cannot be written.
        self.models: dict[str, XGBoostCostModel] = defaultdict(XGBoostCostModel)
        # On a CPU, builds would disturb the timing of another workload's trials.
        self._threads = max(len(runners), 1 + cores() // 3 if is_cuda(target) else 1)
        self._lost: set[LocalRunner] = set()

    def tuners(self, labels: Mapping[Workload, str]) -> dict[Workload, Tuner]:
        """Each goes on from the log."""
        memory = self.runners[0].memory(self.target)
        for workload, label in labels.items():
            require_memory(f"tuning {label}", trial.footprint(workload), memory)
        for runner in self.runners:  # A workload that gets another turn then finds its tensors still there.
            runner.tasks_kept = max(self._threads, memory // 4 // max(1, *map(trial.footprint, labels)))
        return {workload: self._tuner(workload) for workload in labels}

    def _tuner(self, workload: Workload) -> Tuner:
        task = strategy.create_task(workload, self.target)
        # Forward and backward-data share their templates, and so can learn from each other.
        model = self.models[next(iter(task.templates))]
        if self.kind != "random":
            _ = model.xgboost  # Before the threads start, so that a missing one is reported once, and first.
        tuner = autotvm.RandomTuner(task) if self.kind == "random" else autotvm.XGBTuner(task, _PLAN_SIZE, model)
        tuner.load_history(self.history.get((task.device, workload.key), ()))
        return tuner

    def search(
        self, schedule: TrialScheduler, on_trial: Callable[[], None]
    ) -> Iterator[tuple[Tuner, BaseException | None]]:
        """Yields each tuner when it is done, with the error that ended it, if any."""
        done: queue.Queue[tuple[Tuner, BaseException | None] | None] = queue.Queue()
        callbacks = [autotvm.callback.log_to_file(self.log), lambda *_: on_trial()]

        def work(measure: MeasureOption) -> None:
            try:
                while turn := schedule.take():
                    (tuner, trials), before = turn, len(turn[0].measured)
                    failure: BaseException | None = None
                    try:
                        tuner.tune(trials, measure, callbacks=callbacks, deadline=schedule.deadline)
                        tuner.time_finalists(measure, callbacks[:1])
                    except DeviceLostError as error:
                        self._lost.add(measure.runner)
                        if len(self._lost) < len(self.runners):
                            warnings.warn(f"{error}; going on with the other workers", stacklevel=1)
                            schedule.give_back(tuner, True)
                            return
                        failure = error
                    except Exception as error:
                        failure = error
                    can_go_on = not failure and len(tuner.measured) > before and tuner.best_config is not None
                    if schedule.give_back(tuner, can_go_on):
                        done.put((tuner, failure))
            finally:
                done.put(None)

        for position in range(self._threads):
            measure = MeasureOption(self.builder, self.runners[position % len(self.runners)])
            threading.Thread(target=work, args=(measure,), daemon=True).start()
        left, running = dict.fromkeys(schedule.counts), self._threads
        while running and time.monotonic() < schedule.deadline + _GRACE_SECONDS:
            try:
                ended = done.get(timeout=1)
            except queue.Empty:
                continue
            if ended is None:
                running -= 1
                continue
            tuner, error = ended
            if isinstance(error, MachineError) or (isinstance(error, OSError) and error.errno):
                raise error  # With no device, or a full disk, the other workloads would fail too.
            del left[tuner]
            yield ended
        yield from left.items()

    def verdict(self, tuner: Tuner) -> str:
        """How the winner was checked. Raises RuntimeError if there is no right one."""
        task, winner = tuner.task, tuner.best_config
        if winner is None:
            raise RuntimeError(f"every trial failed; {self.log} says why")
        runner = next((runner for runner in self.runners if runner not in self._lost), None)
        elements = sum(spec.size for spec in (*task.workload.inputs, *task.workload.outputs))
        if not runner or task.workload.flops > _REFERENCE_FLOPS or elements > _REFERENCE_ELEMENTS:
            return "matches the definition"
        error = runner.reference_error(task, self.builder.build(task, winner).result())
        if error > task.workload.tolerance:
            raise RuntimeError(f"the winner, {winner}, is off the NumPy reference by {error:.1e}")
        return "matches NumPy"


def run(rows: Sequence[LayerPass], target: Target, args: argparse.Namespace) -> int:
    runners = args.runners or [LocalRunner(gpu_index=index) for index in local_indices(target)]
    builder = LocalBuilder()
    try:
        session = Session(target, builder, runners, args.log or user_log(), args.tuner)
        with if_interrupted(f"the same command resumes from the trials in {session.log}"):
            return _tune(session, rows, args.trials or (None if args.budget else DEFAULT_TRIALS), args.budget)
    finally:
        for process in (*runners, builder):
            process.close()


class _Results:
    """The table, and the summary below it."""

    def __init__(self, labels: Mapping[Workload, str], counts: Mapping[Tuner, int]) -> None:
        self._labels, self._counts, self._table = labels, counts, Table([*labels.values()], *_COLUMNS)
        self._timed: list[tuple[int, float, float]] = []
        self.unprinted, self.failures = dict.fromkeys(counts), 0

    def add(self, tuner: Tuner, verdict: str, failed: bool = False) -> None:
        label, winner, self.failures = self._labels[tuner.task.workload], tuner.best_config, self.failures + failed
        del self.unprinted[tuner]
        if winner is None or failed:
            self._table.add(label, "", "", "", len(tuner.measured), "", verdict)
            return
        default, tuned = tuner.measured.get(tuner.task.defaults()[0], math.inf) * 1e6, tuner.best_seconds * 1e6
        has_default = math.isfinite(default)  # It may have failed, or be missing from a log that is resumed.
        self._timed += [(self._counts[tuner], default, tuned)] * has_default
        times = (default, tuned, f"{default / tuned:.2f}x") if has_default else ("", tuned, "")
        self._table.add(label, *times, len(tuner.measured), winner.implementation, verdict)

    def summarise(self) -> None:
        if self._timed:
            gain = statistics.geometric_mean(default / tuned for _, default, tuned in self._timed)
            before, after = (sum(row[0] * row[column] for row in self._timed) for column in (1, 2))
            by_count = f"by count, {before:.1f} to {after:.1f} us"
            print_fitted(f"Speed-up over the defaults: {gain:.2f}x (geometric mean); {by_count}")


def _tune(session: Session, rows: Sequence[LayerPass], trials: int | None, budget: float | None) -> int:
    start, labels = time.monotonic(), distinct_workloads(rows)
    tuners = session.tuners(labels)
    if session.kind == "random":  # Its winner will overrule the untuned choice, which draws alone may never meet.
        for tuner in tuners.values():
            tuner.start_from_untuned()
    counts = {tuners[workload]: count for workload, count in workload_counts(rows).items()}
    schedule = TrialScheduler(counts, trials, budget and budget - (time.monotonic() - start))
    limits = [f"for {budget:g} s"] if budget else []
    limits += [f"up to {trials} trials each"] * bool(trials)
    devices = f"{len(session.runners)} x " * (len(session.runners) > 1) + device_model(session.target)
    print(f"Tuning {len(labels)} workloads on {devices}, {', '.join(limits)}")
    results = _Results(labels, counts)
    lacking = sum(max(0, (trials or 0) - len(tuner.measured)) for tuner in counts)
    try:
        with progress("tuning", None if budget else lacking) as advance:
            for tuner, error in session.search(schedule, lambda: advance(1)):
                results.add(tuner, *_verdict(session, tuner, error))
    except KeyboardInterrupt:
        for tuner in [tuner for tuner in results.unprinted if tuner.measured]:
            results.add(tuner, "unfinished")
        results.summarise()
        raise
    results.summarise()
    print(f"The trials are in {session.log}")
    return int(results.failures > 0)


def _verdict(session: Session, tuner: Tuner, error: BaseException | None) -> tuple[str, bool]:
    """What the table says of a finished search, and whether it failed."""
    try:
        if error:
            raise error
        return session.verdict(tuner) if tuner.measured else "not reached in the time", False
    except MachineError:
        raise
    except Exception as failure:
        return f"FAILED: {last_line(failure)}", True
