"""What the package leaves alone in the user's process: its cores, its environment, the CUDA driver, other libraries."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import tvm
from support.deform import layer

from topi_ext import strategy
from topi_ext.runtime.cpu_threads import has_parallel_loops

CPU_CALLS = """
import os, torch
environment, cores = dict(os.environ), os.sched_getaffinity(0)
import topi_ext.torch as ops
torch.set_num_threads(1)  # PyTorch's own pool does not survive a fork.

def call(_=None):
    return ops.conv2d(torch.ones(2, 4, 64, 64), torch.ones(4, 4, 3, 3)).unique().tolist()

def in_children():
    return list(torch.utils.data.DataLoader(
        range(2), num_workers=2, collate_fn=call, multiprocessing_context="fork", timeout=200
    ))

assert in_children() == [[36]] * 2
assert call() == [36]
assert in_children() == [[36]] * 2
if not (child := os.fork()):
    raise SystemExit(call() != [36])  # Unlike a loader's workers, it runs the exit handlers.
assert os.waitpid(child, 0)[1] == 0
assert all(os.sched_getaffinity(int(thread)) == cores for thread in os.listdir("/proc/self/task"))
assert {name for name in os.environ if os.environ[name] != environment.get(name)} <= {"TORCHINDUCTOR_CACHE_DIR"}
"""
IMPORTS = """
import topi_ext, topi_ext.torch, topi_ext.relax, topi_ext.cli
topi_ext.torch.enable()
"""


def run(script, **environment):
    done = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def stub(path, source, *flags):
    command = ["g++", "-shared", "-fPIC", "-xc", "-", "-o", path, f"-Wl,-soname,{path.name}", *flags]
    subprocess.run(command, input=source.encode(), check=True)


@pytest.fixture
def driver(tmp_path):
    """The folder of a driver that finds no device, and prints a line when it is started."""
    part = Path(tvm.__path__[0], "lib/libtvm_runtime_cuda.so")
    wanted = set(re.findall(r" (cu[A-Z]\w+)", subprocess.check_output(["nm", "-Du", part], text=True)))
    source = """#include <string.h>
        #include <unistd.h>
        int absent() { return 100; }
        int cuInit() { write(1, "started\\n", 8); return 100; }
        int cuDriverGetVersion(int* version) { *version = 13000; return 0; }
        int cuGetProcAddress_v2(const char* name, void** found) {
            *found = !strcmp(name, "cuInit") ? (void*)cuInit
                : !strcmp(name, "cuDriverGetVersion") ? (void*)cuDriverGetVersion
                : !strcmp(name, "cuGetProcAddress") ? (void*)cuGetProcAddress_v2 : (void*)absent;
            return 0;
        }
    """
    others = "".join(f"int {name}() {{ return 100; }}" for name in wanted if f" {name}(" not in source)
    stub(tmp_path / "libcuda.so.1", source + others)
    return os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("LD_LIBRARY_PATH")]))


def test_cpu_kernels_leave_the_cores_alone_and_work_in_forked_children():
    run(CPU_CALLS, TVM_NUM_THREADS="2")  # By default two cores would get no pool.


def test_a_cpu_kernels_error_reaches_its_caller():
    task = strategy.create_task(layer([1, 2, 256, 256], [2, 2, 1, 1], dtype="float32"), "llvm")
    with pytest.raises(TypeError, match="arguments"):
        task.library(task.defaults()[0]).load()()


def test_a_cuda_kernel_stays_on_the_callers_thread_and_so_on_its_stream():
    task = strategy.create_task(layer([1, 2, 4, 4], [2, 2, 1, 1], dtype="float32"), "sm_90")
    assert not has_parallel_loops(task.library(task.defaults()[-1]).path)


def test_importing_and_enabling_do_not_start_the_driver(driver):
    script = f"{IMPORTS}\nimport torch\nprint('imported', flush=True)\ntorch.cuda.is_available()"
    assert run(script, LD_LIBRARY_PATH=driver).split()[:2] == ["imported", "started"]


@pytest.mark.gpu
def test_a_child_forked_after_the_imports_can_use_cuda():
    run(f"""{IMPORTS}
import os, torch
assert hasattr(torch.Tensor, "__dlpack_c_exchange_api__")  # By which TVM finds the current stream.
if not (child := os.fork()):
    out = topi_ext.torch.interpolate(torch.ones(1, 2, 4, 4, device="cuda"), scale_factor=2)
    raise SystemExit(out.sum().item() != 128)
assert os.waitpid(child, 0)[1] == 0
""")


def test_cuda_13_loads_beside_the_libraries_of_a_pytorch_for_cuda_12(tmp_path, driver):
    old = {
        "libcudart.so.12": "void abort(); int cudaGetDeviceCount() { abort(); }",
        "libnvrtc.so.12": "int nvrtcVersion(int* major, int* minor) { *major = 12; *minor = 8; return 0; }",
    }
    for name, source in old.items():
        (tmp_path / "versions").write_text(f"{name} {{ global: *; }};")  # As NVIDIA's have.
        stub(tmp_path / name, source, f"-Wl,--version-script={tmp_path / 'versions'}")
    script = f"""
import ctypes, sys
sys.modules["torch"] = None  # This one would load CUDA 13.
for name in {list(old)}:
    ctypes.CDLL(name, ctypes.RTLD_GLOBAL)
import topi_ext, tvm
from topi_ext.runtime import cuda_libraries, nvrtc
assert tvm.get_global_func("device_api.cuda", allow_missing=True) and not tvm.cuda().exist
assert nvrtc.version().startswith("13.")
assert nvrtc.compile_cubin("#include <cuda_fp16.h>", "sm_90a")
assert "cu13" in cuda_libraries.include_folder()
"""
    run(script, LD_LIBRARY_PATH=driver)
