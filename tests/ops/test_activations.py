import numpy as np
import pytest
import torch
import torch.nn.functional as F
import tvm
from tvm import te

from topi_ext.ops.activations import ACTIVATIONS
from topi_ext.torch.ops.normalisation_formulas import _slope


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_each_form_has_pytorchs_values_and_slopes_at_its_corners_too(name):
    activation, x = ACTIVATIONS[name], torch.arange(-8, 8, 0.25, dtype=torch.float64, requires_grad=True)
    (slope,) = torch.autograd.grad((value := getattr(F, name)(x)).sum(), x)
    points, want = np.append(x.detach(), np.nan), [np.append(value.detach(), np.nan), slope.numpy()]
    data = te.placeholder(points.shape, "float64")
    outs = [
        te.compute(points.shape, lambda at: activation.value(data(at))),
        te.compute(slope.shape, lambda at: activation.gradient(data(at), tvm.tirx.const(1, "float64"))),
    ]
    got = [np.empty_like(one) for one in want]
    tvm.compile(te.create_prim_func([data, *outs]), "llvm")(points, *got)
    references = activation.reference(points), activation.reference_slope(points[:-1]), _slope(name, x.detach())
    for found, wanted in zip((*got, *references), (*want, *want, want[1])):
        np.testing.assert_allclose(found, wanted, atol=1e-7)
