import numpy as np
import pytest
import torch
from torchvision.ops import deform_conv2d, roi_align
from tvm import relax

from topi_ext.ops.deform_conv import DeformWorkload
from topi_ext.ops.roi_align import RoiAlignWorkload
from topi_ext.relax import op

from .graphs import SITES, assert_close, boxes, check, compiled, normal, variables, with_gradients

pytestmark = pytest.mark.parametrize("site", SITES)


def test_modulated_deformable_convolution(site):
    def function(x, offset, w, mask):
        return op.deformable_conv2d(x, offset, w, (2, 1), 1, 1, 2, 2, mask=mask)

    def reference(x, offset, w, mask):
        return deform_conv2d(x, offset, w, None, (2, 1), 1, 1, mask)

    check(site, function, reference, normal((2, 4, 5, 4), (2, 36, 3, 4), (6, 2, 3, 3), (2, 18, 3, 4)))


def test_deformable_convolution_in_3d_and_channels_last(site):
    layouts = dict(layout="channels_last", kernel_layout="KIO")
    w = DeformWorkload.create((1, 2, 3, 3, 4), (3, 2, 2, 1, 2), dtype="float32", **layouts).deformed(1, False)
    x, kernel, offset = w.sample_inputs(np.random.default_rng(0))
    (seed,) = normal(w.outputs[0].shape)
    mod = with_gradients(lambda *args: op.deformable_conv3d(*args, layout="NDHWC"), variables([x, offset, kernel]))
    (_, value), gradients = compiled(mod, site)(x, offset, kernel, seed)
    want = [
        *w.reference(x, kernel, offset),
        *w.for_pass("backward_data").reference(seed, x, kernel, offset),
        *w.for_pass("backward_weight").reference(seed, x, offset),
    ]
    assert_close([value, *gradients], want)


@pytest.mark.parametrize(("layout", "samples", "aligned"), [("NCHW", 2, False), ("NHWC", -1, True)])
def test_relaxs_roi_align_never_shifts_and_gives_boxes_no_gradient(site, layout, samples, aligned):
    def reference(x, rois):
        rois = rois.detach() + aligned * torch.tensor([0, 2, 2, 2, 2])  # Undoes torchvision's half pixel.
        out = roi_align(x.movedim(layout.index("C"), 1), rois, (2, 3), 0.25, samples, aligned)
        return out.movedim(1, layout.index("C"))

    def function(x, rois):
        return relax.op.vision.roi_align(x, rois, (2, 3), 0.25, samples, aligned, layout)

    check(site, function, reference, [*normal((2, 4, 5, 6)), boxes(1, 0, 1, 1)])


@pytest.mark.parametrize(
    "function",
    [
        lambda x, rois: relax.op.vision.roi_align(x, rois, 2, 0.25, 2, mode="max"),
        lambda x, rois: relax.TupleGetItem(op.roi_align(x, rois, 2, 0.25, "max", 2), 0),
    ],
    ids=["stock", "ours"],
)
def test_max_mode_sends_the_gradient_to_the_winning_sample(site, function):
    def reference(x, rois):
        return torch.nn.functional.max_pool2d(roi_align(x, rois.detach(), 4, 0.25, 1), 2)

    check(site, function, reference, [*normal((2, 3, 5, 6)), boxes(1, 0, 1, 1)])


def test_the_gradient_of_roi_aligns_gradient_is_roi_align(site):
    (grad, seed), rois = normal((3, 2, 2, 2), (2, 2, 5, 6)), boxes(1, 0, 1)
    mod = with_gradients(lambda *args: op.roi_align_backward(*args, seed.shape, 0.25), variables([grad, rois]))
    _, (gradient, _) = compiled(mod, site)(grad, rois, seed)
    assert_close([gradient], [roi_align(torch.tensor(seed), torch.tensor(rois), 2, 0.25)])


def test_a_pyramid(site):
    *maps, seed = normal((2, 2, 10, 12), (2, 2, 5, 6), (4, 2, 2, 2))
    rois, options = boxes(1, 0, 1, 1), dict(canonical_scale=14, canonical_level=2)
    w = RoiAlignWorkload.create([one.shape for one in maps], 2, (0.5, 0.25), 2, dtype="float32", **options)

    def function(fine, coarse, rois):
        return op.roi_align([fine, coarse], rois, 2, (0.5, 0.25), sampling_ratio=2, **options)

    (_, value), (*gradients, _) = compiled(with_gradients(function, variables([*maps, rois])), site)(*maps, rois, seed)
    assert all(gradient.any() for gradient in gradients)
    assert_close([value, *gradients], [*w.reference(*maps, rois), *w.transposed().reference(seed, rois)])
