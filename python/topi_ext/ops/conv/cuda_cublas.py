"""A pointwise convolution as a matrix product by cuBLAS.

cuDNN mostly runs the same kernels for it, but takes the host longer to launch them.
"""

import math
from collections.abc import Iterator
from typing import Any

from tvm import te
from tvm.target import Target

from ...autotvm.implementation import Loaded, Template
from ...autotvm.space import ConfigEntity, InstantiationError, require
from ...contrib import cublas
from ...contrib.cublas import Matrix, Product
from ...runtime.workload import CHANNELS_FIRST, INT32_LIMIT
from ..operator import BACKWARD_WEIGHT, FORWARD
from .workload import ConvWorkload


class Cublas(Template):
    name = "conv_cublas.cuda"
    cacheable = False  # Its workspace depends on cuBLAS's version.
    library = "cuBLAS"

    def define_knobs(self, cfg: ConfigEntity, workload: ConvWorkload, target: Target) -> None:
        product_of(workload)
        if reason := cublas.why_unavailable(target):
            raise InstantiationError(reason)
        cfg.define_knob("algorithm", range(cublas.MOST_ALGORITHMS))

    def features(self, cfg: ConfigEntity, workload: ConvWorkload, target: Target) -> dict[str, float]:
        sizes, rank = _workspaces(workload), cfg["algorithm"].val
        require(rank < len(sizes), "cuBLAS suggests no such algorithm")
        return {"cublas_workspace": sizes[rank]}

    def workspace_reductions(
        self, cfg: ConfigEntity, workload: ConvWorkload, target: Target
    ) -> Iterator[dict[str, Any]]:
        return iter(self.engines(workload, cublas.MOST_ALGORITHMS))

    def loads_at_once(self, workload: ConvWorkload) -> bool:
        return True

    def load(self, cfg: ConfigEntity, workload: ConvWorkload) -> Loaded:
        return cublas.load(product_of(workload), cfg["algorithm"].val)

    def engines(self, workload: ConvWorkload, most: int) -> list[dict[str, Any]]:
        return [{"algorithm": rank} for rank in range(min(most, len(_workspaces(workload))))]

    def compute(self, cfg: ConfigEntity, workload: ConvWorkload, target: Target, *inputs: te.Tensor) -> list[te.Tensor]:
        return [cublas.multiply(product_of(workload), cfg["algorithm"].val, inputs, *workload.outputs)]


def _workspaces(workload: ConvWorkload) -> list[int]:
    try:
        return cublas.workspaces(product_of(workload))
    except cublas.CublasError:
        return []


def product_of(w: ConvWorkload) -> Product:
    """Raises `InstantiationError` unless the pass is a product of its two inputs, as they lie."""
    is_pointwise = {*w.kernel, *w.stride} == {1} and not any(map(any, w.padding))
    require(is_pointwise and w.groups == 1, "takes only a dense filter of one tap, with no stride or padding")
    require(w.batch > 0, "takes no empty batch")
    require(
        w.dtype in ("float16", "bfloat16", "float32") and not w.out_dtype, "sums in float32, with no other out_dtype"
    )
    require(w.kernel_layout != "KIO", "takes a filter with its outputs first")
    require(max(spec.size for spec in (*w.inputs, *w.outputs)) <= INT32_LIMIT, "takes under 2^31 elements")
    pixels, read = math.prod(w.size), w.in_channels if w.direction == FORWARD else w.out_channels
    kernel = Matrix(1, w.out_channels, w.in_channels)
    if w.layout == CHANNELS_FIRST and pixels > 1:
        require(w.direction != BACKWARD_WEIGHT, "cannot sum over a batch of channels-first images")
        images = Matrix(0, read, pixels, batched=True)
        return Product(kernel._replace(transposed=w.direction != FORWARD), images, w.batch, w.dtype, w.tf32)
    rows = Matrix(0, w.batch * pixels, read)
    if w.direction == BACKWARD_WEIGHT:
        return Product(rows._replace(transposed=True), Matrix(1, rows.rows, w.in_channels), 1, w.dtype, w.tf32)
    return Product(rows, kernel._replace(transposed=w.direction == FORWARD), 1, w.dtype, w.tf32)
