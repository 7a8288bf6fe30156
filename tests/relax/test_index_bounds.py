"""An index that PyTorch refuses makes the result NaN, and nothing outside a tensor is touched."""

import pytest
import torch
import torch.nn.functional as F
from support.emulated_graph import run_emulated

from topi_ext.relax import from_exported_program, training_step

from .test_exported import Call
from .test_exported_functions import imported
from .test_training import OfWeights, assert_same, compiled, pytorchs

TABLE = torch.arange(12.0).view(3, 4)
READERS = {
    "gather": (lambda x, i: x.gather(1, i[None]), range(4)),
    "index_select": (lambda x, i: x.index_select(-2, i.int()), range(3)),
    "embedding": (lambda x, i: F.embedding(i, x.bfloat16()), range(3)),
    "scatter": (lambda x, i: x.scatter(0, i[None], x[:1, :2]), range(3)),
    "scattered number": (lambda x, i: x.scatter(1, i[None], 7), range(4)),
    "index": (lambda x, i: x[:, i], range(-4, 4)),
    "one index twice": (lambda x, i: x.T[i, i], range(-3, 3)),
    "take": (lambda x, i: x.take(i), range(-12, 12)),
    "index_put": (lambda x, i: x.index_put((i,), x[0]), range(-3, 3)),
    "weighted loss": (lambda x, i: F.cross_entropy(x[:2], i, x[2]), range(4)),
}


@pytest.mark.parametrize("name", READERS)
def test_the_range_is_pytorchs(name):
    function, allowed = READERS[name]
    ends = torch.tensor([allowed[0], allowed[-1]])
    run = compiled(imported(function, TABLE, ends))
    torch.testing.assert_close(run(TABLE, ends), [function(TABLE, ends)])
    for outside in (allowed[0] - 1, allowed[-1] + 1, 1 << 30):
        index = torch.tensor([0, outside])
        with pytest.raises((IndexError, RuntimeError)):
            function(TABLE, index)
        assert run(TABLE, index)[0].isnan().all()


def test_integers_become_their_lowest_number_and_an_index_is_not_cut_to_32_bits():
    run = compiled(imported(lambda x, i: F.embedding(i, x), TABLE.int(), torch.tensor([1])))
    assert run(TABLE.int(), torch.tensor([1 << 32]))[0].tolist() == [[-(1 << 31)] * 4]


def test_a_symbolic_length_is_the_bound():
    index, shapes = torch.tensor([2, 0]), [({0: torch.export.Dim("rows")}, None)]
    program = torch.export.export(Call(lambda x, i: x.index_select(0, i)), (TABLE, index), dynamic_shapes=shapes)
    run = compiled(from_exported_program(program))
    torch.testing.assert_close(run(TABLE, index), [TABLE[index]])
    assert run(TABLE[:2], index)[0].isnan().all()


@pytest.mark.parametrize("on_cuda", [False, True])
def test_a_void_label_gives_a_nan_loss_and_no_gradient_unless_it_is_ignored(on_cuda):
    model = OfWeights(lambda w, labels: F.cross_entropy(w, labels, ignore_index=255), (3, 4))
    mod = training_step(torch.export.export(model, (torch.tensor([0, 1, 2]),)))

    def step(*labels):
        tensors = torch.tensor(labels), model.weights.detach()
        return [*map(torch.tensor, run_emulated(mod, *(one.numpy() for one in tensors)))] if on_cuda else run(*tensors)

    run = None if on_cuda else compiled(mod)
    assert_same(step(3, 255, 0), pytorchs(model, torch.tensor([3, 255, 0])))
    loss, gradient = step(3, 254, 0)
    assert loss.isnan()
    assert not gradient.any()
