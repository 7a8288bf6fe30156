import copy

import pytest
import torch
import torch.nn.functional as F
import torchvision
import tvm
from support.emulated_graph import run_emulated
from torch import nn
from torchvision.models.mobilenetv3 import InvertedResidual, InvertedResidualConfig
from torchvision.models.resnet import Bottleneck
from torchvision.models.segmentation.deeplabv3 import ASPPPooling
from tvm import relax

from topi_ext.relax import CudaGraph, from_exported_program, options, training_step
from topi_ext.relax.extract import count_workloads
from topi_ext.runtime import nvrtc
from topi_ext.runtime.target import cuda_target


class WithLoss(nn.Module):
    def __init__(self, *layers, loss=F.cross_entropy):
        super().__init__()
        self.net, self.loss = nn.Sequential(*layers), loss

    def forward(self, x, target):
        return self.loss(self.net(x), target)


class OfWeights(nn.Module):
    """A function of one parameter and some labels, weighted unevenly."""

    def __init__(self, function, shape=(2, 4, 7, 7)):
        super().__init__()
        self.weights, self.function = nn.Parameter(torch.randn(shape)), function

    def forward(self, labels):
        out = self.function(self.weights, labels)
        return (out * torch.arange(out.numel()).float().cos().reshape(out.shape)).sum()


class Deforming(nn.Module):
    def __init__(self):
        super().__init__()
        self.predict, self.conv = nn.Conv2d(2, 3, 1), torchvision.ops.DeformConv2d(2, 4, 1)

    def forward(self, x):
        offset, mask = self.predict(x).split([2, 1], 1)
        return self.conv(x, offset, mask.sigmoid())


def head(channels):
    return nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 3)


def resnet():
    stem = nn.Conv2d(2, 8, 3, 2, 1, bias=False), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
    return WithLoss(*stem, Bottleneck(8, 2), *head(8)), torch.randn(4, 2, 12, 12), torch.randint(3, (4,))


def mobilenet():
    block = InvertedResidual(InvertedResidualConfig(8, 3, 8, 8, True, "HS", 1, 1, 1.0), nn.BatchNorm2d)
    return WithLoss(block, nn.ReLU6(), *head(8)), torch.randn(4, 8, 6, 6), torch.randint(3, (4,))


def segmenter():
    layers = Deforming(), nn.GroupNorm(2, 4), nn.GELU(), ASPPPooling(4, 3), nn.Upsample(scale_factor=2, mode="bilinear")
    return WithLoss(*layers), torch.randn(3, 2, 4, 4), torch.randint(3, (3, 8, 8))


def unet3d():
    layers = nn.Conv3d(1, 2, 3, 2, 1), nn.InstanceNorm3d(2, affine=True), nn.LeakyReLU(inplace=True), nn.MaxPool3d(2)
    return WithLoss(*layers, loss=F.mse_loss), torch.randn(2, 1, 8, 8, 8), torch.randn(2, 2, 2, 2, 2)


def compiled(mod, gpu=None):
    target = tvm.target.Target.from_device(gpu) if gpu else "llvm"
    main = relax.VirtualMachine(tvm.compile(mod, target), gpu or tvm.cpu())["main"]
    return lambda *tensors: [*map(torch.from_dlpack, main(*(tvm.runtime.from_dlpack(one.detach()) for one in tensors)))]


def step_of(model, *inputs, **options):
    step = compiled(training_step(torch.export.export(model, inputs), **options))
    return step(*inputs, *model.parameters(), *model.buffers())


def pytorchs(model, *inputs):
    loss = (model := copy.deepcopy(model))(*inputs)
    loss.backward()
    gradients = (torch.zeros_like(one) if one.grad is None else one.grad for one in model.parameters())
    return [loss.detach(), *gradients, *model.buffers()]


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=1e-3, atol=2e-5)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("make", [resnet, mobilenet, segmenter, unet3d])
def test_a_step_gives_pytorchs_loss_gradients_and_statistics_and_compiles_for_cuda(make):
    model, *inputs = make()
    mod = training_step(torch.export.export(model, tuple(inputs)))
    assert_same(compiled(mod)(*inputs, *model.parameters(), *model.buffers()), pytorchs(model, *inputs))
    sources = (one.inspect_source("cuda") for one in tvm.compile(mod, cuda_target(90)).mod.imports[0].imports)
    assert [bool(nvrtc.compile_cubin(source, "sm_90a")) for source in sources] == [True, True]  # Ours and TVM's.


@pytest.mark.gpu
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("make", [resnet, mobilenet, segmenter, unet3d])
def test_a_step_that_was_exported_on_the_gpu_runs_there(make, channels_last):
    model, *inputs = make()
    want = pytorchs(model, *inputs)
    model, *inputs = (one.cuda() for one in (model, *inputs))
    with options(channels_last=channels_last):
        step = compiled(training_step(torch.export.export(model, tuple(inputs))), tvm.cuda())
    assert_same([one.cpu() for one in step(*inputs, *model.parameters(), *model.buffers())], want)


@pytest.mark.gpu
def test_a_cuda_graph_repeats_the_step_on_what_its_tensors_hold_by_then():
    model, *inputs = (one.cuda() for one in resnet())
    tensors = [*inputs, *model.parameters(), *model.buffers()]
    mod = training_step(torch.export.export(model, tuple(inputs)))
    executable = tvm.compile(mod, tvm.target.Target.from_device(tvm.cuda()))
    graph, main = CudaGraph(executable, *tensors), relax.VirtualMachine(executable, tvm.cuda())["main"]
    for _ in range(2):
        inputs[0].normal_()
        plain = [*map(torch.from_dlpack, main(*(tvm.runtime.from_dlpack(one.detach()) for one in tensors)))]
        want = [one.clone() for one in plain]
        assert_same([*map(torch.from_dlpack, graph())], want)
        assert all(map(torch.equal, plain, want))  # The graph shares no memory with a later call.


def test_a_cuda_graph_takes_only_tensors_on_a_gpu():
    with pytest.raises(ValueError, match="all on one GPU, got cpu"):
        CudaGraph(None, torch.ones(16))
    with pytest.raises(TypeError, match="argument 0 must be a tensor, got list"):
        CudaGraph(None, [torch.ones(16)])


class GroupNormInPieces(nn.GroupNorm):
    def forward(self, x):
        variance, mean = torch.var_mean(groups := x.view(len(x), self.num_groups, -1), 2, correction=0, keepdim=True)
        scaled = ((groups - mean) * (variance + self.eps).rsqrt()).view_as(x) * self.weight[:, None, None]
        return scaled + self.bias[:, None, None]


def test_tvms_cuda_kernels_for_a_step_are_right_on_the_emulator():
    """Group norm's gradients have a sum of products, for which dlight's GEMV rule would write past the result."""
    layers = GroupNormInPieces(2, 4), nn.GroupNorm(1, 4), nn.MaxPool2d(3, 2, 1), nn.Flatten(), nn.Linear(16, 3)
    model, inputs = WithLoss(*layers), (torch.randn(4, 4, 4, 4), torch.randint(3, (4,)))
    arrays = (one.detach().numpy() for one in (*inputs, *model.parameters()))
    got = run_emulated(training_step(torch.export.export(model, inputs)), *arrays)
    assert_same([*map(torch.tensor, got)], pytorchs(model, *inputs))


def test_an_embeddings_gradient_is_a_cuda_kernel():
    model, labels = OfWeights(lambda w, labels: F.embedding(labels, w), (4, 3)), torch.randint(4, (2, 5))
    got = run_emulated(
        training_step(torch.export.export(model, (labels,))), labels.numpy(), model.weights.detach().numpy()
    )
    assert_same([*map(torch.tensor, got)], pytorchs(model, labels))


def test_dropout_drops_the_same_elements_in_cuda_as_on_the_cpu():
    model, labels = OfWeights(lambda w, _: F.dropout(w), (5, 7)), torch.randint(4, (3,))
    mod = training_step(torch.export.export(model, (labels,)))
    got = run_emulated(mod, labels.numpy(), model.weights.detach().numpy())
    assert 5 < (got[1] == 0).sum() < 30
    assert_same([*map(torch.tensor, got)], compiled(mod)(labels, model.weights))


def without_gradients(x, _):
    with torch.no_grad():
        scale = x.sin()
    return x * scale


def assigned_slices(x, _):
    y = x.sin()
    y[:, 1:3] *= x[:, :2]
    y[..., 1::3], y[1], y[:, :, -2:] = x[..., :2].exp(), x[0], 0
    return y


FUNCTIONS = {
    "through integers": lambda x, _: (x * 9 - (x * 9).long()) * (x * 9).int().remainder(4) * x.relu().bool(),
    "bits": lambda x, _: x * ((x * 9).int() & 3).float() + (x.relu().bool() ^ (x < 0.5)).float(),
    "own labels": lambda x, _: F.cross_entropy(x, x.argmax(1)),
    "extremes": lambda x, _: x.relu().max(1)[0] + x.min(1)[0] + x.topk(2, 1)[0].sum(1) + x.median(1)[0],
    "assigned slices": assigned_slices,
    "diagonals": lambda x, _: torch.cat([x.diagonal(1, 2, 1), x.diagonal(-2, 1, -1)], -1),
    "remainders": lambda x, _: (x * 5) % (x[0].abs() + 1) + x.fmod(0.3) + x * x.div(0.3, rounding_mode="floor"),
    "empty parts": lambda x, _: torch.cat([x[:0], *x.split([0, 1, 1])[::-1], *x.split(2)]),
    "detach": lambda x, _: x * x.detach(),
    "no_grad": without_gradients,
    "weighted loss": lambda x, labels: F.cross_entropy(x, labels, x.detach()[0, :, 0, 0].abs(), ignore_index=1),
    "smoothed loss": lambda x, labels: F.cross_entropy(x, labels, label_smoothing=0.1),
    "average pool": lambda x, _: F.avg_pool2d(x, 4, 3, 1, ceil_mode=True),
    "average of pixels": lambda x, _: F.avg_pool3d(x, 3, 2, 1, count_include_pad=False),
    "alpha": lambda x, _: torch.add(x, x.sin(), alpha=2) * torch.rsub(x, 2, alpha=3),
    "selu": lambda x, _: F.selu(x * 50) + F.celu(x, 0.5),
    "negative index": lambda x, _: x[:, -1] + x[:, [0, -1]].amax(1),
    "crop and pad": lambda x, _: F.pad(F.pad(x, (-1, 2)), (1, 1, 1, 1), "reflect"),
    "padding index": lambda x, labels: F.embedding(labels, x[0, :, 0], padding_idx=1),
    "layer norm": lambda x, _: F.layer_norm(x, (7,), x[0, 0, 0], x[0, 0, 1]),
    "a norm's statistics": lambda x, _: sum(torch.native_layer_norm(x, (7,), None, None, 1e-5)),
    "a group's statistics": lambda x, _: sum(torch.native_group_norm(x, None, None, 2, 4, 49, 2, 1e-5)[1:]),
    "negative axis": lambda x, labels: x.index_select(-1, labels[0, 0]),
    "paired indices": lambda x, labels: x[:, labels[0, 0], :, labels[0, 1] - 2],
    "patches": lambda x, _: F.unfold(x, 2, (1, 2), (1, 2), (1, 2)),
    "norm at zero": lambda x, _: (x - x[:1]).norm(dim=1) + x.relu().norm(0.5, 1) + x.relu().norm(-1, 1),
    "deviation at zero": lambda x, _: x.relu().std(0) + sum(torch.std_mean(x.relu(), 0)),
    "power at zero": lambda x, _: (x[0] - x[0, :1]).abs() ** 0 + (x[0] - x[0, :1]).abs() ** (x[1].abs() + 1),
    "saturated loss": lambda x, labels: F.binary_cross_entropy((x[:, 0] * 200).sigmoid(), labels / 3, labels + 1.0),
    "sinc at zero": lambda x, _: (x - x[:1]).sinc(),
    "xlogy at zero": lambda x, labels: torch.xlogy(x[:, 0] - x[:1, 0], labels + 1.0),
    "masked row": lambda x, labels: F.scaled_dot_product_attention(x, x, x, labels[0].tril(-1) > 0),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_keeps_its_arguments_and_its_gradient(name, capfd):
    model, labels = OfWeights(FUNCTIONS[name]), torch.randint(4, (2, 7, 7))
    torch.testing.assert_close(step_of(model, labels), pytorchs(model, labels), rtol=1e-4, atol=1e-4)
    assert "BlockBuilder destroyed" not in capfd.readouterr().err


class Tangled(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("passing", torch.ones(3), persistent=False)
        self.unused, self.first, self.tied, self.frozen = (nn.Linear(3, 3) for _ in range(4))
        self.tied.weight, self.norm = self.first.weight, nn.BatchNorm1d(3).eval()
        self.frozen.requires_grad_(False)
        self.register_buffer("centre", torch.randn(3))
        self.shift = torch.randn(3)

    def forward(self, x, power=2):
        x = self.norm(self.frozen(self.tied(self.first(x) * self.passing + self.shift)))
        with torch.no_grad():
            self.centre.mul_(0.5).add_(x.mean(0))
        return ((x - self.centre) ** power).mean()


def test_the_results_are_in_the_modules_order_whatever_is_tied_frozen_or_unused():
    model, x = Tangled(), torch.randn(5, 3)
    mod = training_step(torch.export.export(model, (x,), {"power": 4}))
    assert [one.name for one in mod["main"].params[:3]] == ["x", "unused_weight", "unused_bias"]
    assert_same(compiled(mod)(x, *model.parameters(), *model.buffers()), pytorchs(model, x, 4))


@pytest.mark.parametrize("dtype", ["bfloat16", torch.float16])
def test_in_16_bits_the_error_is_like_autocasts_and_the_results_are_float32(dtype):
    layers = nn.Conv2d(2, 8, 3), nn.BatchNorm2d(8), nn.GELU(), nn.MaxPool2d(2), *head(8)
    model, *inputs = WithLoss(*layers), torch.randn(4, 2, 40, 40), torch.randint(3, (4,))
    got, want = step_of(model, *inputs, dtype=dtype), pytorchs(model, *inputs)
    with torch.autocast("cpu", getattr(torch, dtype) if isinstance(dtype, str) else dtype):
        stock = pytorchs(model, *inputs)
    ours, theirs = (sum((a - b).double().square().sum() for a, b in zip(one, want)).sqrt() for one in (got, stock))
    assert [one.dtype for one in got] == [one.dtype for one in want]
    assert 0 < ours < 2 * theirs


def test_in_16_bits_a_deformable_convolution_is_too():
    model = WithLoss(nn.Conv2d(2, 2, 1), Deforming(), loss=F.mse_loss)
    inputs = torch.randn(2, 2, 4, 4), torch.randn(2, 4, 4, 4)
    mod = training_step(torch.export.export(model, inputs), dtype="float16")
    assert {one.dtype for one in count_workloads(mod)} == {"float16"}
    torch.testing.assert_close(compiled(mod)(*inputs, *model.parameters()), pytorchs(model, *inputs), rtol=0, atol=5e-3)


def test_in_16_bits_einsum_takes_mixed_dtypes_as_under_autocast():
    model, x = OfWeights(lambda w, _: torch.einsum("ij,kj->ik", w @ w, w), (4, 4)), torch.ones(1)
    torch.testing.assert_close(step_of(model, x, dtype="float16"), pytorchs(model, x), rtol=0.01, atol=0.1)


def test_a_16_bit_module_keeps_its_dtype_and_sums_in_float32():
    for dtype in (torch.bfloat16, torch.float16):
        model, x = WithLoss(nn.Linear(1, 1, bias=False), loss=lambda out, _: out.mean()).to(dtype), torch.ones(2**17, 1)
        loss, gradient = step_of(model, x.to(dtype), x)
        assert (loss.dtype, gradient.dtype, gradient.item()) == (dtype, dtype, 1)
        assert loss.item() == pytest.approx(model.net[0].weight.item(), rel=1e-2)


def test_an_imported_linear_layer_keeps_its_16_bits():
    layer, x = nn.Linear(8, 3).half(), torch.randn(2, 8).half()
    torch.testing.assert_close(compiled(from_exported_program(torch.export.export(layer, (x,))))(x), [layer(x)])


@pytest.mark.parametrize("drop", [nn.Dropout(0.25), nn.Dropout1d(0.25), torchvision.ops.StochasticDepth(0.25, "row")])
def test_dropout_drops_its_share_anew_in_each_step_and_repeatably(drop):
    class Dropping(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second, self.drop = *(nn.Parameter(torch.ones(4000, 1, 1)) for _ in range(2)), drop

        def forward(self, x):
            return self.drop(self.first * x).sum() + self.drop(self.second * x).sum()

    model, x = Dropping(), torch.ones(4000, 1, 1)
    step = compiled(training_step(torch.export.export(model, (x,))))
    (loss, first, second), again = (step(x, *model.parameters()) for _ in range(2))
    assert first.unique().tolist() == pytest.approx([0, 4 / 3])
    assert loss.item() == pytest.approx((first + second).sum().item(), rel=1e-4)
    assert torch.equal(first, again[1])
    others = second, step(x, model.first * 0.999, model.second)[1], step(x + 1e-3, *model.parameters())[1]
    shares = [((first == 0) & (other == 0)).float().mean().item() for other in (first, *others)]
    assert shares == pytest.approx([0.25, *[0.25**2] * 3], abs=0.02)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, _: x.asinh().cumprod(0).sum(), "have no gradient: relax.asinh, relax.cumprod$"),
        (lambda x, _: torch.cond(x.sum() > 0, torch.sum, torch.mean, (x,)), "must have no torch.cond"),
        (lambda x, _: x.sum(0), r"must return just its loss, a float scalar, but returns torch.float32 \[4, 4\]"),
        (lambda x, _: (x.sum(), x.sum()), "must return just its loss"),
        (lambda x, _: (x + torch.randint_like(x, 3)).sum(), "draws random numbers in ways that a step cannot: randint"),
    ],
)
def test_what_cannot_be_a_step_is_refused_by_name(function, message):
    model = WithLoss(nn.Linear(4, 4), loss=function)
    with pytest.raises(ValueError, match=message):
        training_step(torch.export.export(model, (torch.ones(2, 4, 4), torch.ones(1))))


@pytest.mark.parametrize(
    ("draw", "distribution"),
    [
        (torch.randn_like, torch.distributions.Normal(0, 1)),
        (lambda x: torch.empty_like(x).exponential_(3), torch.distributions.Exponential(3.0)),
    ],
)
def test_noise_has_its_distribution_and_is_new_for_a_new_batch(draw, distribution):
    class Noisy(nn.Module):
        def __init__(self):
            super().__init__()
            self.weights = nn.Parameter(torch.ones(40000))

        def forward(self, x):
            return (self.weights * draw(x)).sum()

    model, x = Noisy(), torch.ones(40000)
    step = compiled(training_step(torch.export.export(model, (x,))))
    first, second = (step(batch, model.weights)[1] for batch in (x, x * 2))
    torch.testing.assert_close(distribution.cdf(first.sort()[0]), torch.linspace(0, 1, len(x)), rtol=0, atol=0.01)
    assert abs(torch.stack([first, second]).corrcoef()[0, 1]) < 0.02


def test_batches_of_padded_images_get_their_own_draws():
    class Dropping(nn.Module):
        def __init__(self):
            super().__init__()
            self.weights = nn.Parameter(torch.ones(64, 1, 8, 8))

        def forward(self, x):
            return F.dropout(self.weights + x).sum()

    model, batches = Dropping(), [F.pad(torch.rand(64, 1, 6, 6), [1] * 4) for _ in range(2)]
    step = compiled(training_step(torch.export.export(model, (batches[0],))))
    first, second = (step(x, model.weights)[1] for x in batches)
    assert (first == second).float().mean().item() == pytest.approx(0.5, abs=0.05)


class StraightThrough(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return grad


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return -grad


def under_autocast(x):
    with torch.autocast("cpu"):
        return StraightThrough.apply(x)


@pytest.mark.parametrize(
    ("function", "strict", "named"),
    [
        (StraightThrough.apply, False, "the autograd function StraightThrough,"),
        (StraightThrough.apply, True, "the autograd function StraightThrough,"),
        (under_autocast, False, "the autograd function StraightThrough,"),
        (Reversal.apply, False, r"an autograd function or a backward hook at .*test_training\.py:\d+,"),
    ],
)
def test_a_custom_backward_that_export_dropped_is_refused(function, strict, named):
    program = torch.export.export(OfWeights(lambda w, _: function(w)), (torch.ones(1),), strict=strict)
    with pytest.raises(ValueError, match=named):
        training_step(program)


def test_a_custom_backward_that_no_gradient_reaches_does_no_harm():
    def function(w, x):
        return w * StraightThrough.apply(x) + StraightThrough.apply(w.detach()) + (w + (w.round() - w).detach())

    model, x = OfWeights(function, (5,)), torch.randn(5) * 3
    assert_same(step_of(model, x), pytorchs(model, x))


def test_bad_arguments_are_named():
    model, inputs = WithLoss(nn.Linear(4, 4), loss=F.mse_loss), (torch.ones(3, 4), torch.ones(3, 4))
    with pytest.raises(TypeError, match=r"program must come from torch\.export\.export, got WithLoss"):
        training_step(model)
    with pytest.raises(ValueError, match="dtype must be"):
        training_step(torch.export.export(model, inputs), dtype="int8")
    with pytest.raises(ValueError, match="input 'x' must have a static shape"):
        training_step(torch.export.export(model, inputs, dynamic_shapes=[{0: torch.export.Dim("n")}] * 2))
    with pytest.raises(ValueError, match="no parameter that requires a gradient"):
        training_step(torch.export.export(model.requires_grad_(False), inputs))
