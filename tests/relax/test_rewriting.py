"""Fusion into our kernels and the network's layout: which kernels remain, and that the values stay."""

import random
import re
from collections import defaultdict

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import tvm
from support.emulated_graph import run_emulated
from support.running import CUDA_SITES, default_config
from torch import nn
from torchvision.models.resnet import Bottleneck
from tvm import relax

from topi_ext import autotvm, strategy
from topi_ext.autotvm import floor
from topi_ext.autotvm.dispatch import forget_kernels
from topi_ext.relax import from_exported_program, op, options, training_step
from topi_ext.relax.extract import count_workloads
from topi_ext.relax.rewriting import before_lowering
from topi_ext.relax.rewriting.graph import bytes_of
from topi_ext.runtime.gpu import Card
from topi_ext.runtime.target import cuda_target

from . import graphs
from .test_training import Deforming, WithLoss, assert_same, compiled, pytorchs


def kernels(mod):
    """Those that a CUDA build launches, in order, without the numbers that tell them apart.

    TVM calls even a lone op fused if the kernel before it has scratch memory, which depends on the chosen config.
    """
    with cuda_target(90) as target:
        mod = tvm.transform.Sequential(relax.backend.cuda.pipeline.legalize_passes(target))(mod)
    calls = [one.value for one in mod["main"].body.blocks[0].bindings if isinstance(one.value, relax.Call)]
    return [re.sub(r"^topi_ext_|^fused_|\d+$", "", call.args[0].name_hint) for call in calls]


def evaluating(*layers):
    model = nn.Sequential(*layers).eval()
    for norm in (one for one in model.modules() if isinstance(one, nn.BatchNorm2d)):
        for tensor in (norm.weight.data, norm.bias.data, norm.running_mean, norm.running_var):
            tensor.uniform_(0.5, 2)
    return model


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def no_trial_builds(monkeypatch):
    monkeypatch.setattr("topi_ext.autotvm.fallback.compile_function", lambda *_: None)


def test_inference_is_one_kernel_for_each_convolution():
    shortcut = nn.Sequential(nn.Conv2d(4, 8, 1), nn.BatchNorm2d(8))
    layers = [Bottleneck(4, 2, downsample=shortcut), nn.ConvTranspose2d(8, 4, 2, 2), nn.BatchNorm2d(4), nn.Hardswish()]
    layers += [one for act in (nn.SiLU(), nn.ReLU6(), nn.LeakyReLU()) for one in (nn.Conv2d(4, 4, 1), act)]
    model, x = evaluating(*layers), torch.randn(2, 4, 5, 6) * 3
    mod = from_exported_program(torch.export.export(model, (x,)))
    assert_same(compiled(mod)(x), [model(x)])
    narrow = from_exported_program(torch.export.export(model.half(), (x.half(),)))
    fused = [*["conv2d"] * 4, "conv2d_backward_data", *["conv2d"] * 3]
    assert kernels(narrow) == ["transpose", *fused, "transpose"]


def test_a_folded_scale_may_be_out_of_the_range_of_16_bits():
    def function(x, kernel, scale):
        return relax.op.astype(relax.op.astype(op.conv1d(x, kernel), "float32") * scale, "float16")

    arrays = np.float16([[[1e-3, -2e-3]]]), np.float16([[[1]]]), np.float32([[1e6]])
    mod = graphs.module(function, graphs.variables(arrays))
    assert [name for name in kernels(mod) if name != "reshape"] == ["conv1d"]
    np.testing.assert_allclose(run_emulated(mod, *arrays), [[[1000, -2000]]], rtol=2e-3)


def test_a_cast_that_rounds_on_purpose_is_not_skipped():
    def function(x, kernel):
        return relax.op.nn.relu(relax.op.astype(relax.op.astype(op.conv1d(x, kernel), "float16"), "float32"))

    arrays = np.float32([[[2049]]]), np.float32([[[1]]])
    assert graphs.compiled(graphs.module(function, graphs.variables(arrays)))(*arrays).item() == 2048


@pytest.mark.parametrize("site", graphs.SITES)
def test_relaxs_own_convolution_and_frozen_norm_are_one_kernel(site):
    def function(x, kernel):
        convolved = relax.op.nn.conv2d(x, kernel, padding=1)
        return relax.op.nn.relu(relax.op.nn.batch_norm(convolved, *map(relax.const, vectors), 1, training=False)[0] + x)

    arrays, vectors = graphs.normal((2, 3, 5, 6), (3, 3, 3, 3)), [abs(one) for one in graphs.normal(*[(3,)] * 4)]
    mod, (x, kernel, weight, bias, *running) = (
        graphs.module(function, graphs.variables(arrays)),
        graphs.doubles([*arrays, *vectors]),
    )
    want = (F.batch_norm(F.conv2d(x, kernel, padding=1), *running, weight, bias) + x).relu()
    graphs.assert_close([graphs.compiled(mod, site)(*arrays)], [want])
    assert kernels(mod) == ["conv2d"]


class Residual(nn.Sequential):
    def forward(self, x):
        return super().forward(x) + x


def test_in_training_no_other_kernel_touches_an_image():
    layers = nn.Conv2d(2, 4, 3), nn.ReLU(), Residual(nn.Conv2d(4, 4, 3, 1, 1)), nn.ConvTranspose2d(4, 4, 2, 2)
    layers += nn.InstanceNorm2d(4), nn.Hardswish(), nn.Conv2d(4, 1, 8)
    model, inputs = WithLoss(*layers, loss=F.mse_loss), (torch.randn(3, 2, 6, 6), torch.randn(3, 1, 1, 1))
    program = torch.export.export(model, inputs)
    assert_same(compiled(training_step(program))(*inputs, *model.parameters()), pytorchs(model, *inputs))
    others = [name for name in kernels(training_step(program, dtype="bfloat16")) if not re.match("conv|instance", name)]
    assert not [name for name in others if re.search("relu|where|add|clip", name)]
    assert sum("sum" in name or "mean" in name for name in others) == 1  # The loss.


@pytest.mark.parametrize("site", CUDA_SITES)
def test_a_convolution_gives_the_next_batch_norm_its_statistics(monkeypatch, site):
    def function(x, kernel, *running):
        outputs = op.batch_norm(op.conv2d(x, kernel, padding=1), None, None, *running, momentum=0.3, activation="relu")
        return relax.op.concat([relax.op.flatten(relax.op.astype(outputs[at], "float32")) for at in (0, 1, 3, 4)])

    monkeypatch.setattr("topi_ext.relax.rewriting.statistics._LEAST_BYTES", 0)
    arrays = [*map(np.float16, graphs.normal((2, 16, 5, 6), (24, 16, 3, 3))), *map(abs, graphs.normal((24,), (24,)))]
    mod, (x, kernel, *running) = graphs.module(function, graphs.variables(arrays)), graphs.doubles(arrays)
    convolved = F.conv2d(x, kernel, padding=1)
    result = F.batch_norm(convolved, *running, training=True, momentum=0.3).relu()
    want = torch.cat([result.flatten(), convolved.mean((0, 2, 3)), *running])
    (task,) = autotvm.task.extract_from_program(
        mod, target=cuda_target(90) if site == "emulated" else "cuda", ops=["conv2d"]
    )
    if "conv_wgmma.cuda" not in task.templates:
        pytest.skip("needs Hopper")
    trial = autotvm.MeasureInput(task.device, task.workload.to_json(), default_config(task, "conv_wgmma.cuda"))
    with autotvm.apply_history_best([(trial, autotvm.MeasureResult.now([1e-6]))]):
        got = run_emulated(mod, *arrays) if site == "emulated" else graphs.compiled(mod, "cuda")(*arrays)
        with task.target:
            _, *moments = before_lowering(mod, task.target, True)["topi_ext_conv2d"].params[3:6]
    assert [one.name for one in moments] == ["conv2d_mean", "conv2d_variance"]
    np.testing.assert_allclose(got, want, rtol=2e-3, atol=5e-3)


def test_the_gradient_of_a_mean_is_no_large_constant():
    model = WithLoss(nn.Conv2d(2, 4, 1), loss=lambda out, _: out.square().mean())
    mod = training_step(torch.export.export(model, (torch.randn(2, 2, 30, 30), torch.ones(1))))
    with options(channels_last=True), cuda_target(90) as target:
        main = tvm.transform.Sequential(relax.backend.cuda.pipeline.legalize_passes(target))(mod)["main"]
    sizes = []
    relax.analysis.post_order_visit(
        main, lambda one: isinstance(one, tvm.ir.GenericConst) and sizes.append(bytes_of(one))
    )
    assert max(sizes, default=0) < 100


@pytest.mark.parametrize(("own_seconds", "want"), [(1.1, ["conv1d"]), (1.3, ["conv1d", "relu"])])
def test_an_implementation_that_cannot_fuse_must_win_by_more_than_a_further_kernel(monkeypatch, own_seconds, want):
    monkeypatch.setattr(strategy, "_extenders", defaultdict(list, {k: list(v) for k, v in strategy._extenders.items()}))
    mod = graphs.module(
        lambda x, kernel: relax.op.nn.relu(op.conv1d(x, kernel)), graphs.variables(graphs.normal((1, 2, 9), (2, 2, 1)))
    )
    monkeypatch.setattr(floor, "local_card", lambda _: Card(1, 2 * 72 / 0.2 / 0.9, 1))  # That kernel takes 0.2 s.

    @strategy.register("conv1d", "cuda")
    def extend(found, workload, target):
        found.add_implementation(lambda _, w, *x: w.define(*x), lambda _, outs: autotvm.create_schedule(outs), "mine")

    (task,) = autotvm.task.extract_from_program(mod, target=cuda_target(90))
    records = [
        (autotvm.MeasureInput(task.device, task.workload.to_json(), config), autotvm.MeasureResult.now([seconds]))
        for config, seconds in zip(task.defaults(), (1.0, own_seconds))
    ]
    with autotvm.apply_history_best(records):
        assert kernels(mod) == want
    forget_kernels()


def test_channels_last_copies_only_at_the_edges_and_is_what_gets_tuned():
    layers = Deforming(), nn.BatchNorm2d(4), nn.MaxPool2d(2), nn.Upsample(scale_factor=2), nn.Conv2d(4, 3, 1)
    mod = training_step(torch.export.export(WithLoss(*layers), (torch.randn(2, 2, 4, 6), torch.randint(3, (2, 4, 6)))))
    assert {one.layout for one in count_workloads(mod)} == {"channels_first"}
    with options(channels_last=True):
        assert {one.layout for one in count_workloads(mod)} == {"channels_last"}
        model = evaluating(nn.Conv2d(2, 8, 3), nn.GELU(), Bottleneck(8, 2), nn.AvgPool2d(2))
        found = kernels(from_exported_program(torch.export.export(model, (torch.randn(2, 2, 6, 8),))))
    assert found == ["transpose", "conv2d", "gelu", *["conv2d"] * 3, "avg_pool", "transpose"]


class RandomNetwork(nn.Module):
    """Each step reads earlier images, all of one shape, so that many have several readers."""

    def __init__(self, seed):
        super().__init__()
        rng, (rank, channels) = random.Random(seed), [(2, 4), (3, 2), (2, 6)][seed % 3]
        self.shape = (2, channels, *[3, 4, 6][-rank:])
        self.vector = nn.Parameter(torch.randn(channels, *[1] * rank))
        self.row = nn.Parameter(torch.randn(6))
        layers = {name: getattr(nn, f"{name}{rank}d") for name in ("Conv", "ConvTranspose", "BatchNorm", "MaxPool")}
        convolutions = [
            lambda: layers["Conv"](channels, channels, 3, 1, 1, groups=rng.choice([1, 2, channels])),
            lambda: layers["Conv"](channels, channels, 1, bias=rng.random() < 0.5),
            lambda: layers["ConvTranspose"](channels, channels, 3, 1, 1),
        ]
        others = [
            *(nn.ReLU, nn.ReLU, nn.SiLU, nn.Hardswish, nn.ReLU6, nn.LeakyReLU, lambda: nn.LeakyReLU(0.2)),
            *(lambda: layers["BatchNorm"](channels).train(rng.random() < 0.5) for _ in range(3)),
            *(lambda: nn.GroupNorm(2, channels), lambda: layers["MaxPool"](3, 1, 1)),
        ]
        functions = [
            *[lambda x, y, *_: x + y] * 4,
            lambda x, y, *_: y - x * 0.5,
            lambda x, y, vector, _: x * vector + vector,
            lambda x, y, vector, _: vector - x,
            lambda x, y, _, row: x * row + x,
            lambda x, y, *_: x * y.mean(tuple(range(2, rank + 2)), keepdim=True).sigmoid(),
            lambda x, y, *_: x + y.amax(-1)[..., None] + y.sum((0, 2)).square().mean(),
            lambda x, y, *_: torch.cat([x[:, :1], y.split([1, channels - 1], 1)[1]], 1).softmax(1),
            lambda x, y, *_: F.pad(x[..., 1:], (1, 0)) + F.layer_norm(y.movedim(1, -1), [channels]).movedim(-1, 1),
        ]
        self.steps, self.layers = [], nn.ModuleList()
        for count in range(1, 13):
            kind = rng.choice([convolutions, others, others, functions]) if count > 1 else convolutions
            self.layers.append(None if kind is functions else rng.choice(kind)())
            self.steps.append((rng.choice(functions), rng.randrange(count)))

    def forward(self, x):
        images = [x]
        for layer, (function, other) in zip(self.layers, self.steps):
            operands = images[-1], images[other], self.vector, self.row
            images.append(function(*operands) if layer is None else layer(images[-1]))
        return (images[-1] * x).sum()


def check_random_network(seed, run=lambda mod, *tensors: compiled(mod)(*tensors)):
    model = RandomNetwork(seed).double()
    x = torch.randn(model.shape, dtype=torch.float64)
    program = torch.export.export(model, (x,))
    with options(channels_last=seed % 4 > 0):
        got = run(training_step(program), x, *model.parameters(), *model.buffers())
    torch.testing.assert_close(got, pytorchs(model, x), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("seed", range(4))
def test_a_random_network_keeps_its_loss_and_gradients(seed):
    check_random_network(seed)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(4, 10))
def test_a_random_network_on_the_gpu(seed):
    def run(mod, *tensors):
        return [*map(torch.tensor, graphs.compiled(mod, "cuda")(*(one.detach().numpy() for one in tensors)))]

    check_random_network(seed, run)


@pytest.mark.parametrize(
    ("dtype", "layers", "groups", "layout"),
    [
        ("bfloat16", 4, 1, "channels_last"),
        ("bfloat16", 3, 1, "channels_first"),
        ("bfloat16", 4, 4, "channels_first"),
        (None, 4, 1, "channels_first"),
    ],
)
def test_a_network_of_dense_16_bit_layers_runs_channels_last_unless_told_not_to(dtype, layers, groups, layout):
    model = WithLoss(*(nn.Conv2d(4, 4, 3, padding=1, groups=groups) for _ in range(layers)))
    mod = training_step(torch.export.export(model, (torch.randn(2, 4, 4, 6), torch.randint(4, (2, 4, 6)))), dtype=dtype)
    assert {one.layout for one in count_workloads(mod)} == {layout}
    with options(channels_last=False):
        assert {one.layout for one in count_workloads(mod)} == {"channels_first"}
