"""Finds the calls of a `torch.autograd.Function` in an exported graph, which has kept only their `forward`."""

import inspect
import re
from collections.abc import Iterator
from typing import Any

import torch

_FRAME = re.compile(r'File "(.*)", line (\d+), in ')
_TRUE_TO_FORWARD = ("torch", "topi_ext")  # Their `backward` is the derivative of their `forward`.


def _subclasses(kind: Any) -> Iterator[Any]:
    for one in kind.__subclasses__():
        yield one
        yield from _subclasses(one)


def _forward_lines() -> dict[tuple[str, int | None], str]:
    """The names of the functions that this process has defined, by each file and line of their `forward`."""
    found: dict[tuple[str, int | None], str] = {}
    for kind in _subclasses(torch.autograd.Function):
        code = getattr(inspect.unwrap(kind.forward), "__code__", None)
        if code and "forward" in vars(kind) and kind.__module__.partition(".")[0] not in _TRUE_TO_FORWARD:
            found |= {(code.co_filename, line): kind.__name__ for *_, line in code.co_lines()}
    return found


def refuse_custom_gradients(program: torch.export.ExportedProgram) -> None:
    """Only a call that a parameter's gradient would pass through matters."""
    signature, trained = program.graph_signature, dict(program.named_parameters())
    names = {name for name, own in signature.inputs_to_parameters.items() if trained[own].requires_grad}
    reached = {node for node in program.graph.find_nodes(op="placeholder") if node.name in names}
    if found := next(_custom_calls(program.graph_module, reached, _forward_lines()), None):
        raise ValueError(
            f"program calls {found}, whose backward torch.export drops. Write it with PyTorch's own functions: "
            "`x + (f(x) - x).detach()` has the value of f and passes the gradient straight through"
        )


def _custom_calls(
    module: torch.fx.GraphModule, reached: set[torch.fx.Node], lines: dict[tuple[str, int | None], str]
) -> Iterator[str]:
    """`reached` starts with the graph's arguments that depend on a trained parameter."""
    for node in module.graph.nodes:
        name = getattr(node.target, "__name__", "")
        if reached.isdisjoint(node.all_input_nodes):
            continue
        frames = [(file, int(line)) for file, line in _FRAME.findall(node.stack_trace or "")]
        yield from (f"the autograd function {lines[frame]}" for frame in frames if frame in lines)
        if name == "view_as.default" and node.args[0] is node.args[1]:  # Autograd's own, for a function that returns x.
            yield "an autograd function or a backward hook" + "".join(
                f" at {file}:{line}" for file, line in frames[-1:]
            )
        if name == "wrap_with_autocast":
            body = getattr(module, node.args[4].target)
            inner = zip(body.graph.find_nodes(op="placeholder"), node.args[5:])
            yield from _custom_calls(body, {own for own, given in inner if given in reached}, lines)
        if name != "detach.default":
            reached.add(node)
