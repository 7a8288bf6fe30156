"""ONNX's Resize through the importer, against ONNX's own reference."""

import itertools
import random

import numpy as np
import pytest
import torch
from packaging.version import Version
from tvm import relax

from topi_ext.ops.resize.filters import filters
from topi_ext.relax import from_onnx
from topi_ext.relax.extract import count_workloads

from .graphs import SITES, assert_close, compare, compiled, differentiated, normal

onnx = pytest.importorskip("onnx")
helper = onnx.helper
CROP = "tf_crop_and_resize"
COORDINATES = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric", CROP]
# Before 1.24, ONNX's reference departs from its specification for align_corners, crops and single pixels.
needs_onnx_1_24 = pytest.mark.skipif(Version(onnx.__version__) < Version("1.24"), reason="an older onnx")


def model_of(x, nodes, constants, opset=19, shape=None, inputs=()):
    declared = helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), shape or x.shape)
    result = helper.make_tensor_value_info("y", declared.type.tensor_type.elem_type, [None] * x.ndim)
    arrays = {name: np.array(values, "f" if name in ("roi", "scales") else "q") for name, values in constants.items()}
    initializers = [onnx.numpy_helper.from_array(array, name) for name, array in arrays.items()]
    graph = helper.make_graph(nodes, "graph", [declared, *inputs], [result], initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])


def resize_model(x, opset=19, shape=None, op_type="Resize", **given):
    names = ("roi", "scales", "sizes") if opset > 10 else ("scales",)
    constants = {name: given.pop(name) for name in names if name in given}
    node = helper.make_node(op_type, ["x", *(name if name in constants else "" for name in names)], ["y"], **given)
    return model_of(x, [node], constants, opset, shape)


def by_onnx(model, x):
    from onnx.reference import ReferenceEvaluator

    return ReferenceEvaluator(model).run(None, {"x": x})[0]


def random_node(rng):
    size = [rng.randrange(1, 14), rng.randrange(2, 30)]
    mode, coordinates = rng.choice(["nearest", "linear", "cubic"]), rng.choice(COORDINATES)
    given = dict(mode=mode, coordinate_transformation_mode=coordinates, axes=[-1, 2], extrapolation_value=2.5)
    given["nearest_mode"] = rng.choice(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
    given |= dict(exclude_outside=mode != "nearest" and rng.random() < 0.4, cubic_coeff_a=rng.choice([-0.5, -0.75]))
    given["antialias"] = mode != "nearest" and rng.random() < 0.5
    if rng.random() < 0.5:
        given["scales"] = [max(rng.choice([0.3, 0.5, 0.6, 1, 1.05, 1.5, 2, 3]), 1.01 / n) for n in size[::-1]]
    else:
        given["sizes"] = [rng.randrange(1, 30), rng.randrange(1, 14)]
        given["keep_aspect_ratio_policy"] = rng.choice(["stretch", "not_smaller"])
    given["roi"] = [rng.choice([-0.25, 0, 0.125, 0.625, 1, 1.5]) for _ in range(4)]
    return (1, 1, *size), given


def trips_onnxs_reference(w):
    """It takes the wrong taps for a position that misses a pixel by a rounding error."""
    from onnx.reference.ops.op_resize import _compute_x_ori

    for axis, (n, m) in enumerate(zip(w.size, w.out_size)):
        factor, roi = w.scale_factors[axis] if w.steps else m / n, w.roi and w.roi[axis::2]
        positions, _ = _compute_x_ori(w.coordinates, np.arange(m, dtype="d"), factor, n, n * factor, m, roi)
        if any(0 < miss < 1e-12 for miss in np.abs(positions - np.rint(positions))):
            return True
    return False


@needs_onnx_1_24
def test_random_nodes_follow_onnxs_rules():
    """Through the tables that kernels are built from, and through the NumPy reference."""
    rng, compared = random.Random(0), 0
    for _ in range(150):
        shape, given = random_node(rng)
        model = resize_model(*(x := normal(shape)), **given)
        want = by_onnx(model, *x)
        for workload in itertools.filterfalse(trips_onnxs_reference, count_workloads(from_onnx(model))):
            compared += 1
            (got,) = workload.reference(*x)
            np.testing.assert_allclose(got, want, atol=3e-5, err_msg=str((shape, given)))
            (rows, by_row), (columns, by_column) = (axis.on_host() for axis in filters(workload))
            tabled = ((x[0][0, 0][rows] * by_row[..., None]).sum(1)[:, columns] * by_column).sum(2)
            np.testing.assert_allclose(tabled, (want - by_onnx(model, 0 * x[0]))[0, 0], atol=3e-5, err_msg=str(given))
    assert compared > 120


NODES = {
    "channels last": ((1, 5, 4, 3), 1, dict(scales=[1, 1.5, 0.6, 1], mode="cubic", antialias=1)),
    "a matrix": ((4, 5), 2, dict(sizes=[7, 3], mode="linear", coordinate_transformation_mode="asymmetric")),
    "six axes": ((2, 3, 1, 2, 1, 4), 2, dict(sizes=[7, 2], axes=[5, 1], nearest_mode="ceil")),
    "a flipped crop": (
        (1, 2, 6, 5),
        1,
        dict(roi=[0, 0, 1.25, -0.25, 1, 1, 0.25, 0.5], sizes=[1, 2, 7, 4], mode="linear")
        | dict(coordinate_transformation_mode=CROP, extrapolation_value=-7.0),
    ),
}


@pytest.mark.parametrize("site", SITES)
@pytest.mark.parametrize("name", NODES)
def test_a_node_is_ours_with_its_gradient(name, site):
    shape, count, given = NODES[name]
    (x,) = normal(shape)
    model = resize_model(x, **given)
    constant = by_onnx(model, 0 * x)
    matrix = np.stack([by_onnx(model, one) - constant for one in np.eye(x.size, dtype="f").reshape(-1, *shape)], -1)
    mod = from_onnx(model)
    assert len(count_workloads(mod)) == count
    run = compiled(differentiated(mod), site)
    compare(run, lambda x: torch.tensor(matrix).double() @ x.flatten() + torch.tensor(constant), [x])


def test_a_scale_is_not_the_ratio_of_the_sizes():
    x = np.arange(5, dtype="f").reshape(1, 1, 5)
    got = compiled(from_onnx(resize_model(x, scales=[1, 1, 1.5], mode="linear")))(x)
    np.testing.assert_allclose(got.ravel(), [0, 0.5, 7 / 6, 11 / 6, 2.5, 19 / 6, 23 / 6], rtol=1e-6)


def test_nearest_breaks_ties_as_onnx_does():
    x = np.arange(14 * 26, dtype="f").reshape(1, 1, 14, 26)
    model = resize_model(x, sizes=[1, 1, 18, 22], coordinate_transformation_mode="asymmetric", nearest_mode="floor")
    assert np.array_equal(compiled(from_onnx(model))(x), by_onnx(model, x))


@pytest.mark.parametrize(
    ("opset", "given", "want"),
    [
        (10, dict(scales=[1, 1, 1.5, 0.6]), [[1, 3], [1, 3], [5, 7]]),
        (10, dict(scales=[1, 1, 0.6, 0.6], mode="linear"), [[1, 8 / 3]]),
        (9, dict(scales=[1, 1, 1, 1.5], op_type="Upsample"), [[1, 1, 2, 3, 3, 4], [5, 5, 6, 7, 7, 8]]),
        (11, dict(sizes=[1, 1, 2, 2], coordinate_transformation_mode="tf_half_pixel_for_nn"), [[2, 4], [6, 8]]),
    ],
)
def test_older_opsets(opset, given, want):
    x = np.arange(1, 9, dtype="f").reshape(1, 1, 2, 4)
    empty = dict(roi=[], scales=[]) if opset == 11 else {}
    np.testing.assert_allclose(compiled(from_onnx(resize_model(x, opset, **empty, **given)))(x)[0, 0], want, 1e-6)


@pytest.mark.parametrize(("dtype", "mode"), [("uint8", "cubic"), ("int32", "linear"), ("int8", "nearest")])
def test_integers_are_rounded_and_saturate(dtype, mode):
    limits = np.iinfo(dtype)
    x = np.array([limits.min, limits.max, limits.max, 3, 8], dtype).reshape(1, 1, 5)
    given = dict(roi=[0, 0, 0, 1, 1, 1.25], coordinate_transformation_mode=CROP, extrapolation_value=1e12)
    model = resize_model(x, sizes=[1, 1, 11], mode=mode, **given)
    got = compiled(from_onnx(model))(x)
    assert (got.dtype, got.tolist()) == (x.dtype, by_onnx(model, x).tolist())


def sized_by_shapes(x, shape):
    nodes = [
        helper.make_node("Shape", ["x"], ["shape"]),
        helper.make_node("Slice", ["shape", "start", "end"], ["leading"]),
        helper.make_node("Concat", ["leading", "size"], ["sizes"], axis=0),
        helper.make_node("Resize", ["x", "", "", "sizes"], ["y"], mode="linear"),
    ]
    return model_of(x, nodes, dict(start=[0], end=[2], size=[7, 3]), shape=shape)


def test_sizes_from_shapes_with_a_symbolic_batch():
    (x,) = normal((3, 2, 4, 5), dtype="float16")
    model = sized_by_shapes(x, ["batch", 2, 4, 5])
    mod = from_onnx(model, keep_params_in_input=False)
    assert [workload.dtype for workload in count_workloads(mod)] == ["float16"]
    assert_close([compiled(mod)(x)], [by_onnx(model, x)], "float16")


def test_a_symbolic_size_becomes_ours_once_it_is_bound():
    (x,) = normal((1, 2, 4, 5))
    model = resize_model(x, shape=[1, 2, "h", 5], scales=[1, 1, 3, 2], mode="cubic")
    mod = from_onnx(model)
    assert_close([compiled(mod)(x)], [by_onnx(model, x)])
    assert len(count_workloads(relax.transform.BindSymbolicVars({"h": 4})(mod))) == 1


@pytest.mark.parametrize(
    ("given", "named"),
    [
        (dict(), "scales or sizes"),
        (dict(scales=[2, 2]), "scales must have 4 values"),
        (dict(scales=[1, 1, -1, 1]), "scales must be positive"),
        (dict(scales=[1, 1, 0.1, 1]), "length must be at least 1"),
        (dict(sizes=[2, 2], axes=[3, -1]), "axes"),
        (dict(sizes=[1, 2, 3, 3], antialias=1), "antialias"),
        (dict(sizes=[1, 2, 3, 3], coordinate_transformation_mode="corners"), "coordinate_transformation_mode"),
        (dict(scales=[1, 1, 1.5, 1], shape=[1, 2, "h", 5]), "scales must be whole"),
        (dict(scales=[1, 1, 2, 1.5], shape=[1, 2, "h", 5]), "static shape"),
        (dict(sizes=[1, 2, 2, 2], mode="linear", antialias=1, shape=[1, 2, "h", 5]), "static shape"),
        (dict(sizes=[1, 2, 3, 3], shape=["batch", 2, 4, 5]), "static shape"),
    ],
)
def test_what_cannot_be_ours_is_refused_by_name(given, named):
    with pytest.raises(ValueError, match=f"^Resize: .*{named}"):
        from_onnx(resize_model(*normal((1, 2, 4, 5)), **given))


def test_scales_known_only_at_run_time_are_refused():
    node = helper.make_node("Resize", ["x", "", "scales"], ["y"])
    scales = helper.make_tensor_value_info("scales", onnx.TensorProto.FLOAT, [3])
    with pytest.raises(ValueError, match=r"^Resize: scales .* only at run time"):
        from_onnx(model_of(*normal((1, 2, 4)), [node], {}, inputs=[scales]))
