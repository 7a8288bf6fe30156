"""The tune command: several workloads at once, sharing the builders, the device and the cost model."""

import argparse
import concurrent.futures
import importlib
import math
import os
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from tvm.target import Target

from .. import autotvm, strategy
from ..autotvm import record
from ..autotvm.cost_model import XGBoostCostModel
from ..autotvm.dispatch import user_log
from ..autotvm.measure import last_line
from ..autotvm.task import Task
from ..runtime.target import device_model, is_cuda, local_device
from ..runtime.workload import Workload
from .output import Table, progress
from .workload_file import Row, distinct_workloads

_PLAN_SIZE = 6
# NumPy takes about a second at these sizes. Larger winners have passed the tuner's check against the definition.
_REFERENCE_FLOPS, _REFERENCE_BYTES = 1e9, 48e6


class _Outcome(NamedTuple):
    default_us: float
    tuned_us: float
    trials: int
    implementation: str
    verdict: str


class _Session:
    def __init__(self, target: Target, log: Path, trials: int) -> None:
        self.target, self.log, self.trials = target, log, trials
        self.history: dict[tuple[str, str], list[record.Record]] = defaultdict(list)
        for logged in record.load_from_file(log) if log.exists() else ():
            self.history[logged.input.key].append(logged)
        if log.exists() and not self.history and log.read_bytes().lstrip()[:1] not in (b"", b"{"):
            raise ValueError(f"{log} is not a tuning log, so nothing is added to it: give --log another file")
        record.append(log, [])  # Fails now if it cannot be written.
        # On a CPU, builds would disturb the timing of another workload's trials.
        cores = len(os.sched_getaffinity(0))
        self.at_once = 1 + cores // 3 if is_cuda(target) else 1
        self.measure = autotvm.measure_option(runner=autotvm.LocalRunner(tasks_kept=self.at_once))
        self.models: dict[str, XGBoostCostModel] = defaultdict(XGBoostCostModel)

    def tuner(self, workload: Workload) -> autotvm.XGBTuner:
        task = strategy.create_task(workload, self.target)
        # Forward and backward-data share their templates, and so can learn from each other.
        tuner = autotvm.XGBTuner(task, _PLAN_SIZE, self.models[next(iter(task.templates))])
        tuner.load_history(self.history[task.device, workload.key])
        return tuner

    def tune(self, tuner: autotvm.XGBTuner, advance: Callable[[int], None]) -> _Outcome:
        task, before = tuner.task, len(tuner.measured)
        callbacks = [autotvm.callback.log_to_file(self.log), lambda *_: advance(1)]
        tuner.tune(max(0, self.trials - before), self.measure, callbacks=callbacks)
        advance(self.trials - (len(tuner.measured) - before))
        if tuner.best_config is None:
            raise RuntimeError(f"every trial failed; {self.log} says why")
        default = tuner.measured.get(task.defaults()[0], math.nan)
        times = (default * 1e6, tuner.best_seconds * 1e6)
        return _Outcome(
            *times,
            len(tuner.measured),
            tuner.best_config.implementation,
            self._verdict(task, tuner.best_config),
        )

    def _verdict(self, task: Task, winner: autotvm.ConfigEntity) -> str:
        if task.workload.flops > _REFERENCE_FLOPS or task.workload.nbytes > _REFERENCE_BYTES:
            return "matches the definition"
        error = self.measure.runner.reference_error(task, task.library(winner))
        if error > task.workload.tolerance:
            raise RuntimeError(f"the winner, {winner}, is off the NumPy reference by {error:.1e}")
        return "matches NumPy"


def run(rows: Sequence[Row], target: Target, args: argparse.Namespace) -> int:
    local_device(target)
    labels = distinct_workloads(rows)
    session = _Session(target, args.log or user_log(), args.trials)
    print(f"Tuning {len(labels)} workloads on {device_model(target)}, up to {args.trials} trials each")
    columns = [
        ("default us", 10),
        ("tuned us", 10),
        ("speed-up", 8),
        ("trials", 6),
        ("implementation", -24),
        ("check", -1),
    ]
    table, gains, failures = Table([*labels.values()], *columns), [], 0
    threads = concurrent.futures.ThreadPoolExecutor(session.at_once)
    try:
        tuners = [session.tuner(workload) for workload in labels]
        with progress("tuning", len(labels) * args.trials) as advance:
            jobs = [threads.submit(session.tune, tuner, advance) for tuner in tuners]
            importlib.import_module("xgboost")  # Now, while the workers start, rather than between two batches.
            for label, job in zip(labels.values(), jobs):
                error = job.exception()
                if isinstance(error, OSError):
                    raise error
                if error:
                    failures += 1
                    table.add(label, "", "", "", "", "", f"FAILED: {last_line(error)}")
                    continue
                outcome = job.result()
                gains.append(outcome.default_us / outcome.tuned_us)
                table.add(label, *outcome[:2], f"{gains[-1]:.2f}x", *outcome[2:])
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        session.measure.close()
    if finite := [gain for gain in gains if math.isfinite(gain)]:
        print(f"Speed-up over the defaults: {statistics.geometric_mean(finite):.2f}x (geometric mean)")
    print(f"The trials are in {session.log}")
    return int(failures > 0)
