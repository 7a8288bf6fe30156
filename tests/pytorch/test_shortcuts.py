"""The native kernels that repeat a call whose kernels are final must do just what the Python ones did."""

import concurrent.futures
import ctypes
import functools
import itertools

import pytest
import torch
import torch.nn.functional as F
from support.rerouting import assert_same, at_once, step, with_python_calls
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision.ops import deform_conv2d, roi_align

import topi_ext.torch as ours
from topi_ext import autotvm
from topi_ext.autotvm.task import Task
from topi_ext.choosing import guess
from topi_ext.runtime.c_call import STREAM, CCall, CFunction, TensorAt
from topi_ext.torch.reroute import shortcuts


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cpu":
        request.getfixturevalue("serving_the_cpu")
    with autotvm.apply_history_best([]), at_once():
        F.conv2d(*[torch.ones(1, 1, 1, 1, device=request.param)] * 2)
        ours.wait()
        ours.report(clear=True)
        yield request.param


def layers(device, memory_format):
    torch.manual_seed(0)
    net = nn.Sequential(
        nn.Conv2d(8, 8, 1),
        nn.Conv2d(8, 8, 3, padding=1, groups=8),
        nn.Upsample(scale_factor=2.0, mode="bilinear"),
        nn.ConvTranspose2d(8, 8, 2, 2, groups=8, bias=False),
    )
    x = torch.randn(2, 8, 5, 6).to(device, memory_format=memory_format).requires_grad_()
    return net.to(device, memory_format=memory_format), x


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_a_repeated_step_needs_no_python_and_gives_the_same_bits_and_counts(device, memory_format):
    net, x = layers(device, memory_format)
    first, entered = with_python_calls(lambda: step(net, x))
    once = ours.report(clear=True)
    second, entered_again = with_python_calls(lambda: step(net, x))
    assert entered > entered_again == 0
    assert_same(second, first, tolerance=0)
    assert ours.report() == once
    assert sorted((row.our_calls, row.stock_calls) for row in once) == [(0, 1)] * 3 + [(1, 0)] * 8


def test_misaligned_and_strided_tensors_are_copied(device):
    weight, memory = torch.randn(8, 1, 3, 3, device=device), torch.randn(2 * 8 * 5 * 12 + 1, device=device)
    for x in (memory[:480].view(2, 8, 5, 6), memory[1:481].view(2, 8, 5, 6), memory[1:].view(2, 8, 5, 12)[..., ::2]):
        want = F.conv2d(x.clone(), weight, padding=1, groups=8)
        assert_same([F.conv2d(x, weight, padding=1, groups=8) for _ in range(2)], [want] * 2, tolerance=0)


def test_other_logs_or_settings_or_a_bad_bias_go_back_to_python(device):
    net, x = layers(device, torch.contiguous_format)
    step(net, x)
    with autotvm.apply_history_best([]):
        assert with_python_calls(lambda: net(x))[1]
    net(x)
    with torch.backends.cudnn.flags(enabled=True, deterministic=False, allow_tf32=False):
        assert with_python_calls(lambda: net[0](x))[1]
    for _ in range(2):
        with pytest.raises(RuntimeError, match="bias"):
            F.conv2d(x, net[1].weight, net[1].bias[:7], padding=1, groups=8)
    ours.disable()
    ours.report(clear=True)
    step(net, x)
    assert not ours.report()


def pooled_and_gradient(x, rois):
    out = roi_align(x, rois, (3, 2), 0.5, sampling_ratio=2, aligned=True)
    return [out.detach(), *torch.autograd.grad(out, x, out.detach())]


def boxes(count, device):
    corners = 4 * torch.rand(count, 4) + torch.tensor([0, 0, 5, 5])
    return torch.hstack([torch.randint(2, (count, 1)), corners]).to(device)


@pytest.mark.parametrize(
    ("memory_format", "autocast"), [(torch.contiguous_format, False), (torch.channels_last, True)], ids=["nchw", "nhwc"]
)
def test_roi_align_needs_no_python_for_any_number_of_boxes(device, memory_format, autocast):
    _, x = layers(device, memory_format)
    some = [boxes(count, device) for count in (1, 7, 1025)]
    some = [rois.bfloat16() if autocast else rois for rois in some]
    with torch.autocast(device, enabled=autocast):
        want = []
        for rois in some:
            with autotvm.apply_history_best([]):
                want.append(pooled_and_gradient(x, rois))
        for _ in range(2):
            pooled_and_gradient(x, some[1])
        ours.report(clear=True)
        got, entered = with_python_calls(lambda: [pooled_and_gradient(x, rois) for rois in some])
        assert entered == 0
        assert_same([*itertools.chain(*got)], [*itertools.chain(*want)], tolerance=0)
        assert [(row.our_calls, row.stock_calls) for row in ours.report()] == [(3, 0)] * 2
        first, _ = (pooled_and_gradient(x, some[0][:0]) for _ in range(2))
        again, entered = with_python_calls(lambda: pooled_and_gradient(x, some[0][:0]))
    assert entered == 0
    for out, grad in (first, again):
        assert (out.shape, grad.shape, grad.stride()) == ((0, 8, 3, 2), x.shape, first[1].stride())
        assert not grad.any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_roi_align_that_is_left_to_stock_needs_no_python(device, dtype, monkeypatch):
    monkeypatch.setattr(guess, "objection", lambda *_: "stock is faster")
    masks, some = torch.rand(2, 1, 9, 11, device=device).to(dtype), [boxes(count, device) for count in (3, 8)]
    stock = functools.partial(roi_align, output_size=4, spatial_scale=1.0)
    with torch.autocast(device, torch.bfloat16, enabled=dtype == torch.bfloat16):
        stock(masks, some[0])
        got, entered = with_python_calls(lambda: [stock(masks, rois) for rois in some])
        assert (entered, [(row.our_calls, row.stock_calls) for row in ours.report()]) == (0, [(0, 3)])
        ours.disable()
        assert_same(got, [stock(masks, rois) for rois in some], tolerance=0)


def test_a_c_function_is_called_alike_with_and_without_python(device, monkeypatch):
    calls, status = [], [0]

    @ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_size_t] * 16)
    def function(*words):
        calls.append(words)
        return status[0]

    arguments = TensorAt(1), *range(100, 113), TensorAt(0), STREAM
    call = CCall("made_up", ctypes.cast(function, ctypes.c_void_p).value, arguments)
    monkeypatch.setattr(Task, "load", lambda *_: (CFunction(lambda _: call), ()))
    x, stream = torch.ones(2, 8, 5, 6, device=device), torch.cuda.Stream() if device == "cuda" else None
    with torch.cuda.stream(stream):
        results = [with_python_calls(lambda: F.interpolate(x, scale_factor=2.0)) for _ in range(2)]
        status[0] = 7
        with pytest.raises(RuntimeError, match="made_up failed with status 7"):
            F.interpolate(x, scale_factor=2.0)
    assert [bool(entered) for _, entered in results] == [True, False]
    raw_stream = stream.cuda_stream if stream else 0
    assert calls[:2] == [(out.data_ptr(), *range(100, 113), x.data_ptr(), raw_stream) for out, _ in results]


def test_a_repeated_roi_align_still_has_second_derivatives_and_shows_in_a_dispatch_mode(device):
    (_, x), rois, seen = layers(device, torch.contiguous_format), boxes(4, device), []

    def penalty_gradient():
        (grad,) = torch.autograd.grad(roi_align(x, rois, 2).square().sum(), x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), x)

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op.name())
            return op(*args, **kwargs or {})

    first = penalty_gradient()
    assert_same(penalty_gradient(), first, tolerance=0)
    with Watching():
        for _ in range(2):
            roi_align(x, rois, 2)
    assert seen.count("topi_ext::roi_align_forward") == 2
    assert all(roi_align(x.detach(), rois.clone().requires_grad_(), 2).requires_grad for _ in range(2))
    with torch.inference_mode():
        assert_same([roi_align(x, rois, 2)], [roi_align(x, rois, 2)], tolerance=0)


@pytest.mark.parametrize(
    ("memory_format", "autocast", "masked", "frozen"),
    [(torch.channels_last, True, True, ()), (torch.contiguous_format, False, False, (0, 2))],
    ids=["dcnv2-autocast", "dcnv1-partly-frozen"],
)
def test_a_repeated_deformable_layer_needs_no_python(device, memory_format, autocast, masked, frozen):
    narrow = torch.bfloat16 if autocast else torch.float32
    # Later torchvisions have no autocast rule for the CPU, so its casts are made here. The bias stays float32.
    autocast &= torch._C._dispatch_has_kernel_for_dispatch_key(
        "torchvision::deform_conv2d", f"Autocast{device.upper()}"
    )
    shapes = {(2, 8, 5, 6): narrow, (2, 27, 5, 6): narrow, (8, 8, 3, 3): torch.float32 if autocast else narrow}
    tensors = [torch.randn(shape).to(device, dtype, memory_format=memory_format) for shape, dtype in shapes.items()]
    x, predicted, weight, bias = tensors = [*tensors, torch.randn(8, device=device)]
    leaves = [tensor.requires_grad_() for place, tensor in enumerate(tensors) if place not in frozen]

    def call():
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            mask = predicted[:, 18:].to(weight.dtype).sigmoid() if masked else None
            return deform_conv2d(x, predicted[:, :18], weight, bias, padding=1, mask=mask)

    def results():
        out = call()
        return [out.detach(), *torch.autograd.grad(out, leaves, out.detach())]

    def second_derivative():
        (grad,) = torch.autograd.grad(call().sum(), predicted, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), predicted)

    by_python, first = second_derivative(), results()
    results()
    ours.report(clear=True)
    again, entered = with_python_calls(results)
    assert entered == 0
    assert_same(again, first, tolerance=0)
    assert [(row.our_calls, row.stock_calls) for row in ours.report()] == [(1, 0)] * (3 - bool(frozen))
    assert_same(second_derivative(), by_python, tolerance=0)


def test_a_failed_build_is_a_warning(serving_the_cpu, monkeypatch):
    failed = concurrent.futures.Future()
    failed.set_exception(RuntimeError("fatal error: ATen/Context.h"))
    for name, value in (("_build", failed), ("_native", None), ("_has_failed", False)):
        monkeypatch.setattr(shortcuts, name, value)
    with pytest.warns(UserWarning, match="stay in Python.*ATen/Context.h"), ours.enable():
        assert F.conv2d(torch.ones(1, 2, 1, 1), torch.ones(1, 2, 1, 1)).item() == 2


def test_the_native_code_loads_once_a_refused_cache_is_mended(device, monkeypatch, tmp_path):
    for name, value in (("_build", None), ("_native", None)):
        monkeypatch.setattr(shortcuts, name, value)
    tmp_path.chmod(0o777)
    with monkeypatch.context() as patch:
        patch.setenv("TOPI_EXT_CACHE", str(tmp_path))
        assert not shortcuts.load()
    assert shortcuts.load()
