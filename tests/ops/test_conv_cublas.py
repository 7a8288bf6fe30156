"""The cuBLAS extern: its descriptions against a product on the CPU, and the real one on a GPU."""

import ctypes
import dataclasses
import json
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.rerouting import assert_same, step, with_python_calls
from support.running import check

import topi_ext.torch as ours
from topi_ext import autotvm
from topi_ext.autotvm import record
from topi_ext.autotvm.task import Task
from topi_ext.cli import main
from topi_ext.contrib import cublas
from topi_ext.ops.conv import ConvWorkload
from topi_ext.ops.conv.cuda_cublas import Cublas
from topi_ext.ops.conv.workload import DIRECTIONS
from topi_ext.runtime.target import local_target
from topi_ext.runtime.workload import LAYOUTS, relative_error
from topi_ext.torch import timing

NAME = "conv_cublas.cuda"
SITES = ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)]


class OnTheCpu:
    """The real library keeps the descriptions, which needs no GPU. NumPy multiplies as they say."""

    def __init__(self, library):
        self._library = library
        self.cublasLtMatmul = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 16)(self._multiply)

    def __getattr__(self, name):
        return getattr(self._library, name)

    def cublasLtCreate(self, handle):
        return 0

    def cublasLtMatmulAlgoGetHeuristic(self, *arguments):
        *_, found, count = arguments
        found[1].workspace, count._obj.value = 512, 2
        return 0

    def _get(self, kind, described, attribute, value):
        get = getattr(self._library, f"cublasLt{kind}GetAttribute")
        size = ctypes.c_size_t(ctypes.sizeof(value))
        assert not get(ctypes.c_void_p(described), attribute, ctypes.byref(value), size, None)
        return value.value

    def _matrices(self, address, layout):
        kinds = {0: ctypes.c_int32, 5: ctypes.c_int32} | dict.fromkeys((2, 3, 4, 6), ctypes.c_int64)
        code, batch, rows, columns, pitch, stride = (self._get("MatrixLayout", layout, n, kinds[n]()) for n in kinds)
        dtype = np.dtype({0: "float32", 2: "float16", 14: "bfloat16"}[code])
        memory = (ctypes.c_char * (((batch - 1) * stride + columns * pitch) * dtype.itemsize)).from_address(address)
        strides = [step * dtype.itemsize for step in (stride, 1, pitch)]
        return np.ndarray((batch, rows, columns), dtype, memory, strides=strides)

    def _multiply(self, _, operation, alpha, a, a_layout, b, b_layout, beta, c, c_layout, d, d_layout, *rest):
        factors = [self._matrices(*one).astype(np.float64) for one in ((a, a_layout), (b, b_layout))]
        transposes = [self._get("MatmulDesc", operation, attribute, ctypes.c_int32()) for attribute in (3, 4)]
        left, right = (one.mT if flag else one for one, flag in zip(factors, transposes))
        self._matrices(d, d_layout)[...] = ctypes.c_float.from_address(alpha).value * (left @ right)
        return int(ctypes.c_float.from_address(beta).value)


def forget_plans():
    for cached in (cublas._handle, cublas._plans, cublas._function, cublas._described_function):
        cached.cache_clear()


@pytest.fixture
def site(request, monkeypatch):
    if request.param == "cpu":
        stand_in = OnTheCpu(cublas._library() or pytest.skip("needs cuBLAS"))
        monkeypatch.setattr(cublas, "_library", lambda: stand_in)
        monkeypatch.setattr(cublas, "why_unavailable", lambda target: None)
        monkeypatch.setattr(cublas, "current_device", lambda: 0)
        monkeypatch.setattr(cublas, "is_capturing", lambda device: False)
        monkeypatch.setattr(cublas.runtime, "cudaSetDevice", lambda device: (0,))
    forget_plans()
    yield request.param
    forget_plans()


def task_at(site, workload):
    return Task(workload, local_target("cuda" if site == "gpu" else "llvm"), [Cublas()])


def pointwise(images, outputs, **options):
    return ConvWorkload.create(images, [outputs, images[1], *[1] * (len(images) - 2)], **options)


@pytest.mark.parametrize("site", SITES, indirect=True)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("images", "outputs", "dtype", "tf32"),
    [
        ((3, 24, 8, 7), 40, "bfloat16", False),
        ((2, 13, 11), 5, "float16", False),
        ((5, 34, 1, 1), 12, "float16", False),
        ((1, 16, 3, 4, 6), 32, "float32", True),
        ((4, 64, 32, 32), 8, "float32", False),
    ],
)
def test_every_algorithm_gives_the_pass_whether_built_or_loaded(site, layout, images, outputs, dtype, tf32):
    for direction in DIRECTIONS:
        task = task_at(site, pointwise(images, outputs, dtype=dtype, tf32=tf32, layout=layout, direction=direction))
        if (direction, layout) == ("backward_weight", "channels_first") and images[-1] > 1:
            assert "channels-first" in task.declined[NAME]
            continue
        check(site, task, task.defaults()[0])
        w, device = task.workload, "cuda" if site == "gpu" else "cpu"
        inputs = w.sample_inputs(np.random.default_rng(1))
        tensors = [torch.tensor(one.astype("float32")).to(device, getattr(torch, dtype)) for one in inputs]
        for config in filter(task.is_legal, map(task.config_space.get, range(len(task.config_space)))):
            function, scratch = task.load(config)
            out = tensors[0].new_full(w.outputs[0].shape, torch.nan)
            function(*tensors, out, *(out.new_empty(spec.shape, dtype=torch.uint8) for spec in scratch))
            assert relative_error([out.float().cpu().numpy()], w.reference(*inputs)) <= w.tolerance, config


@pytest.mark.parametrize("site", ["cpu"], indirect=True)
@pytest.mark.parametrize(
    "change",
    [
        {"kernel": (3, 1)},
        {"stride": (1, 2)},
        {"padding": ((0, 0), (0, 1))},
        {"groups": 2},
        {"kernel_layout": "KIO"},
        {"dtype": "float64"},
        {"out_dtype": "float32"},
        {"batch": 0},
    ],
    ids=str,
)
def test_it_declines_what_is_no_plain_product(site, change):
    workload = pointwise((2, 8, 5, 6), 8, dtype="float16")
    assert NAME in task_at(site, workload).templates
    assert NAME in task_at(site, dataclasses.replace(workload, **change)).declined


@pytest.mark.parametrize("site", ["cpu"], indirect=True)
def test_a_workspace_limit_leads_to_a_leaner_algorithm(site):
    task = task_at(site, pointwise((2, 8, 5, 6), 8, dtype="float16"))
    lean, other, missing = (autotvm.ConfigEntity({"algorithm": rank}, NAME) for rank in range(3))
    assert (task.workspace(other), task.within(other, 100), task.is_legal(missing)) == (512, lean, False)


@pytest.mark.gpu
def test_a_long_sum_is_not_rounded_in_parts():
    w = pointwise((64, 16, 64, 64), 16, dtype="bfloat16", layout="channels_last", direction="backward_weight")
    task, (grad, data) = task_at("gpu", w), (torch.randn(one.shape, device="cuda").bfloat16() for one in w.inputs)
    exact = grad.flatten(0, 2).double().T @ data.flatten(0, 2).double()
    for values in task.templates[NAME].engines(w, 10):
        function, scratch = task.load(autotvm.ConfigEntity(values, NAME))
        out = grad.new_empty(w.outputs[0].shape)
        function(grad, data, out, *(out.new_empty(spec.shape, dtype=torch.uint8) for spec in scratch))
        assert (out.view(16, 16) - exact).norm() <= 1.05 * (exact.bfloat16() - exact).norm()


@pytest.mark.gpu
def test_the_tuner_times_it_and_its_record_serves_a_direct_call(tmp_path):
    layer = {"op": "conv2d", "input": [8, 256, 14, 14], "weight": [512, 256, 1, 1], "passes": ["forward"]}
    (path := tmp_path / "layer.json").write_text(json.dumps([layer | {"dtype": "float16", "layout": "channels_last"}]))
    log = tmp_path / "log.jsonl"
    assert main(["tune", str(path), "--trials", "12", "--log", str(log)]) == 0
    trials = [one for one in record.load_from_file(log) if one.input.config.implementation == NAME]
    assert trials and not any(one.result.error_no for one in trials)
    x, weight = (torch.randn(layer[name]).cuda().half() for name in ("input", "weight"))
    x = x.to(memory_format=torch.channels_last)
    with autotvm.apply_history_best(trials), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        ours.report(clear=True)
        assert_same([ours.conv2d(x, weight)], [F.conv2d(x, weight)], 2e-3)
        assert [row.implementation for row in ours.report()] == [NAME]


@pytest.mark.gpu
@pytest.mark.parametrize("stock_times_engines", [False, True])
def test_a_rerouted_layer_runs_it_without_python_in_a_new_thread_and_in_a_graph(monkeypatch, stock_times_engines):
    def cublas_wins(self, kernels):
        return [1.0 if one and isinstance(one.function, cublas.CFunction) else 2.0 for one in kernels]

    monkeypatch.setattr(timing.TensorBench, "microseconds", cublas_wins)
    monkeypatch.setattr("topi_ext.choosing.verdicts.keep", lambda *_: None)
    form = dict(device="cuda", dtype=torch.float16, memory_format=torch.channels_last)
    net, x = torch.nn.Conv2d(48, 72, 1).to(**form), torch.randn(3, 48, 10, 14).to(**form).requires_grad_()
    want = step(net, x)
    with (
        autotvm.apply_history_best([]),
        torch.backends.cudnn.flags(enabled=True, benchmark=stock_times_engines),
        ours.enable(),
    ):
        ours.report(clear=True)
        for _ in range(6):
            step(net, x)
            ours.wait()
        got, entered = with_python_calls(lambda: step(net, x))
        assert (entered, [row.implementation for row in ours.report()]) == (0, [NAME] * 3)
        assert_same(got, want, 2e-3)
        results = []
        thread = threading.Thread(target=lambda: results.append(net(x)))
        thread.start()
        thread.join()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            results.append(F.conv2d(x, net.weight, net.bias))
        graph.replay()
    assert_same(results, got[:1] * 2, tolerance=0)
