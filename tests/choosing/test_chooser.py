"""How a call gets its kernel. Builds and times are made up, so that the H100's real choices can be followed."""

import dataclasses
import gc
import math
import weakref
from concurrent.futures import Future

import pytest
from support.deform import layer

from topi_ext import autotvm, strategy
from topi_ext.autotvm.candidates import candidates
from topi_ext.autotvm.record import MeasureInput, MeasureResult
from topi_ext.autotvm.space import ConfigEntity
from topi_ext.choosing import builds, chooser, contest
from topi_ext.choosing.chooser import Chooser
from topi_ext.choosing.request import Request
from topi_ext.contrib import cublas
from topi_ext.ops.conv import ConvWorkload
from topi_ext.ops.grid_sample import GridSampleWorkload
from topi_ext.ops.resize import ResizeWorkload
from topi_ext.ops.roi_align import RoiAlignWorkload
from topi_ext.runtime import cache
from topi_ext.runtime.faults import MachineError
from topi_ext.runtime.target import cuda_target

DEVICE = "NVIDIA H100 80GB HBM3"
TARGET = cuda_target(90, DEVICE)
DENSE = ConvWorkload.create((8, 96, 28, 28), (96, 96, 3, 3), 1, 1, 1, 1, dtype="float16")
DEPTHWISE = dataclasses.replace(DENSE, in_channels=1, out_channels=1, groups=96)
FLOOR_US = 10


class Machine:
    """A build cache, its workers, and a bench on which stock takes 100 us and ours `our_us`."""

    is_capturing, may_block = False, True

    def __init__(self):
        self.built, self.queue, self.waited_for, self.races = set(), [], [], []
        self.stock_us, self.our_us = 100.0, lambda kernel: 50.0

    def submit(self, task, config, worth=math.inf):
        self.queue.append((builds.code_of(task, config), future := Future(), worth))
        return future

    def wait(self, error=None):
        for code, future, _ in self.queue:
            self.built |= set() if error else {code}
            future.set_exception(error) if error else future.set_result(None)
        self.queue.clear()

    def load(self, task, config):
        if (code := builds.code_of(task, config)) not in self.built:
            if not cache._may_build.get():
                raise cache.CacheMissError
            self.waited_for.append(code)
            self.built.add(code)
        return code

    def microseconds(self, kernels):
        self.races.append(kernels)
        return [self.our_us(kernel) if kernel else self.stock_us for kernel in kernels]

    def chooser(self, workload, rerouted=True, has_stock=True, deterministic=False):
        flags = dict(deterministic=deterministic, replaces_stock=rerouted, has_stock=has_stock, measures=True)
        others = dict(stock_reason=None, uses_libraries=True, stock_times_engines=True, conditions=rerouted, versions=1)
        return Chooser(Request(workload, TARGET, self.load, **flags, **others))

    def warm_up(self, one):
        """As documented."""
        for _ in range(2):
            for _ in range(3):
                running = one.advance(self)
            self.wait()
        assert one.is_final
        return running


@pytest.fixture
def machine(tmp_path, monkeypatch):
    made = Machine()
    monkeypatch.setenv("TOPI_EXT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(builds, "submit", made.submit)
    monkeypatch.setattr(contest, "floor_seconds", lambda *_: FLOOR_US * 1e-6)
    monkeypatch.setattr(chooser, "_warned", set())
    with autotvm.apply_history_best([]):
        yield made


@pytest.mark.parametrize("workload", [DENSE, DEPTHWISE])
@pytest.mark.parametrize("rerouted", [False, True])
def test_the_fastest_candidate_runs_and_the_next_process_measures_nothing(workload, rerouted, machine):
    times = {}
    machine.our_us = lambda kernel: times.setdefault(kernel, 90.0 - 5 * len(times))
    running = machine.warm_up(machine.chooser(workload, rerouted))
    task = strategy.create_task(workload, TARGET, externs=False)
    best = [choice.config for choice in candidates(task, 10)]
    (default,) = (one for one in task.defaults() if one.implementation == best[0].implementation)
    assert (len(best), len(times)) == (10, 11)
    assert {config for _, config, _ in times} == {*best, default}
    assert (running.kernel, running.our_us, running.stock_us) == (min(times, key=times.get), 40, 100)
    assert len({config.implementation for _, config, _ in times}) > (workload is DENSE)
    machine.races.clear()
    with autotvm.apply_history_best([]):
        later = machine.chooser(workload, rerouted)
        assert (later.advance(machine), later.is_final) == (running, True)
    assert not machine.races + machine.queue


def test_a_default_that_the_model_passes_over_can_win(machine):
    long_and_narrow = ConvWorkload.create((32, 124, 56, 56), (124, 1, 51, 5), 1, (25, 2), 1, 124, dtype="float16")
    defaults = strategy.create_task(long_and_narrow, TARGET, externs=False).defaults()
    (banded,) = (one for one in defaults if one.implementation == "conv_banded.cuda")
    machine.our_us = lambda kernel: 39.0 if kernel[1] == banded else 45.0
    assert machine.warm_up(machine.chooser(long_and_narrow)).own_config == banded


@pytest.mark.parametrize("our_us", [99.0, 150.0, math.inf])
def test_stock_wins_ties_and_against_what_fails(our_us, machine):
    machine.our_us = lambda _: our_us
    assert machine.warm_up(machine.chooser(DEPTHWISE)).implementation == "stock"
    with autotvm.apply_history_best([]):
        assert machine.chooser(DEPTHWISE).advance(machine)[:2] == (None, "stock")
    assert not machine.queue


@pytest.mark.parametrize(
    ("rerouted", "cublas_us", "own_us", "winner"),
    [
        (True, 101.0, 99.0, "conv_cublas.cuda"),
        (True, 104.0, 99.0, "stock"),
        (True, 90.0, 80.0, "conv_mma.cuda"),
        (False, 101.0, 99.0, "stock"),  # A direct call goes through Python either way.
        (False, 90.0, 99.0, "conv_cublas.cuda"),
    ],
)
def test_cublas_wins_ties_where_it_saves_the_host_time(rerouted, cublas_us, own_us, winner, machine, monkeypatch):
    monkeypatch.setattr(cublas, "why_unavailable", lambda target: None)
    monkeypatch.setattr(cublas, "workspaces", lambda product: [0, 0])
    pointwise = dataclasses.replace(DENSE, kernel=(1, 1), padding=((0, 0), (0, 0)))
    engines = [ConfigEntity({"algorithm": rank}, "conv_cublas.cuda") for rank in range(2)]
    machine.built |= {builds.code_of(strategy.create_task(pointwise, TARGET), config) for config in engines}
    own = {"conv_mma.cuda": own_us, "conv_cublas.cuda": 200.0}
    machine.our_us = lambda kernel: cublas_us if kernel[1] == engines[1] else own.get(kernel[1].implementation, 300.0)
    running = machine.warm_up(machine.chooser(pointwise, rerouted))
    assert running.implementation == winner
    assert ("quicker to launch" in running.reason) == (cublas_us == 101 and rerouted)
    with autotvm.apply_history_best([]):
        assert machine.chooser(pointwise, rerouted).advance(machine) == running


def test_builds_go_where_time_can_be_saved(machine):
    def builds_for(stock_us, channels, calls_a_step=1):
        one = machine.chooser(dataclasses.replace(DENSE, in_channels=channels))
        machine.stock_us, before = stock_us, len(machine.queue)
        for _ in range(3):
            one.advance(machine)
        return [worth for *_, worth in machine.queue[before:]]

    near, some, far = builds_for(FLOOR_US + 4, 64), builds_for(FLOOR_US + 12, 128), builds_for(500, 192)
    assert (len(near), len(some), len(far)) == (0, 3, 11)  # The last includes a default.
    assert far[0] > far[1] > some[0]


def test_a_layer_that_runs_often_in_a_step_gets_more_builds(machine):
    first, often = machine.chooser(DEPTHWISE), machine.chooser(DENSE)
    machine.stock_us = FLOOR_US + 12
    first.advance(machine)
    machine.wait()
    for _ in range(3):
        often.advance(machine)
    assert len(machine.queue) == 7


@pytest.mark.parametrize(("winner", "rerouted", "races"), [("ours", True, 2), ("ours", False, 0), ("cuDNN", True, 1)])
def test_a_record_is_timed_only_against_the_stock_kernel_that_it_replaces(winner, rerouted, races, machine):
    ours = strategy.create_task(DENSE, TARGET).config_space.spaces["conv_mma.cuda"].default
    config = ours if winner == "ours" else ConfigEntity({}, "conv_cudnn.cuda")
    machine.warm_up(machine.chooser(DENSE, rerouted))  # Its verdict yields to a later record.
    machine.races.clear()
    machine.built.clear()
    with autotvm.apply_history_best([(MeasureInput(DEVICE, DENSE.to_json(), config), MeasureResult.now([1e-5]))]):
        running = machine.warm_up(machine.chooser(DENSE, rerouted))
    assert running.own_config == (ours if winner == "ours" else None)
    assert (len(machine.races), len(machine.built)) == (races, winner == "ours")


@pytest.mark.parametrize("barrier", ["capture", "no syncs", "deterministic", "switch"])
def test_nothing_is_measured_or_read_where_it_must_not_be(barrier, machine, monkeypatch):
    machine.our_us = lambda _: 150.0
    if barrier in ("deterministic", "switch"):
        assert not machine.warm_up(machine.chooser(DEPTHWISE)).kernel
    machine.races.clear()
    machine.is_capturing, machine.may_block = barrier == "capture", barrier != "no syncs"
    monkeypatch.setenv("TOPI_EXT_MEASURE", "0" if barrier == "switch" else "1")
    monkeypatch.setattr("concurrent.futures.wait", lambda _: machine.wait())
    with autotvm.apply_history_best([]):
        one = machine.chooser(DEPTHWISE, deterministic=barrier == "deterministic")
        for _ in range(6):
            running = one.advance(machine)
            machine.wait()
    assert running.implementation == "conv_direct.cuda"
    assert not machine.races


def test_a_fault_of_the_machine_leaves_no_verdict(machine):
    one = machine.chooser(DENSE)
    for _ in range(3):
        one.advance(machine)
    machine.wait(MachineError("no space left on device"))
    with pytest.warns(UserWarning, match="no space left"):
        assert (one.advance(machine).kernel, one.is_final) == (None, True)
    with autotvm.apply_history_best([]):
        assert machine.warm_up(machine.chooser(DENSE)).kernel


def test_damaged_verdicts_are_measured_again(machine):
    machine.warm_up(machine.chooser(DENSE))
    (path,) = cache.cache_folder().glob("*.json")
    path.write_bytes(b'\xff\n[1]\n{"a": 2}\n' + path.read_bytes()[:-9])
    for races in (2, 0):
        machine.races.clear()
        with autotvm.apply_history_best([]):
            assert machine.warm_up(machine.chooser(DENSE)).our_us == 50
        assert len(machine.races) == races


@pytest.mark.parametrize(("our_us", "is_ours"), [(50.0, True), (95.0, False)])
def test_a_shared_kernel_is_timed_once_against_stock(our_us, is_ours, machine):
    machine.our_us = lambda _: our_us
    for height in (28, 30, 31, 33):
        running = machine.chooser(dataclasses.replace(DEPTHWISE, size=(height, 28))).advance(machine)
        machine.wait()
    assert (bool(running.kernel), running.own_config, len(machine.races)) == (is_ours, None, 1)


LAYERS = {
    "depthwise": lambda size: dataclasses.replace(DEPTHWISE, size=size, direction="backward_weight"),
    "resize": lambda size: ResizeWorkload.from_interpolate((2, 8, *size), None, 2, "bilinear", dtype="float16"),
    "roi": lambda size: RoiAlignWorkload.create([(2, 8, *size)], 7, dtype="float16", direction="backward"),
}


@pytest.mark.parametrize("name", LAYERS)
def test_only_the_first_size_of_a_direct_call_waits_for_a_build(name, machine):
    for number in range(40):
        workload = LAYERS[name]((32 + 7 * number, 64 + 5 * number))
        assert machine.chooser(workload, rerouted=False, has_stock=False).advance(machine).kernel
        machine.wait()
    assert len(machine.waited_for) == 1
    assert len(machine.built) <= 5


def test_in_deterministic_mode_the_order_of_the_sizes_does_not_matter(machine):
    def kernels(sizes):
        with autotvm.apply_history_best([]):
            choosers = {size: machine.chooser(LAYERS["depthwise"](size), False, deterministic=True) for size in sizes}
            return {size: one.advance(machine).kernel for size, one in choosers.items()}

    sizes = [(28, 28), (30, 33), (100, 64)]
    assert kernels(sizes) == kernels(sizes[::-1])


@pytest.mark.parametrize("workload", [DENSE, layer([2, 8, 5, 6], [8, 8, 3, 3], 1, 1, 1, 1, dtype="float16")])
def test_choosing_a_kernel_leaves_no_hold_on_the_callers_tensors(workload, machine):
    def forward(one):
        activation = Machine()
        for _ in range(3):
            one.advance(activation)
        return weakref.ref(activation)

    gc.disable()
    try:
        assert forward(machine.chooser(workload))() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("ranks", [(2, 3), (3, 2)])
def test_layers_that_differ_only_in_their_rank_share_no_kernel(machine, ranks):
    for rank in ranks:
        for side in (8, 9, 10):
            w = GridSampleWorkload.create([2, 4, *[side] * rank], [2, *[side] * rank, rank], dtype="float32")
            code_key, *_ = machine.chooser(w, rerouted=False, has_stock=False).advance(machine).kernel
            assert code_key in (w.code_key, w.unaligned().stand_in().code_key, w.stand_in().code_key)
            machine.wait()
