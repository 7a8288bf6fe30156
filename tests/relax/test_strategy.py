"""Which kernel a module gets, and what it is compiled with."""

import subprocess
import sys
from collections import defaultdict

import numpy as np
import pytest
import torch.nn.functional as F
import tvm
import tvm_ffi
from support import fake_cudnn
from tvm import relax, te
from tvm.relax import training
from tvm.target import Target

import topi_ext.relax
from topi_ext import autotvm, strategy
from topi_ext.autotvm.dispatch import forget_kernels
from topi_ext.contrib import cudnn
from topi_ext.relax import op
from topi_ext.runtime import nvrtc
from topi_ext.runtime.overlap import overlap_launches

from .graphs import (
    SITES,
    assert_close,
    boxes,
    compiled,
    doubles,
    kernel_names,
    module,
    normal,
    variables,
    with_gradients,
)

nn = relax.op.nn
ARRAYS = normal((1, 2, 7), (4, 2, 3))


def conv1d():
    return module(nn.conv1d, variables(ARRAYS))


def lowered(mod, target):
    with Target(target):
        return relax.transform.LegalizeOps()(mod)


@pytest.fixture
def own_strategies(monkeypatch):
    copied = defaultdict(list, {key: list(extenders) for key, extenders in strategy._extenders.items()})
    monkeypatch.setattr(strategy, "_extenders", copied)
    yield
    forget_kernels()


def test_registering_again_changes_nothing():
    before = lowered(conv1d(), "llvm")
    topi_ext.relax.register()
    tvm.ir.assert_structural_equal(lowered(conv1d(), "llvm"), before)
    assert kernel_names(conv1d(), "llvm") == ["topi_ext_conv1d"]


def test_a_users_implementation_wins_by_its_priority(own_strategies):
    def doubled(cfg, workload, *inputs):
        (out,) = workload.define(*inputs)
        return te.compute(out.shape, lambda *index: 2 * out(*index), "doubled")

    @strategy.register("conv1d", "llvm")
    def extend(found, workload, target):
        found.add_implementation(doubled, lambda cfg, outs: autotvm.create_schedule(outs), "doubled", plevel=20)

    assert_close([compiled(conv1d())(*ARRAYS)], [2 * F.conv1d(*doubles(ARRAYS))])


@pytest.mark.parametrize(
    ("tuned_for", "compiled_for"), [("llvm", "llvm"), ("sm_90", {"kind": "cuda", "arch": "sm_90"})]
)
def test_a_logged_config_is_the_one_compiled(tuned_for, compiled_for):
    (task,) = autotvm.task.extract_from_program(conv1d(), target=tuned_for)
    space = task.config_space.spaces[task.defaults()[0].implementation]
    config = next(filter(task.is_legal, map(space.get, reversed(range(len(space))))))
    record = (autotvm.MeasureInput(task.device, task.workload.to_json(), config), autotvm.MeasureResult.now([1e-6]))
    with autotvm.apply_history_best([record]):
        tuned = lowered(conv1d(), compiled_for)["topi_ext_conv1d"]
    untuned = lowered(conv1d(), compiled_for)["topi_ext_conv1d"]
    want = overlap_launches(task.program(config).func, task.target).body
    assert tvm_ffi.structural_equal(tuned.body, want, map_free_vars=True)
    assert not tvm_ffi.structural_equal(untuned.body, want, map_free_vars=True)


@pytest.mark.parametrize("groups", [1, 2])
def test_cudnn_can_win_and_can_be_left_out(monkeypatch, groups):
    monkeypatch.setitem(sys.modules, "cudnn", fake_cudnn)
    monkeypatch.setattr(cudnn, "why_unavailable", lambda target: None)
    monkeypatch.setattr(cudnn, "current_device", lambda: 0)
    monkeypatch.setattr(cudnn, "is_capturing", lambda device: False)
    monkeypatch.setenv("TOPI_EXT_MEASURE", "0")
    mod = module(lambda x, w: nn.conv1d(x, w, groups=groups), variables(normal((1, 2 * groups, 7), (4, 2, 3))))
    target = {"kind": "cuda", "arch": "sm_90", "libs": ["cudnn"]}
    try:
        assert "topi_ext.cudnn" in tvm.compile(mod, Target(target)).mod.imports[0].inspect_source("ll")
        with topi_ext.relax.options(externs=False):
            assert "topi_ext.cudnn" not in lowered(mod, target).script()
            (task,) = autotvm.task.extract_from_program(mod, target=target)
        assert not [name for name in task.templates if "cudnn" in name]
    finally:
        for cache in (cudnn._plans, cudnn._handle):
            cache.cache_clear()
        forget_kernels()


def test_calls_wait_for_a_target_and_compiling_without_one_means_the_cpu():
    mod = relax.transform.LegalizeOps()(conv1d())
    assert kernel_names(mod, "llvm") == ["topi_ext_conv1d"]
    main = relax.VirtualMachine(tvm.compile(mod), tvm.cpu())["main"]
    assert_close([main(*map(tvm.runtime.tensor, ARRAYS)).numpy()], [F.conv1d(*doubles(ARRAYS))])


def test_tvms_trainer_gets_our_kernels():
    backbone = conv1d()["main"].with_attr("global_symbol", "backbone")
    mod = tvm.IRModule({"backbone": backbone}, attrs={"param_num": 1, "state_num": 0})
    setup = training.SetupTrainer(training.loss.MSELoss(), training.optimizer.SGD(0.1), [backbone.ret_ty] * 2)
    assert "topi_ext_conv1d_backward_weight" in kernel_names(setup(mod), "llvm")


def test_a_target_without_templates_gets_tvms_lowering_and_our_definitions():
    names = kernel_names(with_gradients(nn.conv1d, variables(ARRAYS)), "metal")
    assert {"conv1d", "topi_ext_conv1d_backward_data", "topi_ext_conv1d_backward_weight"} <= set(names)


def test_a_virtual_device_names_the_target():
    device = relax.VDevice("llvm")
    params = [relax.Var("arg", relax.TensorType(array.shape, "float32", device)) for array in ARRAYS]
    mod = module(nn.conv1d, params)
    mod.update_global_info("vdevice", [device])
    assert "topi_ext_conv1d" in relax.transform.LegalizeOps()(mod)
    assert_close([compiled(mod)(*ARRAYS)], [F.conv1d(*doubles(ARRAYS))])


@pytest.mark.skipif(nvrtc.version() == "none", reason="needs NVRTC")
def test_our_cuda_kernels_and_dlights_compile_in_one_module(tmp_path):
    def function(x, dense, offset, deformable, rois):
        constant = nn.conv2d(*map(relax.const, normal((1, 3, 3, 1), (3, 3, 1, 1), dtype="float16")), **layouts)
        x = nn.relu(nn.conv2d(x, dense, padding=1, **layouts) + constant)
        x = op.deformable_conv2d(x, offset, deformable, layout="NHWC")
        return relax.op.vision.roi_align(
            relax.op.image.resize2d(x, (8, 8), layout="NHWC"), rois, 2, 0.5, 2, True, "NHWC"
        )

    layouts = dict(data_layout="NHWC", kernel_layout="HWIO")
    arrays = [*normal((1, 4, 4, 64), (3, 3, 64, 64), (1, 4, 4, 2), (1, 1, 64, 64), dtype="float16"), boxes(0)]
    mod = with_gradients(function, variables(arrays, [None] * 4 + ["boxes"]))
    executable = tvm.compile(mod, Target({"kind": "cuda", "arch": "sm_90"}))
    library = executable.mod.imports[0]
    dlights, ours = sorted((one.inspect_source("cuda") for one in library.imports), key=lambda s: "topi_ext_" in s)
    assert "where" in dlights and "topi_ext_" not in dlights
    assert "topi_ext_deformable_conv2d_backward_data" in ours and "where" not in ours
    executable.export_library(str(tmp_path / "step.so"))
    exported = (tmp_path / "step.so").read_bytes()
    assert b"-arch sm_90a" in exported and ours.encode() not in exported


_RUNTIME_ALONE = """
import os, sys
sys.modules["topi_ext"], os.environ["TVM_USE_RUNTIME_LIB"] = None, "1"
import ctypes, numpy as np, tvm, tvm.runtime.vm
if sys.argv[1] == "cuda":
    from cuda import pathfinder
    pathfinder.load_nvidia_dynamic_lib("cudart")  # It may be pip's, which is not on the system's path.
    ctypes.CDLL(os.path.join(tvm.__path__[0], "lib", "libtvm_runtime_cuda.so"))
assert "tvm.relax" not in sys.modules
device = tvm.cuda() if sys.argv[1] == "cuda" else tvm.cpu()
main = tvm.runtime.vm.VirtualMachine(tvm.runtime.load_module("step.so"), device)["main"]
_, gradients = main(*(tvm.runtime.tensor(array, device) for array in np.load("inputs.npz").values()))
np.savez("gradients.npz", *(gradient.numpy() for gradient in gradients))
"""


@pytest.mark.parametrize("site", SITES)
def test_an_exported_library_runs_on_tvms_runtime_alone(site, tmp_path):
    target = Target.from_device("cuda" if site == "cuda" else "cpu")
    with topi_ext.relax.options(externs=False):
        tvm.compile(with_gradients(nn.conv1d, variables(ARRAYS)), target).export_library(str(tmp_path / "step.so"))
    (seed,), leaves = normal((1, 4, 5)), [tensor.requires_grad_() for tensor in doubles(ARRAYS)]
    np.savez(tmp_path / "inputs.npz", *ARRAYS, seed)
    done = subprocess.run([sys.executable, "-c", _RUNTIME_ALONE, site], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    F.conv1d(*leaves).backward(*doubles([seed]))
    assert_close(list(np.load(tmp_path / "gradients.npz").values()), [leaf.grad for leaf in leaves])
