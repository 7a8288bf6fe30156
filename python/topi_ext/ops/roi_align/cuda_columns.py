"""Forward by columns of bins: the knobs of `column_block.py`."""

import math

from tvm import te
from tvm.target import Target

from ...autotvm.space import ConfigEntity, require
from ...kernels import builder as k
from ...kernels.memory import vector_width
from ...kernels.resources import MULTIPROCESSORS, launch_features, set_default
from ...runtime.workload import CHANNELS_LAST, INT32_ELEMENTS, itemsize
from .column_block import ColumnsKernel
from .scheduled import RoiTemplate
from .workload import RoiAlignWorkload

CACHED_BYTES = 12 << 20  # One image's maps that stay in the L2 while the output streams through it.


class Columns(RoiTemplate):
    name = "roi_align_columns.cuda"
    resizable = True

    def define_knobs(self, cfg: ConfigEntity, workload: RoiAlignWorkload, target: Target) -> None:
        require(workload.dtype != "float64", "has float32 tables")
        require(workload.batch > 0, "takes no empty batch")
        require(not workload.weighted_corners, "takes the maximum of whole samples only")
        (height, width), channels = workload.out_size, workload.channels
        last, full = workload.layout == CHANNELS_LAST, vector_width(workload.dtype, channels)
        vectors = [full, max(1, full // 2)] if last else [math.gcd(n, channels) for n in (8, 4)]
        cfg.define_knob("vector", vectors)  # Channels of a thread.
        lanes = [n for n in (8, 16, 32, 4) if n < 2 * channels // min(vectors) and n * width <= 512]
        cfg.define_knob("lanes", lanes or [1])  # Threads that share a column.
        cfg.define_knob("parts", [n for n in (1, 2, 4) if n == 1 or 3 * n <= height])  # Pieces of a column.
        cfg.define_knob("order", [0, 1])  # 1 takes a slice through all boxes before the next slice.
        cfg.define_knob("copied", [0] if last or workload.mode == "max" else [0, 1])  # 1 reads channels-last copies.
        image_bytes = sum(spec.nbytes for spec in workload.maps("data")) // workload.batch
        first = {
            "vector": 4 if workload.mode == "max" else full,
            "lanes": 16 if width <= 8 or (last and channels >= 512) else 8,
            "parts": 1 if height <= 8 or (last and channels >= 512) else 2,
            "order": int(image_bytes > CACHED_BYTES),
        }
        set_default(self, cfg, workload, target, self._define_method(cfg, workload, first))

    def _define_method(self, cfg: ConfigEntity, w: RoiAlignWorkload, first: dict[str, int]) -> list[dict[str, int]]:
        """Declares the knobs of the walk down a column. Gives the wishes for the default, from the `first`."""
        cfg.define_knob("taps", [4, 3] if w.mode == "avg" else [4])  # Pixels of a row loaded together.
        cfg.define_knob("staged", [0] if w.layout == CHANNELS_LAST or w.mode == "max" else [1, 0])
        return [first, {"lanes": 1, "parts": 1}, {"staged": 0}]

    def _kernel(self, cfg: ConfigEntity, w: RoiAlignWorkload, target: Target) -> ColumnsKernel:
        return ColumnsKernel(w, cfg, target, cfg["taps"].val, cfg["staged"].val)

    def features(self, cfg: ConfigEntity, workload: RoiAlignWorkload, target: Target) -> dict[str, float]:
        kernel = self._kernel(cfg, workload, target)
        fits = sum(spec.size for spec in workload.maps("data")) <= INT32_ELEMENTS
        require(
            not kernel.copies or bool(kernel.staged and fits), "copies only maps of 32-bit size, for a staged result"
        )
        # Legality is that of one box. The features count as many as are timed.
        found = launch_features(target, kernel.groups, kernel.threads, kernel.shared_bytes, kernel.registers)
        waves = workload.rois * kernel.groups / (MULTIPROCESSORS * kernel.resident)
        return {
            **found,
            "waves": waves,
            "last_wave_use": waves / math.ceil(waves),
            "resident_threads": kernel.resident * kernel.threads * min(1.0, waves),
            "resident_shared_bytes": kernel.resident * kernel.shared_bytes,
            "thread_use": kernel.lanes * workload.out_size[1] / kernel.team,
            "channel_use": workload.channels / (kernel.groups * kernel.slice),
            "slice_bytes": kernel.slice * itemsize(workload.dtype),
            "bins_per_thread": kernel.rows,
        }

    def compute(
        self, cfg: ConfigEntity, workload: RoiAlignWorkload, target: Target, *inputs: te.Tensor
    ) -> list[te.Tensor]:
        kernel, boxes = self._kernel(cfg, workload, target), inputs[-1].shape[0]
        outputs = workload.pooled(workload.op, boxes)
        written = [*outputs, *(spec for copy in kernel.copies for spec in copy.scratch(workload.batch))]
        made = k.extern(workload.op, inputs, written, lambda *arrays: kernel.emit(k.cast(boxes, "int32"), arrays))
        return made[: len(outputs)]
