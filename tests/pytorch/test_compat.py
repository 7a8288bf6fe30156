"""The shapes are those of `support.rerouting.Net`, whose kernels the other tests build too."""

import contextlib
import sys
from types import ModuleType

import pytest
import torch
import torchvision
from support.rerouting import REROUTING, assert_same, at_once, net_and_input, ran_ours
from support.tensors import DEVICES, output_and_gradients, random

from topi_ext.torch import compat

pytestmark = REROUTING
DEFORM = torchvision.ops.deform_conv2d


def operands(device="cpu"):
    """Input, offset, mask, weight and bias."""
    shapes = (2, 8, 5, 6), (2, 18, 5, 6), (2, 9, 5, 6), (8, 8, 3, 3), (8,)
    return [random(shape, device, seed=seed) for seed, shape in enumerate(shapes)]


def modulated(x, offset, mask, weight, bias, stride=1, padding=1, dilation=1, groups=1, deform_groups=1):
    return DEFORM(x, offset, weight, bias, stride, padding, dilation, mask)


@pytest.fixture
def model(monkeypatch):
    """A module that imported its functions from mmcv, which torchvision's kernels stand in for."""

    def roi_align(x, rois, size, scale, samples, pool_mode, aligned):
        return torchvision.ops.roi_align(x, rois, size, scale, samples, aligned)

    functions = {
        "mmcv.ops.modulated_deform_conv": {"modulated_deform_conv2d": (theirs := lambda *a, **k: modulated(*a, **k))},
        "mmcv.ops.roi_align": {"roi_align": roi_align},
        "a_model": {"dcn": theirs, "roi_align": roi_align},
    }
    for name, contents in functions.items():
        monkeypatch.setitem(sys.modules, name, ModuleType(name))
        vars(sys.modules[name]).update(contents)
    return sys.modules["a_model"]


def test_modulated_convolution_has_torchvisions_gradients_and_the_offsets_dtype():
    x, *others = operands()
    want = output_and_gradients(modulated, [x, *others])
    assert_same(output_and_gradients(lambda *a: compat.modulated_deform_conv(*a, 1, 1), [x, *others]), want)
    assert_same([compat.modulated_deform_conv2d(x.double(), *others, padding=1)], want[:1])


def test_plain_convolution_takes_both_libraries_arguments():
    x, offset, weight = (
        random((1, 4, 7, 8), "cpu", last=True),
        random((1, 16, 4, 5), "cpu"),
        random((6, 2, 2, 2), "cpu"),
    )
    arguments = x, offset, weight, 2, (1, 2), 2, 2, 2
    want = DEFORM(x, offset, weight, None, 2, (1, 2), 2)
    assert_same([compat.deform_conv2d(*arguments, False, 32), compat.deform_conv(*arguments, 64)], [want, want])


def test_roi_align_is_aligned_by_default_and_has_a_max_mode():
    net, x = net_and_input("cpu")
    assert_same([compat.roi_align(x, net.boxes, 2, 0.5)], [torchvision.ops.roi_align(x, net.boxes, 2, 0.5, 0, True)])
    samples = torchvision.ops.roi_align(x, net.boxes, 4, 0.5, 1)
    assert_same([compat.roi_align(x, net.boxes, 2, 0.5, 2, "max", False)], [torch.max_pool2d(samples, 2)])


@pytest.mark.parametrize("device", DEVICES)
def test_enable_swaps_them_in_even_when_compiled_and_disable_swaps_them_out(device, model):
    theirs, tensors, boxes = dict(vars(model)), operands(device), net_and_input(device)[0].boxes

    def layer(*tensors):
        return model.dcn(*tensors, 1, 1, 1, 1, 1)

    def pool():
        return model.roi_align(random((2, 8, 10, 12), device, last=True), boxes, (3, 3), 1.0, 2, "avg", False)

    want = [*output_and_gradients(layer, tensors), pool()]
    with at_once():
        for call in (layer, torch.compile(layer, fullgraph=True, backend="aot_eager")):
            assert_same([*output_and_gradients(call, tensors), pool()], want)
            assert len(ran_ours()) == 4
        assert sys.modules["mmcv.ops.modulated_deform_conv"].modulated_deform_conv2d is model.dcn
    assert vars(model) == theirs


def test_a_swapped_function_takes_keywords_and_leaves_the_library_what_we_refuse(model):
    x, *others = operands()
    want = modulated(x, *others)
    with at_once():
        assert_same([model.dcn(x, *others, padding=1, deform_groups=1)], [want])
        assert ran_ours() == {"deformable_conv2d"}
        assert_same([model.dcn(x, *others, 1, 1, 1, 2)], [want])  # Only our function checks the groups.


def test_larger_offsets_are_read_as_mmcv_reads_them():
    """DyHead passes those of a 16 x 16 map to a layer of stride 2."""
    x, moves, weight = (
        random((2, 8, 16, 16), "cpu"),
        random((2, 27, 16, 16), "cpu", seed=1),
        random((8, 8, 3, 3), "cpu"),
    )

    def from_memory(x, moves, weight):
        offset, mask = (moves.as_strided((2, n, 8, 8), (27 * 256, 64, 8, 1), at * 256) for n, at in ((18, 0), (9, 18)))
        return DEFORM(x, offset, weight, None, 2, 1, mask=mask)

    def ours(x, moves, weight):
        return compat.modulated_deform_conv2d(x, moves[:, :18], moves[:, 18:], weight, stride=2, padding=1)

    assert_same(*(output_and_gradients(function, [x, moves, weight]) for function in (ours, from_memory)))


@pytest.mark.parametrize("rerouted", [False, True])
def test_an_offset_at_position_minus_one_gets_no_gradient(rerouted):
    x, offset, *others = operands()
    inputs = [x, offset.zero_(), *others]  # As at a first step.
    want = output_and_gradients(modulated, inputs)
    by_tap = want[2].view(2, 3, 3, 2, 5, 6)
    assert by_tap[:, 0, 1, 0, 0].all()
    by_tap[:, 0, :, :, 0] = by_tap[:, :, 0, :, :, 0] = 0  # The taps above the first row, and left of the first column.
    with at_once() if rerouted else contextlib.nullcontext():
        assert_same(output_and_gradients(lambda *a: compat.modulated_deform_conv2d(*a, 1, 1), inputs), want)


def test_exporters_and_late_importers_get_the_librarys_own_function(model):
    def layer(*tensors):
        return swapped(*tensors, 1, 1, 1, 2)  # Only our function checks the groups.

    tensors = operands()
    want = modulated(*tensors)
    with at_once():
        swapped = model.dcn
        assert_same([torch.jit.trace(layer, tensors, check_trace=False)(*tensors)], [want])
    assert torch.equal(layer(*tensors), want)


def test_bad_arguments_are_named():
    x, offset, mask, weight, _ = operands()
    with pytest.raises(ValueError, match="offset must have 36 channels for deform_groups=2, got 18"):
        compat.modulated_deform_conv2d(x, offset, mask, weight, deform_groups=2)
    with pytest.raises(ValueError, match=r"input must have 4 axes, got \(8, 5, 6\)"):
        compat.deform_conv(x[0], offset, weight)
    with pytest.raises(ValueError, match="bias must be False"):
        compat.deform_conv2d(x, offset, weight, bias=True)
    with pytest.raises(ValueError, match="pool_mode must be 'avg' or 'max', got True"):
        compat.roi_align(x, torch.zeros(1, 5), 2, 1.0, 0, True)
