"""From a scheduled function to a shared library whose caller owns all of its memory."""

import contextlib
from typing import NamedTuple

import tvm
from tvm import s_tir, tirx
from tvm.target import Target

from . import exact_math
from .lengths import formula, is_own_axis
from .overlap import overlap_launches
from .workload import TensorSpec


class Program(NamedTuple):
    """A function over inputs, outputs and then scratch tensors."""

    func: tirx.PrimFunc
    scratch: tuple[TensorSpec, ...]


def expose_scratch(func: tirx.PrimFunc) -> Program:
    """Turns intermediates into parameters, since TVM's own pool knows nothing of streams or CUDA graphs."""
    if not isinstance(func.body, s_tir.SBlockRealize):
        return Program(func, ())
    root = func.body.block
    scratch = [buffer for buffer in root.alloc_buffers if buffer.scope() == "global"]
    kept = [buffer for buffer in root.alloc_buffers if buffer.scope() != "global"]
    block = s_tir.SBlock([], [], [], root.name_hint, root.body, None, kept, root.match_buffers, root.annotations)
    tensors = [parameter for parameter in func.params if not is_own_axis(parameter)]
    exposed = tirx.PrimFunc([*tensors, *scratch], s_tir.SBlockRealize([], True, block), attrs=func.attrs)
    specs = (TensorSpec(buffer.name, tuple(map(formula, buffer.shape)), str(buffer.dtype)) for buffer in scratch)
    return Program(exposed, tuple(specs))


def lowering_of(func: tirx.PrimFunc) -> contextlib.AbstractContextManager[object]:
    """Skips the pass that trims a schedule's stages, if there are none. It can take most of a build's time."""
    if isinstance(func.body, s_tir.SBlockRealize) and func.body.block.alloc_buffers:
        return contextlib.nullcontext()
    return tvm.transform.PassContext(disabled_pass=["s_tir.CompactBufferAllocation"])


def compile_function(func: tirx.PrimFunc, target: Target) -> tvm.runtime.Executable:
    """Compiles `func` as "main". With no GPU driver, it holds CUDA source until it is exported."""
    func = exact_math.marked(overlap_launches(func, target))
    with exact_math.compiling, lowering_of(func):
        return tvm.compile(tvm.IRModule({"main": func.with_attr("global_symbol", "main")}), target)


def cuda_source(func: tirx.PrimFunc, target: Target) -> str:
    return exact_math.unsigned(compile_function(func, target).mod.imports[0].inspect_source("cuda"))
