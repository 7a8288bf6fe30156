"""Normalisation in a workload file. A layer norm's input is an image, whose channels it normalises."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from ...runtime.workload import LAYOUTS, Workload, accumulator
from .. import arguments
from ..operator import BACKWARD, FORWARD, Layer, Variant
from .workload import BATCH, GROUP, INSTANCE, KINDS, LAYER, NormWorkload

_SHARED = {"weight": True, "bias": True, "parameter_dtype": None, "eps": 1e-5, "residual": False, "activation": None}
_SHARED |= {"out_dtype": None, "out_layout": None}
_RUNNING = {"training": True, "momentum": 0.1}
_OWN: dict[str, dict[str, Any]] = {
    BATCH: {**_RUNNING, "track_running_stats": True},
    INSTANCE: {**_RUNNING, "track_running_stats": False},
}


def _usual_parameter_dtype(kind: str, dtype: str) -> str:
    """As PyTorch's own kernels take them."""
    return accumulator(dtype) if kind in _OWN else dtype


def _layer(kind: str) -> Layer:
    def workloads(layer: Mapping[str, Any], variant: Variant) -> list[Workload]:
        dtype = layer["parameter_dtype"] or _usual_parameter_dtype(kind, variant.dtype)
        dtype, training = arguments.float_dtype("parameter_dtype", dtype), layer.get("training", True)
        tracks = arguments.flag("track_running_stats", layer.get("track_running_stats", False)) or not training
        with arguments.renamed(num_groups="groups"):
            workload = NormWorkload.create(
                kind,
                arguments.integers("input", layer["input"], 1),
                variant.dtype,
                variant.layout,
                weight_dtype=dtype if arguments.flag("weight", layer["weight"]) else None,
                bias_dtype=dtype if arguments.flag("bias", layer["bias"]) else None,
                running_dtype=dtype if tracks else None,
                out_layout=layer["out_layout"] and arguments.one_of("out_layout", layer["out_layout"], LAYOUTS),
                **{name: layer[name] for name in ("groups", *_RUNNING) if name in layer},
                **{name: layer[name] for name in ("eps", "residual", "activation", "out_dtype")},
            )
        return [workload.for_pass(variant.pass_name)]

    def caller(functions: Any, layer: Mapping[str, Any]) -> Callable[..., Any]:
        return functools.partial(_call, kind, functions, layer)

    required, defaults = ("input", *["groups"] * (kind == GROUP)), _SHARED | _OWN.get(kind, {})
    passes = {FORWARD: (), BACKWARD: ("input", "weight", "bias", "residual")}
    return Layer(required, defaults, passes, workloads, caller=caller)


def _call(kind: str, functions: Any, layer: Mapping[str, Any], input: Any, residual: Any = None, **given: Any) -> Any:
    """On PyTorch's tensors. Its own functions take no epilogue, so there it follows."""
    to_last = (lambda image: image.movedim(1, -1)) if kind == LAYER else lambda image: image
    function, activation = getattr(functions, f"{kind}_norm"), layer["activation"]
    residual = None if residual is None else to_last(residual).to(input.dtype)
    if kind in _OWN:
        given = {"running_mean": None, "running_var": None, **given, "momentum": layer["momentum"]}
        given["training" if kind == BATCH else "use_input_stats"] = layer["training"]
    else:
        given |= {"num_groups": layer["groups"]} if kind == GROUP else {"normalized_shape": input.shape[1:2]}
    if "activation" in inspect.signature(function).parameters:
        result = function(to_last(input), **given, eps=layer["eps"], residual=residual, activation=activation)
    else:
        result = function(to_last(input), **given, eps=layer["eps"])
        result = result if residual is None else result + residual
        result = getattr(functions, activation)(result) if activation else result
    return result.movedim(-1, 1) if kind == LAYER else result


def entry(w: NormWorkload) -> tuple[str, dict[str, Any]]:
    op, fields = f"{w.kind}_norm", {name: getattr(w, name) for name in _SHARED}
    has_running = w.momentum is not None or not w.training
    dtype = (w.parameter_dtype if w.weight or w.bias else w.running_dtype) or w.dtype
    is_usual = dtype == _usual_parameter_dtype(w.kind, w.dtype) or not (w.weight or w.bias or has_running)
    fields["parameter_dtype"] = None if is_usual else dtype
    if w.kind in _OWN:
        fields["training"] = w.training
    if w.kind in _OWN and w.training and w.direction == FORWARD:
        fields |= {"track_running_stats": has_running} | ({"momentum": w.momentum} if has_running else {})
    changed = {name: value for name, value in fields.items() if value != LAYERS[op].defaults[name]}
    groups = {"groups": w.groups} if w.kind == GROUP else {}
    return w.direction, {"op": op, "input": [w.batch, w.channels, *w.size], **groups, **changed}


LAYERS = {f"{kind}_norm": _layer(kind) for kind in KINDS}
