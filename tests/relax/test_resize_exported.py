"""`interpolate` and adaptive average pooling through `from_exported_program`."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.tensors import DEVICES

from topi_ext.relax import from_exported_program
from topi_ext.relax.extract import count_workloads

from .graphs import assert_close, compare, compiled, differentiated, normal

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
aten = torch.ops.aten


class Call(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def imported(function, x, dynamic=(), decomposed=False):
    lengths = dict.fromkeys(dynamic, torch.export.Dim.DYNAMIC)
    program = torch.export.export(Call(function), (torch.as_tensor(x),), dynamic_shapes=(lengths,))
    return from_exported_program(program.run_decompositions() if decomposed else program, unwrap_unit_return_tuple=True)


def interpolate(**keywords):
    return partial(F.interpolate, **keywords)


CALLS = {
    "nearest 1-D": (interpolate(scale_factor=2.09), (1, 2, 11)),
    "nearest 2-D": (interpolate(scale_factor=2.09), (1, 2, 11, 3)),
    "nearest 3-D": (interpolate(scale_factor=2), (1, 1, 3, 5, 7)),
    "nearest-exact": (interpolate(size=(7, 3), mode="nearest-exact"), (1, 2, 4, 5)),
    "linear": (interpolate(scale_factor=1.7, mode="linear"), (1, 2, 5)),
    "trilinear": (interpolate(size=(3, 1, 5), mode="trilinear", align_corners=True), (1, 2, 2, 3, 4)),
    "bicubic": (interpolate(scale_factor=(0.29, 1.05), mode="bicubic"), (1, 1, 100, 5)),
    "antialiased": (interpolate(scale_factor=0.4, mode="bicubic", antialias=True), (1, 2, 9, 8)),
    "area 1-D": (interpolate(size=3, mode="area"), (1, 2, 7)),
    "area 3-D": (interpolate(size=(1, 2, 5), mode="area"), (1, 2, 3, 5, 4)),
    "pooling with no batch": (partial(F.adaptive_avg_pool2d, output_size=(None, 2)), (2, 3, 5)),
    "one factor": (lambda x: aten.upsample_bilinear2d.default(x, [6, 7], False, 1.7), (1, 2, 4, 5)),
}
if hasattr(aten, "_upsample_lanczos2d_aa"):
    CALLS["lanczos"] = (interpolate(size=(4, 11), mode="lanczos", antialias=True), (1, 2, 9, 8))


@pytest.mark.parametrize("name", CALLS)
def test_every_mode_arrives_as_ours(name):
    function, shape = CALLS[name]
    (x,) = normal(shape)
    (workload,) = count_workloads(imported(function, x))
    want = function(torch.tensor(x))
    assert_close([workload.reference(x.reshape(workload.inputs[0].shape))[0].reshape(want.shape)], [want])


@pytest.mark.parametrize(
    ("name", "dtype", "dynamic"),
    [("nearest 3-D", "float32", ()), ("antialiased", "float16", (0,)), ("pooling with no batch", "float64", ())],
)
def test_it_keeps_its_dtype_and_has_a_gradient(name, dtype, dynamic):
    function, shape = CALLS[name]
    arrays = normal((3, *shape[1:]) if dynamic else shape, dtype=dtype)
    compare(compiled(differentiated(imported(function, *arrays, dynamic))), function, arrays)


def test_antialiasing_is_kept():
    x = (np.arange(8, dtype="f") ** 2).reshape(1, 1, 1, 8)
    mod = imported(interpolate(size=(1, 2), mode="bilinear", antialias=True), x, decomposed=True)
    np.testing.assert_allclose(compiled(mod)(x).ravel(), [5.464, 27.964], atol=1e-3)


def test_labels_stay_labels():
    x, function = np.arange(240, 252, dtype="uint8").reshape(1, 1, 3, 4), interpolate(size=(5, 7))
    got = compiled(imported(function, x))(x)
    assert (got.dtype, got.tolist()) == (x.dtype, function(torch.tensor(x)).tolist())


@pytest.mark.parametrize("device", DEVICES)
def test_a_program_follows_the_device_that_it_was_exported_on(device):
    (x,), function = normal((1, 1, 16, 100)), interpolate(scale_factor=1.05, mode="bilinear")
    (workload,) = count_workloads(imported(function, torch.tensor(x, device=device)))
    assert_close(workload.reference(x), [function(torch.tensor(x, device=device)).cpu()])


@pytest.mark.parametrize(
    "function",
    [
        interpolate(scale_factor=2, mode="bicubic"),
        interpolate(scale_factor=1.7, mode="bilinear", align_corners=True),
        lambda x: F.interpolate(x, (x.shape[3], 2 * x.shape[2] + 1), mode="nearest-exact"),
        interpolate(size=1, mode="area"),
        interpolate(size=(3, 2), mode="area"),
    ],
)
def test_a_symbolic_size_stays_right(function):
    example, x = normal((1, 2, 4, 5), (1, 2, 7, 6))
    assert_close([compiled(imported(function, example, (2, 3)))(x)], [function(torch.tensor(x))])


@pytest.mark.parametrize(
    ("function", "dtype", "dynamic", "named"),
    [
        (interpolate(scale_factor=1.7, mode="bilinear"), "float32", (2,), "upsample_bilinear2d.*static shape"),
        (interpolate(size=2, mode="bilinear", antialias=True), "float32", (2,), "bilinear2d_aa.*static shape"),
        (interpolate(size=2, mode="bilinear"), "uint8", (), "upsample_bilinear2d.*uint8"),
        (lambda x: aten.upsample_nearest2d.default(x, [9, 9], 1.5, 1.5), "float32", (), "upsample_nearest2d.*scales"),
    ],
)
def test_what_cannot_be_ours_is_refused_by_name(function, dtype, dynamic, named):
    with pytest.raises((TypeError, ValueError), match=named):
        imported(function, np.ones((1, 2, 4, 5), dtype), dynamic)


@pytest.mark.parametrize("name", ["nearest 3-D", "linear", "trilinear"])
def test_a_program_that_was_decomposed_beforehand(name):
    function, shape = CALLS[name]
    (x,) = normal(shape)
    assert_close([compiled(imported(function, x, decomposed=True))(x)], [function(torch.tensor(x))])
