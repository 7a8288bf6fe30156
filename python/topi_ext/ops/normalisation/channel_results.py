"""The outputs that have a value for each channel: new running statistics, or the gradients of the parameters."""

from collections.abc import Callable, Mapping, Sequence

from tvm import te

from ...kernels import builder as k
from ...kernels.builder import Array, Expr
from ...kernels.reduce import sum_parts
from ...runtime.workload import TensorSpec
from ..operator import FORWARD
from ..stages import stage_name
from .workload import NormWorkload

TERMS = "terms"  # Scratch of [rows, channel, 2], whose sums over the rows give the two outputs.
_NAMES = "new_mean", "new_var", "weight_grad", "bias_grad"
Tensors = dict[str, te.Tensor]


def specs_of(w: NormWorkload) -> list[TensorSpec]:
    return [spec for spec in w.outputs if spec.name in _NAMES]


def kernel_stage(
    w: NormWorkload, role: str, inputs: Tensors, outputs: Sequence[TensorSpec], body: Callable[[dict[str, Array]], None]
) -> Tensors:
    """`k.extern`, with the tensors and the arrays by name."""
    names = [*inputs, *(spec.name for spec in outputs)]
    made = k.extern(stage_name(w, role), list(inputs.values()), outputs, lambda *arrays: body(dict(zip(names, arrays))))
    return dict(zip(names[len(inputs) :], made))


class ChannelResults:
    """A pair is the mean and the biased variance, or the gradients of the bias and the weight."""

    def __init__(self, w: NormWorkload, arrays: Mapping[str, Array]) -> None:
        self._w, self._arrays = w, arrays

    def give(self, image: Expr, channel: Expr, *pair: Expr) -> None:
        """Stores the outputs or, where each image has a pair of its own, this one's terms."""
        for which, value in enumerate(pair):
            if terms := self._arrays.get(TERMS):
                terms[terms.offset([image, 2 * channel + which], [2 * self._w.channels, 1])] = value
            else:
                self._store(which, channel, value)

    def __setitem__(self, column: Expr, total: Expr) -> None:
        """Takes the sum of a column of terms."""
        (channel, half), total = k.unravel(k.held(column), [0, 2]), k.held(total)
        for which in range(2):
            with k.when(k.equal(half, which)):
                self._store(which, channel, total)

    def _store(self, which: int, channel: Expr, value: Expr) -> None:
        w, arrays = self._w, self._arrays
        if w.direction != FORWARD:
            if out := arrays.get(("bias_grad", "weight_grad")[which]):
                out[channel] = value
        elif w.momentum is not None:
            name, length = ("mean", "var")[which], k.cast(w.slice_length, w.wide)
            value = value if w.spans_batch else value / k.cast(w.batch, w.wide)
            value = value * length / (length - k.cast(1, w.wide)) if which else value
            kept = k.cast(arrays[f"running_{name}"][channel], w.wide) * k.cast(1 - w.momentum, w.wide)
            arrays[f"new_{name}"][channel] = kept + value * k.cast(w.momentum, w.wide)


def summed_terms(w: NormWorkload, inputs: Tensors, terms: te.Tensor, rows: Expr) -> Tensors:
    """The kernel that turns the terms into the outputs."""

    def body(arrays: dict[str, Array]) -> None:
        sum_parts(arrays[TERMS], rows, ChannelResults(w, arrays), lambda column: (True, column), 2 * w.channels)

    running = {name: tensor for name, tensor in inputs.items() if name.startswith("running")}
    return kernel_stage(w, "per_channel", {TERMS: terms, **running}, specs_of(w), body)
