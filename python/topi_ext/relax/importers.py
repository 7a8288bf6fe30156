"""TVM's ONNX and PyTorch importers, with our own converters for our operators."""

import contextlib
import functools
import importlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tvm import ir, relax

from . import ops
from .index_bounds import ONNX_NODES, BoundedOnnxNode, bounded
from .layer import imported_name, known_lengths
from .promotion import promoted
from .registration import mend_lowering

_importing = threading.Lock()


def require_onnx() -> Any:
    try:
        return importlib.import_module("onnx")
    except ModuleNotFoundError:
        raise RuntimeError("reading an ONNX model needs the `onnx` extra") from None


def from_onnx(model: Any, *args: Any, **keywords: Any) -> ir.IRModule:
    """`tvm.relax.frontend.onnx.from_onnx`, where a node that is one of our operators becomes that."""
    require_onnx()
    from onnx.inliner import inline_local_functions
    from tvm.relax.frontend.onnx import onnx_frontend as frontend

    mend_lowering()
    if model.functions:
        model = inline_local_functions(model)
    _refuse_namesakes(model.graph)
    ours = {name: _OnnxConverter(name, convert) for name, convert in ops.ONNX.items()}
    with _importing:  # This importer takes no converters as an argument.
        stock = frontend._get_convert_map
        checked = {name: BoundedOnnxNode(converter) for name, converter in stock().items() if name in ONNX_NODES}
        frontend._get_convert_map = lambda: stock() | checked | ours
        try:
            return frontend.from_onnx(model, *args, **keywords)
        finally:
            frontend._get_convert_map = stock


def from_exported_program(
    exported_program: Any,
    *,
    keep_params_as_input: bool = False,
    unwrap_unit_return_tuple: bool = False,
    no_bind_return_tuple: bool = False,
    custom_convert_map: dict[str, Callable[..., relax.Expr]] | None = None,
    run_ep_decomposition: bool = True,
) -> ir.IRModule:
    """TVM's `from_exported_program`, where a node that is one of our operators becomes that."""
    from tvm.relax.frontend.torch.exported_program_translator import ExportedProgramImporter

    mend_lowering()
    program = decomposed(exported_program) if run_ep_decomposition else exported_program
    importer = ExportedProgramImporter()
    kept = set(map(id, program.parameters() if keep_params_as_input else ()))
    importer._convert_pytorch_tensor_to_tvm = functools.partial(_stored, importer._convert_pytorch_tensor_to_tvm, kept)
    # Not as custom converters, which TVM calls wrongly in the branches of `torch.cond`.
    for name, convert in ops.EXPORTED.items():
        importer.convert_map[name] = functools.partial(_convert_exported, convert, importer=importer)
    for wrapper in (promoted, bounded, _held_to_shape):
        for name, convert in importer.convert_map.items():
            importer.convert_map[name] = functools.partial(wrapper, convert, importer=importer)
    options = (keep_params_as_input, unwrap_unit_return_tuple, no_bind_return_tuple, custom_convert_map)
    return importer.from_exported_program(program, *options)


def _stored(convert: Callable[[Any], Any], kept: set[int], tensor: Any) -> Any:
    """TVM reads a constant on the host, in row-major order. Tensors that are `kept` as inputs stay on their device."""
    return convert((tensor if id(tensor) in kept else tensor.cpu()).to_dense().contiguous())


class _OnnxConverter(NamedTuple):
    name: str
    convert: Callable[..., relax.Expr]

    def get_converter(self, opset: int) -> Callable[..., relax.Expr]:
        def convert(bb: relax.BlockBuilder, inputs: Any, attrs: dict[str, Any], params: Any) -> relax.Expr:
            with _naming(self.name, attrs["tvm_custom"]["name"]):
                attrs = {name: value.decode() if isinstance(value, bytes) else value for name, value in attrs.items()}
                for place, given in enumerate(inputs):  # A call would lose its name when its arguments get bound.
                    if isinstance(given, relax.Call) and getattr(given.ty, "ndim", 0) > 1:
                        inputs[place] = bb.normalize(relax.Tuple([given])).fields[0]
                return self.convert(bb, inputs, attrs, params, opset)

        return convert


def _convert_exported(convert: Callable[..., relax.Expr], node: Any, importer: Any) -> relax.Expr:
    modules = [path for path, _ in node.meta.get("nn_module_stack", {}).values() if path]
    with _naming(str(node.target), modules[-1] if modules else node.name):
        result = convert(node, importer)
    gives_list = node.target.namespace == "topi_ext" and not isinstance(result.ty, relax.TupleType)
    return relax.Tuple([result]) if gives_list else result


def _held_to_shape(convert: Callable[[Any], relax.Expr], node: Any, importer: Any) -> relax.Expr:
    """A converter that misreads an argument often shows it in the shape, which broadcasting could then hide."""
    result = convert(node)
    ours, theirs = known_lengths(result), getattr(node.meta.get("val"), "shape", None)
    if ours is not None and theirs is not None:
        static = [(one, other) for one, other in zip(ours, theirs) if isinstance(one, int) and isinstance(other, int)]
        if len(ours) != len(theirs) or any(one != other for one, other in static):
            raise ValueError(
                f"{node.target}: TVM converts it to the shape {list(ours)}, but PyTorch's is {list(theirs)}"
            )
    return result


@contextlib.contextmanager
def _naming(operator: str, layer: str) -> Iterator[None]:
    token = imported_name.set(layer)
    try:
        yield
    except (TypeError, ValueError) as error:
        raise (TypeError if isinstance(error, TypeError) else ValueError)(f"{operator}: {error}") from error
    finally:
        imported_name.reset(token)


def _refuse_namesakes(graph: Any) -> None:
    """TVM goes by a node's name alone, and another domain's operator of that name has other rules."""
    for node in graph.node:
        if node.op_type in ops.ONNX and node.domain not in ("", "ai.onnx"):
            raise ValueError(f"{node.op_type} of the domain {node.domain!r} is not ONNX's own, and has no converter")
        for attribute in node.attribute:
            _refuse_namesakes(attribute.g)


def stock_decompositions(operators: Sequence[Any]) -> dict[Any, Any]:
    """PyTorch's function for splitting each overload of these operators."""
    from ..torch.private import decompositions_of

    return dict(decompositions_of(operators))


def decomposed(program: Any, own: Mapping[Any, Any] | None = None) -> Any:
    """In the core operators that TVM knows, but for those that we convert whole.

    The operators in `own` are split too, by the functions given.
    """
    import torch

    from ..torch.private import python_kernels

    def put_back(operator: Any, kernel: Any) -> None:
        with python_kernels(operator) as kernels:
            kernels[torch.DispatchKey.Autograd] = kernel

    tensors = (*program.state_dict.values(), *program.constants.values())
    if any(isinstance(one, torch.Tensor) and one.layout != torch.strided for one in tensors):
        return program  # PyTorch cannot decompose one with sparse weights.
    table = torch.export.default_decompositions()
    table.update(dict(own or {}))
    for operator in [operator for operator in table.keys() if operator.__name__ in ops.EXPORTED]:  # noqa: SIM118
        split = table.pop(operator)
        if is_whole := ops.WHOLE_ONLY_IF.get(operator.__name__):
            table[operator] = functools.partial(_split_unless, is_whole, split)
    with contextlib.ExitStack() as restore:
        # A few operators also decompose in a Python kernel for autograd, whatever the table says.
        for operator in {node.target for node in program.graph.nodes if node.op == "call_function"}:
            if operator.__name__ in ops.EXPORTED:
                with python_kernels(operator) as kernels:
                    if kernel := kernels.pop(torch.DispatchKey.Autograd, None):
                        restore.callback(put_back, operator, kernel)
        return _without_constant_inputs(program.run_decompositions(table))


def _split_unless(is_whole: Callable[..., bool], split: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    return NotImplemented if is_whole(*args, **keywords) else split(*args, **keywords)


def _without_constant_inputs(program: Any) -> Any:
    """Export writes a number or a flag among the inputs into the graph, but keeps its place, which TVM cannot type."""
    from torch.export.graph_signature import ConstantArgument

    specs = program.graph_signature.input_specs
    for spec, node in list(zip(specs, program.graph.find_nodes(op="placeholder"))):
        if isinstance(spec.arg, ConstantArgument) and not node.users:
            specs.remove(spec)
            program.graph.erase_node(node)
    return program
