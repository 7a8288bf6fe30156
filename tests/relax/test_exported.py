import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import topi_ext.torch as ours
from topi_ext.relax import from_exported_program
from topi_ext.relax.extract import count_workloads

from .graphs import assert_close, boxes, compare, compiled, differentiated, doubles, normal

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:Using padding='same'")


class Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *tensors):
        return self.function(*tensors)


def imported(function, arrays, decomposed=False, dynamic_batch=False):
    lengths = ({0: torch.export.Dim("batch")} if dynamic_batch else None, *[None] * (len(arrays) - 1))
    program = torch.export.export(Call(function), tuple(map(torch.tensor, arrays)), dynamic_shapes=(lengths,))
    return from_exported_program(program.run_decompositions() if decomposed else program, unwrap_unit_return_tuple=True)


LAYERS = {
    "same": (lambda x, w, b: F.conv2d(x, w, b, padding="same", dilation=(1, 3)), [(2, 2, 4, 5), (3, 2, 2, 2), (3,)]),
    "valid, unbatched": (lambda x, w: F.conv1d(x, w, None, 2, "valid", groups=2), [(2, 7), (4, 1, 3)]),
    "3-D": (lambda x, w: F.conv3d(x, w, stride=[2], padding=[1]), [(2, 1, 3, 4, 3), (2, 1, 2, 1, 2)]),
    "transposed, unbatched": (lambda x, w, b: F.conv_transpose1d(x, w, b, 1, 0, 2, 2, 3), [(2, 4), (2, 2, 2), (4,)]),
    "transposed 2-D": (F.conv_transpose2d, [(2, 2, 3, 4), (2, 3, 2, 1), (3,)]),
    "transposed 3-D": (
        lambda x, w, b: F.conv_transpose3d(x, w, b, 2, (1, 0, 0), (1, 0, 1)),
        [(2, 2, 2, 3, 2), (2, 1, 3, 2, 1), (1,)],
    ),
}


@pytest.mark.parametrize(
    ("name", "dtype", "options"),
    [
        ("same", "float16", {}),
        ("valid, unbatched", "float64", {}),
        ("3-D", "float32", dict(decomposed=True)),
        ("transposed, unbatched", "float32", {}),
        ("transposed 2-D", "float32", dict(dynamic_batch=True)),
        ("transposed 3-D", "float16", dict(decomposed=True)),
    ],
)
def test_a_convolution_is_ours_with_its_gradients(name, dtype, options):
    function, shapes = LAYERS[name]
    arrays = normal(*shapes, dtype=dtype)
    mod = imported(function, arrays, **options)
    assert [workload.dtype for workload in count_workloads(mod)] == [dtype]
    compare(compiled(differentiated(mod)), function, arrays)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_modules_keep_their_dtype(dtype):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(2, 2, 3, padding=1), nn.Unflatten(1, (2, 1)), nn.ConvTranspose3d(2, 1, 2))
    (x,) = normal((1, 2, 3, 4), dtype=dtype)
    narrow = getattr(torch, dtype)
    mod = from_exported_program(torch.export.export(model.to(narrow), (doubles([x])[0].to(narrow),)))
    assert [workload.dtype for workload in count_workloads(mod)] == [dtype] * 2
    (got,) = compiled(mod)(x)
    assert got.dtype == x.dtype
    assert_close([got], [model.double()(*doubles([x]))], dtype)


def test_the_branches_of_a_condition():
    def function(x, w):
        return torch.cond(
            x.sum() > 0,
            lambda x, w: F.conv1d(x, w, padding=1),
            lambda x, w: F.conv_transpose1d(x, w, padding=1),
            (x, w),
        )

    x, w = normal((1, 2, 5), (2, 2, 3))
    mod = imported(function, [x, w])
    assert sorted(workload.op for workload in count_workloads(mod)) == ["conv1d", "conv1d_backward_data"]
    run, wants = (
        compiled(mod),
        [F.conv1d(*doubles([abs(x), w]), padding=1), F.conv_transpose1d(*doubles([-abs(x), w]), padding=1)],
    )
    assert_close([run(abs(x), w), run(-abs(x), w)], wants)


def test_an_integer_convolution_is_refused_by_name():
    with pytest.raises(TypeError, match=r"aten.conv1d.default: input must be .*, got int64"):
        imported(F.conv1d, normal((1, 2, 5), (2, 2, 3), dtype="int64"))


class Detector(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.deformable = torchvision.ops.DeformConv2d(4, 2, (1, 3), (1, 2), (0, 2), (1, 2), groups=2)

    def forward(self, x, offset, mask, rois):
        return (
            self.deformable(x, offset, mask),
            torchvision.ops.deform_conv2d(x, offset, self.deformable.weight, None, (1, 2), (0, 2), (1, 2)),
            torchvision.ops.roi_align(x, rois, (2, 3), 0.25, aligned=True),
            F.interpolate(x, (7, 11)),
            F.interpolate(x, scale_factor=1.7, mode="bilinear"),
            F.interpolate(x, (4, 9), mode="bicubic", align_corners=True),
        )


def test_torchvision_and_interpolate():
    model, arrays = Detector(), [*normal((2, 4, 5, 6), (2, 12, 5, 3), (2, 6, 5, 3)), boxes(1, 0, 1)]
    tensors = tuple(map(torch.tensor, arrays))
    mod = from_exported_program(torch.export.export(model, tensors))
    assert_close(compiled(mod)(*arrays), model(*tensors))


def test_torchvision_in_float16():
    def function(x, offset, w, rois):
        return torchvision.ops.roi_align(torchvision.ops.deform_conv2d(x, offset, w), rois, 2, 0.25, 2, True)

    arrays = [*normal((2, 2, 5, 6), (2, 2, 5, 6), (3, 2, 1, 1), dtype="float16"), boxes(1, 0).astype("float16")]
    got = compiled(imported(function, arrays))(*arrays)
    assert got.dtype == "float16"
    assert_close([got], [function(*doubles(arrays))], "float16")


PYRAMID = ours.MultiScaleRoIAlign(["fine", "coarse"], 2, 2, canonical_scale=8, canonical_level=3)
IMAGE, ROIS = (2, 4, 5, 6), boxes(1, 0, 1)
DIRECT = {
    "conv2d": (lambda x, w, b: ours.conv2d(x, w, b, 1, "same", (1, 2), 2), normal(IMAGE, (2, 2, 2, 3), (2,))),
    "conv1d_backward_data": (lambda x, w: ours.conv_transpose1d(x, w, None, 3, 1, 2), normal((2, 4), (2, 3, 2))),
    "deformable_conv2d": (
        lambda x, offset, w, b, mask: ours.deform_conv2d(x, offset, w, b, padding=(0, 1), mask=mask),
        normal(IMAGE, (2, 12, 5, 6), (2, 2, 1, 3), (2,), (2, 6, 5, 6)),
    ),
    "deformable_conv3d": (ours.deform_conv3d, normal((1, 2, 3, 3, 3), (1, 3, 3, 3, 3), (2, 2, 1, 1, 1))),
    "resize to a size": (lambda x: ours.interpolate(x, (3, 4), None, "bicubic", antialias=True), normal(IMAGE)),
    "resize by a factor": (lambda x: ours.interpolate(x, None, 1.7, "bilinear"), normal(IMAGE)),
    "resize, recomputed": (lambda x: ours.interpolate(x, None, (1.7, 0.6), "bilinear", False, True), normal(IMAGE)),
    "resize by area": (lambda x: ours.interpolate(x, None, 0.7, "area"), normal(IMAGE)),
    "roi_align": (lambda x, rois: ours.roi_align(x, rois, (2, 3), 0.25, 2, True, "max"), [*normal(IMAGE), ROIS]),
    "roi_align of a pyramid": (
        lambda fine, coarse, rois: PYRAMID({"fine": fine, "coarse": coarse}, rois, [(20, 24)]),
        [*normal(IMAGE, (2, 4, 3, 3)), ROIS],
    ),
}


@pytest.mark.parametrize("name", DIRECT)
def test_our_own_functions_arrive_as_our_ops(name):
    function, arrays = DIRECT[name]
    mod = imported(function, arrays)
    assert [workload.op for workload in count_workloads(mod)] == [name.split()[0].rstrip(",")]
    assert_close([compiled(mod)(*arrays)], [function(*map(torch.tensor, arrays))])


def test_one_of_our_own_functions_with_a_symbolic_batch_has_its_gradients():
    function, arrays = DIRECT["conv2d"]
    compare(compiled(differentiated(imported(function, arrays, dynamic_batch=True))), function, arrays)


@pytest.mark.parametrize(("place", "name"), [(0, "conv_backward_data"), (1, "conv_backward_weight")])
def test_a_traced_gradient_of_our_own_function_is_refused_by_name(place, name):
    arrays = normal((1, 2, 5), (2, 2, 3))
    gradient = torch.func.grad(lambda x, w: ours.conv1d(x, w).square().sum(), place)
    with pytest.raises((ValueError, AssertionError), match=name):
        imported(make_fx(gradient)(*map(torch.tensor, arrays)), arrays)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_weights_may_lie_on_a_gpu_and_channels_last(device, dtype):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(48, 2)).eval()
    (x,) = normal((2, 3, 5, 6), dtype=dtype)
    model.to(device, getattr(torch, dtype), memory_format=torch.channels_last)
    mod = from_exported_program(torch.export.export(model, (doubles([x])[0].to(device, getattr(torch, dtype)),)))
    got = compiled(mod, "llvm" if device == "cpu" else "cuda")(x)
    assert_close(got, [model.to("cpu", torch.float64)(*doubles([x]))], dtype)
