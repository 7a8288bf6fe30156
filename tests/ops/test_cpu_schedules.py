import dataclasses

import numpy as np
import pytest
import tvm
from support.deform import layer

from topi_ext import strategy
from topi_ext.ops.conv.workload import DIRECTIONS, ConvWorkload
from topi_ext.ops.resize import ResizeWorkload
from topi_ext.runtime.build import compile_function, cuda_source
from topi_ext.runtime.target import cuda_target


def program_of(workload, target="llvm"):
    task = strategy.create_task(workload, target)
    return task.program(task.defaults()[-1])


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize(
    "geometry", [((1, 2, 2), (2, 2, 1), 3, 1), ((2, 2, 1, 9000), (2, 2, 2, 3), (4, 1), (1, 1), (2, 1))]
)
def test_a_filter_that_only_meets_padding_gives_zeros(direction, geometry):
    workload = ConvWorkload.create(*geometry, dtype="float32", direction=direction)
    arrays, (func, scratch) = workload.sample_inputs(np.random.default_rng(0)), program_of(workload)
    written = [tvm.runtime.tensor(spec.poison()) for spec in (*workload.outputs, *scratch)]
    compile_function(func, tvm.target.Target("llvm"))(*map(tvm.runtime.tensor, arrays), *written)
    assert not written[0].numpy().any() and not workload.reference(*arrays)[0].any()
    assert "__global__" in cuda_source(program_of(workload, cuda_target(90)).func, cuda_target(90))


@pytest.mark.parametrize(
    "small",
    [
        *(ConvWorkload.create((1, 4, 8, 8), (4, 4, 3, 3), dtype="float32", direction=one) for one in DIRECTIONS),
        *(layer((1, 4, 6, 6), (4, 4, 3, 3), dtype="float32", direction=direction) for direction in DIRECTIONS),
        ResizeWorkload.create((1, 4, 8, 8), (16, 16), "linear", dtype="float32"),
    ],
    ids=lambda workload: workload.op,
)
def test_only_enough_work_goes_to_other_threads(small):
    assert "T.parallel" not in program_of(small).func.script()
    assert "T.parallel" in program_of(dataclasses.replace(small, batch=256)).func.script()
