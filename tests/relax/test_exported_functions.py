"""Exported functions around our operators, for which TVM's own converters give other values than PyTorch."""

import math

import pytest
import torch
import torch.nn.functional as F
from support.emulated_graph import run_emulated

from topi_ext.relax import from_exported_program

from .test_exported import Call
from .test_training import compiled

COUNTS = torch.tensor([[0, 1, 2], [3, 200, 255]])
BLOCK = torch.arange(81.0).reshape(3, 3, 3, 3)
ROWS, COLUMNS = torch.tensor([0, -1, 1]), torch.tensor([-2, 0, 2])
SMALL = torch.tensor([1e-12, -1e-6, 1e-3, -0.03, 0.05, 0.5, 30])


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
    "default stride": (lambda x: F.max_pool2d(x, 2, ceil_mode=True), BLOCK),
}


def imported(function, *tensors):
    return from_exported_program(torch.export.export(Call(function), tensors))


@pytest.mark.parametrize("name", CASES)
def test_the_values_and_the_dtype_are_pytorchs(name):
    function, *tensors = CASES[name]
    want = function(*tensors)
    torch.testing.assert_close(compiled(imported(function, *tensors))(*tensors), [want], rtol=1e-5, atol=0)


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
