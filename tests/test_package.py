import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import tvm

from topi_ext import strategy
from topi_ext.cli.workload_file import Selection, distinct_workloads, read_rows
from topi_ext.runtime.target import cuda_target
from topi_ext.runtime.workload import LAYOUTS

ROOT = Path(__file__).parents[1]
H100 = "NVIDIA H100 80GB HBM3"


def test_the_wheel_works_outside_the_checkout_with_its_logs_and_without_torch(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "tests", "build", "*.egg-info", "__pycache__"))
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation", "-o", tmp_path, source], check=True, capture_output=True
    )
    (wheel,), (archive,) = tmp_path.glob("*.whl"), tmp_path.glob("*.tar.gz")
    subprocess.run([sys.executable, "-m", "twine", "check", "--strict", wheel, archive], check=True)
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    (metadata,) = (tmp_path / "site").glob("*.dist-info/METADATA")
    assert all("extra ==" in line for line in re.findall("Requires-Dist: xgboost.*", metadata.read_text()))
    native = tmp_path / "site/topi_ext/torch/reroute/native"
    assert {path.suffix for path in native.iterdir()} == {".cpp", ".h"}
    script = f"""
import sys
sys.modules["torch"] = sys.modules["xgboost"] = None
import topi_ext.cli
print(topi_ext.__file__)
sys.exit(topi_ext.cli.main(["explain", "--only", "mobilenet", "--target", {str(cuda_target(90, H100))!r}]))
"""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), *sys.path])}
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith(str(tmp_path / "site"))
    assert "nearest record, in the shipped logs" in done.stdout


@pytest.mark.parametrize("device", [H100, "NVIDIA H200"])
@pytest.mark.parametrize("family", ["grouped", "resize", "deform", "repeatable", "roi", "dense", "transposed"])
def test_the_shipped_logs_hold_a_legal_record_for_every_benchmark_row(family, device):
    selection = Selection(re.compile(family), ["float16", "bfloat16", "float32"], LAYOUTS, None, True)
    for workload in distinct_workloads(read_rows(ROOT / "benchmarks/workloads.json", selection)):
        task, (config, reason) = strategy.select_implementation(workload, cuda_target(90, device))
        assert reason.startswith("recorded in the shipped logs"), workload
        assert family not in ("grouped", "resize") or task.workspace(config) <= workload.nbytes


@pytest.mark.parametrize("imports", ["topi_ext, tvm", "tvm, topi_ext"])
def test_tvm_gets_cuda_from_pip_where_the_system_has_only_a_driver(tmp_path, imports):
    part = Path(tvm.__path__[0], "lib/libtvm_runtime_cuda.so")
    wanted = re.findall(r" (cu[A-Z]\w+)", subprocess.check_output(["nm", "-Du", part], text=True))
    driver = "".join(f"int {name}() {{ return 100; }}" for name in wanted)  # It finds no device.
    subprocess.run(["g++", "-shared", "-xc", "-", "-o", tmp_path / "libcuda.so.1"], input=driver.encode(), check=True)
    script = f"""
import sys
sys.modules["torch"] = None  # It would load the runtime itself.
import {imports}
print(tvm.get_global_func("device_api.cuda", allow_missing=True) is not None)
"""
    loader = ["/lib64/ld-linux-x86-64.so.2", "--inhibit-cache", "--library-path", tmp_path]
    assert subprocess.check_output([*loader, sys.executable, "-c", script], text=True) == "True\n"


def test_tasks_can_be_extracted_with_only_the_package_imported():
    script = """
import sys
sys.modules["torch"] = None
import topi_ext
from tvm import relax
builder = relax.BlockBuilder()
x, w = (relax.Var("v", relax.TensorType(shape, "float32")) for shape in ((1, 2, 5), (3, 2, 3)))
with builder.function("main", [x, w]):
    builder.emit_func_output(builder.emit(relax.op.nn.conv1d(x, w)))
print(*(task.name for task in topi_ext.autotvm.task.extract_from_program(builder.get(), target="llvm")))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "conv1d\n"
