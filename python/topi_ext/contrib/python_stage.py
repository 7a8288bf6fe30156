"""A stage of a built module that calls back into Python, and so needs topi_ext imported."""

from collections.abc import Sequence

from tvm import te, tirx

from ..runtime.schedule import stage
from ..runtime.workload import TensorSpec


def python_stage(
    function: str, described: str, inputs: Sequence[te.Tensor], out: TensorSpec, workspace_bytes: int
) -> te.Tensor:
    """`function` names a registered one, which gets `described`, the inputs, the output and a workspace."""
    scratch = TensorSpec(f"{out.name}_workspace", (max(1, workspace_bytes),), "uint8")
    return stage(
        out.name, inputs, [out, scratch], lambda ins, outs: tirx.call_packed(function, described, *ins, *outs)
    )[0]
