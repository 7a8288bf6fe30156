"""The habits of autotvm's tutorials, with the edits of docs/from-relay.md and no others."""

import logging
import runpy
import sys
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
import torch
import tvm
from support.cpu_run import CpuKernel
from tvm import te

from topi_ext import autotvm
from topi_ext.autotvm.cost_model import XGBoostCostModel
from topi_ext.autotvm.tuner import GATuner, XGBTuner
from topi_ext.runtime import nvrtc
from topi_ext.runtime.build import cuda_source


def product(side):
    """The placeholders have one name, and the second is read first."""
    right, left, k = te.placeholder((side, side)), te.placeholder((side, side)), te.reduce_axis((0, side))
    return right, left, te.compute((side, side), lambda i, j: te.sum(left[i, k] * right[k, j], k), "C")


@pytest.fixture(scope="module")
def tiled():
    cloudpickle.register_pickle_by_value(sys.modules[__name__])  # A builder cannot import a test module.

    @autotvm.template("test/tiled")
    def tiled(side):
        right, left, out = product(side)
        s, cfg = autotvm.create_schedule(out.op), autotvm.get_config()
        y, x, k = s.get_loops(s.get_sblock("C"))
        cfg.define_split("tile_y", y, num_outputs=2)
        cfg.define_split("tile_x", x, num_outputs=2)
        (yo, yi), (xo, xi) = cfg["tile_y"].apply(s, out, y), cfg["tile_x"].apply(s, out, x)
        s.reorder(yo, xo, k, yi, xi)
        return s, [right, left, out]

    return tiled


def assert_multiplies(s, side):
    right, left = np.random.default_rng(0).random((2, side, side), "float32")
    func, out = tvm.compile(s.mod, "llvm"), tvm.runtime.empty((side, side))
    func(*(args := (tvm.runtime.tensor(right), tvm.runtime.tensor(left), out)))
    np.testing.assert_allclose(out.numpy(), left @ right, rtol=1e-5)
    assert func.jit().time_evaluator("main", tvm.cpu(), number=1)(*args).mean > 0


def test_a_template_is_tuned_logged_and_built_with_its_tensors_in_the_returned_order(tiled, tmp_path, caplog):
    task = autotvm.task.create("test/tiled", args=(16,), target="llvm")
    assert (task.flop, len(task.config_space)) == (2 * 16**3, 25)
    runner = autotvm.LocalRunner(number=2, repeat=1, timeout=10, min_repeat_ms=0, enable_cpu_cache_flush=True)
    measure = autotvm.measure_option(builder=autotvm.LocalBuilder(n_parallel=1, build_func="default"), runner=runner)
    tuner, log = GATuner(task, pop_size=3), tmp_path / "tiled.log"
    with caplog.at_level(logging.DEBUG, "autotvm"):
        tuner.tune(n_trial=5, measure_option=measure, callbacks=[autotvm.callback.log_to_file(str(log))])
    measure.close()
    assert [line.split(":")[0] for line in caplog.messages if "GFLOP/s" in line] == [f"Trial {n}" for n in range(1, 6)]
    assert tuner.best_flops > 0
    logged = autotvm.apply_history_best(str(log)).query(task.target, task.workload)
    assert tuner.measured[logged] == pytest.approx(tuner.best_seconds, abs=1e-9)  # A log rounds, so two may tie.
    with autotvm.apply_history_best(str(log)), tvm.target.Target("llvm"):
        assert_multiplies(tiled(16)[0], 16)


def test_no_log_gives_the_default(tiled):
    task = autotvm.task.create("test/tiled", args=(8,), target="llvm")
    assert str(autotvm.apply_history_best(None).query(task.target, task.workload)) == "the default config"
    with autotvm.apply_history_best(None), tvm.target.Target("llvm"):
        assert_multiplies(tiled(side=8)[0], 8)


def test_the_primitives_of_the_table_keep_the_result():
    right, left, out = product(16)
    s = autotvm.create_schedule([out.op], [right, left, out])
    sums = s.get_sblock("C")
    y, x, k = s.get_loops(sums)
    (yo, yi), (xo, xi) = s.split(y, [None, 8]), s.split(x, [2, None])
    s.reorder(yo, xo, k, yi, xi)
    s.parallel(tile := s.fuse(yo, xo))
    s.reverse_compute_at(s.cache_write(sums, 0, "local"), tile)
    s.compute_at(s.cache_read(sums, 0, "local"), k)
    s.compute_inline(s.cache_read(sums, 1, "global"))
    s.unroll(yi)
    s.vectorize(xi)
    s.annotate(tile, "pragma_auto_unroll_max_step", 512)
    s.annotate(tile, "pragma_unroll_explicit", 1)
    s.decompose_reduction(sums, k)
    assert_multiplies(s, 16)
    s = autotvm.create_schedule(out, [right, left, out])
    s.set_scope(s.rfactor(s.split(s.get_loops(s.get_sblock("C"))[2], [None, 4])[1], 0), 0, "local")
    assert_multiplies(s, 16)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda task: XGBTuner(task, loss_type="hinge"), "loss_type must be one of 'reg', 'rank'"),
        (lambda task: XGBTuner(task, cost_model=XGBoostCostModel(), loss_type="rank"), "that of cost_model is 'reg'"),
        (lambda task: XGBTuner(task, feature_type="loops"), "feature_type must be"),
        (lambda task: GATuner(task, pop_size=2), "at least elite_num"),
        (lambda task: GATuner(task, mutation_prob=10), "mutation_prob must be from 0 to 1"),
        (lambda task: autotvm.LocalBuilder(build_func="ndk"), "build_func must be 'default'"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused(tiled, make, message):
    with pytest.raises(ValueError, match=message):
        make(autotvm.task.create("test/tiled", args=(8,), target="llvm"))


def test_loop_features_are_said_to_be_missing(tiled):
    with pytest.warns(UserWarning, match="'curve' is read as 'knob'"):
        XGBTuner(autotvm.task.create("test/tiled", args=(8,), target="llvm"), feature_type="curve")


@pytest.mark.parametrize(
    ("order", "message"),
    [((0, 2), "must return the tensors that its function takes"), ((2, 0, 1), "before its outputs")],
)
def test_tensors_that_cannot_be_the_parameters_are_refused(order, message):
    @autotvm.template("test/misreturned")
    def misreturned(side):
        tensors = product(side)
        return autotvm.create_schedule(tensors[2].op), [tensors[place] for place in order]

    with pytest.raises(ValueError, match=message):
        autotvm.RandomTuner(autotvm.task.create("test/misreturned", (4,), "llvm")).tune(1, autotvm.measure_option())


@pytest.mark.parametrize(
    "knobs",
    [
        {},
        {"tile_f": (-1, 4, 2), "tile_y": (-1, 2, 3), "tile_x": (-1, 3, 1), "tile_c": (-1, 2), "unroll": 256},
        {"tile_f": (-1, 1, 4), "tile_y": (-1, 3, 1), "tile_x": (-1, 3, 2), "tile_c": (-1, 4)},
    ],
)
def test_the_examples_cuda_template_compiles_and_convolves_on_the_emulator(knobs, tmp_path):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "tune_cuda_template.py"))
    task = autotvm.task.create("tutorial/conv3x3", (2, 4, 6, 8), "sm_90")
    func = task.program(autotvm.ConfigEntity(knobs, "tutorial/conv3x3")).func
    assert "__shared__" in (source := cuda_source(func, task.target))
    assert nvrtc.compile_cubin(source, "sm_90a")
    image, weights, out = torch.randn(2, 4, 6, 6), torch.randn(8, 4, 3, 3), torch.full((2, 8, 6, 6), torch.nan)
    CpuKernel(tvm.IRModule({"main": func}), task.target, tmp_path)(image.numpy(), weights.numpy(), out.numpy())
    torch.testing.assert_close(out, torch.conv2d(image, weights, padding=1), atol=1e-4, rtol=1e-4)
