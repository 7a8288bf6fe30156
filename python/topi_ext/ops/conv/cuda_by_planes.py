"""A channels-last convolution on channels-first copies, for a template whose work far outweighs them."""

import dataclasses

from tvm import te
from tvm.target import Target

from ...autotvm.space import ConfigEntity, require
from ...kernels.memory import VECTOR_BYTES
from ...kernels.pixel_rows import in_other_layout
from ...runtime.workload import CHANNELS_FIRST, CHANNELS_LAST, INT32_LIMIT
from ..epilogue import Reads, operand_kinds
from ..operator import BACKWARD_WEIGHT
from .bias_gradient import bias_gradient
from .rewrite import Rewrite, in_turns
from .workload import ConvWorkload


class ByPlanes(Rewrite):
    """It takes half of the batch at a time, so that its scratch stays below the tensors' size."""

    prefix = "by_planes"
    fuses = defers_to_shared = True

    def inner_workload(self, w: ConvWorkload) -> ConvWorkload:
        require(w.layout == w.result_layout == CHANNELS_LAST, "gains only on channels-last images")
        require(w.nbytes <= INT32_LIMIT, "would copy too much")
        return dataclasses.replace(_part(w), layout=CHANNELS_FIRST)

    def compute(self, cfg: ConfigEntity, workload: ConvWorkload, target: Target, *inputs: te.Tensor) -> list[te.Tensor]:
        part, out = _part(workload), workload.outputs[0]
        if part is workload:
            return _OnCopies(self.inner).compute(cfg, workload, target, *inputs)
        program = _OnCopies(self.inner).program(cfg, part, target)
        if workload.direction != BACKWARD_WEIGHT:
            whole = [place for place, is_image in enumerate(_are_images(workload)) if not is_image]
            return [in_turns(program, 2, inputs, out, whole)]
        halves = in_turns(
            program, 2, inputs, part.outputs[0]._replace(name=f"{out.name}_halves", shape=(2, *out.shape))
        )
        total = te.compute(out.shape, lambda *at: (halves(0, *at) + halves(1, *at)).astype(out.dtype), out.name)
        return [total, *bias_gradient(workload, inputs)]


class _OnCopies(Rewrite):
    prefix = ByPlanes.prefix

    def compute(self, cfg: ConfigEntity, workload: ConvWorkload, target: Target, *inputs: te.Tensor) -> list[te.Tensor]:
        inner = dataclasses.replace(workload, layout=CHANNELS_FIRST)
        copies = (
            in_other_layout(tensor, CHANNELS_LAST, f"{inner.op}_{spec.name}_planes") if is_image else tensor
            for tensor, spec, is_image in zip(inputs, inner.inputs, _are_images(inner))
        )
        outs = self.inner.compute(cfg, inner, target, *copies)
        is_image = workload.direction != BACKWARD_WEIGHT
        return [in_other_layout(outs[0], CHANNELS_FIRST, f"{inner.op}_rows")] if is_image else outs


def _are_images(w: ConvWorkload) -> list[bool]:
    """For each input."""
    return [True, w.direction == BACKWARD_WEIGHT, *(kind is Reads.IMAGE for kind in operand_kinds(w.epilogue))]


def _part(w: ConvWorkload) -> ConvWorkload:
    """The workload itself, if its batch has no halves that are aligned."""
    images = [spec for spec, is_image in zip(w.inputs, _are_images(w)) if is_image]
    images += w.outputs[: w.direction != BACKWARD_WEIGHT]
    if w.batch % 2 or any(spec.nbytes % (2 * VECTOR_BYTES) for spec in images):
        return w
    sums = dict(out_dtype="float32", bias_gradient=None) if w.direction == BACKWARD_WEIGHT else {}
    return dataclasses.replace(w, batch=w.batch // 2, **sums)  # type: ignore[arg-type]
