"""Measuring on a layer's own tensors. Without a GPU, the times are made up."""

import math

import pytest
import torch
import torch.nn.functional as F
from support.rerouting import PASSES, assert_same, net_and_input, ran_ours, step
from support.tensors import assert_close, output_and_gradients, random
from support.unknown_card import unknown_card

import topi_ext.torch as ours
from topi_ext import autotvm
from topi_ext.choosing import contest
from topi_ext.torch import kernel, routes
from topi_ext.torch.timing import TensorBench


@pytest.fixture
def measuring(tmp_path, monkeypatch):
    monkeypatch.setenv("TOPI_EXT_MEASURE", "1")
    monkeypatch.setattr("topi_ext.choosing.verdicts.cached_notes", lambda *_: tmp_path / "verdicts.json")
    routes.ledger.clear()
    with autotvm.apply_history_best([]):
        yield


@pytest.fixture
def made_up_times(measuring, serving_the_cpu, monkeypatch):
    times = {"ours": 50.0, "stock": 100.0}

    def time(bench, kernels, flush):
        assert all(len(bench._run(one)) for one in kernels)
        return [times["ours" if one else "stock"] for one in kernels]

    monkeypatch.setattr(TensorBench, "_time", time)
    monkeypatch.setattr(TensorBench, "_flush", lambda *_: None)
    monkeypatch.setattr(TensorBench, "_memory", lambda _: (1 << 30, 1 << 30, 0))
    return times


def warm_up(work):
    for _ in range(2):
        for _ in range(3):
            work()
        ours.wait()
    ours.report(clear=True)


@pytest.mark.parametrize("our_us", [50.0, 100.0])
def test_every_pass_is_right_while_it_is_measured_and_the_report_has_both_times(our_us, made_up_times):
    net, x = net_and_input("cpu")
    want, made_up_times["ours"] = step(net, x), our_us
    with ours.enable():
        warm_up(lambda: assert_same(step(net, x), want))
        assert_same(step(net, x), want)
    assert {(line.our_us, line.stock_us) for line in ours.report()} == {(our_us, 100)}
    assert f"{our_us:.1f} us against 100.0" in str(ours.report())
    assert ran_ours() == (PASSES if our_us < 100 else set())


@pytest.mark.parametrize("fault", ["wrong", "out of memory", "too much scratch"])
def test_a_faulty_candidate_only_drops_out(fault, made_up_times, monkeypatch):
    x, weight, launch = random((2, 8, 5, 6), "cpu"), random((27, 8, 1, 1), "cpu"), kernel.Kernel.__call__
    want = F.conv2d(x, weight)

    def faulty(self, inputs):
        if fault == "out of memory":
            raise torch.OutOfMemoryError
        return [2 * launch(self, inputs)[0]]

    if fault == "too much scratch":
        monkeypatch.setattr(kernel.Kernel, "scratch_bytes", 1 << 26)
    else:
        monkeypatch.setattr(kernel.Kernel, "__call__", faulty)
    with ours.enable():
        warm_up(lambda: assert_close(F.conv2d(x, weight), want))
        F.conv2d(x, weight)
    assert [line[3:6] for line in ours.report()] == [(0, 1, "stock")]


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("last", [False, True])
def test_where_stock_wins_a_direct_convolution_it_gives_our_results(transposed, last, made_up_times):
    name, keywords = ("conv_transpose2d", dict(output_padding=1)) if transposed else ("conv2d", {})
    inputs = [random((2, 4, 5, 6), "cpu", last=last), random((4, 2, 3, 3), "cpu"), random((4,), "cpu")]

    def results():
        return output_and_gradients(lambda *tensors: getattr(ours, name)(*tensors, 2, 1, groups=2, **keywords), inputs)

    first, made_up_times["ours"] = results(), 200.0
    warm_up(results)
    assert_same(results(), first)
    assert [line[3:6] for line in ours.report()] == [(0, 1, "stock")] * 3


@pytest.mark.gpu
@pytest.mark.parametrize("card", ["this", "unknown"])
def test_on_a_gpu_choices_are_final_and_kept_and_take_no_more_memory(card, measuring, monkeypatch):
    monkeypatch.setattr(contest, "_BUILDS", ((0.0, 2),))
    torch.manual_seed(0)
    layers = [torch.nn.Conv2d(48, 48, 7, padding=3, groups=48), torch.nn.Conv2d(48, 48, 3, padding=1)]
    net = torch.nn.Sequential(*layers, torch.nn.Upsample(scale_factor=2, mode="bilinear")).cuda().half()
    x = torch.randn(24, 48, 60, 60, device="cuda").half().requires_grad_()

    def work():
        return output_and_gradients(net, [x], grad)

    grad = torch.randn_like(net(x))
    want = work()
    torch.cuda.reset_peak_memory_stats()
    work()
    peak = torch.cuda.max_memory_allocated()
    with unknown_card() if card == "unknown" else autotvm.apply_history_best([]), ours.enable():
        warm_up(work)
        assert torch.cuda.max_memory_allocated() <= 1.05 * peak
        assert_same(work(), want, 5e-3)
        first = ours.report(clear=True)
        assert all(route._chooser is None for route in routes.ledger)
        assert all(0 < line.stock_us < math.inf for line in first), str(first)
        assert {"resize", "resize_backward"} <= {line.op for line in first if line.our_calls}, str(first)
        monkeypatch.delattr(TensorBench, "microseconds")
        with autotvm.apply_history_best([]):
            work()
        assert ours.report() == first


@pytest.mark.gpu
def test_a_capture_of_a_recurring_call_measures_nothing(measuring, monkeypatch):
    x, weight = random((2, 8, 9, 9), "cuda"), random((8, 1, 3, 3), "cuda")
    want, graph = ours.conv2d(x, weight, groups=8), torch.cuda.CUDAGraph()
    monkeypatch.delattr(TensorBench, "microseconds")
    with torch.cuda.graph(graph):
        got = [ours.conv2d(x, weight, groups=8) for _ in range(4)]
    graph.replay()
    assert all(torch.equal(one, want) for one in got)
    assert [line.reason for line in ours.report() if "cannot" in line.reason or line.our_us] == []
