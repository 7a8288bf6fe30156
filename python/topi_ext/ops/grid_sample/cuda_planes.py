"""The forward pass for scattered points on a channels-first image, whose planes go through shared memory.

Read in place, each point would fetch two whole sectors of every plane from the L2, for a few bytes of each.
"""

from typing import NamedTuple

from tvm import te
from tvm.target import Target

from ...autotvm.implementation import Template
from ...autotvm.space import ConfigEntity, require
from ...kernels import builder as k
from ...kernels.builder import Array
from ...kernels.memory import commit_copies, copy_async, vector_width, wait_for_copies
from ...kernels.resources import MULTIPROCESSORS, launch_features, resident_blocks, set_default
from ...kernels.sampling import total
from ...runtime.workload import CHANNELS_FIRST, itemsize
from .geometry import BICUBIC
from .samplers import Sampled, Samplers, require_kernel_dtypes
from .workload import GridSampleWorkload

_REGISTERS = 32
_BANDS = (1, 2, 3, 4, 6, 8)
_BAND_BYTES = 110 << 10  # Two blocks then share a multiprocessor, and one samples while the other loads.
_SECTOR_BYTES = 32
_BYTES_A_POINT = 3  # Looking at a point takes as long as this design saves on so many bytes of a plane.


class _Bands(NamedTuple):
    """A band owns the points whose upper pixels lie in it, and holds one more row for their lower ones."""

    owned: int
    held: int
    blocks: int

    @classmethod
    def of(cls, w: GridSampleWorkload, count: int) -> "_Bands":
        height, width = w.size
        rows = k.ceil_div(height, count)
        return cls(rows * width, min(rows + 1, height) * width, w.batch * w.channels * k.ceil_div(height, rows))


def planes_pay(w: GridSampleWorkload) -> bool:
    """The points are enough to touch most of a plane, and few enough for each band to go through them all."""
    plane = w.volume * itemsize(w.dtype)
    looked_at = w.samples * k.ceil_div(plane, _BAND_BYTES)
    is_scattered = Samplers.usual_rows(w) == 1 and w.batch * w.channels >= 2 * MULTIPROCESSORS
    return is_scattered and _BYTES_A_POINT * looked_at <= plane <= 2 * _SECTOR_BYTES * w.samples


class Planes(Template):
    """A block takes one of the `bands` of rows of one plane."""

    name = "grid_sample_planes.cuda"
    fuses = defers_to_shared = True

    def define_knobs(self, cfg: ConfigEntity, workload: GridSampleWorkload, target: Target) -> None:
        w = workload
        require_kernel_dtypes(w)
        require(len(w.size) == 2 and w.mode != BICUBIC, "takes bilinear and nearest sampling in 2-D")
        require(w.layout == w.result_layout == CHANNELS_FIRST, "takes channels first")
        require(w.size[1] * itemsize(w.dtype) % 4 == 0, "copies whole words")
        cfg.define_knob("bands", [count for count in _BANDS if count <= w.size[0]])
        cfg.define_knob("threads", [1024, 512, 256])
        wishes = ({"bands": count, "threads": max(w.samples // 4, 256)} for count in _BANDS)
        set_default(self, cfg, w, target, wishes, resident=2)

    def features(self, cfg: ConfigEntity, workload: GridSampleWorkload, target: Target) -> dict[str, float]:
        bands = _Bands.of(workload, cfg["bands"].val)
        shared = k.shared_bytes((bands.held, workload.dtype))
        return launch_features(target, bands.blocks, cfg["threads"].val, shared, _REGISTERS)

    def compute(
        self, cfg: ConfigEntity, workload: GridSampleWorkload, target: Target, *inputs: te.Tensor
    ) -> list[te.Tensor]:
        w, bands, threads = workload, _Bands.of(workload, cfg["bands"].val), cfg["threads"].val
        vector, planes = vector_width(w.dtype, w.size[1]), w.batch * w.channels
        resident = resident_blocks(target, threads, k.shared_bytes((bands.held, w.dtype)), _REGISTERS)

        def body(data: Array, grid: Array, out: Array) -> None:
            with k.launch(bands.blocks, threads, resident) as (block, thread):
                (band,) = k.shared((bands.held, w.dtype))
                plane, number = map(k.held, k.unravel(block, [planes, bands.blocks // planes]))
                first, image = k.held(number * bands.owned), k.held(k.divide(plane, w.channels)[0])
                for item in k.shared_out(bands.held // vector, thread, threads):
                    with k.when((pixel := first + item * vector) < w.volume):
                        copy_async(band, item * vector, data, data.offset([plane, pixel], [w.volume, 1]), vector, True)
                commit_copies()
                wait_for_copies()
                k.barrier()
                for sample in k.shared_out(w.samples, thread, threads):
                    corners = Sampled(w, grid, k.held(image * w.samples + sample)).corners()
                    with k.when(k.within(corners[0].pixel - first, bands.owned)):
                        values = (
                            k.select(one.inside, k.cast(band[one.pixel - first], "float32"), 0.0) for one in corners
                        )
                        sampled = total(one.weight * value for one, value in zip(corners, values))
                        out[out.offset([plane, sample], [w.samples, 1])] = sampled

        return k.extern(w.op, inputs, w.outputs, body)
