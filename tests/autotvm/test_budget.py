import itertools
import threading
import time
from concurrent.futures import Future

import pytest

from topi_ext import autotvm, strategy
from topi_ext.autotvm import MeasureInput, MeasureResult, budget, record
from topi_ext.autotvm.budget import TrialScheduler
from topi_ext.autotvm.measure import DeviceLostError, MeasureOption
from topi_ext.cli.tune import Session
from topi_ext.ops.resize import ResizeWorkload
from topi_ext.runtime.target import cuda_target

TARGET = cuda_target(90)


def workload(batch, channels=8):
    return ResizeWorkload.create([batch, channels, 64, 64], 128, "linear", dtype="float32")


def tuner_of(*shape):
    return autotvm.RandomTuner(strategy.create_task(workload(*shape), TARGET), seed=0)


def test_trials_go_where_count_times_the_time_over_the_floor_is_largest(monkeypatch):
    # Each has a count and seconds. The first sets the best rate, so it is near its floor although it is the slowest.
    layers = {"near its floor": (64, 1, 64.0), "rare": (1, 1, 21.0), "frequent": (1, 10, 21.0)}
    tuners = {name: tuner_of(batch) for name, (batch, _, _) in layers.items()}
    seconds = {tuners[name]: time for name, (_, _, time) in layers.items()}
    monkeypatch.setattr(budget.time, "monotonic", itertools.count().__next__)
    schedule = TrialScheduler({tuners[name]: count for name, (_, count, _) in layers.items()}, None, 30)
    while turn := schedule.take():
        for config in turn[0].next_batch(turn[1]):
            turn[0].update(config, seconds[turn[0]])
        schedule.give_back(turn[0], True)
    trials = [len(tuner.measured) for tuner in tuners.values()]
    assert 0 < trials[0] < trials[1] < trials[2] / 4
    assert list(schedule.floors().values()) == pytest.approx([51.2, 0.8, 0.8], rel=0.05)


class Built:
    """A builder whose library is the config."""

    n_parallel = 2

    def problem(self, task):
        return self.build(task, None)

    def build(self, task, config):
        (future := Future()).set_result(config)
        return future

    def release(self, *_):
        pass


class Clock:
    """A runner whose times come from a function of the config."""

    closed = False

    def __init__(self, seconds):
        self.seconds, self.order = seconds, []

    def check_target(self, target):
        pass

    start = check_target

    def memory(self, target):
        return 1 << 30

    def run(self, problem, config):
        self.order.append(config)
        return MeasureResult.now([self.seconds(config)])


def test_a_lucky_timing_picks_no_winner(tmp_path):
    tuner = tuner_of(1)
    lucky, fast, slow = tuner.next_batch(3)
    task, true = tuner.task, {lucky: 1.06, fast: 1.02, slow: 2.0}
    first = [
        (MeasureInput(task.device, task.workload.to_json(), config), MeasureResult.now([seconds]))
        for config, seconds in (true | {lucky: 1.0}).items()
    ]
    record.append(log := tmp_path / "log", first)
    tuner.load_history(first)
    clock = Clock(lambda config: 0.5 if len(clock.order) == 1 else true[config])
    for _ in range(2):
        tuner.time_finalists(MeasureOption(Built(), clock), [autotvm.callback.log_to_file(log)])
    assert clock.order == [lucky, fast] * 3
    (resumed := tuner_of(1)).load_history(record.load_from_file(log))
    assert [(one.best_config, one.best_seconds) for one in (tuner, resumed)] == [(fast, 1.02)] * 2
    with autotvm.apply_history_best(log):
        assert strategy.select_implementation(task.workload, TARGET)[1].config == fast


def search(runners, log, trials=None, seconds=None):
    session = Session(TARGET, Built(), runners, log, "random")
    tuners = session.tuners({workload(batch): "" for batch in (1, 2, 3, 4)}).values()
    return dict(session.search(TrialScheduler(dict.fromkeys(tuners, 1), trials, seconds), lambda: None))


def test_a_budget_ends_the_search_and_a_rerun_goes_on_from_the_log(tmp_path, monkeypatch):
    clock, tried = Clock(lambda config: 1.0), []
    monkeypatch.setattr(time, "monotonic", lambda: float(len(clock.order)))  # A timing takes one second.
    monkeypatch.setattr("topi_ext.cli.tune.cores", lambda: 2)  # One turn at a time.
    for _ in range(2):
        start = time.monotonic()
        ended = search([clock], tmp_path / "log", seconds=40)
        assert 40 <= time.monotonic() - start < 80
        assert list(ended.values()) == [None] * 4
        tried.append(
            [(inp.key, inp.config) for inp, res in record.load_from_file(tmp_path / "log") if not res.finalist]
        )
    assert 0 < len(tried[0]) < len(tried[1]) == len(set(tried[1]))


def test_the_other_devices_take_over_from_a_lost_one(tmp_path):
    def lose(config):
        lost.set()
        raise DeviceLostError("it is gone")

    lost = threading.Event()

    with pytest.warns(UserWarning, match="it is gone; going on"):
        ended = search([Clock(lose), Clock(lambda config: lost.wait(120) and 1.0)], tmp_path / "log", trials=5)
    assert [(len(tuner.measured), error) for tuner, error in ended.items()] == [(5, None)] * 4
    with pytest.raises(DeviceLostError):
        search([Clock(lose)], tmp_path / "log", trials=6)
