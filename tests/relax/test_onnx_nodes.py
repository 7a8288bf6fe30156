"""ONNX's own node tests, through the importer."""

import copy
import importlib

import numpy as np
import pytest
from packaging.version import Version

import topi_ext.relax
from topi_ext.relax.extract import count_workloads

from .graphs import compiled

onnx = pytest.importorskip("onnx")
LEAST_CASES = {"Conv": 6, "ConvTranspose": 9, "DeformConv": 4, "GridSample": 18, "Resize": 39, "RoiAlign": 3}


def node_cases():
    """Importing a module of cases registers them. `collect_testcases` would build those of every operator."""
    registry = importlib.import_module("onnx.backend.test.case.node")
    for name in LEAST_CASES:
        importlib.import_module(f"{registry.__name__}.{name.lower()}")
    return [case for case in registry._NodeTestCases if case.model.graph.node[0].op_type in LEAST_CASES]


CASES = node_cases()


def test_every_operator_has_its_cases():
    found = [case.model.graph.node[0].op_type for case in CASES]
    assert all(found.count(name) >= least for name, least in LEAST_CASES.items())


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_node(case):
    ((inputs, (want,)),) = case.data_sets
    model = copy.deepcopy(case.model)
    if model.graph.node[0].op_type == "Resize":  # Its roi, scales and sizes must be constants.
        if (
            "downsample_scales" in case.name
            and "align_corners" in case.name
            and Version(onnx.__version__) < Version("1.24")
        ):
            pytest.skip("this onnx aligns the corners of a fractional length, against its specification")
        for declared, array in zip(model.graph.input[1:], inputs[1:]):
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, declared.name))
        del model.graph.input[1:]
        inputs = inputs[:1]
    mod = topi_ext.relax.from_onnx(model)
    assert len(count_workloads(mod)) == 1
    got = compiled(mod)(*inputs)
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    np.testing.assert_allclose(got, want, case.rtol, case.atol)
