"""Builds a Relax function from a Python one, and holds its compiled value and gradients to PyTorch's in float64."""

import numpy as np
import pytest
import torch
import tvm
from tvm import relax, te

import topi_ext.relax
from topi_ext.runtime.workload import relative_error

topi_ext.relax.register()

SITES = ["llvm", pytest.param("cuda", marks=pytest.mark.gpu)]
TOLERANCES = {"float64": 1e-6, "float32": 2e-4, "float16": 4e-3, "bfloat16": 2e-2}


def normal(*shapes, dtype="float32"):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def boxes(*images):
    """Inside and across the edge of a 20 x 24 image, and one thinner than a pixel."""
    corners = [[1.3, 2.1, 17.6, 15.2], [-3.4, 6.7, 9.1, 26.3], [8.2, 3.3, 8.9, 3.8], [12.5, 0.4, 23.3, 11.7]]
    return np.array([[image, *corners[at % 4]] for at, image in enumerate(images)], "float32").reshape(-1, 5)


def variables(arrays, symbolic=None):
    """`symbolic` names the first length of each array, or has None to leave it static."""
    symbolic = symbolic or [None] * len(arrays)
    lengths = {name: te.var(name, "int64") for name in symbolic if name}
    return [
        relax.Var(f"arg{at}", relax.TensorType([lengths.get(name, array.shape[0]), *array.shape[1:]], array.dtype.name))
        for at, (array, name) in enumerate(zip(arrays, symbolic, strict=True))
    ]


def module(function, params):
    bb = relax.BlockBuilder()
    with bb.function("main", params):
        with bb.dataflow():
            out = bb.emit_output(function(*params))
        bb.emit_func_output(out)
    return bb.get()


def with_gradients(function, params):
    """main(*params, seed) gives ((loss, value), gradients), where loss is the sum of value x seed."""
    bb, seed = relax.BlockBuilder(), relax.Var("seed", module(function, params)["main"].ret_ty)
    with bb.function("main", [*params, seed]):
        with bb.dataflow():
            value = bb.emit_output(function(*params))
            loss = bb.emit_output(relax.op.sum(relax.op.astype(value * seed, "float32")))
        bb.emit_func_output([loss, value])
    adjoint = relax.transform.Gradient("main", params)(bb.get())["main_adjoint"]
    return tvm.IRModule({"main": adjoint.with_attr("global_symbol", "main")})


def differentiated(mod, count=None):
    """`with_gradients` for an imported module, with those of its first `count` parameters."""
    main, bb = mod["main"], relax.BlockBuilder()
    seed = relax.Var("seed", main.ret_ty)
    with bb.function("main", [*main.params, seed]):
        with bb.dataflow():
            for binding in main.body.blocks[0].bindings:
                bb.emit_normalized(binding)
            loss = bb.emit_output(relax.op.sum(relax.op.astype(main.body.body * seed, "float32")))
        bb.emit_func_output([loss, main.body.body])
    adjoint = relax.transform.Gradient("main", list(main.params)[:count])(bb.get())["main_adjoint"]
    return tvm.IRModule({"main": adjoint.with_attr("global_symbol", "main")})


def compiled(mod, site="llvm"):
    """A function from arrays to arrays."""
    device = tvm.cuda() if site == "cuda" else tvm.cpu()
    main = relax.VirtualMachine(tvm.compile(mod, tvm.target.Target.from_device(device)), device)["main"]
    return lambda *arrays: _arrays(main(*(tvm.runtime.tensor(array, device) for array in arrays)))


def _arrays(value):
    return value.numpy() if isinstance(value, tvm.runtime.Tensor) else [_arrays(item) for item in value]


def doubles(arrays):
    return [torch.from_numpy(array.astype("float64")) for array in arrays]


def assert_close(got, want, dtype="float32"):
    want = [one.detach().numpy() if isinstance(one, torch.Tensor) else one for one in want]
    assert [one.shape for one in got] == [one.shape for one in want]
    assert relative_error(got, want) <= TOLERANCES[dtype]


def compare(run, reference, arrays, out_dtype=None):
    leaves = [tensor.requires_grad_() for tensor in doubles(arrays)]
    want = reference(*leaves)
    (seed,) = normal(want.shape, dtype=out_dtype or arrays[0].dtype)
    gradients = torch.autograd.grad(want, leaves, *doubles([seed]), materialize_grads=True)
    (_, value), got = run(*arrays, seed)
    assert [one.dtype for one in (value, *got)] == [one.dtype for one in (seed, *arrays)]
    assert_close([value, *got], [want, *gradients], min((one.dtype.name for one in arrays), key=lambda n: n[-2:]))


def check(site, function, reference, arrays, out_dtype=None):
    compare(compiled(with_gradients(function, variables(arrays)), site), reference, arrays, out_dtype)


def kernel_names(mod, target):
    with tvm.target.Target(target):
        lowered = relax.transform.LegalizeOps()(mod)
    return sorted(name.name_hint for name in lowered.get_global_vars() if name.name_hint != "main")
