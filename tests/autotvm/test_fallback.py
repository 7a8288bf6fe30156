import copy
import json

import numpy as np
import pytest
import tvm
from tvm import relax, te, tirx
from tvm.target import Target

import topi_ext.relax
from topi_ext import autotvm, strategy
from topi_ext.autotvm import ConfigEntity
from topi_ext.autotvm.dispatch import Choice, forget_kernels
from topi_ext.autotvm.fallback import first_that_builds
from topi_ext.cli import main
from topi_ext.runtime.cache import CacheMissError
from topi_ext.runtime.faults import MachineError

DATA = np.arange(4, dtype="float32").reshape(1, 1, 2, 2)
DOUBLED = DATA.repeat(2, 2).repeat(2, 3)


def add_broken_resize(stage):
    def compute(cfg, workload, data):
        def value(*_):
            return tirx.call_intrin("float32", "tirx.tvm_warp_activemask") + data[0, 0, 0, 0]  # No CPU has it.

        return te.compute(workload.outputs[0].shape, value)

    def schedule(cfg, outs):
        if stage == "scheduling" and not cfg.knobs and cfg.values:
            raise RuntimeError("a bug")
        cfg.define_knob("unused", [0])
        return autotvm.create_schedule(outs)

    @strategy.register("resize", "llvm")
    def extend(op_strategy, workload, target):
        op_strategy.add_implementation(compute, schedule, "broken", plevel=20)


@pytest.fixture
def own_strategy(monkeypatch):
    monkeypatch.setattr(strategy, "_extenders", copy.deepcopy(strategy._extenders))
    yield
    forget_kernels()


@pytest.mark.parametrize("stage", ["scheduling", "lowering"])
def test_te_and_relax_take_the_next_choice(stage, own_strategy):
    add_broken_resize(stage)
    with pytest.warns(UserWarning, match=r"broken.* failed to build .* so resize\.cpu"), Target("llvm"):
        out = topi_ext.cuda.resize(te.placeholder(DATA.shape), 4, "NCHW", "nearest", "asymmetric")
    result = tvm.runtime.empty(DOUBLED.shape, "float32")
    tvm.compile(topi_ext.cuda.schedule_resize(out).mod, "llvm")["main"](tvm.runtime.tensor(DATA), result)
    np.testing.assert_array_equal(result.numpy(), DOUBLED)

    topi_ext.relax.register()
    builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType(DATA.shape, "float32"))
    with builder.function("main", [x]):
        builder.emit_func_output(builder.emit(topi_ext.relax.op.resize(x, 4, "NCHW", "nearest", "asymmetric")))
    with pytest.warns(UserWarning, match="failed to build"), Target("llvm"):
        machine = relax.VirtualMachine(tvm.compile(builder.get(), "llvm"), tvm.cpu())
    np.testing.assert_array_equal(machine["main"](tvm.runtime.tensor(DATA)).numpy(), DOUBLED)


@pytest.mark.parametrize(("command", "verdict"), [("compile", "ready"), ("check", "right")])
def test_the_commands_take_the_next_choice(command, verdict, own_strategy, tmp_path, capsys):
    add_broken_resize("lowering")
    layer = {"op": "interpolate", "input": DATA.shape, "size": 4, "dtype": "float32", "layout": "channels_first"}
    (path := tmp_path / "layers.json").write_text(json.dumps([layer]))
    assert main([command, str(path), "--target", "llvm", "--passes", "forward"]) == 0
    printed, errors = capsys.readouterr()
    row = printed.splitlines()[1].split()
    assert (row[4], row[-1], "failed to build" in errors) == ("resize.cpu", verdict, True)


@pytest.mark.parametrize(
    ("error", "raised", "builds"),
    [
        (OSError(28, "No space left on device"), MachineError, 1),
        (MemoryError(), MachineError, 1),
        (CacheMissError(), CacheMissError, 1),
        (ValueError("its own"), ValueError, 4),
    ],
)
def test_only_a_configs_own_failure_moves_on_and_soon_to_the_default(error, raised, builds):
    tried, configs = [], [*(ConfigEntity({"n": n}, "some") for n in range(9)), ConfigEntity(None, "some")]

    def build(config):
        tried.append(config)
        raise error

    with pytest.raises(raised):
        first_that_builds((Choice(config, "") for config in configs), build)
    assert tried == [*configs[:3], configs[-1]][:builds]
