"""The CUDA kernels of Relax's own elementwise ops and sums, and the values that TVM's lowering gets wrong."""

import functools
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import tvm
from support.emulated_graph import run_emulated
from tvm import relax

from topi_ext.relax import from_exported_program, from_onnx
from topi_ext.runtime import nvrtc
from topi_ext.runtime.target import cuda_target

from .graphs import assert_close, compare, compiled, differentiated, doubles, module, normal, variables, with_gradients

CUDA_SITES = ["emulated", pytest.param("cuda", marks=pytest.mark.gpu)]


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *tensors):
        return self.function(*tensors)


def imported(function, arrays):
    tensors = [torch.tensor(one.astype("float32")).to(getattr(torch, one.dtype.name)) for one in arrays]
    return from_exported_program(torch.export.export(Function(function), tuple(tensors)))


def run(site, mod, arrays):
    return run_emulated(mod, *arrays) if site == "emulated" else compiled(mod, site)(*arrays)


def sources(mod):
    return [one.inspect_source("cuda") for one in tvm.compile(mod, cuda_target(90)).mod.imports[0].imports]


IMAGE = (3, 26, 30, 30)  # Its runs of 8 do not fill the last block, and cross the ends of rows and planes.
# Each with its operands' shapes, and how many of them are read as vectors.
ELEMENTWISE = {
    "planes": (lambda x, scale, y: (x * scale + y).relu(), [IMAGE, (26, 1, 1), IMAGE], 2),
    "pixels": (lambda x, bias: (x + bias).float(), [(1100, 64), (64,)], 2),
    "moved": (lambda x, y: torch.cat([x[:, 1:], y.transpose(2, 3)], 1), [IMAGE, IMAGE], 0),
}


@pytest.mark.parametrize("site", CUDA_SITES)
@pytest.mark.parametrize("name", ELEMENTWISE)
def test_an_elementwise_kernel_moves_vectors(site, name):
    function, shapes, vectors = ELEMENTWISE[name]
    mod = imported(function, arrays := normal(*shapes, dtype="float16"))
    assert_close(run(site, mod, arrays), [function(*doubles(arrays))], "float16")
    (source,) = sources(mod)
    assert (source.count("move_16((&"), source.count("store_")) == (vectors, 2 + (name == "pixels"))
    assert nvrtc.compile_cubin(source, "sm_90a")


def test_a_large_reshape_stays_a_view():
    mod = imported(lambda x: x.sum(0).reshape(-1, 4).sum(1), normal((2, *IMAGE)))
    assert "vm.builtin.reshape" in tvm.compile(mod, cuda_target(90)).as_text()


@pytest.mark.parametrize("site", CUDA_SITES)
@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: x.float().square().mean(), (3, 5, 67, 71)),
        (lambda x: x.sum((0, 2), keepdim=True), (5, 3, 4567)),
        (lambda x: x.mean((0, 1)), (37, 191, 10)),
    ],
)
def test_a_long_sum_is_shared_among_many_blocks(site, function, shape):
    mod = imported(function, arrays := [one + 1 for one in normal(shape, dtype="float16")])
    assert_close(run(site, mod, arrays), [function(*doubles(arrays))], "float16")
    assert "partial_sums" in sources(mod)[0]


@pytest.mark.parametrize("site", CUDA_SITES)
@pytest.mark.parametrize("shape", [(37,), (4, 1000)])
@pytest.mark.parametrize("function", [torch.mean, torch.var, lambda x: x.square().sum().sqrt(), lambda x: x.amax() * 2])
def test_a_short_reduction_to_one_number_is_not_launched_in_a_loop(site, function, shape):
    mod = imported(function, arrays := [one + 1 for one in normal(shape)])
    assert_close(run(site, mod, arrays), [function(*doubles(arrays))], "float32")
    with cuda_target(90) as target:
        scheduled = tvm.transform.Sequential(relax.backend.cuda.pipeline.legalize_passes(target))(mod)
    outermost = re.findall(r"^ {8}for .* in (.*):$", scheduled.script(), re.MULTILINE)
    assert outermost
    assert [loop for loop in outermost if "thread_binding" not in loop] == []


def test_a_16_bit_activation_stores_nothing_wide_for_its_gradient():
    def function(x):
        wide = relax.op.astype(x, "float32")
        return relax.op.astype(wide * relax.op.sigmoid(wide), "float16")

    mod = with_gradients(function, variables(arrays := normal((4, 6), dtype="float16")))
    compare(functools.partial(run_emulated, mod), F.silu, arrays)
    with cuda_target(90) as target:
        main = tvm.transform.Sequential(relax.backend.cuda.pipeline.legalize_passes(target))(mod)["main"]
    stored = [one.var.ty for one in main.body.blocks[0].bindings if isinstance(one.value, relax.Call)]
    assert {str(ty.dtype) for ty in stored if ty.ndim} == {"float16"}


def extremes(x):
    bounded = x.relu(), F.relu6(x), x.clamp(min=0), x.clamp(2, 1), torch.maximum(x, x[0]), torch.minimum(x[0], x)
    return torch.cat([*bounded, x.amax(1)[None], x.amin(1)[None]])


@pytest.mark.parametrize(
    ("site", "dtype"),
    [("llvm", "bfloat16"), ("emulated", "float32"), pytest.param("cuda", "bfloat16", marks=pytest.mark.gpu)],
)
def test_a_nan_and_an_infinity_come_through_maxima_and_minima(site, dtype):
    arrays = [np.array([[1, np.nan, -2], [-np.inf] * 3, [np.inf] * 3]).astype(dtype)]
    (got,) = run(site, mod := imported(extremes, arrays), arrays)
    np.testing.assert_array_equal(got.astype("float64"), extremes(*doubles(arrays)))
    assert nvrtc.compile_cubin(*sources(mod), "sm_90a")


def test_a_long_chain_of_clips_is_a_short_kernel():
    def function(x):
        return functools.reduce(lambda y, step: torch.maximum((y * 1.5).clamp(-2, 2), x * step), range(12), x)

    assert sources(imported(function, normal((4,))))[0].count("_or_nan(") < 50


@pytest.mark.parametrize("function", [relax.op.tanh, relax.op.sin, relax.op.log, lambda x: relax.op.power(x, x)])
def test_what_fast_math_would_spoil_is_compiled_without_it(function):
    (source,) = sources(module(function, variables(normal((4,)))))
    assert source.endswith("without fast math\n")


@pytest.mark.parametrize("site", ["llvm", *CUDA_SITES])
def test_a_power_of_a_negative_number_and_its_gradient(site):
    def function(x):
        return sum((relax.op.power(x, relax.const(float(n))) for n in (0, 2, 3, 5)), x)

    mod = with_gradients(function, variables(arrays := [np.float32([-2, -0.5, 0, 3])]))
    compare(lambda *given: run(site, mod, given), lambda x: x + 1 + x**2 + x**3 + x**5, arrays)


@pytest.mark.parametrize("constant", [(), ("low",), ("high",), ("low", "high")])
def test_onnxs_clip_has_a_gradient(constant):
    onnx = pytest.importorskip("onnx")
    helper, values = onnx.helper, {"x": normal((9,))[0], "low": np.float32(-0.5), "high": np.float32(0.25)}
    declared = {name: helper.make_tensor_value_info(name, 1, one.shape) for name, one in values.items()}
    given = [name for name in values if name not in constant]
    graph = helper.make_graph(
        *([helper.make_node("Clip", list(values), ["y"])], "clip", [declared[name] for name in given]),
        [helper.make_tensor_value_info("y", 1, [9])],
        [onnx.numpy_helper.from_array(np.array(values[name]), name) for name in constant],
    )

    def reference(*tensors):
        known = dict(zip(values, doubles(map(np.array, values.values())))) | dict(zip(given, tensors))
        return known["x"].clamp(known["low"], known["high"])

    run = compiled(differentiated(from_onnx(helper.make_model(graph))))
    compare(run, reference, [np.array(values[name]) for name in given])
