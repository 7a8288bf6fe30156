"""Exported functions around our operators, for which TVM's own converters give other values than PyTorch."""

import math

import pytest
import torch
import torch.nn.functional as F
import tvm
from support.emulated_graph import run_emulated
from torchvision.ops import stochastic_depth

from topi_ext.relax import from_exported_program, load_module, workloads_in_file
from topi_ext.runtime import nvrtc
from topi_ext.runtime.target import cuda_target

from .test_exported import Call
from .test_training import compiled

COUNTS = torch.tensor([[0, 1, 2], [3, 200, 255]])
BLOCK = torch.arange(81.0).reshape(3, 3, 3, 3)
ROWS, COLUMNS = torch.tensor([0, -1, 1]), torch.tensor([-2, 0, 2])
SMALL = torch.tensor([1e-12, -1e-6, 1e-3, -0.03, 0.05, 0.5, 30])
EXTREMES = torch.tensor([[1, math.nan, math.inf, 0], [2, -1, 2, -1], [-math.inf] * 4, [3, math.inf, -math.inf, 1e20]])


def assigned(x, key, value):
    x = x.clone()
    x[key] = value
    return x


CASES = {
    "pixels": (lambda x: x / 255, COUNTS.byte()),
    "integers and a float": (lambda x: x * 0.5 + (1.5 - x) + x**0.5, COUNTS),
    "ratio of counts": (lambda x: (x > 1).sum() / x.sum(), COUNTS),
    "flags": (lambda x: (x > 1) * 2.5 + (x > 2) * 3 + (x > 0).cumsum(1), COUNTS),
    "float bound": (lambda x: x.clamp(0.5, 2.5) * (x >= 0.5), COUNTS),
    "function of integers": (lambda x: x.sigmoid() + (x + 1).reciprocal(), COUNTS),
    "any": (lambda x: x.any(0), -COUNTS),
    "mixed dtypes": (lambda x: torch.cat([x, torch.where(x > 1, x, x / 4)]), COUNTS),
    "wide number": (lambda x: x * 1e-8 + x / 1e5, COUNTS.half() * 200),
    "nan": (lambda x: torch.stack([x == x, x != x, x != 1, ~(x > 1)]), torch.tensor([torch.nan, 1, 2])),
    "times zero": (lambda x: torch.cat([x * 0, 0 / x, x * torch.tensor(0.0), x.add(x, alpha=0)]), EXTREMES),
    "log1p": (torch.log1p, SMALL),
    "expm1": (torch.expm1, SMALL),
    "paired indices": (lambda x, i, j: x[i, j] + x[:, i, j] + x[i, :, j], BLOCK, ROWS, COLUMNS),
    "crossed indices": (lambda x, i, j: x[:, i, j[:, None]] + x[:, i[:, None], :, j], BLOCK, ROWS, COLUMNS),
    "patches": (lambda x: F.unfold(x, 2, padding=1), BLOCK),
    "masked assignment": (lambda x: assigned(assigned(x, x > 70, 0), (slice(None), x[0, :, 0, 0] > 5), 1), BLOCK),
    "indexed assignment": (lambda x, i, j: assigned(x, (i, j), -1), BLOCK[0, 0], ROWS, COLUMNS),
    "assigned columns": (lambda x, i: assigned(x, (slice(None), i[:2]), -1), BLOCK[0, 0], ROWS),
    "pooled indices": (lambda x: F.max_pool2d(x.sin(), 3, 2, 1, return_indices=True)[1], BLOCK.bfloat16()),
    "indices of no batch": (lambda x: F.max_pool3d(x % 7, 2, 1, return_indices=True)[1], BLOCK),
    "products of flags": (lambda x: (x > 1) * x.isfinite() + (x < -9), EXTREMES),
    "first extremes": (lambda x: torch.stack([x.argmax(1), x.argmin(-1), x.max(0)[1], x.min(1)[1]]), EXTREMES),
    "extremes": (lambda x: torch.cat([x.max(1, keepdim=True)[0], x.min(-1, keepdim=True)[0]]), EXTREMES),
    "first of the whole": (lambda x: x.argmax(keepdim=True) + x[1:].argmin(), EXTREMES),
    "first of zeros": (lambda x: (x > 2).byte().argmax(1), COUNTS),
    "sorted": (lambda x: torch.cat([x.sort(1)[0], x.sort(0, descending=True)[0]]), EXTREMES),
    "top": (lambda x: torch.cat([x.topk(2)[0], x.topk(3, largest=False)[0]], 1), EXTREMES),
    "medians": (lambda x: torch.cat([x.median(1)[0], x.median()[None], x[1:].median()[None]]), EXTREMES),
    "whole division": (lambda x: (x - 9) // 2 + (x - 9).div(-4, rounding_mode="trunc") * (x - 9) % 7, COUNTS << 32),
    "floored floats": (
        lambda x: torch.cat([x // 0.1, -x // 3, x % -3, x // x.floor().relu()]),
        torch.tensor([1, -2.5, 6, 1e20]),
    ),
    "ranges": (
        lambda x: torch.cat([x, torch.arange(3, -1, -1), torch.arange(5, -4, -2), torch.arange(0, 1, 0.1)]),
        ROWS,
    ),
    "no axes": (lambda x: x.mean(()), BLOCK),
    "empty parts": (lambda x: torch.cat([x[2:1], *x.split([0, 1, 0, 2])[::-1], *x.split(3)]), BLOCK),
    "default stride": (lambda x: F.max_pool2d(x, 2, ceil_mode=True), BLOCK),
}


def imported(function, *tensors):
    return from_exported_program(torch.export.export(Call(function), tensors))


@pytest.mark.parametrize("name", CASES)
def test_the_values_and_the_dtype_are_pytorchs(name):
    function, *tensors = CASES[name]
    want = function(*tensors)
    torch.testing.assert_close(
        compiled(imported(function, *tensors))(*tensors), [want], rtol=1e-5, atol=0, equal_nan=True
    )


WHOLE = slice(None)
PAIR, COLUMN = torch.tensor([2, -2]), torch.tensor([[1], [-1], [0]], dtype=torch.int32)


@pytest.mark.parametrize(
    ("key", "values"),
    [
        ((WHOLE, PAIR), (2, 1, 6)),
        ((WHOLE, PAIR), (3, 1, 5, 1)),
        ((PAIR,), (6,)),
        ((PAIR,), (2, 4, 5, 6)),
        ((WHOLE, WHOLE, WHOLE, PAIR), (2,)),
        ((WHOLE, PAIR, COLUMN), (3, 3, 2, 6)),
        ((WHOLE, PAIR, WHOLE, COLUMN), (3, 2, 3, 5)),
        ((PAIR, PAIR, PAIR, PAIR), (1,)),
        ((WHOLE, PAIR[:0]), (1,)),
    ],
)
def test_assigned_values_broadcast_as_in_pytorch(key, values):
    def function(x, y, *indices):
        given = iter(indices)
        return assigned(x, tuple(one if one is WHOLE else next(given) for one in key), y)

    numbered = [torch.arange(math.prod(shape)).float().view(shape) for shape in ((3, 4, 5, 6), values)]
    tensors = numbered[0], -1 - numbered[1], *(one.clone() for one in key if one is not WHOLE)
    torch.testing.assert_close(compiled(imported(function, *tensors))(*tensors), [function(*tensors)], rtol=0, atol=0)


def test_accumulation_adds_every_repeat_of_an_index_with_any_batch_and_on_cuda():
    def function(x, index, y):
        return x.index_put((index,), y, accumulate=True)

    def tensors(batch, count):
        return torch.ones(batch, 3), torch.arange(count) % 3 - 1, torch.arange(3.0)

    batch, count = torch.export.Dim("batch", min=2), torch.export.Dim("count")
    program = torch.export.export(Call(function), tensors(4, 5), dynamic_shapes=[({0: batch}, {0: count}, None)])
    given = tensors(6, 20000)
    torch.testing.assert_close(compiled(from_exported_program(program))(*given), [function(*given)], rtol=0, atol=0)
    given = tensors(4, 50)
    (got,) = run_emulated(imported(function, *given), *(one.numpy() for one in given))
    assert got.tolist() == function(*given).tolist()


@pytest.mark.parametrize("function", [lambda x: x[x > 0].sum(), lambda x: assigned(x, x[:, 0, 0, 0] > -1, x * 2)])
def test_a_mask_that_selects_elements_is_refused(function):
    with pytest.raises(ValueError, match=r"use torch\.where"):
        imported(function, BLOCK)


def test_extremes_are_right_on_cuda():
    def function(x):
        return *x.max(1), *x.min(0), x // 0.1, x * 0

    got = run_emulated(imported(function, EXTREMES), EXTREMES.numpy())
    torch.testing.assert_close([*map(torch.tensor, got)], [*function(EXTREMES)], equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_functions_that_tvm_lacks_in_16_bits_compile_for_both_targets(dtype):
    def function(x):
        return x.acos(), x.asinh(), x.cosh(), x.atan2(x[0]), x.fmod(0.25), x ** x[0], x.isnan(), x.isinf()

    x = torch.linspace(0.1, 0.9, 12).view(3, 4).to(dtype)
    mod = imported(function, x)
    torch.testing.assert_close(compiled(mod)(x), [*function(x)])
    assert nvrtc.compile_cubin(
        tvm.compile(mod, cuda_target(90)).mod.imports[0].imports[0].inspect_source("cuda"), "sm_90a"
    )


def test_extremes_take_a_symbolic_length():
    program = torch.export.export(Call(lambda x: x.max(0)), (BLOCK,), dynamic_shapes=[({0: torch.export.Dim("n")},)])
    x = torch.randn(5, 3, 3, 3)
    torch.testing.assert_close(compiled(from_exported_program(program))(x), [*x.max(0)])


def test_every_kind_of_dropout_drops_nothing():
    mod = imported(lambda x: F.dropout(F.dropout2d(stochastic_depth(x, 0.3, "row"), 0.1)), BLOCK)
    torch.testing.assert_close(compiled(mod)(BLOCK), [BLOCK])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x + torch.randn_like(x), "randn_like.default: a Relax function has no random generator"),
        (F.gumbel_softmax, "no random generator"),
        (lambda x: x * torch.empty_like(x).bernoulli_(0.5), "no random generator"),
        (lambda x: x.mT.as_strided([81], [1]), "must be contiguous"),
        (lambda x: x.var(()), r"TVM converts it to the shape \[3, 3, 3, 3\], but PyTorch's is \[\]"),
    ],
)
def test_what_tvm_would_get_wrong_is_refused(function, message):
    with pytest.raises(ValueError, match=message):
        imported(function, BLOCK)


def test_noise_does_not_hide_the_layers_of_a_model_file(tmp_path):
    program = torch.export.export(Call(lambda x: F.conv2d(x + torch.randn_like(x) * torch.rand(3), x)), (BLOCK,))
    torch.export.save(program, path := tmp_path / "model.pt2")
    assert [workload.op for workload in workloads_in_file(path, backward=False)] == ["conv2d"]
    with pytest.raises(ValueError, match="rand"):
        load_module(path)
