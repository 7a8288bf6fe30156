import io
import re
import threading

import pytest
import torch
import torch.nn.functional as F
import torchvision
from support.rerouting import PASSES, REROUTING, assert_same, at_once, net_and_input, ran_ours, step
from support.tensors import DEVICES
from torch.utils.checkpoint import checkpoint

import topi_ext.torch as ours
from topi_ext.cli.workload_file import Selection, read_rows, workload_counts
from topi_ext.torch.reroute import route

each_device = pytest.mark.parametrize("device", DEVICES)
pytestmark = REROUTING


@each_device
def test_a_step_has_the_values_strides_and_dtypes_of_stock(device):
    net, x = net_and_input(device)
    want = step(net, x)
    with at_once():
        assert_same(step(net, x), want)
    rows = ours.report()
    assert {row.op for row in rows if row.our_calls} == PASSES
    assert [row.reason for row in rows if row.stock_calls] == ["dense convolution, with no record of ours winning"] * 3
    assert "3 passes      0 ours      3 stock  stock: dense convolution" in str(ours.report(clear=True))
    step(net, x)
    assert not ours.report()


@each_device
def test_autocast_gives_the_dtypes_of_stock_without_widening_the_vision_operators(device):
    net, x = net_and_input(device)
    with torch.library._scoped_library("torchvision", "IMPL") as library:
        if device == "cpu":  # Torchvision has this rule for CUDA only.
            library.impl("deform_conv2d", widening_deform_conv2d, "AutocastCPU")
        run = torch.autocast(device, torch.float16)(net.forward)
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


@each_device
def test_stock_runs_while_kernels_build_and_a_failed_build_is_reported(device, tmp_path, monkeypatch):
    monkeypatch.setenv("TOPI_EXT_CACHE", str(tmp_path / "cache"))
    x = torch.randn(1, 2, 5, device=device)
    want = F.interpolate(x, 7)
    with ours.enable():
        assert torch.equal(F.interpolate(x, 7), want)
        assert ours.report()[0][3:] == (0, 1, "stock", "ours is being built")
        ours.wait()
        assert torch.equal(F.interpolate(x, 7), want)
        assert ours.report(clear=True)[0][3:5] == (1, 1)

        (tmp_path / "file").touch()
        monkeypatch.setenv("TOPI_EXT_CACHE", str(tmp_path / "file"))
        for _ in range(2):
            assert torch.equal(F.interpolate(x[:, :1], 7), want[:, :1])
            ours.wait()
    (row,) = ours.report()
    assert row.stock_calls == 2
    assert re.match("the build failed: .*File exists", row.reason)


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


@each_device
def test_checkpointing_subclasses_and_inference_mode(device):
    class Tagged(torch.Tensor):
        pass

    net, x = net_and_input(device)
    want = step(net, x)
    with at_once():
        assert_same(step(net, x, lambda x: checkpoint(net, x, use_reentrant=False)), want)
        assert ran_ours() == PASSES
        got = step(net, x, lambda x: net(x.as_subclass(Tagged)))
        assert type(got[0]) is Tagged
        assert_same(got, want)
        assert ran_ours() == PASSES
        with torch.inference_mode():
            assert_same([net(x)], want[:1])
        assert ran_ours() == {op for op in PASSES if "backward" not in op}


@each_device
def test_second_derivatives(device):
    net, x = net_and_input(device)

    def penalty_gradients(function):
        (slope,) = torch.autograd.grad(function(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [x, net.depthwise.weight])

    def smooth(x):
        return F.interpolate(net.depthwise(x), scale_factor=2.0, mode="bilinear")

    want = penalty_gradients(smooth)
    with at_once():
        assert_same(penalty_gradients(smooth), want)
        assert {"resize", "resize_backward", "conv2d_backward_weight"} <= ran_ours()
        with pytest.raises(NotImplementedError, match="second derivatives of deformable"):
            penalty_gradients(net)


@each_device
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compiled_step_runs_our_kernels(device, dynamic):
    net, x = net_and_input(device)
    want = step(net, x)
    torch.compiler.reset()
    backend = "inductor" if device == "cuda" and not dynamic else "aot_eager"
    compiled = torch.compile(net, fullgraph=True, dynamic=dynamic, backend=backend)
    with at_once():
        got = step(net, x, compiled)
        assert ran_ours() == PASSES
    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(step(net, x, compiled), want, rtol=1e-3, atol=1e-4)
    assert not ours.report()


@each_device
@pytest.mark.parametrize("exporter", ["export", "trace", "script", "onnx"])
def test_exported_models_hold_nothing_of_ours(device, exporter):
    net, x = net_and_input(device)

    def exported():
        if exporter == "export":
            return str(torch.export.export(net, (x,)).run_decompositions().graph)
        if exporter == "onnx":
            net.deform.forward = lambda x, *motion: x  # ONNX export has no rule for it.
            torch.onnx.export(net, (x,), file := io.BytesIO(), dynamo=False)
            return file.getvalue()
        module = torch.jit.trace(net, x, check_trace=False) if exporter == "trace" else torch.jit.script(net)
        return [node.kind() for node in module.inlined_graph.nodes()]

    want = exported()
    with at_once():
        assert exported() == want


@each_device
def test_our_operators_pass_opcheck(device):
    net, x = net_and_input(device)
    large, small = (torch.randn(2, 8, *size, device=device) for size in ((10, 12), (3, 3)))
    large = large.contiguous(memory_format=torch.channels_last).requires_grad_()
    pooling = (1.0, 3, 3, 2, False)
    offset, mask = (torch.randn(2, channels, 5, 6, device=device, requires_grad=True) for channels in (18, 9))
    tensors, geometry = (x, net.deform.weight, offset, mask, net.deform.bias), [1] * 8
    calls = {
        "resize": (x, "upsample_bilinear2d", False, [2, 8, 5, 6], [10, 12], False, [2.0, 2.0]),
        "roi_align": (large, net.boxes, *pooling),
        "roi_align_backward": (small.requires_grad_(), net.boxes, [2, 8, 10, 12], *pooling),
        "deform_conv2d": (*tensors, *geometry, True),
        "deform_conv2d_backward": (*(one.detach() for one in (x, *tensors)), geometry, True, [True] * 5),
    }
    with at_once():
        for name, arguments in calls.items():
            assert set(torch.library.opcheck(getattr(torch.ops.topi_ext, name), arguments).values()) == {"SUCCESS"}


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
    route.SERVED_DEVICES.remove("cpu")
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
        route.SERVED_DEVICES.add("cpu")
    rows = read_rows(tmp_path / "step.json", Selection(re.compile(""), ["float16"], ["channels_first"], None, False))
    assert workload_counts(rows) == {one.workload: one.stock_calls for _, _, one in route.ledger if one.stock_calls}
    assert sorted(workload_counts(rows).values()) == [1] * 3 + [2] * 13
    assert not route.Route.enabled
    with pytest.raises(ValueError, match="folder that exists"), ours.record(tmp_path / "missing" / "step.json"):
        pass
