from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support.tensors import CASES, DEVICES, assert_close, assert_matches_peer, case_tensor, output_and_gradients, random

import topi_ext.torch as ours
from topi_ext.torch import kernel, routes

each_device = pytest.mark.parametrize("device", DEVICES)


def options(case):
    return {name: case["args"][name] for name in ("stride", "padding", "dilation", "groups")}


def both(op, **keywords):
    return partial(getattr(ours, op), **keywords), partial(getattr(F, op), **keywords)


@each_device
@pytest.mark.parametrize("name", ["conv2d_grouped_wgrad", "conv2d_depthwise_strided_grad"])
def test_cases(name, device):
    case = CASES[name]
    inputs = [case_tensor(case, "input", device), case_tensor(case, "weight", device, seed=1)]
    assert_matches_peer(*both(case["op"], **options(case)), inputs)


@pytest.mark.gpu
def test_depthwise_3d_case_is_right_and_repeatable():
    case = CASES["conv3d_depthwise_speed"]
    inputs = [case_tensor(case, "input", "cuda"), case_tensor(case, "weight", "cuda", seed=1)]
    mine, peer = both("conv3d", **options(case))
    got = output_and_gradients(mine, inputs)
    for a, b, again in zip(
        got, output_and_gradients(peer, [t.double() for t in inputs]), output_and_gradients(mine, inputs)
    ):
        assert_close(a, b, 1e-5)
        assert torch.equal(a, again)


@pytest.mark.gpu
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.usefixtures("much_gpu_memory")
def test_output_past_2_to_the_31(last):
    case = CASES["conv2d_over_int32"]
    x, w = random(case["args"]["input"], "cuda", torch.float16, last), case_tensor(case, "weight", "cuda") / 8
    mine, peer = both("conv2d", **options(case))
    out = mine(x, w)
    assert out.numel() > 2**31
    grad = torch.zeros_like(out)
    grad[[0, -1]] = random(out[:2].shape, "cuda", torch.float16)
    _, dx, dw = output_and_gradients(mine, [x, w], grad)
    want = output_and_gradients(peer, [x[[0, -1]].float(), w.float()], grad[[0, -1]])
    for a, b in zip((out[[0, -1]], dx[[0, -1]], dw), want):
        assert_close(a, b)


@each_device
@pytest.mark.parametrize(
    ("op", "shape", "weight", "dtype", "last", "keywords"),
    [
        ("conv1d", [2, 6, 19], [4, 3, 4], torch.float32, False, dict(padding="same", groups=2)),
        ("conv2d", [2, 16, 9, 8], [16, 4, 3, 3], torch.float16, True, dict(stride=2, padding=(1, 0), groups=4)),
        ("conv3d", [1, 4, 5, 6, 7], [8, 1, 3, 2, 3], torch.bfloat16, True, dict(padding="valid", groups=4)),
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_matches_pytorch_with_a_bias_and_keeps_the_memory_format(op, shape, weight, dtype, last, keywords, device):
    inputs = [
        random(shape, device, dtype, last),
        random(weight, device, dtype, last, 1),
        random(weight[:1], device, dtype),
    ]
    out, dx, dw, _ = assert_matches_peer(*both(op, **keywords), inputs)
    assert (out.stride(1) == 1) == last
    assert dx.stride() == inputs[0].stride()
    assert dw.is_contiguous() == inputs[1].is_contiguous()


@each_device
def test_unbatched_strided_and_misaligned_tensors(device):
    x = random([3, 7, 13], device)[:, :, ::2]
    w = random([4 * 3 * 9 + 1], device)[1:].view(4, 3, 3, 3)
    assert_matches_peer(*both("conv2d", padding=1), [x, w])


@each_device
def test_first_and_second_derivatives(device):
    inputs = [random(shape, device, torch.float64).requires_grad_() for shape in ([1, 4, 5], [2, 2, 2])]
    function = partial(ours.conv1d, stride=2, padding=1, groups=2)
    assert torch.autograd.gradcheck(function, inputs)
    assert torch.autograd.gradgradcheck(function, inputs)


@each_device
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(("wanted", "direction"), [(0, "backward_data"), (1, "backward_weight")])
def test_computes_only_the_gradient_asked_for_and_copies_nothing(wanted, direction, last, device, monkeypatch):
    seen, launch = [], kernel.Kernel.__call__

    def spy(self, inputs):
        seen.append(self.signature.workload.direction)
        return launch(self, inputs)

    monkeypatch.setattr(kernel.Kernel, "__call__", spy)
    monkeypatch.setattr(torch.Tensor, "clone", lambda *_, **__: pytest.fail("copied a tensor"))
    inputs = [random(shape, device, last=last) for shape in ([2, 4, 5, 5], [6, 2, 3, 3])]
    out = ours.conv2d(*(tensor.requires_grad_(i == wanted) for i, tensor in enumerate(inputs)), groups=2)
    out.backward(torch.ones_like(out))
    assert seen == ["forward", direction]


@each_device
def test_empty_batch(device):
    out, dx, dw = output_and_gradients(ours.conv2d, [random([0, 3, 6, 6], device), random([5, 3, 3, 3], device)])
    assert (out.shape, dx.shape) == ((0, 5, 4, 4), (0, 3, 6, 6))
    assert torch.equal(dw, torch.zeros(5, 3, 3, 3, device=device))


@each_device
def test_autocast_gives_pytorchs_dtypes(device):
    inputs = [random(shape, device) for shape in ([2, 3, 6], [4, 3, 3], [4])]
    with torch.autocast(device):
        got, want = (output_and_gradients(function, inputs) for function in both("conv1d"))
    for a, b in zip(got, want):
        assert a.dtype == b.dtype
        assert_close(a, b, 2e-2)


@pytest.mark.gpu
def test_tf32_is_used_only_when_allowed():
    """The layer is large enough for the tensor cores to be chosen where they may be."""
    x, w = random([32, 128, 28, 28], "cuda"), random([128, 16, 3, 3], "cuda")
    want = F.conv2d(x.double(), w.double(), groups=8)
    errors = []
    for allowed in (False, True):
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=allowed):
            errors.append(((ours.conv2d(x, w, groups=8) - want).norm() / want.norm()).item())
    with torch.backends.cudnn.flags(enabled=False, allow_tf32=True):  # Stock then follows the matmul flag.
        errors.append(((ours.conv2d(x, w, groups=8) - want).norm() / want.norm()).item())
    assert max(errors[::2]) < 1e-6 < errors[1] < 1e-3


@pytest.mark.gpu
def test_runs_on_the_callers_stream_and_in_a_graph():
    x, w = random([4, 16, 20, 20], "cuda"), random([16, 1, 3, 3], "cuda")
    mine, peer = both("conv2d", padding=1, groups=16)
    grad = torch.ones_like(x)
    output_and_gradients(mine, [x, w], grad)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        late = output_and_gradients(mine, [x.neg_(), w], grad)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = output_and_gradients(mine, [x, w], grad)
    graph.replay()
    for a, b, want in zip(late, replayed, output_and_gradients(peer, [x.double(), w.double()], grad)):
        assert_close(a, want)
        assert torch.equal(a, b)


@pytest.mark.parametrize(
    ("change", "error", "named"),
    [
        (dict(input=torch.zeros(5, 5)), ValueError, "input"),
        (dict(input=torch.zeros(1, 4, 0, 5)), ValueError, "input"),
        (dict(input=torch.zeros(1, 4, 5, 5, dtype=torch.int32)), TypeError, "input"),
        (dict(input=torch.zeros(1, 4, 5, 5, device="meta")), ValueError, "weight"),
        (dict(weight=None), TypeError, "weight"),
        (dict(weight=torch.zeros(6)), ValueError, "weight"),
        (dict(weight=torch.zeros(6, 3, 3, 3)), ValueError, "weight"),
        (dict(weight=torch.zeros(6, 4, 7, 7)), ValueError, "weight"),
        (dict(weight=torch.zeros(6, 4, 3, 3).half()), TypeError, "weight"),
        (dict(bias=torch.zeros(5)), ValueError, "bias"),
        (dict(stride=0), ValueError, "stride"),
        (dict(stride=(1.0, 1.0)), TypeError, "stride"),
        (dict(padding=-1), ValueError, "padding"),
        (dict(padding="full"), ValueError, "padding"),
        (dict(padding="same", stride=2), ValueError, "padding"),
        (dict(dilation=(1, 1, 1)), ValueError, "dilation"),
        (dict(groups=3), ValueError, "groups"),
    ],
)
def test_bad_arguments_are_named_before_any_compile(change, error, named, monkeypatch):
    monkeypatch.delattr(routes, "Chooser")
    with pytest.raises(error, match=f"^{named} "):
        ours.conv2d(**{"input": torch.zeros(1, 4, 5, 5), "weight": torch.zeros(6, 4, 3, 3), **change})


@each_device
def test_transposed_case_gives_cropped_pixels_no_gradient(device):
    case = CASES["convT_1x1_stride2"]
    inputs = [case_tensor(case, "input", device), case_tensor(case, "weight", device, seed=1)]
    _, dx, _ = assert_matches_peer(
        *both(case["op"], **options(case), output_padding=case["args"]["output_padding"]), inputs
    )
    assert not dx[:, :, 0].any()


@each_device
@pytest.mark.parametrize(
    ("op", "shape", "weight", "last", "keywords"),
    [
        ("conv_transpose1d", [2, 4, 7], [4, 3, 3], False, dict(dilation=3, output_padding=2, groups=2)),
        (
            "conv_transpose3d",
            [1, 6, 3, 4, 5],
            [6, 1, 3, 3, 3],
            True,
            dict(stride=2, padding=1, output_padding=1, groups=6),
        ),
    ],
)
def test_transposed_matches_pytorch_with_a_bias(op, shape, weight, last, keywords, device):
    inputs = [random(shape, device, last=last), random(weight, device, seed=1), random([6], device)]
    assert_matches_peer(*both(op, **keywords), inputs)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (dict(output_padding=1), "output_padding"),
        (dict(padding=4), "padding"),
        (dict(weight=torch.zeros(3, 2, 3)), "weight"),
    ],
)
def test_bad_transposed_arguments_are_named(change, named):
    with pytest.raises(ValueError, match=f"^{named} "):
        ours.conv_transpose1d(**{"input": torch.zeros(1, 4, 5), "weight": torch.zeros(4, 2, 3), **change})
