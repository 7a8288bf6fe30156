"""Runs a Relax function as TVM schedules it for CUDA, with each of its kernels on the CPU emulator."""

import functools
import tempfile
from pathlib import Path

import numpy as np
import tvm
from tvm import relax, tirx

from topi_ext.runtime.build import expose_scratch
from topi_ext.runtime.target import cuda_target

from .cpu_run import CpuKernel


def run_emulated(mod, *arrays):
    """For a module with static shapes."""
    with cuda_target(90) as target:
        mod = tvm.transform.Sequential(relax.backend.cuda.pipeline.legalize_passes(target))(mod)
    main = mod["main"]
    values = dict(zip(main.params, arrays, strict=True))

    @functools.cache
    def kernel(name):
        func = mod[name]
        if "target" in func.attrs:  # One of ours. It also takes a number, which it never reads.
            tensors = [one for one in func.params if isinstance(one.ty, tirx.BufferType)]
            func = tirx.PrimFunc(tensors, func.body, attrs=func.attrs).without_attr("target")
        func, scratch = expose_scratch(func)
        built = CpuKernel(tvm.IRModule({"main": func}), target, Path(tempfile.mkdtemp(dir=folder)))
        return lambda *arrays: built(*arrays, *(spec.poison() for spec in scratch))

    def evaluate(expr):
        if isinstance(expr, relax.Var):
            return values[expr]
        if isinstance(expr, relax.Tuple):
            return [evaluate(field) for field in expr.fields]
        if isinstance(expr, relax.TupleGetItem):
            return evaluate(expr.tuple_value)[expr.index]
        if not isinstance(expr, relax.Call):
            return expr.value.numpy()
        is_tuple = isinstance(expr.ty, relax.TupleType)
        types = expr.ty.fields if is_tuple else [expr.ty]
        outputs = [np.full([int(n) for n in one.shape.values], 99, str(one.dtype)) for one in types]
        tensors = [one for one in expr.args[1].fields if isinstance(one.ty, relax.TensorType)]
        kernel(expr.args[0].name_hint)(*(evaluate(one).copy() for one in tensors), *outputs)
        return outputs if is_tuple else outputs[0]

    with tempfile.TemporaryDirectory() as folder:
        for binding in (binding for block in main.body.blocks for binding in block.bindings):
            values[binding.var] = evaluate(binding.value)
    return evaluate(main.body.body)
