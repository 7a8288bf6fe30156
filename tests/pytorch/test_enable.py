"""`enable()`, with the CPU's kernels standing in for the GPU's."""

import importlib
import io
import re
import threading
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import torchvision
from support.rerouting import (
    PASSES,
    REROUTING,
    Net,
    accumulated_step,
    assert_same,
    at_once,
    deterministic_algorithms,
    net_and_input,
    process_group,
    ran_ours,
    step,
)
from torch._dynamo.backends.common import aot_autograd
from torch._subclasses import FakeTensorMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import topi_ext.torch as ours
from topi_ext.choosing import guess
from topi_ext.cli.workload_file import Selection, read_rows, workload_counts
from topi_ext.torch import routes, timing

pytestmark = REROUTING
torchvision_roi = importlib.import_module("torchvision.ops.roi_align")  # The function of that name hides it.


def test_a_step_has_the_values_strides_and_dtypes_of_stock():
    net, x = net_and_input("cpu")
    want = step(net, x)
    with at_once():
        assert_same(step(net, x), want)
    rows = ours.report()
    assert {row.op for row in rows if row.our_calls} == PASSES
    assert [row.reason for row in rows if row.stock_calls] == ["dense"] * 3
    assert "3 passes      0 ours      3 stock  stock: dense" in str(ours.report(clear=True))
    step(net, x)
    assert not ours.report()


def test_autocast_gives_the_dtypes_of_stock_without_widening_the_vision_operators():
    net, x = net_and_input("cpu")
    with torch.library._scoped_library("torchvision", "IMPL") as library:
        library.impl("deform_conv2d", widening_deform_conv2d, "AutocastCPU")  # Torchvision has it for CUDA only.
        run = torch.autocast("cpu", torch.float16)(net.forward)
        want = step(net, x, run)
        with at_once():
            assert_same(step(net, x, run), want, 0.02)
    dtypes = {row.op: row.dtype for row in ours.report() if row.our_calls}
    assert dtypes.keys() == PASSES
    assert {dtypes[op] for op in PASSES if "conv2d" in op} == {"float16"}


def widening_deform_conv2d(*arguments):
    with torch.autocast("cpu", enabled=False):
        wide = [tensor.float() for tensor in arguments[:5]]
        return torch.ops.torchvision.deform_conv2d(*wide, *arguments[5:]).to(arguments[0].dtype)


def test_stock_runs_while_kernels_build_and_a_failed_build_is_reported(tmp_path, monkeypatch):
    monkeypatch.setenv("TOPI_EXT_CACHE", str(tmp_path / "cache"))
    x = torch.randn(1, 2, 5)
    want = F.interpolate(x, 7)
    with ours.enable():
        assert torch.equal(F.interpolate(x, 7), want)
        assert ours.report()[0][3:7] == (0, 1, "stock", "ours is being built")
        ours.wait()
        assert torch.equal(F.interpolate(x, 7), want)
        assert ours.report(clear=True)[0][3:5] == (1, 1)

        (tmp_path / "file").touch()
        monkeypatch.setenv("TOPI_EXT_CACHE", str(tmp_path / "file"))
        with pytest.warns(UserWarning, match="leaves calls to PyTorch's own kernels: .*cache"):
            for _ in range(2):
                assert torch.equal(F.interpolate(x[:, :1], 7), want[:, :1])
                ours.wait()
    (row,) = ours.report()
    assert row.stock_calls == 2
    assert re.match(f"ours cannot run: .*{tmp_path / 'file'}", row.reason)


def test_a_capture_waits_for_the_build(tmp_path, monkeypatch):
    monkeypatch.setenv("TOPI_EXT_CACHE", str(tmp_path))
    monkeypatch.setattr(timing, "is_capturing", lambda _: True)
    with ours.enable():
        assert F.interpolate(torch.ones(1, 2, 5), 7).sum() == 14
    assert ours.report()[0][3:5] == (1, 0)


def test_enable_nests_and_reaches_other_threads():
    def is_rerouted():
        thread = threading.Thread(target=F.conv1d, args=(torch.ones(1, 1, 3), torch.ones(1, 1, 1)))
        thread.start()
        thread.join()
        return bool(ours.report(clear=True))

    ours.enable()
    with ours.enable():
        assert is_rerouted()
    assert is_rerouted()
    ours.disable()
    assert not is_rerouted()
    with pytest.raises(KeyError), ours.enable():
        raise KeyError
    assert not is_rerouted()


def test_checkpointing_subclasses_and_inference_mode():
    class Tagged(torch.Tensor):
        pass

    net, x = net_and_input("cpu")
    want = step(net, x)
    with at_once():
        assert_same(step(net, x, lambda x: checkpoint(net, x, use_reentrant=False)), want)
        assert ran_ours() == PASSES
        assert_same(accumulated_step(net, x, lambda x: checkpoint(net, x, use_reentrant=True)), want, strides=False)
        assert ran_ours() == PASSES
        got = step(net, x, lambda x: net(x.as_subclass(Tagged)))
        assert type(got[0]) is Tagged
        assert_same(got, want)
        assert ran_ours() == PASSES
        with torch.inference_mode():
            assert_same([net(x)], want[:1])
        assert ran_ours() == {op for op in PASSES if "backward" not in op}


def test_a_subclass_with_its_own_kernels_sees_the_stock_operators():
    net, x = net_and_input("cpu")
    with torch.no_grad():
        want = [net(x), net(2 * x)]
        with at_once():
            pair = net(TwoTensor(x.detach(), 2 * x))
    assert_same([pair.a, pair.b], want)
    assert ran_ours() == {op for op in PASSES if "backward" not in op}


def test_distributed_data_parallel():
    net, x = net_and_input("cpu")
    want = accumulated_step(net, x, net)
    with process_group("gloo"), at_once():
        parallel = torch.nn.parallel.DistributedDataParallel(net, gradient_as_bucket_view=True)
        for _ in range(2):  # From the second step on, gradients live in the buckets.
            assert_same(accumulated_step(net, x, parallel), want, strides=False)
    assert ran_ours() == PASSES


@pytest.mark.parametrize("stock_pass", ["backward_data", "backward_weight"])
def test_one_gradient_of_a_layer_is_ours_and_the_other_stock(stock_pass, monkeypatch):
    monkeypatch.setattr(guess, "library_reason", lambda request: request.workload.direction == stock_pass and "slow")
    net, x = net_and_input("cpu")
    want = step(net.depthwise, x)
    with at_once():
        assert_same(step(net.depthwise, x), want)
    assert ran_ours() == {op for op in PASSES if op.startswith("conv2d")} - {f"conv2d_{stock_pass}"}


def test_second_derivatives():
    net, x = net_and_input("cpu")

    def penalty_gradients(function):
        (slope,) = torch.autograd.grad(function(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [x, net.depthwise.weight])

    def smooth(x):
        return F.interpolate(net.depthwise(x), scale_factor=2.0, mode="bilinear")

    def pooled(x):
        return torchvision.ops.roi_align(smooth(x), net.boxes, 3, sampling_ratio=2)

    def pooled_in_python(x):
        return torchvision_roi._roi_align.__wrapped__(smooth(x), net.boxes, 1.0, 3, 3, 2, False)

    def deformed(library, x):  # Torchvision's own has no second derivatives.
        return library.deform_conv2d(net.depthwise(x), net.dense(x)[:, :18], net.deform.weight, padding=1)

    want, want_pooled = penalty_gradients(smooth), penalty_gradients(pooled_in_python)
    want_deformed = penalty_gradients(partial(deformed, ours))
    with at_once():
        assert_same(penalty_gradients(smooth), want)
        assert {"resize", "resize_backward", "conv2d_backward_weight"} <= ran_ours()
        assert_same(penalty_gradients(pooled), want_pooled, strides=False)
        assert_same(penalty_gradients(partial(deformed, torchvision.ops)), want_deformed, strides=False)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compiled_step_runs_our_kernels(dynamic):
    net, x = net_and_input("cpu")
    want = step(net, x)
    torch.compiler.reset()
    compiled = torch.compile(net, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    with at_once():
        got = step(net, x, compiled)
        assert ran_ours() == PASSES
    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(step(net, x, compiled), want, rtol=1e-3, atol=1e-4)
    assert not ours.report()


def test_compiled_autograd_keeps_one_graph():
    net, x = net_and_input("cpu")
    want = accumulated_step(net, x, net)
    torch.compiler.reset()
    with at_once():
        for _ in range(3):  # The last records ROIAlign's native node, and the first its Python one.
            with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager", fullgraph=True), False):
                assert_same(accumulated_step(net, x, net), want)
            assert ran_ours() == PASSES
            ours.wait()


class Traced(BaseException):
    """Ends a compilation, with the names of the operators in its graph."""

    @classmethod
    def stop(cls, graph, *_):
        raise cls(*(str(node.target) for node in getattr(graph, "graph", graph).nodes if node.op == "call_function"))


def test_cuda_tensors_compile_to_our_operators_under_autocast_in_deterministic_mode():
    """On fake tensors, which take CUDA's ways through Python and the dispatcher."""
    torch.compiler.reset()
    with ours.enable(), deterministic_algorithms(), FakeTensorMode(), torch.no_grad(), torch.device("cuda"):
        net, x = Net(), torch.empty(2, 8, 5, 6)
        torch.set_autocast_enabled("cuda", True)  # With no GPU, `torch.autocast` turns itself off.
        try:
            assert net(x).dtype == torch.float16
            with pytest.raises(Traced) as traced:
                torch.compile(net, fullgraph=True, backend=aot_autograd(fw_compiler=Traced.stop))(x)
        finally:
            torch.set_autocast_enabled("cuda", False)
    names = [name.split(".")[1] for name in traced.value.args if name.startswith("topi_ext")]
    assert names == ["deform_conv_forward", "resize_forward", "roi_align_forward"]


def test_torchvisions_autocast_rule_serves_traced_tensors_during_and_after():
    def pooled_dtype():
        with FakeTensorMode(), torch.autocast("cpu"):
            return torchvision.ops.roi_align(torch.empty(1, 2, 4, 4).bfloat16(), torch.empty(3, 5), 2).dtype

    with ours.enable():
        assert pooled_dtype() == torch.bfloat16
    assert pooled_dtype() == torch.bfloat16


@pytest.mark.parametrize("exporter", ["export", "strict export", "aoti", "trace", "script", "onnx"])
def test_exported_models_hold_nothing_of_ours(exporter):
    net, x = net_and_input("cpu")

    def exported():
        if exporter.endswith("export"):
            return str(torch.export.export(net, (x,), strict=exporter != "export").run_decompositions().graph)
        if exporter == "aoti":
            with torch._inductor.config.patch(joint_custom_pre_pass=Traced.stop), pytest.raises(Traced) as traced:
                torch._inductor.aoti_compile_and_package(torch.export.export(net, (x,)))
            return traced.value.args
        if exporter == "onnx":
            net.deform.forward = lambda x, *offsets: x  # ONNX export has no rule for it.
            torch.onnx.export(net, (x,), file := io.BytesIO(), dynamo=False)
            return file.getvalue()
        module = torch.jit.trace(net, x, check_trace=False) if exporter == "trace" else torch.jit.script(net)
        return [node.kind() for node in module.inlined_graph.nodes()]

    want = exported()
    with at_once():
        assert exported() == want


def test_bad_and_unsupported_calls_get_the_stock_outcome():
    x = torch.ones(1, 2, 4, 4)
    with ours.enable():
        with pytest.raises(RuntimeError, match="to have 3 channels"):
            F.conv2d(x, torch.ones(2, 3, 1, 1))
        with pytest.raises(RuntimeError, match="offset"):
            torchvision.ops.deform_conv2d(x, torch.ones(1, 2, 3, 3), torch.ones(2, 2, 1, 1))
        assert F.interpolate(x.byte(), 8).sum() == 128
        assert F.conv2d(x[:0], torch.ones(2, 1, 1, 1), groups=2).shape == (0, 2, 4, 4)
        assert torchvision.ops.roi_align(x, torch.ones(0, 5), 2).shape == (0, 2, 2, 2)
    *_, unsupported, empty = ours.report()
    assert re.fullmatch("not supported: dtype must be .* got uint8", unsupported.reason)
    assert empty.reason == "an empty batch"


def test_record_writes_the_workloads_that_ran(tmp_path):
    routes.SERVED_DEVICES.remove("cpu")
    net, x = net_and_input("cpu")
    try:
        with ours.record(tmp_path / "step.json"):
            for _ in range(2):
                step(net, x)
            F.conv_transpose1d(x[:, :, 0], torch.ones(8, 2, 3), stride=2, output_padding=1)
            F.interpolate(x, scale_factor=1.7, mode="bicubic", antialias=True)
            with torch.autocast("cpu"):
                torchvision.ops.roi_align(x.bfloat16(), net.boxes, 2, aligned=True)
    finally:
        routes.SERVED_DEVICES.add("cpu")
    rows = read_rows(tmp_path / "step.json", Selection(re.compile(""), ["float16"], ["channels_first"], None, False))
    assert workload_counts(rows) == {one.signature.workload: sum(one.calls) for one in routes.ledger if any(one.calls)}
    assert sorted(workload_counts(rows).values()) == [1] * 3 + [2] * 13
    assert not routes.Route.enabled
    with pytest.raises(ValueError, match="folder that exists"), ours.record(tmp_path / "missing" / "step.json"):
        pass


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_deformable_gradients_take_the_inputs_format_and_the_result_is_contiguous(serving_the_cpu, memory_format):
    shapes = (2, 8, 5, 6), (2, 18, 5, 6), (8, 8, 3, 3)
    leaves = [torch.randn(shape).to(memory_format=memory_format).requires_grad_() for shape in shapes]
    with at_once():
        out = torchvision.ops.deform_conv2d(*leaves, padding=1)
        grads = torch.autograd.grad(out.square().sum(), leaves)
    assert out.is_contiguous()
    assert [grad.stride() for grad in grads] == [leaf.stride() for leaf in leaves]
