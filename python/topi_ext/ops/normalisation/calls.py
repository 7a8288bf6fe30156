"""Normalisation on `te.Tensor`s. The tensors and attributes have PyTorch's names."""

import inspect
from collections.abc import Callable
from typing import Any

from tvm import te

from ...runtime.workload import CHANNELS_FIRST, CHANNELS_LAST, LAYOUTS
from .. import arguments
from ..function import Described, TensorFunction
from ..operator import BACKWARD, FORWARD, RESULT
from .workload import BATCH, GROUP, INSTANCE, KINDS, LAYER, NormWorkload

_ANY_RANK = range(2, 9)


def _with_running_statistics(
    data: te.Tensor,
    weight: te.Tensor | None = None,
    bias: te.Tensor | None = None,
    running_mean: te.Tensor | None = None,
    running_var: te.Tensor | None = None,
    training: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    layout: str | None = None,
) -> None: ...


def _with_groups(
    data: te.Tensor,
    num_groups: int,
    weight: te.Tensor | None = None,
    bias: te.Tensor | None = None,
    eps: float = 1e-5,
    layout: str | None = None,
) -> None: ...


def _over_channels(
    data: te.Tensor,
    weight: te.Tensor | None = None,
    bias: te.Tensor | None = None,
    eps: float = 1e-5,
    layout: str | None = CHANNELS_LAST,
) -> None: ...


def _keywords(
    *, residual: te.Tensor | None = None, activation: str | None = None, out_layout: str | None = None
) -> None: ...


def _forward_only(*, out_dtype: str | None = None) -> None: ...


def _backward_only(grad: te.Tensor, *, mean: te.Tensor | None = None, rstd: te.Tensor | None = None) -> None: ...


_STATISTICS = "the mean and the reciprocal deviation of each"
_UPDATES = "and any new running statistics."
# Each kind's leading arguments, and what it does.
_FORMS: dict[str, tuple[Callable[..., None], str]] = {
    BATCH: (_with_running_statistics, f"Each channel normalised over the batch, {_STATISTICS}, {_UPDATES}"),
    INSTANCE: (_with_running_statistics, f"Each channel of each image normalised, {_STATISTICS}, {_UPDATES}"),
    GROUP: (_with_groups, f"Each group of channels of each image normalised, and {_STATISTICS}."),
    LAYER: (_over_channels, f"The channels of each pixel normalised, and {_STATISTICS}. By default they lie last."),
}
_GRADIENTS = """The gradients of `data`, and of those of `weight`, `bias` and `residual` that are given.

It takes the forward pass's arguments and the `mean` and `rstd` that it gave.
"""


def _layout(name: str, value: Any, axes: int) -> str:
    with arguments.renamed(layout=name):
        if axes - 2 in arguments.SPATIAL_LETTERS:
            return arguments.data_layout(value, axes - 2)
        return arguments.one_of("layout", CHANNELS_FIRST if value is None else value, LAYOUTS)


def _described(kind: str, direction: str, given: dict[str, Any]) -> Described:
    data = arguments.float_tensor("data", given["data"], _ANY_RANK)
    tensors = RESULT, "weight", "bias", "running_mean", "running_var", "residual", "mean", "rstd"
    dtypes = {
        name: arguments.float_tensor(name, given[name], range(1, _ANY_RANK.stop)).dtype
        for name in tensors
        if given.get(name) is not None
    }
    if ("running_mean" in dtypes) != ("running_var" in dtypes):
        raise ValueError("running_mean and running_var must be given together")
    layout = _layout("layout", given["layout"], len(data.shape))
    with arguments.renamed(input="data"):
        workload = NormWorkload.create(
            *(kind, arguments.channels_first(layout, data.shape), data.dtype, layout),
            groups=given.get("num_groups"),
            weight_dtype=dtypes.get("weight"),
            bias_dtype=dtypes.get("bias"),
            running_dtype=dtypes.get("running_mean", None if direction == FORWARD else data.dtype),
            residual="residual" in dtypes,
            out_dtype=dtypes.get(RESULT, given.get("out_dtype")),
            out_layout=given["out_layout"] and _layout("out_layout", given["out_layout"], len(data.shape)),
            **{name: given[name] for name in ("training", "momentum", "eps", "activation") if name in given},
        ).for_pass(direction)
    if missing := [spec.name for spec in workload.inputs if given[spec.name] is None]:
        raise TypeError(f"{missing[0]} must be given, got None")
    inputs = [given[spec.name] for spec in workload.inputs]
    arguments.match_inputs(workload, inputs)
    return Described(workload, inputs)


def _function(kind: str, direction: str) -> TensorFunction:
    """Its arguments are the kind's own, the keywords that all share, and those of the pass."""
    leading, text = _FORMS[kind]
    parts = (leading, _keywords, _forward_only) if direction == FORWARD else (_backward_only, leading, _keywords)
    parameters = [one for part in parts for one in inspect.signature(part).parameters.values()]
    signature = inspect.Signature(sorted(parameters, key=lambda one: one.kind))

    def describe(*args: Any, **keywords: Any) -> Described:
        bound = signature.bind(*args, **keywords)
        bound.apply_defaults()
        return _described(kind, direction, dict(bound.arguments))

    vars(describe)["__signature__"], describe.__doc__ = signature, text if direction == FORWARD else _GRADIENTS
    return TensorFunction(f"{kind}_norm" + "_backward" * (direction == BACKWARD), describe)


forward, backward = ([_function(kind, direction) for kind in KINDS] for direction in (FORWARD, BACKWARD))
