import random as draws
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support.tensors import CASES, DEVICES, assert_close, assert_matches_peer, case_tensor, output_and_gradients, random

import topi_ext.torch as ours
from topi_ext.ops.resize import ResizeWorkload

each_device = pytest.mark.parametrize("device", DEVICES)
MODES = [
    # PyTorch's 1-D and 3-D nearest kernels on the CPU round otherwise than its 2-D ones, which set the rule.
    *[("nearest", 2), ("nearest-exact", 2), ("area", 1), ("area", 2), ("area", 3)],
    *[("linear", 1), ("bilinear", 2), ("trilinear", 3), ("bicubic", 2)],
]


def run_case(name, device, ones=True):
    case = CASES[name]
    x = case_tensor(case, "input", device)
    function = partial(ours.interpolate, **{key: value for key, value in case["args"].items() if key != "input"})
    grad = torch.ones_like(function(x)) if ones else None
    return x, *output_and_gradients(function, [x], grad)


@each_device
def test_nearest_downsampling_leaves_zeros(device):
    want = torch.zeros(1, 2, 6, 9)
    want[:, :, ::3, ::3] = 1
    assert torch.equal(run_case("resize_nearest_down", device)[2].cpu(), want)


@each_device
def test_a_factor_that_keeps_the_size_copies(device):
    x, out, dx = run_case("resize_scale_same_size", device, ones=False)
    assert torch.equal(out, x)
    assert torch.equal(dx.cpu(), random(x.shape, "cpu", torch.bfloat16, seed=9).float())


@each_device
def test_gradients_repeat(device):
    x, _, first = run_case("resize_repeatable", device, ones=False)
    assert all(torch.equal(run_case("resize_repeatable", device, ones=False)[2], first) for _ in range(9))
    _, want = output_and_gradients(partial(F.interpolate, size=(50, 61), mode="bilinear"), [x.double()])
    assert_close(first, want, 1e-5)


@each_device
def test_aligned_corners_with_one_pixel(device):
    x, out, dx = run_case("resize_corners_size1", device)
    assert torch.equal(out, x[:, :, :1].expand(1, 2, 1, 4))
    assert dx.flatten().tolist() == [4, 0, 0, 0, 0] * 2


@each_device
def test_batch_past_65535(device):
    assert (run_case("resize_grid_limit", device)[2] == 9).all()


@pytest.mark.gpu
def test_output_past_2_to_the_31():
    x, out, dx = run_case("resize_over_int32", "cuda")
    assert out.numel() > 2**31
    assert torch.equal(out[-1, :, 1::2, 1::2], x[-1])
    assert (dx == 4).all()


def random_call(rng, mode, rank):
    shape = [1, 2, *(rng.randrange(2, 40 // rank) for _ in range(rank))]
    keywords = {"mode": mode}
    if rng.random() < 0.5:
        keywords["size"] = [rng.randrange(2, 60 // rank) for _ in range(rank)]
    else:
        keywords["scale_factor"] = [rng.choice([0.5, 0.6, 1, 1.05, 1.7, 2, 2.04, 3]) for _ in range(rank)]
        keywords["recompute_scale_factor"] = rng.choice([None, True])
    if "linear" in mode or mode == "bicubic":
        keywords["align_corners"] = rng.choice([None, False, True])
        keywords["antialias"] = rank == 2 and rng.random() < 0.4
    return shape, keywords


@pytest.mark.parametrize(("mode", "rank"), MODES)
def test_reference_follows_pytorchs_rules(mode, rank):
    rng = draws.Random(0)
    for _ in range(150):
        shape, keywords = random_call(rng, mode, rank)
        workload = ResizeWorkload.from_interpolate(shape, dtype="float32", **keywords)
        if workload.antialias and workload.out_size[-1] == 1:
            continue  # PyTorch disagrees with itself there.
        x = random(shape, "cpu")
        (got,) = workload.reference(x.numpy())
        torch.testing.assert_close(
            torch.from_numpy(got).float(), F.interpolate(x, **keywords), atol=3e-5, rtol=0, msg=str((shape, keywords))
        )


@each_device
@pytest.mark.parametrize(
    ("shape", "dtype", "last", "keywords"),
    [
        ([2, 3, 11], torch.float32, False, dict(scale_factor=1.7, mode="linear")),
        ([2, 8, 9, 7], torch.float16, True, dict(size=(20, 5), mode="bicubic", align_corners=True)),
        ([1, 3, 21, 30], torch.float64, False, dict(size=(8, 11), mode="bicubic", antialias=True)),
        ([1, 4, 5, 4, 6], torch.bfloat16, True, dict(scale_factor=2, mode="trilinear")),
        ([2, 2, 13, 9], torch.float32, True, dict(size=4, mode="area")),
    ],
)
def test_matches_pytorch_and_keeps_the_memory_format(shape, dtype, last, keywords, device):
    x = random(shape, device, dtype, last)
    out, dx = assert_matches_peer(partial(ours.interpolate, **keywords), partial(F.interpolate, **keywords), [x])
    assert (out.stride(1) == 1) == last
    assert dx.stride() == x.stride()


@each_device
def test_first_and_second_derivatives(device):
    x = random([1, 2, 3, 4], device, torch.float64).requires_grad_()
    function = partial(ours.interpolate, size=(5, 3), mode="bicubic")
    assert torch.autograd.gradcheck(function, [x])
    assert torch.autograd.gradgradcheck(function, [x])


@each_device
@pytest.mark.parametrize(("mode", "rank"), [("nearest", 1), ("bilinear", 2), ("area", 2), ("area", 3)])
def test_autocast_gives_pytorchs_dtypes(mode, rank, device):
    x = random([1, 2, *[4] * rank], device, torch.bfloat16)
    with torch.autocast(device, torch.bfloat16):
        got, want = (
            output_and_gradients(partial(f, size=6, mode=mode), [x]) for f in (ours.interpolate, F.interpolate)
        )
    for a, b in zip(got, want):
        assert a.dtype == b.dtype
        assert_close(a, b, 2e-2)


@each_device
def test_empty_batch(device):
    out, dx = output_and_gradients(partial(ours.interpolate, scale_factor=2), [random([0, 3, 4], device)])
    assert (out.shape, dx.shape) == ((0, 3, 8), (0, 3, 4))


@pytest.mark.parametrize(
    ("change", "error", "named"),
    [
        (dict(input=torch.zeros(5, 5)), ValueError, "input"),
        (dict(input=torch.zeros(1, 1, 4, 4, dtype=torch.uint8)), TypeError, "input"),
        (dict(size=None), ValueError, "size"),
        (dict(scale_factor=2), ValueError, "size"),
        (dict(size=(0, 3)), ValueError, "size"),
        (dict(size=(2.5, 3)), TypeError, "size"),
        (dict(size=(2, 3, 4)), ValueError, "size"),
        (dict(size=None, scale_factor=0.1), ValueError, "scale_factor"),
        (dict(size=None, scale_factor=float("nan")), ValueError, "scale_factor"),
        (dict(mode="lanczos9"), ValueError, "mode"),
        (dict(mode="trilinear"), ValueError, "mode"),
        (dict(align_corners=True), ValueError, "align_corners"),
        (dict(antialias=True), ValueError, "antialias"),
        (dict(recompute_scale_factor=True), ValueError, "recompute_scale_factor"),
    ],
)
def test_bad_arguments_are_named(change, error, named):
    with pytest.raises(error, match=f"^{named} "):
        ours.interpolate(**{"input": torch.zeros(1, 1, 4, 4), "size": 8, **change})
