import numpy as np
import pytest
import tvm
from tvm import te

from topi_ext import cuda, roi_align, roi_align_backward
from topi_ext.runtime.build import cuda_source
from topi_ext.runtime.target import cuda_target

DATA, ROIS, GRAD = te.placeholder((1, 1, 4, 4)), te.placeholder((1, 5)), te.placeholder((1, 1, 2, 2))


def evaluate(inputs, outputs, arrays):
    """The definition with no schedule at all."""
    results = [tvm.runtime.empty([int(n) for n in out.shape], out.dtype) for out in outputs]
    tvm.compile(te.create_prim_func([*inputs, *outputs]), "llvm")(*map(tvm.runtime.tensor, arrays), *results)
    return [result.numpy() for result in results]


def test_max_mode_takes_the_largest_sample():
    rois, grad = np.float32([[0, 0, 0, 2, 2]]), te.placeholder((1, 1, 1, 1))
    out, index = roi_align(DATA, ROIS, 1, 1.0, "max", 2)
    back = roi_align_backward(grad, ROIS, (1, 1, 4, 4), 1.0, "max", 2, index=index)
    ones = [np.ones(shape, np.float32) for shape in ((1, 1, 4, 4), (1, 1, 1, 1))]
    out, index, back = evaluate([DATA, grad, ROIS], [out, index, back], [*ones, rois])
    assert (out.item(), index.item()) == (1, 0)
    np.testing.assert_array_equal(back[0, 0], np.pad(np.full((2, 2), 0.25), (0, 2)))


def test_megengines_border_has_zeros_beyond_it():
    data = te.placeholder((1, 4, 4, 1))
    out = roi_align(data, ROIS, 4, sampling_ratio=(2, 2), layout="NHWC", offset=0.5, least_extent=0, border="zero")
    (got,) = evaluate([data, ROIS], [out], [np.ones((1, 4, 4, 1), np.float32), np.float32([[0, 0, 0, 4, 4]])])
    np.testing.assert_array_equal(got[0, :, :, 0], np.outer(*[[0.875, 1, 1, 0.875]] * 2))


@pytest.mark.parametrize("boxes", [7, te.var("boxes")], ids=["static", "variable"])
def test_the_tuned_pairs_build_for_a_pyramid(boxes):
    shapes, scales = [(1, 8, 8, 8), (1, 8, 4, 4)], [0.25, 0.125]
    maps, rois = [te.placeholder(shape) for shape in shapes], te.placeholder((boxes, 5))
    with cuda_target(90) as target:
        out = cuda.roi_align(maps, rois, 2, scales, sampling_ratio=2)
        grads = cuda.roi_align_backward(te.placeholder(out.shape), rois, shapes, scales, sampling_ratio=2)
        forward, backward = cuda.schedule_roi_align(out), cuda.schedule_roi_align_backward(grads)
    assert [tuple(map(int, grad.shape)) for grad in grads] == shapes
    assert "__syncthreads" in cuda_source(forward.mod["main"], target)
    assert "__ballot_sync" in cuda_source(backward.mod["main"], target)


@pytest.mark.parametrize(
    ("change", "error", "named"),
    [
        (dict(data=[]), ValueError, "data"),
        (dict(data=te.placeholder((1, 4, 4))), ValueError, "data"),
        (dict(data=[DATA, te.placeholder((1, 2, 2, 2))]), ValueError, "data"),
        (dict(data=[DATA, DATA]), ValueError, "spatial_scale"),
        (dict(data=[DATA, DATA], spatial_scale=[0.5, 1]), ValueError, "spatial_scale"),
        (dict(rois=te.placeholder((3, 4))), ValueError, "rois"),
        (dict(rois=te.placeholder((3, 5), "float16")), TypeError, "rois"),
        (dict(rois=np.zeros((3, 5))), TypeError, "rois"),
        (dict(sampling_ratio=(0, 2)), ValueError, "sampling_ratio"),
        (dict(border="wrap"), ValueError, "border"),
        (dict(offset=float("nan")), ValueError, "offset"),
        (dict(canonical_scale=0), ValueError, "canonical_scale"),
        (dict(layout="NCW"), ValueError, "layout"),
    ],
)
def test_bad_forward_arguments_are_named(change, error, named):
    with pytest.raises(error, match=f"^{named} "):
        roi_align(**{"data": DATA, "rois": ROIS, "output_size": 2, **change})


@pytest.mark.parametrize(
    ("change", "error", "named"),
    [
        (dict(grad=te.placeholder((2, 1, 2, 2))), ValueError, "grad"),
        (dict(grad=te.placeholder((1, 3, 2, 2))), ValueError, "grad"),
        (dict(input_shape=(4, 4)), ValueError, "input_shape"),
        (dict(mode="max"), ValueError, "index"),
        (dict(mode="max", index=GRAD), TypeError, "index"),
    ],
)
def test_bad_backward_arguments_are_named(change, error, named):
    with pytest.raises(error, match=f"^{named} "):
        roi_align_backward(**{"grad": GRAD, "rois": ROIS, "input_shape": (1, 1, 4, 4), **change})
