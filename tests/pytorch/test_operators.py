"""The direct functions are PyTorch operators: every tracer and transform sees them, and gets the right values."""

import inspect
import io
import pydoc
from typing import Any, NamedTuple

import pytest
import torch
import torch.nn.functional as F
import torchvision
from support.rerouting import at_once
from support.tensors import DEVICES, assert_close, output_and_gradients, random
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import topi_ext
import topi_ext.relax
import topi_ext.torch as ours

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::UserWarning")
BOXES = [[0, 1.3, 0.7, 5.1, 4.2], [1, 2.2, 1.1, 4.4, 3.3], [1, 0.4, 0.2, 3.0, 4.9]]
IMAGE = (2, 4, 5, 6)


class Case(NamedTuple):
    call: Any  # (library, boxes, *tensors)
    shapes: list[tuple[int, ...]]
    stock: Any = None  # The library with the same function. Without one, the eager call is the reference.
    is_linear: bool = True


def pyramid(library, boxes, fine, coarse):
    return POOLS[1 if library is ours else 0](
        {"a": fine, "b": coarse}, [boxes[:1, 1:] * 9, boxes[1:, 1:] * 2], [(20, 24)] * 2
    )


POOLS = [library.MultiScaleRoIAlign(["a", "b"], 2, 2, canonical_scale=64) for library in (torchvision.ops, ours)]
CASES = {
    "conv": Case(lambda ns, _, x, w, b: ns.conv2d(x, w, b, 2, 1, groups=2), [IMAGE, (6, 2, 3, 3), (6,)], F),
    "transposed": Case(
        lambda ns, _, x, w, b: ns.conv_transpose1d(x, w, b, 2, output_padding=1), [(2, 4, 5), (4, 3, 3), (3,)], F
    ),
    "resize": Case(lambda ns, _, x: ns.interpolate(x, scale_factor=1.5, mode="bilinear"), [IMAGE], F),
    "resize-to": Case(lambda ns, _, x: ns.interpolate(x, (7, 4), mode="bicubic"), [IMAGE], F),
    "deform": Case(
        lambda ns, _, x, offset, w, b, mask: ns.deform_conv2d(x, offset, w, b, mask=mask),
        [IMAGE, (2, 8, 4, 5), (3, 4, 2, 2), (3,), (2, 4, 4, 5)],
        torchvision.ops,
        is_linear=False,
    ),
    "roi": Case(lambda ns, boxes, x: ns.roi_align(x, boxes, 2, sampling_ratio=2), [IMAGE], torchvision.ops),
    "roi-max": Case(lambda ns, boxes, x: ns.roi_align(x, boxes, 2, 1.0, 2, mode="max"), [IMAGE], is_linear=False),
    "pyramid": Case(pyramid, [IMAGE, (2, 4, 3, 3)], torchvision.ops),
}
each_case = pytest.mark.parametrize("name", CASES)
each_linear_case = pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.is_linear])


class Layer(torch.nn.Module):
    def __init__(self, name, device="cpu", library=ours):
        super().__init__()
        self.call, self.library = CASES[name].call, library or ours
        self.register_buffer("boxes", torch.tensor(BOXES, device=device))
        self.pools = torch.nn.ModuleList(POOLS)  # `torch.fx` traces only submodules.
        self.shapes, self.device = CASES[name].shapes, device

    def forward(self, *tensors):
        return self.call(self.library, self.boxes, *tensors)

    def inputs(self, seed=0):
        return tuple(random(shape, self.device, seed=10 * seed + at) for at, shape in enumerate(self.shapes))


@pytest.fixture(params=DEVICES)
def device(request):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield request.param


def stock(name, device="cpu"):
    return Layer(name, device, CASES[name].stock)


def assert_all_close(got, want):
    for mine, theirs in zip(got, want, strict=True):
        assert_close(mine, theirs, 1e-4)


def symbolic_trace(layer, inputs):
    traced = torch.fx.symbolic_trace(layer, concrete_args=(torch.fx.PH,) * len(inputs))
    assert any(getattr(node.target, "__module__", "").startswith("topi_ext") for node in traced.graph.nodes)
    return traced


TRACERS = {
    "compile": lambda layer, _: torch.compile(layer, fullgraph=True, backend="aot_eager"),
    "export": lambda layer, inputs: torch.export.export(layer, inputs).run_decompositions().module(),
    "strict export": lambda layer, inputs: torch.export.export(layer, inputs, strict=True).module(),
    "make_fx": lambda layer, inputs: make_fx(layer)(*inputs),
    "symbolic_trace": symbolic_trace,
    "jit.trace": lambda layer, inputs: torch.jit.trace(layer, inputs),
}


@each_case
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_trace_gives_the_right_values_and_gradients_on_other_inputs(name, tracer):
    torch.compiler.reset()
    layer = Layer(name)
    traced, others = TRACERS[tracer](layer, layer.inputs()), layer.inputs(1)
    assert_all_close(output_and_gradients(traced, others), output_and_gradients(stock(name), others))


@pytest.mark.gpu
def test_inductor_compiles_every_operator_in_one_graph():
    layers, peers = ([make(name, "cuda") for name in CASES] for make in (Layer, stock))
    inputs = [layer.inputs() for layer in layers]

    def total(layers, *tensors):
        rest = iter(tensors)
        return torch.cat([layer(*[next(rest) for _ in layer.shapes]).flatten() for layer in layers])

    flat = [tensor for tensors in inputs for tensor in tensors]
    with torch._inductor.config.patch(compile_threads=1), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        compiled = torch.compile(lambda *tensors: total(layers, *tensors), fullgraph=True)
        assert_all_close(output_and_gradients(compiled, flat), output_and_gradients(lambda *t: total(peers, *t), flat))


@pytest.mark.parametrize("tracer", ["compile", "export", "jit.trace"])
def test_one_trace_serves_other_sizes_and_numbers_of_boxes(tracer):
    class Net(torch.nn.Module):
        def __init__(self, vision=ours, functional=ours):
            super().__init__()
            self.vision, self.functional = vision, functional

        def forward(self, x, w, boxes):
            small = self.functional.conv2d(x, w, stride=2, padding=1)
            large = self.functional.interpolate(small, scale_factor=2) + self.functional.conv_transpose2d(
                small, w, None, 2, 1, 1
            )
            return self.vision.roi_align(self.functional.interpolate(large, x.shape[2:]) + x, boxes, 2)

    def inputs(batch, height, boxes):
        return random((batch, 2, height, 9), "cpu"), random((2, 2, 3, 3), "cpu"), torch.tensor(BOXES * boxes)

    torch.compiler.reset()
    first, second, free = inputs(4, 8, 2), inputs(7, 11, 4), torch.export.Dim.DYNAMIC
    if tracer == "compile":
        traced = torch.compile(Net(), fullgraph=True, dynamic=True, backend="aot_eager")
    elif tracer == "export":
        traced = torch.export.export(Net(), first, dynamic_shapes=({0: free, 2: free}, None, {0: free})).module()
    else:
        traced = torch.jit.trace(Net(), first)
    traced(*first)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_close(traced(*second), Net(torchvision.ops, F)(*second), 1e-4)


@each_case
def test_onnx_export_refuses_by_name(name):
    layer = Layer(name)
    with pytest.raises(torch.onnx.errors.UnsupportedOperatorError, match="topi_ext::"):
        torch.onnx.export(layer, layer.inputs(), io.BytesIO(), dynamo=False)


@each_case
def test_meta_and_fake_tensors_have_the_real_forms(name):
    def forms(tensors):
        return [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors]

    def results(layer, inputs):
        out = layer(*(leaves := [one.requires_grad_() for one in inputs]))
        return forms([out, *torch.autograd.grad(out, leaves, torch.ones_like(out))])

    inputs = [one.to(memory_format=torch.channels_last) if one.ndim == 4 else one for one in Layer(name).inputs()]
    want = results(Layer(name), inputs)
    assert results(Layer(name, "meta"), [one.detach().to("meta") for one in inputs]) == want
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        assert results(Layer(name), [mode.from_tensor(one.detach()) for one in inputs]) == want


def test_a_bad_call_is_named_on_meta_tensors_too():
    with pytest.raises(ValueError, match=r"^weight must have 4 input channels"):
        ours.conv2d(torch.empty(IMAGE, device="meta"), torch.empty(6, 3, 1, 1, device="meta"))


@each_case
def test_func_grad_and_vjp(name, device):
    layer = Layer(name, device)
    inputs, everything = layer.inputs(), tuple(range(len(layer.shapes)))
    out, *want = output_and_gradients(
        lambda *tensors: stock(name, device)(*tensors).square(), inputs, torch.tensor(1.0).expand(layer(*inputs).shape)
    )
    assert_all_close(torch.func.grad(lambda *tensors: layer(*tensors).square().sum(), everything)(*inputs), want)
    assert_all_close(torch.func.vjp(lambda *tensors: layer(*tensors).square(), *inputs)[1](torch.ones_like(out)), want)


@each_case
@pytest.mark.parametrize("mapped", ["first", "last", "all"])
def test_vmap_and_per_sample_gradients(name, mapped):
    layer = Layer(name)
    count, samples = len(layer.shapes), [layer.inputs(seed) for seed in range(2)]
    is_mapped = [mapped == "all" or at == {"first": 0, "last": count - 1}[mapped] for at in range(count)]
    samples = [[own if flag else shared for own, shared, flag in zip(one, samples[0], is_mapped)] for one in samples]
    stacks = [torch.stack(parts, 1) if flag else parts[0] for parts, flag in zip(zip(*samples), is_mapped)]
    axes = tuple(1 if flag else None for flag in is_mapped)

    def loss(layer, *tensors):
        return layer(*tensors).square().sum()

    assert_close(torch.vmap(layer, axes)(*stacks), torch.stack([stock(name)(*one) for one in samples]), 1e-4)
    want = [output_and_gradients(lambda *t: loss(stock(name), *t), one, torch.tensor(1.0))[1:] for one in samples]
    got = torch.vmap(torch.func.grad(lambda *t: loss(layer, *t), tuple(range(count))), axes)(*stacks)
    assert_all_close(got, map(torch.stack, zip(*want)))


@each_linear_case
def test_jvp(name):
    layer, peer = Layer(name), stock(name)
    inputs, tangents = layer.inputs(), layer.inputs(1)
    ahead, behind = (peer(*(x + step * t for x, t in zip(inputs, tangents))) for step in (0.5, -0.5))
    assert_close(torch.func.jvp(layer, inputs, tangents)[1], ahead - behind, 1e-4)  # Exact for a bilinear function.
    with torch.autograd.forward_ad.dual_level():
        last = torch.autograd.forward_ad.make_dual(inputs[-1], tangents[-1])
        got = torch.autograd.forward_ad.unpack_dual(layer(*inputs[:-1], last)).tangent
    assert_close(got, peer(*inputs[:-1], inputs[-1] + tangents[-1]) - peer(*inputs), 1e-4)


@pytest.mark.parametrize("outer", [torch.func.jacfwd, torch.func.jacrev])
@pytest.mark.parametrize("inner", [torch.func.jacfwd, torch.func.jacrev])
def test_hessians_by_nested_transforms(outer, inner):
    def hessian(library):
        def loss(x):
            return library.interpolate(library.conv1d(x, x[:, :, :2] * 2), 5, mode="linear").square().sum()

        return outer(inner(loss))(random((1, 1, 3), "cpu"))

    assert_close(hessian(ours), hessian(F), 1e-4)


@each_case
@pytest.mark.parametrize("rerouted", [False, True])
def test_zero_and_batched_gradients(name, rerouted, device, serving_the_cpu):
    """`sgn` gives a gradient with no memory behind it."""
    layer = stock(name, device) if rerouted else Layer(name, device)
    leaves = [tensor.requires_grad_() for tensor in layer.inputs()]
    out = stock(name, device)(*leaves)
    grads = random((3, *out.shape), device)
    want = [torch.autograd.grad(out, leaves, grad, retain_graph=True) for grad in grads]
    with at_once():
        for _ in range(3):  # Native code makes the last of the rerouted calls.
            assert not any(grad.any() for grad in torch.autograd.grad(layer(*leaves).sgn().sum(), leaves))
            got = torch.autograd.grad(layer(*leaves), leaves, grads, is_grads_batched=True)
            assert_all_close(got, map(torch.stack, zip(*want)))
            ours.wait()


@pytest.mark.parametrize("name", ["conv", "transposed", "resize"])
def test_a_gradient_penalty_through_abs(name, device):
    def penalty_gradients(layer):
        leaves = [tensor.requires_grad_() for tensor in layer.inputs()]
        (slope,) = torch.autograd.grad(layer(*leaves).abs().mean(), leaves[0], create_graph=True)
        return torch.autograd.grad(slope.square().sum(), leaves[:2], materialize_grads=True)

    assert_all_close(penalty_gradients(Layer(name, device)), penalty_gradients(stock(name, device)))


@each_case
@pytest.mark.parametrize("rerouted", [False, True])
def test_opcheck(name, rerouted, serving_the_cpu):
    seen = {}

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "topi_ext":
                seen[op] = args
            return op(*args, **kwargs or {})

    layer = stock(name) if rerouted else Layer(name)
    with at_once():
        with Watching():
            output_and_gradients(layer, layer.inputs())
        assert len(seen) >= 2 or (rerouted and CASES[name].stock is F)  # Stock autograd serves those.
        for op, (tensors, *others) in seen.items():
            has_gradient = CASES[name].is_linear or op.name().endswith("forward")
            leaves = [
                one.detach().requires_grad_(has_gradient and one.ndim != 2 and one.is_floating_point())
                for one in tensors
            ]
            assert set(torch.library.opcheck(op, (leaves, *others)).values()) == {"SUCCESS"}


@pytest.mark.parametrize("module", [topi_ext, topi_ext.cuda, topi_ext.relax.op, ours, ours.compat])
def test_help_shows_the_real_arguments_of_every_public_function(module):
    functions = [value for name in module.__all__ if callable(value := getattr(module, name))]
    assert len(functions) >= 5
    for function in functions:
        parameters = inspect.signature(function).parameters.values()
        assert not any(one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD) for one in parameters), function
        assert inspect.getdoc(function), function
        assert all(one.name in pydoc.render_doc(function, renderer=pydoc.plaintext) for one in parameters)
