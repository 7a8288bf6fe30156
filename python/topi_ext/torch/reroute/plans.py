"""A tape as the plain data that `native/plan.h` reads.

Tensors are numbered as they appear: those among the call's arguments, and then each step's results.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ...kernels.builder import row_major
from ...runtime.c_call import CFunction
from ..kernel import Kernel
from ..tape import Step, Tape
from ..tensors import format_for

_MANY_BOXES = 1 << 20  # Shapes for one box and for these show which first axes grow with the boxes, and how fast.
_FORMATS = {torch.contiguous_format: 0, torch.channels_last: 2, torch.channels_last_3d: 3}  # As c10 numbers them.


def plan_of(tape: Tape, arguments: Sequence[Any], result: Any) -> dict[str, Any] | None:
    """None if some tensor was made off the tape, or came as two arguments."""
    given = [value for value in _flat(arguments) if isinstance(value, Tensor)]
    if len(set(map(id, given))) < len(given):
        return None
    writer = _Writer(given)
    try:
        steps = [writer.step(step) for step in tape.steps]
        return {"steps": steps, "results": writer.values(result if isinstance(result, tuple) else [result])}
    except KeyError:
        return None


def _flat(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from _flat(item)
    else:
        yield value


class _Writer:
    def __init__(self, given: Sequence[Tensor]) -> None:
        self._numbers, self._count = {id(None): -1}, 0
        self._number(given)

    def _number(self, tensors: Any) -> None:
        for tensor in _flat(tensors):
            if tensor is not None:
                self._numbers[id(tensor)] = self._count
            self._count += 1

    def numbers(self, tensors: Sequence[Tensor | None]) -> list[int]:
        return [self._numbers[id(tensor)] for tensor in tensors]

    def values(self, values: Sequence[Any]) -> list[dict[str, Any]]:
        return [self._value(value) for value in values]

    def _value(self, value: Any) -> dict[str, Any]:
        if isinstance(value, Tensor):
            return {"tensor": self._numbers[id(value)]}
        if isinstance(value, list | tuple) and any(isinstance(item, Tensor) for item in value):
            return {"tensors": self.numbers(value)}
        if isinstance(value, torch.dtype | torch.memory_format):
            return {"constant": _dtype_number(value) if isinstance(value, torch.dtype) else _FORMATS[value]}
        return {"constant": value}

    def step(self, step: Step) -> dict[str, Any]:
        kind, subject, arguments, keywords, result = step
        if kind == "node":
            fields = {"inputs": self.numbers(arguments), "steps": [self.step(one) for one in subject.steps]}
            fields |= {"outputs": self.numbers(result), "saved": self.numbers(subject.saved)}
            fields |= {"constant": self.numbers(subject.constant)}
            return {"kind": kind, "gradients": subject.gradients, **fields}
        if kind == "kernel":
            fields = {"inputs": self.numbers(arguments), **_kernel(subject)}
        else:
            fields = {
                "arguments": self.values(arguments),
                "keywords": dict(zip(keywords, self.values([*keywords.values()]))),
            }
        self._number(result)
        return {"kind": kind, "name": subject or "", **fields}


def _dtype_number(dtype: torch.dtype) -> int:
    return torch.ops.prim.dtype(torch.empty(0, dtype=dtype, device="meta"))


def _kernel(kernel: Kernel) -> dict[str, Any]:
    w, layouts = kernel.signature.workload, kernel.signature.layouts
    counted = [dataclasses.replace(w, rois=n) for n in (1, _MANY_BOXES)] if "boxes" in w.runtime_sizes else [w, w]
    few, many = (
        [*one.inputs, *one.outputs, *(spec.sized(one.runtime_sizes) for spec in kernel.scratch)] for one in counted
    )
    function, device = kernel.function, kernel.signature.device.index or 0
    return {
        "function": function.on_device(device) if isinstance(function, CFunction) else function,
        "formats": [_FORMATS[format_for(layout, len(spec.shape))] for layout, spec in zip(layouts, w.inputs)],  # type: ignore[index]
        "updated": kernel.signature.updated,
        "results": [
            {"shape": tuple(like.shape), "strides": like.stride(), "dtype": _dtype_number(like.dtype)}
            for like in kernel.results
        ],
        "operands": [
            {
                "shape": spec.shape,
                "strides": row_major(spec.shape),
                "dtype": spec.dtype,
                "boxes_per_row": 0 if spec.shape == grown.shape else _MANY_BOXES // grown.shape[0],
            }
            for spec, grown in zip(few, many)
        ],
    }
