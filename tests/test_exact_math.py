"""Fast math stays out of our kernels when the user calls `tvm.compile`, with or without a GPU driver."""

import re
import struct
import subprocess
import sys

import numpy as np
import pytest
import tvm
import tvm_ffi
from tvm import relax, s_tir, te
from tvm.target import Target

import topi_ext
import topi_ext.relax
from topi_ext.runtime import nvrtc
from topi_ext.runtime.schedule import bind_elements

pytestmark = pytest.mark.skipif(nvrtc.version() == "none", reason="needs NVRTC")
SHAPE = (1, 1, 4, 4)


def by_a_pair(target):
    with target:
        schedule = topi_ext.cuda.schedule_resize(topi_ext.cuda.resize(te.placeholder(SHAPE), (7, 7)))
    return tvm.compile(schedule.mod["main"], target)


def by_relax(target):
    bb, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType(SHAPE, "float32"))
    with bb.function("main", [x]):
        bb.emit_func_output(topi_ext.relax.op.resize(x, (7, 7)))
    return tvm.compile(bb.get(), target)


def exported(executable, folder):
    executable.export_library(str(folder / "library.so"))
    return (folder / "library.so").read_bytes()


def stored_code(library, form):
    """The code of the library's CUDA module, read by the lengths that its loader goes by."""
    head = re.search(rb"\x04\0{7}cuda(.{8})(.\0{7}" + form + b")", library, re.DOTALL)
    content = library[head.start(2) :][: struct.unpack("<Q", head[1])[0]]
    start = content.index(b"\x7fELF" if form == b"cubin" else b"//")
    assert struct.unpack("<Q", content[start - 8 : start]) == (len(content) - start,)
    return content[start:]


@pytest.fixture
def no_driver(monkeypatch):
    monkeypatch.setenv("TVM_COMPILE_FORCE_FALLBACK", "1")


@pytest.mark.parametrize("route", [by_a_pair, by_relax])
def test_a_library_exported_with_no_driver_holds_our_cubin(route, no_driver, tmp_path):
    built = {arch: route(Target({"kind": "cuda", "arch": arch})) for arch in ("sm_80", "sm_90")}
    for arch, full_arch in [("sm_80", b"sm_80"), ("sm_90", b"sm_90a")]:
        cubin = stored_code(exported(built[arch], tmp_path), b"cubin")
        assert b"-arch " + full_arch in cubin and b"-ftz true" not in cubin


def test_tvms_target_for_an_unknown_gpu_gets_ptx(no_driver, tmp_path):
    ptx = stored_code(exported(by_a_pair(Target({"kind": "cuda", "arch": "sm_50"})), tmp_path), b"ptx")
    assert b".f32" in ptx and b".ftz" not in ptx and ptx.endswith(b"\0")


def test_other_functions_and_the_users_callback_are_left_alone(no_driver, tmp_path):
    target, x = Target({"kind": "cuda", "arch": "sm_80"}), te.placeholder((8,))
    schedule = s_tir.Schedule(te.create_prim_func([x, te.compute((8,), lambda i: x[i] / 3, "third")]))
    bind_elements(schedule, schedule.get_sblock("third"))
    tvm_ffi.register_global_func("tvm_callback_cuda_postproc", lambda source, _: f"// Edited é.\n{source}")
    try:
        ours, theirs = by_a_pair(target), tvm.compile(schedule.mod, target)
    finally:
        tvm_ffi.remove_global_func("tvm_callback_cuda_postproc")
    assert ours.mod.imports[0].inspect_source("cuda").startswith("// Edited")
    assert stored_code(exported(ours, tmp_path), b"cubin")
    assert theirs.mod.imports[0].inspect_source("cuda").encode() in exported(theirs, tmp_path)


_RUNTIME_ALONE = """
import os, sys
sys.modules["topi_ext"], os.environ["TVM_USE_RUNTIME_LIB"] = None, "1"
import ctypes, numpy as np, tvm, tvm.runtime.vm, tvm_ffi
from cuda import pathfinder
pathfinder.load_nvidia_dynamic_lib("cudart")
ctypes.CDLL(os.path.join(tvm.__path__[0], "lib", "libtvm_runtime_cuda.so"))
tvm_ffi.remove_global_func("tvm_callback_cuda_compile")
library, x = tvm.runtime.load_module("library.so"), tvm.runtime.tensor(np.load("x.npy"), tvm.cuda())
if sys.argv[1] == "by_relax":
    y = tvm.runtime.vm.VirtualMachine(library, tvm.cuda())["main"](x)
else:
    library["main"](x, y := tvm.runtime.empty((1, 1, 7, 7), "float32", tvm.cuda()))
np.save("y.npy", y.numpy())
"""


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("route", "arch", "driver"),
    [(by_a_pair, None, True), (by_a_pair, "sm_50", False), (by_relax, None, True), (by_relax, None, False)],
)
def test_denormals_survive_on_tvms_runtime_alone(route, arch, driver, monkeypatch, tmp_path):
    monkeypatch.setenv("TVM_COMPILE_FORCE_FALLBACK", "0" if driver else "1")
    exported(route(Target({"kind": "cuda", "arch": arch}) if arch else Target.from_device("cuda")), tmp_path)
    np.save(tmp_path / "x.npy", np.full(SHAPE, 1e-39, "float32"))
    command = [sys.executable, "-c", _RUNTIME_ALONE, route.__name__]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), 1e-39, rtol=1e-4)
