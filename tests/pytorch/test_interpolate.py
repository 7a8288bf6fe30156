import math
import random as draws
from functools import partial
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from support.tensors import CASES, DEVICES, assert_close, assert_matches_peer, case_tensor, output_and_gradients, random

import topi_ext.torch as ours
from topi_ext.ops.resize import ResizeWorkload

each_device = pytest.mark.parametrize("device", DEVICES)
MODES = [
    *[(mode, rank) for mode in ("nearest", "nearest-exact", "area") for rank in (1, 2, 3)],
    *[("linear", 1), ("bilinear", 2), ("trilinear", 3), ("bicubic", 2)],
    *[("lanczos", 2)] * hasattr(torch.ops.aten, "_upsample_lanczos2d_aa"),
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
@pytest.mark.usefixtures("much_gpu_memory")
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
    return shape, keywords | ({"antialias": True} if mode == "lanczos" else {})


# PyTorch's 1-D and 3-D nearest-exact kernels on the CPU round a tie otherwise than its others, which set the rule.
@pytest.mark.parametrize(("mode", "rank"), [one for one in MODES if one[0] != "nearest-exact" or one[1] == 2])
def test_reference_follows_pytorchs_rules(mode, rank):
    rng = draws.Random(0)
    for _ in range(150):
        shape, keywords = random_call(rng, mode, rank)
        workload = ResizeWorkload.from_interpolate(shape, on_gpu=False, dtype="float32", **keywords)
        if workload.antialias and workload.out_size[-1] == 1:
            continue  # PyTorch disagrees with itself there.
        x = random(shape, "cpu")
        (got,) = workload.reference(x.numpy())
        torch.testing.assert_close(
            torch.from_numpy(got).float(), F.interpolate(x, **keywords), atol=3e-5, rtol=0, msg=str((shape, keywords))
        )


def calls_near_shortcuts(mode, rank):
    """Factors that are not the ratio of the sizes, though they keep or double some or all of the axes."""
    small, large = {1: ([18], [90]), 2: ([16, 18], [16, 140]), 3: ([16, 3, 18], [3, 16, 18])}[rank]
    antialiasing = {"bilinear": [False, True], "bicubic": [False, True], "lanczos": [True]}.get(mode, [False])
    for size, ratios, antialias in product((small, large), product([1, 2, 1.5], repeat=rank), antialiasing):
        factors = [(int(n * ratio) + 0.87) / n for n, ratio in zip(size, ratios)]
        yield size, dict(scale_factor=factors, mode=mode, antialias=antialias)


@each_device
@pytest.mark.parametrize(("mode", "rank"), MODES)
def test_a_factor_is_ignored_just_where_the_devices_kernel_ignores_it(mode, rank, device):
    for (size, keywords), (channels, last) in product(calls_near_shortcuts(mode, rank), [(2, 0), (2, 1), (4, 1)]):
        x = random([1, channels, *size], device, last=last)
        layout = "channels_last" if last else "channels_first"
        workload = ResizeWorkload.from_interpolate(
            x.shape, on_gpu=x.is_cuda, dtype="float32", layout=layout, **keywords
        )
        (got,) = workload.reference((x.movedim(1, -1) if last else x).cpu().numpy())
        want = F.interpolate(x.cpu() if mode == "lanczos" else x, **keywords).cpu()
        error = (torch.from_numpy(got) - (want.movedim(1, -1) if last else want)).abs().max()
        assert error < 2e-4, (size, keywords, layout, channels)


@each_device
@pytest.mark.parametrize("deterministic", [False, True])
def test_one_kept_axis_follows_the_device_in_both_passes(device, deterministic):
    """Under `enable()`, deterministic mode waits for our kernels."""
    x, keywords = random([2, 8, 16, 100], device), dict(scale_factor=1.05, mode="bilinear")
    want = output_and_gradients(partial(F.interpolate, **keywords), [x])
    with ours.enable(), torch.backends.cudnn.flags(enabled=True, deterministic=deterministic):
        got = output_and_gradients(partial(F.interpolate if deterministic else ours.interpolate, **keywords), [x])
    for a, b in zip(got, want):
        assert_close(a, b, 1e-4)


@each_device
def test_positions_stay_accurate_on_a_long_axis(device):
    x = (torch.arange(2**22 + 64, device=device) % 4).float().reshape(1, 1, -1)
    function = partial(ours.interpolate, scale_factor=2, mode="linear")
    grad = (torch.arange(2 * x.numel(), device=device) % 8).float().reshape(1, 1, -1)
    out, dx = output_and_gradients(function, [x], grad)
    assert out[0, 0, 2**23] == 0.75
    assert torch.equal(out[0, 0, -16:-8], out[0, 0, 8:16])
    assert torch.equal(dx[0, 0, -8:-4], dx[0, 0, 4:8])


@each_device
@pytest.mark.parametrize("mode", ["area", "linear"])
def test_a_sum_of_a_million_terms_does_not_drift(mode, device):
    x = torch.full((1, 1, 2**20 + 1), 0.1, device=device)
    out, dx = output_and_gradients(
        partial(ours.interpolate, size=1, mode=mode, antialias=mode == "linear"), [x], torch.ones(1, 1, 1).to(device)
    )
    assert (out.item(), dx.double().sum().item()) == pytest.approx((0.1, 1), rel=1e-6)


@each_device
@pytest.mark.parametrize(
    ("dtype", "shape", "last", "mode"),
    [
        (torch.uint8, [2, 3, 9, 7], False, "nearest"),
        (torch.int64, [2, 3, 9, 7], True, "nearest-exact"),
        (torch.int16, [2, 1, 11], False, "nearest"),
        (torch.bool, [1, 2, 3, 5, 4], False, "nearest"),
    ],
)
def test_nearest_keeps_every_label(dtype, shape, last, mode, device):
    places = torch.arange(math.prod(shape), device=device).reshape(shape)
    labels = places % 3 == 0 if dtype == torch.bool else (torch.iinfo(dtype).max - places).to(dtype)
    picked = F.interpolate(places.float(), scale_factor=1.7, mode=mode).long()
    with torch.autocast(device):
        out = ours.interpolate(
            labels.contiguous(memory_format=torch.channels_last) if last else labels, scale_factor=1.7, mode=mode
        )
    assert out.dtype == dtype
    assert torch.equal(out, labels.flatten()[picked])


@each_device
@pytest.mark.skipif(("lanczos", 2) not in MODES, reason="this PyTorch has no lanczos")
def test_lanczos_matches_pytorchs_on_the_cpu(device):
    x, keywords = random([1, 3, 21, 9], device), dict(size=(8, 14), mode="lanczos", antialias=True)
    want = output_and_gradients(partial(F.interpolate, **keywords), [x.cpu()])
    with ours.enable():
        for function in (ours.interpolate, F.interpolate):
            for a, b in zip(output_and_gradients(partial(function, **keywords), [x]), want):
                assert_close(a.cpu(), b, 1e-5)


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
        (dict(input=torch.zeros(1, 1, 4, 4, dtype=torch.uint8), mode="bilinear"), TypeError, "input"),
        (dict(input=torch.zeros(1, 1, 4, 4, dtype=torch.complex64)), TypeError, "input"),
        (dict(mode="lanczos"), ValueError, "antialias"),
        (dict(mode="lanczos", antialias=True, align_corners=True), ValueError, "align_corners"),
        (dict(size=None, scale_factor=1e308), ValueError, "scale_factor"),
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
