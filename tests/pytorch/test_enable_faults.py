"""`enable()` never raises where stock runs, and harms nothing else in the process."""

import importlib
import os
import subprocess
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
import torchvision
from support.rerouting import (
    REROUTING,
    assert_same,
    at_once,
    deterministic_algorithms,
    net_and_input,
    ran_ours,
    step,
)
from support.tensors import DEVICES, output_and_gradients, random

import topi_ext.torch as ours
from topi_ext import autotvm, strategy
from topi_ext.autotvm.dispatch import DispatchContext
from topi_ext.runtime import cache
from topi_ext.torch import private, routes
from topi_ext.torch.reroute import shortcuts

pytestmark = REROUTING


def cannot_load(tmp_path, monkeypatch):
    def refuse(path):
        raise RuntimeError(f"Failed to load dynamic shared library {path}: failed to map segment from shared object")

    monkeypatch.setattr(cache.tvm.runtime, "load_module", refuse)  # What a noexec mount gives.
    return "failed to map segment"


def log_is_a_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TOPI_EXT_LOG", str(tmp_path))
    monkeypatch.setattr(DispatchContext, "current", DispatchContext())
    return "Is a directory"


def cache_is_a_file(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TOPI_EXT_CACHE", str(tmp_path / "file"))
    return "build cache"


def others_can_write_the_cache(tmp_path, monkeypatch):
    tmp_path.chmod(0o777)
    monkeypatch.setenv("TOPI_EXT_CACHE", str(tmp_path))
    return "build cache"


@pytest.mark.parametrize("fault", [cannot_load, log_is_a_folder, cache_is_a_file, others_can_write_the_cache])
@pytest.mark.parametrize("deterministic", [False, True])
def test_stock_runs_and_one_warning_gives_the_cause(fault, deterministic, tmp_path, monkeypatch):
    net, x = net_and_input("cpu")
    want, cause = step(net, x), fault(tmp_path, monkeypatch)
    for name, value in (("_native", None), ("_has_failed", False), ("_build", None)):
        monkeypatch.setattr(shortcuts, name, value)
    monkeypatch.setattr(shortcuts, "_building", lambda kernel: kernel)
    with warnings.catch_warnings(record=True) as caught, at_once() if deterministic else ours.enable():
        warnings.simplefilter("always")
        for _ in range(2):
            assert_same(step(net, x), want)
            ours.wait()
    (warning,) = [str(one.message) for one in caught if one.category is UserWarning]
    assert cause in warning
    assert not ran_ours()


@pytest.mark.parametrize("device", DEVICES)
def test_with_no_kernel_of_ours_deterministic_mode_takes_stocks_own_way(device, tmp_path, monkeypatch):
    module = importlib.import_module("torchvision.ops.roi_align")
    monkeypatch.setattr(module, "_roi_align", module._roi_align.__wrapped__)  # Compiling it would take long.
    boxes = net_and_input(device)[0].boxes

    def pooled(x):
        return torchvision.ops.roi_align(F.interpolate(x, scale_factor=2.0, mode="bilinear"), boxes, 3, 1.0, 2)

    inputs = [random((2, 3, 5, 6), device)]
    want = output_and_gradients(pooled, inputs)
    cache_is_a_file(tmp_path, monkeypatch)
    with pytest.warns(UserWarning, match="build cache"), deterministic_algorithms(), ours.enable():
        first, second = (output_and_gradients(pooled, inputs) for _ in range(2))
    assert_same(first, want)
    assert_same(second, first, tolerance=0)
    assert {line.op for line in ours.report() if line.stock_calls} == {
        f"{op}{end}" for op in ("resize", "roi_align") for end in ("", "_backward")
    }


@pytest.mark.parametrize("rerouted", [False, True])
def test_if_a_choice_fails_to_build_the_next_one_runs(rerouted, monkeypatch):
    def broken(*_):
        raise RuntimeError("Literal value exceeds range of int32")

    def extend(op_strategy, workload, target):
        op_strategy.add_template(
            type("Broken", (autotvm.implementation.Template,), dict(name="broken", program=broken))(), 20
        )

    monkeypatch.setitem(strategy._extenders, ("resize", "llvm"), [*strategy._extenders["resize", "llvm"], extend])
    x = random((1, 2, 5), "cpu")
    want = F.interpolate(x, 7)
    with pytest.warns(UserWarning, match="broken.* failed to build .*int32"), at_once():
        assert torch.equal((F if rerouted else ours).interpolate(x, 7), want)
    assert [line.implementation for line in ours.report() if line.our_calls] in ([], ["resize.cpu"])
    assert not any(line.stock_calls for line in ours.report())


@pytest.mark.parametrize("name", ["stock_filter_backend", "GraphCacheKey", "deterministic_linear_resize"])
def test_a_pytorch_that_lacks_a_private_name_keeps_its_own_kernels(name, monkeypatch):
    module, attribute = private._NAMES[name].split(":")
    net, x = net_and_input("cpu")
    want = step(net, x)
    monkeypatch.delattr(importlib.import_module(module), attribute)
    with pytest.warns(UserWarning, match=f"own kernels running: PyTorch .* lacks .*{attribute}"), ours.enable():
        assert_same(step(net, x), want, tolerance=0)
    assert not ours.report()
    assert not routes.Route.enabled


def test_the_compilers_cache_never_gives_our_graph_to_a_program_without_us(tmp_path):
    compile_and_run = """
def work():
    compiled = torch.compile(lambda x: torch.nn.functional.interpolate(x, scale_factor=2.0, mode="bilinear"))
    print(compiled(torch.ones(1, 1, 2, 2)).sum().item())
"""
    with_us = f"""
import threading, torch, topi_ext.torch as ours
ours.routes.SERVED_DEVICES.add("cpu")
ours.enable()
{compile_and_run}
thread = threading.Thread(target=work)
thread.start(), thread.join()
print(len(ours.report()))
"""
    environment = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": str(tmp_path), "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    printed = [
        subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).split()
        for script in (with_us, f"import torch\n{compile_and_run}\nwork()")
    ]
    assert printed == [["16.0", "1"], ["16.0"]]


def test_record_leaves_a_tuning_log_alone(tmp_path):
    log = next(iter(sorted(autotvm.shipped.shipped_folder("NVIDIA H200").glob("*.jsonl")))).read_bytes()
    (tmp_path / "log").write_bytes(log)
    with pytest.raises(ValueError, match="tuning log"), ours.record(tmp_path / "log"):
        pass
    assert (tmp_path / "log").read_bytes() == log
