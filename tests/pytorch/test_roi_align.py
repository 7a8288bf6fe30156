import math
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
import torchvision
from support.roi import awkward_boxes
from support.tensors import CASES, DEVICES, assert_close, case_tensor, output_and_gradients, random

from topi_ext.autotvm.task import Task
from topi_ext.ops.roi_align import RoiAlignWorkload
from topi_ext.torch import MultiScaleRoIAlign, RoIAlign, roi_align

each_device = pytest.mark.parametrize("device", DEVICES)
# Several tests share this layer, and so its compiled kernels.
SHAPE, OPTIONS = (2, 3, 9, 11), dict(output_size=(3, 2), spatial_scale=0.25, sampling_ratio=0, aligned=True)


def load_case(name, device):
    case = CASES[name]
    options = {key: value for key, value in case["args"].items() if key not in ("input", "rois")}
    rois = torch.tensor(case["args"]["rois"], dtype=torch.float32, device=device).view(-1, 5)
    return case_tensor(case, "input", device), rois, options


def workload_of(shape, options, count=40):
    return RoiAlignWorkload.create([shape], **options, dtype="float32").timed_on(count, (2, 40))


def boxes_for(shape, options, device, count=40):
    """Tiny, huge, inverted and outside ones among them, but none that is invalid."""
    workload, rng = workload_of(shape, options, count), np.random.default_rng(0)
    rois = torch.from_numpy(awkward_boxes(workload, rng) if count > 20 else workload.sample_boxes(rng)).float()
    if not options["sampling_ratio"]:  # torchvision fails on a negative number of samples.
        rois = rois[(rois[:, 3] >= rois[:, 1]) == (rois[:, 4] >= rois[:, 2])]
    return rois[rois.isfinite().all(1) & (rois[:, 0] >= 0) & (rois[:, 0] < shape[0])].to(device)


def assert_matches_torchvision(x, rois, options, grad=None):
    got = output_and_gradients(partial(roi_align, boxes=rois, **options), [x], grad)
    peer = partial(torchvision.ops.roi_align, boxes=rois.cpu().double(), **options)
    for mine, theirs in zip(got, output_and_gradients(peer, [x.cpu().double()], grad), strict=True):
        assert_close(mine, theirs)
    return got


@each_device
def test_max_of_samples(device):
    x, rois, options = load_case("roi_max_of_samples", device)
    out, dx = output_and_gradients(partial(roi_align, boxes=rois, **options), [x.fill_(1)], torch.ones(1, 1, 1, 1))
    assert out.item() == 1
    assert dx[0, 0].tolist() == [[0.25, 0.25, 0, 0]] * 2 + [[0] * 4] * 2


@each_device
def test_the_border_is_clamped(device):
    x, rois, options = load_case("roi_border_rule", device)
    assert (roi_align(x.fill_(1), rois, **options) == 1).all()


@each_device
def test_no_boxes_or_no_images(device):
    x, rois, options = load_case("roi_no_boxes", device)
    for boxes in (rois, [], [rois[:, 1:]] * 2):
        out, dx = output_and_gradients(partial(roi_align, boxes=boxes, **options), [x])
        assert out.shape == (0, 3, 2, 2)
        assert torch.equal(dx, torch.zeros_like(x))
    out, dx = output_and_gradients(partial(roi_align, boxes=rois.new_zeros(2, 5), **options), [x[:0]])
    assert out.isnan().sum() == 2 * 3 * 2 * 2
    assert dx.shape == (0, 3, 8, 8)


@each_device
@pytest.mark.parametrize("name", ["roi_nonfinite_box", "roi_bad_batch_index"])
def test_invalid_boxes_give_nan_and_no_gradient(name, device):
    x, rois, options = load_case(name, device)
    if name == "roi_nonfinite_box":
        rois[1, 1], rois[2, 3] = math.nan, math.inf
    grad = random((3, x.shape[1], 2, 2), "cpu")
    out, dx = output_and_gradients(partial(roi_align, boxes=rois, **options), [x], grad)
    first, first_dx = assert_matches_torchvision(x, rois[:1], options, grad[:1])
    assert out[1:].isnan().all()
    assert torch.equal(out[:1], first)
    assert_close(dx, first_dx, 1e-6)


@pytest.mark.gpu
@pytest.mark.usefixtures("much_gpu_memory")
def test_output_past_2_to_the_31():
    x, rois, options = load_case("roi_over_int32", "cuda")
    out = roi_align(x.requires_grad_(), rois.repeat(172000, 1), **options)
    assert out.numel() > 2**31
    assert torch.equal(out[-1], out[0])
    grad = torch.zeros_like(out)
    grad[-1] = 1
    want = assert_matches_torchvision(x, rois, options, grad[-1:])
    assert_close(out[-1:], want[0], 1e-6)
    assert_close(torch.autograd.grad(out, x, grad)[0], want[1], 1e-5)


@each_device
def test_gradients_repeat(device):
    x, rois, options = load_case("roi_repeatable", device)
    out = roi_align(x.requires_grad_(), rois.repeat(128, 1), **options)
    grad = random(out.shape, device)
    first, *others = (torch.autograd.grad(out, x, grad, retain_graph=True)[0] for _ in range(10))
    assert all(torch.equal(other, first) for other in others)
    peer = partial(torchvision.ops.roi_align, boxes=rois.cpu().double(), **options)
    _, want = output_and_gradients(peer, [x.cpu().double()], grad.double().unflatten(0, (128, 2)).sum(0))
    assert_close(first, want, 1e-4)


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("ratio", [0, 1, 3])
def test_reference_follows_torchvisions_rules(aligned, ratio):
    options = {**OPTIONS, "aligned": aligned, "sampling_ratio": ratio}
    x, rois, workload = random(SHAPE, "cpu"), boxes_for(SHAPE, options, "cpu"), workload_of(SHAPE, options)
    grad = random((len(rois), 3, 3, 2), "cpu")
    want = output_and_gradients(partial(torchvision.ops.roi_align, boxes=rois, **options), [x], grad)
    for one, source, theirs in zip((workload, workload.transposed()), (x, grad), want):
        assert_close(torch.from_numpy(one.reference(source.numpy(), rois.numpy())[0]), theirs, 1e-5)


@each_device
@pytest.mark.parametrize(
    ("dtype", "boxes_dtype", "last"),
    [
        (torch.float32, torch.float32, False),
        (torch.float16, torch.float16, True),
        (torch.bfloat16, torch.float32, False),
    ],
)
def test_matches_torchvision_and_keeps_the_memory_format(dtype, boxes_dtype, last, device):
    x = random(SHAPE, device, dtype, last)
    out, dx = assert_matches_torchvision(x, boxes_for(SHAPE, OPTIONS, device).to(boxes_dtype), OPTIONS)
    assert (out.dtype, out.stride(1) == 1) == (dtype, last)
    assert dx.stride() == x.stride()


@each_device
def test_a_module_takes_a_list_of_boxes_under_autocast(device):
    x, rois = random(SHAPE, device, torch.bfloat16), boxes_for(SHAPE, OPTIONS, device)
    boxes = [rois[rois[:, 0] == image, 1:] for image in range(2)]
    with torch.autocast(device, torch.bfloat16):
        got, want = (module(**OPTIONS)(x, boxes) for module in (RoIAlign, torchvision.ops.RoIAlign))
    assert got.dtype == want.dtype
    assert_close(got, want)


@each_device
@pytest.mark.parametrize(("mode", "ratio"), [("avg", 0), ("avg", 2), ("max", 2)])
def test_backward_is_the_transpose_on_awkward_boxes(mode, ratio, device):
    """Max mode too is linear in its input, once the winners are known."""
    options = {**OPTIONS, "sampling_ratio": ratio, "mode": mode}
    x, rois = random(SHAPE, device), boxes_for(SHAPE, options, device)
    for box in rois.split(1):
        grad = random((1, 3, 3, 2), device, seed=1)
        out, dx = output_and_gradients(partial(roi_align, boxes=box, **options), [x], grad)
        torch.testing.assert_close((out * grad).sum(), (x * dx).sum(), atol=2e-5, rtol=1e-5)


@each_device
@pytest.mark.parametrize("mode", ["avg", "max"])
def test_derivatives(mode, device):
    x = random((2, 1, 4, 5), device, torch.float64).requires_grad_()
    rois = torch.tensor([[0, 0.3, 0.7, 3.1, 2.9], [1, -2.2, 1.1, 6.3, 3.2]], device=device)
    function = partial(roi_align, boxes=rois, output_size=2, sampling_ratio=2, mode=mode)
    assert torch.autograd.gradcheck(function, [x])
    if mode == "avg":
        assert torch.autograd.gradgradcheck(function, [x])


@each_device
def test_a_box_of_a_billion_pixels_ends_and_weighs_nothing(device):
    x, rois = random(SHAPE, device), torch.tensor([[0, -1e9, -1e9, 1e9, 1e9], [1, 0, 0, 1e9, 1e9]], device=device)
    assert all(one.abs().max() < 1e-9 for one in output_and_gradients(partial(roi_align, boxes=rois, **OPTIONS), [x]))


@each_device
def test_a_new_number_of_boxes_never_compiles(device, monkeypatch):
    x = random(SHAPE, device)
    assert_matches_torchvision(x, boxes_for(SHAPE, OPTIONS, device, 3), OPTIONS)
    monkeypatch.setattr(Task, "library", lambda *_: pytest.fail("asked for another kernel"))
    for count in (1, 17, 1100):
        assert_matches_torchvision(x, boxes_for(SHAPE, OPTIONS, device, count), OPTIONS)


def pyramid(device):
    maps = [random((2, 4, 64 >> level, 80 >> level), device, seed=level) for level in range(3)]
    generator = torch.Generator().manual_seed(0)
    corner, size = torch.rand(60, 2, generator=generator) * 100, 8 * 30 ** torch.rand(60, 2, generator=generator)
    size[:2] = torch.tensor([[32.0], [64.0]])  # On the thresholds between levels.
    corner[:2] = 8
    return maps, list(torch.cat([corner, corner + size], 1).to(device).split([25, 35]))


def pool_pyramid(module, boxes, *maps):
    pool = module(["a", "b", "c"], 3, 2, canonical_scale=64)
    return pool({**dict(zip("abc", maps)), "unused": maps[0]}, boxes, [(256, 300), (200, 320)])


@each_device
def test_a_pyramid_matches_torchvision(device):
    maps, boxes = pyramid(device)
    got, want = (
        output_and_gradients(partial(pool_pyramid, module, boxes), maps)
        for module in (MultiScaleRoIAlign, torchvision.ops.MultiScaleRoIAlign)
    )
    for mine, theirs in zip(got, want, strict=True):
        assert theirs.any()
        assert_close(mine, theirs, 1e-4)


@pytest.mark.gpu
def test_nothing_waits_on_the_host():
    maps, boxes = pyramid("cuda")
    function, grad = partial(pool_pyramid, MultiScaleRoIAlign, boxes), random((60, 4, 3, 3), "cuda")
    want = output_and_gradients(function, maps, grad)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # A capture fails at any wait.
        got = output_and_gradients(function, maps, grad)
    graph.replay()
    assert all(map(torch.equal, got, want))


def test_torchvision_is_not_needed():
    script = "import sys; sys.modules['torchvision'] = None; import topi_ext.torch"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.parametrize(
    ("change", "error", "named"),
    [
        (dict(input=np.zeros((1, 1, 4, 4))), TypeError, "input"),
        (dict(input=torch.zeros(1, 4, 4)), ValueError, "input"),
        (dict(input=torch.zeros(1, 1, 0, 4)), ValueError, "input"),
        (dict(boxes=None), TypeError, "boxes"),
        (dict(boxes=[[0, 0, 1, 1]]), TypeError, "boxes"),
        (dict(boxes=torch.zeros(2, 4)), ValueError, "boxes"),
        (dict(boxes=torch.zeros(5)), ValueError, "boxes"),
        (dict(boxes=[torch.zeros(2, 5)]), ValueError, "boxes"),
        (dict(boxes=torch.zeros(2, 5, dtype=torch.int64)), TypeError, "boxes"),
        (dict(boxes=torch.zeros(2, 5, device="meta")), ValueError, "boxes"),
        (dict(output_size=0), ValueError, "output_size"),
        (dict(output_size=(2, 2, 2)), ValueError, "output_size"),
        (dict(spatial_scale=0), ValueError, "spatial_scale"),
        (dict(spatial_scale=math.nan), ValueError, "spatial_scale"),
        (dict(sampling_ratio=1.5), TypeError, "sampling_ratio"),
        (dict(sampling_ratio=10**6), ValueError, "sampling_ratio"),
        (dict(aligned="yes"), TypeError, "aligned"),
        (dict(mode="sum"), ValueError, "mode"),
    ],
)
def test_bad_arguments_are_named(change, error, named):
    with pytest.raises(error, match=f"^{named} "):
        roi_align(**{"input": torch.zeros(1, 1, 4, 4), "boxes": torch.zeros(2, 5), "output_size": 2, **change})


@pytest.mark.parametrize(
    ("shapes", "image_shapes", "named"),
    [
        ({"other": (1, 1, 4, 4)}, [(8, 8)], "x"),
        ({"a": (1, 1, 4, 4), "b": (1, 2, 2, 2)}, [(8, 8)], "x"),
        ({"a": (1, 1, 2, 2), "b": (1, 1, 4, 4)}, [(8, 8)], "x"),
        ({"a": (1, 1, 4, 4)}, [], "image_shapes"),
    ],
)
def test_bad_pyramids_are_named(shapes, image_shapes, named):
    maps = {name: torch.zeros(shape) for name, shape in shapes.items()}
    with pytest.raises(ValueError, match=f"^{named} "):
        MultiScaleRoIAlign(["a", "b"], 2, 2)(maps, [torch.zeros(1, 4)], image_shapes)
