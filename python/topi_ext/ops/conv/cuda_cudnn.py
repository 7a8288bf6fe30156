"""cuDNN as one more implementation."""

import dataclasses
import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any

from tvm import te
from tvm.target import Target

from ...autotvm.implementation import Loaded, Template
from ...autotvm.space import ConfigEntity, InstantiationError, OpenChoices, require
from ...contrib import cudnn, cudnn_timing
from ...runtime.workload import CHANNELS_LAST, INT32_LIMIT
from ..arguments import channels_first
from ..operator import BACKWARD_WEIGHT
from .workload import ConvWorkload

_ENGINES_TRIED = 10  # As many as PyTorch's benchmark mode tries.
_log = logging.getLogger(__name__)


class Cudnn(Template):
    name = "conv_cudnn.cuda"
    cacheable = False  # Its workspace depends on cuDNN's version.
    library, calls_python = "cuDNN", True

    def define_knobs(self, cfg: ConfigEntity, workload: ConvWorkload, target: Target) -> None:
        if reason := cudnn.why_unavailable(target):
            raise InstantiationError(reason)
        require(workload.batch > 0, "takes no empty batch")
        require(workload.dtype != "float64", "has no float64 form")
        require(workload.out_dtype is None or workload.dtype == "int8", "takes no other out_dtype")
        require(all(before == after for before, after in workload.padding), "takes no asymmetric padding")
        require(
            max(spec.size for spec in (*workload.inputs, *workload.outputs)) <= INT32_LIMIT, "takes under 2^31 elements"
        )
        cfg.define_knob("engine", OpenChoices(cudnn.HEURISTIC, lambda: _engine_names(workload)[1:]))

    def features(self, cfg: ConfigEntity, workload: ConvWorkload, target: Target) -> dict[str, float]:
        try:
            return {"cudnn_workspace": cudnn.workspace(_problem(workload), cfg["engine"].val)}
        except cudnn.CudnnError as error:
            _log.warning("%s; moving on to the next implementation", error)
            raise InstantiationError(str(error)) from error

    def workspace_reductions(
        self, cfg: ConfigEntity, workload: ConvWorkload, target: Target
    ) -> Iterator[dict[str, Any]]:
        return ({"engine": name} for name in _engine_names(workload, 4 * _ENGINES_TRIED))

    def loads_at_once(self, workload: ConvWorkload) -> bool:
        return _native(workload) == workload

    def load(self, cfg: ConfigEntity, workload: ConvWorkload) -> Loaded:
        return cudnn.load(_problem(workload), cfg["engine"].val)

    def engines(self, workload: ConvWorkload, most: int) -> list[dict[str, Any]]:
        return [{"engine": name} for name in _engine_names(workload, most)]

    def names_its_engine(self, cfg: ConfigEntity, workload: ConvWorkload) -> bool:
        return cudnn.has_engine(_problem(workload), cfg["engine"].val)

    def fastest_engine(self, cfg: ConfigEntity, workload: ConvWorkload, limit: int | None) -> dict[str, Any] | None:
        name = cudnn_timing.fastest(_problem(workload), _ENGINES_TRIED, limit, workload.tolerance)
        return {"engine": name} if name else None

    def compute(self, cfg: ConfigEntity, workload: ConvWorkload, target: Target, *inputs: te.Tensor) -> list[te.Tensor]:
        native, (first, second) = _native(workload), inputs
        (out,) = native.outputs
        if native == workload:
            return [cudnn.convolve(_problem(native), cfg["engine"].val, inputs, out)]
        if workload.direction != BACKWARD_WEIGHT:
            second = _rearranged(second, workload, native, native.inputs[1].shape, f"{out.name}_kernel")
            return [cudnn.convolve(_problem(native), cfg["engine"].val, [first, second], out)]
        gradient = cudnn.convolve(_problem(native), cfg["engine"].val, inputs, out._replace(name=f"{out.name}_native"))
        return [_rearranged(gradient, native, workload, workload.outputs[0].shape, out.name)]


def _engine_names(workload: ConvWorkload, most: int = _ENGINES_TRIED) -> list[str]:
    try:
        return [name for name, _ in cudnn.engines(_problem(workload), most)]
    except cudnn.CudnnError:
        return []


def _native(w: ConvWorkload) -> ConvWorkload:
    """The workload with a kernel that cuDNN can read: not flipped, and laid out as the images are."""
    wanted = "OKI" if w.layout == CHANNELS_LAST else "OIK"
    same_memory = w.kernel_layout != "KIO" and 1 in (w.in_channels, math.prod(w.kernel))
    return dataclasses.replace(w, kernel_layout=w.kernel_layout if same_memory else wanted, flip=False)


def _rearranged(kernel: te.Tensor, old: ConvWorkload, new: ConvWorkload, shape: Sequence[int], name: str) -> te.Tensor:
    return te.compute(shape, lambda *index: kernel(*old.kernel_index(*new.kernel_coordinates(index))), name)


def _problem(w: ConvWorkload) -> cudnn.Problem:
    def widened(values: Sequence[int], missing: int, at: int = 0) -> tuple[int, ...]:
        """cuDNN has no 1-D form."""
        return (*values[:at], *[missing] * (len(w.size) == 1), *values[at:])

    kernel = (w.groups * w.out_channels, w.in_channels, *w.kernel)
    is_kernel = (False, w.direction != BACKWARD_WEIGHT, w.direction == BACKWARD_WEIGHT)
    specs = zip((*w.inputs, *w.outputs), is_kernel)
    return cudnn.Problem(
        w.direction,
        tuple(widened(kernel if flag else channels_first(w.layout, spec.shape), 1, at=2) for spec, flag in specs),
        w.layout == CHANNELS_LAST,
        widened(w.stride, 1),
        widened([before for before, _ in w.padding], 0),
        widened(w.dilation, 1),
        w.dtype,
        w.outputs[0].dtype,
        w.tf32,
        w.deterministic,
    )
