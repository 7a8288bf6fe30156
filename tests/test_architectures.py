"""Every default compiles for each architecture, within its shared memory. No GPU is needed."""

import re
import subprocess
from pathlib import Path

import pytest
import tvm
from support.deform import layer
from tvm.backend.cuda import export_cuda_host

from topi_ext import strategy
from topi_ext.cli.workload_file import Selection, distinct_workloads, read_rows
from topi_ext.runtime import nvrtc
from topi_ext.runtime.build import cuda_source, lowering_of
from topi_ext.runtime.target import cuda_target
from topi_ext.runtime.workload import LAYOUTS

# The most that a block may use, in KiB, by compute capability.
SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
DTYPES = ["float16", "bfloat16", "float32"]


def benchmark_workloads(*names):
    selection, folder = Selection(re.compile(""), DTYPES, LAYOUTS, None, True), Path(__file__).parents[1] / "benchmarks"
    return [one for name in names for one in distinct_workloads(read_rows(folder / f"{name}.json", selection))]


def hungriest_defaults(target):
    """For each implementation, its default on the benchmark workload where that asks for the most shared memory."""
    found = {}
    for workload in benchmark_workloads("workloads", "sampling"):
        task = strategy.create_task(workload, target)
        for config in task.defaults():
            if not task.templates[config.implementation].is_extern:
                asked = task.features(config).get("shared_bytes", 0)
                found.setdefault(config.implementation, []).append((asked, task, config))
    return [max(defaults, key=lambda one: one[0])[1:] for defaults in found.values()]


@pytest.mark.parametrize("capability", SHARED_KIB)
def test_every_default_compiles_within_the_shared_memory(capability):
    target = cuda_target(capability)
    defaults, launches_checked = hungriest_defaults(target), 0
    assert {task.name.split("_")[0] for task, _ in defaults} >= {"conv2d", "deformable", "resize", "roi"}
    for task, config in defaults:
        module = tvm.IRModule({"main": task.program(config).func.with_attr("global_symbol", "main")})
        # The launcher is C++ then, and shows what it asks for.
        with target.with_host("cuda_host") as both, lowering_of(module["main"]):
            built = tvm.compile(module, both).mod
        # NVRTC itself refuses too much static shared memory.
        source = built.imports[0].inspect_source("cuda")
        assert nvrtc.compile_cubin(source, str(target.attrs["arch"])), config
        launcher = export_cuda_host(built)
        names = re.findall(r"dynamicSmemBytes = (cuda_arg_\d+);", launcher)
        assert len(names) >= source.count("extern __shared__"), (task, config)
        launches_checked += len(names)
        for name in names:
            asked = re.search(rf" {name} = [^;]*?\b(\d+)\)*;", launcher)[1]
            assert 0 < int(asked) <= SHARED_KIB[capability] << 10, (task, config)
    assert launches_checked


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["deform_columns_wgmma.cuda", "deform_fused_wgmma.cuda"])
def test_only_the_last_wgmma_of_a_tile_is_waited_for(name, layout, tmp_path):
    """ptxas waits for each if it doubts that the sums are safe, and the kernel is then right but slow."""
    cuobjdump = Path(pytest.importorskip("triton").__file__).parent / "backends/nvidia/bin/cuobjdump"
    workload = layer([2, 512, 25, 42], [512, 512, 3, 3], 1, 1, dtype="float16", layout=layout)
    task = strategy.create_task(workload, cuda_target(90))
    source = cuda_source(task.program(task.config_space.spaces[name].default).func, task.target)
    (tmp_path / "kernel").write_bytes(nvrtc.compile_cubin(source, "sm_90a"))
    code = subprocess.check_output([cuobjdump, "-sass", tmp_path / "kernel"], text=True)
    assert ["gsb0" in line for line in code.splitlines() if "HGMMA" in line] == [False, False, False, True]


def test_no_oracle_for_a_gpu_works_on_the_host():
    target = cuda_target(90)
    for workload in {one.op: one for one in benchmark_workloads("workloads", "norm_pool", "sampling")}.values():
        template = next(iter(strategy.create_task(workload, target).templates.values()))
        script = template.oracle(workload, target).func.script()
        assert "threadIdx.x" in script and "T.parallel" not in script, workload.op
