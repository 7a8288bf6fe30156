"""The one description of an operator, from which every front end derives what it needs."""

import dataclasses
import enum
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from ..runtime.workload import CHANNELS_FIRST, CHANNELS_LAST, Workload
from .function import TensorFunction

FORWARD, BACKWARD, BACKWARD_DATA, BACKWARD_WEIGHT = "forward", "backward", "backward_data", "backward_weight"
RESULT = "grad"  # The operand that the forward pass gives. The other passes read its gradient, under this name.


@dataclasses.dataclass(frozen=True)
class PassWorkload(Workload):
    """One pass of an operator. The front ends also read a subclass's `dtype` and `layout`."""

    direction: str  # The name of the pass.
    batch: int

    @property
    def takes_epilogue(self) -> bool:
        """Whether this pass has a use for a field `epilogue`, as epilogue.py describes it."""
        return False

    @property
    def takes_bias_gradient(self) -> bool:
        """Whether it has one for a field `bias_gradient`."""
        return False

    @property
    def takes_moments(self) -> bool:
        """Whether it has one for a field `moments`."""
        return False

    @property
    def arguments_for_gradient(self) -> dict[str, Any]:
        """What a call of its TE function lacks, to give all that the gradient reads."""
        return {}

    def for_pass(self, direction: str) -> Self:
        """Another pass of the same layer."""
        return dataclasses.replace(self, direction=direction)


class Axis(enum.Enum):
    """What a tensor's first axis counts."""

    BATCH = "batch"
    BOXES = "number of boxes"  # Every kernel takes it at run time.
    WEIGHTS = "weights"


@dataclasses.dataclass(frozen=True)
class Image:
    """An operand with channels and pixels, in its workload's `layout`. `keyword` is PyTorch's name for it."""

    keyword: str = ""
    first_axis: Axis = Axis.BATCH
    differentiable: bool = True
    optional: bool = False

    def layout(self, workload: Any) -> str:
        return workload.layout


@dataclasses.dataclass(frozen=True)
class Weights(Image):
    """A filter, in its workload's `kernel_layout`."""

    first_axis: Axis = Axis.WEIGHTS

    def layout(self, workload: Any) -> str:
        return CHANNELS_FIRST if workload.kernel_layout == "OIK" else CHANNELS_LAST


class LikeResult(Image):
    """An operand in its workload's `result_layout`."""

    def layout(self, workload: Any) -> str:
        return workload.result_layout


class Plain(Image):
    """An operand whose axes have one order, whatever the layout."""

    def layout(self, workload: Any) -> str:
        return CHANNELS_FIRST


class Pass(NamedTuple):
    """`reads` and `gives` name operands, in the order of the workload's tensors. A backward pass gives gradients."""

    functions: Sequence[TensorFunction]  # One for each name that its workloads have, such as one for each rank.
    reads: tuple[str, ...]
    gives: tuple[str, ...]
    # The functions' argument that sizes the outputs, and the workload's field with its value.
    sized_by: Mapping[str, str] = {}
    own_arguments: tuple[str, ...] = ()  # Further ones that the other passes do not take.


class Variant(NamedTuple):
    """What a layer of a workload file is run as."""

    pass_name: str
    dtype: str
    layout: str
    on_gpu: bool


class Layer(NamedTuple):
    """An entry of a workload file. Its `op` and its fields have the names of the PyTorch function and its arguments."""

    required: tuple[str, ...]
    defaults: Mapping[str, Any]
    passes: Mapping[str, tuple[str, ...]]  # By the file's name for a pass, the arguments whose gradients it gives.
    workloads: Callable[[Mapping[str, Any], Variant], list[Workload]]  # Those of one pass, from all the fields.
    autocast_widens: bool = True  # PyTorch would run it in float32, so `bench` times that route too.
    # Where the fields are not just the function's arguments: given the namespace of PyTorch's functions or of ours,
    # and the fields, the function of the tensors that `bench` is to time.
    caller: Callable[[Any, Mapping[str, Any]], Callable[..., Any]] | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Operator:
    """An operand's gradient comes from the pass that gives it, reading the incoming gradient in place of the output.

    If the operator `is_linear` in each operand, that rule also gives the gradients of its backward passes.
    """

    name: str
    title: str  # For messages.
    workload: type[PassWorkload]
    operands: Mapping[str, Image]
    passes: Mapping[str, Pass]
    layers: Mapping[str, Layer]  # By `op`.
    entry: Callable[[Any], tuple[str, dict[str, Any]]]  # A workload as a file's name for its pass, and its fields.
    is_linear: bool = False
    other_functions: Sequence[TensorFunction] = ()  # Further ways to spell a pass, for `topi_ext` and `topi_ext.cuda`.
    other_pairs: Sequence[TensorFunction] = ()  # The same, for `topi_ext.cuda` alone.

    @property
    def functions(self) -> list[TensorFunction]:
        return [*(function for one in self.passes.values() for function in one.functions), *self.other_functions]

    def is_linear_with(self, operands: Sequence[str]) -> bool:
        """Whether a call with these operands is. One that gives the choices that it made, as an index, is not."""
        choices = (name for name in self.passes[FORWARD].gives if not self.operands[name].differentiable)
        return self.is_linear and not any(name in operands for name in choices)

    def gradient_passes(self, name: str) -> list[str]:
        """Those that give the gradients of what a pass reads. Weights come first, while the others take no memory."""
        return [other for other in reversed(list(self.passes)) if other != name]
