"""What the definitions share: the names of their stages, and the stages that change a dtype."""

from collections.abc import Sequence

from tvm import te

from ..runtime.workload import Workload


def stage_name(workload: Workload, role: str) -> str:
    return f"{workload.op}_{role}"


def converted(tensor: te.Tensor, dtype: str, name: str) -> te.Tensor:
    return te.compute(tensor.shape, lambda *index: tensor(*index).astype(dtype), name)


def without_bfloat16(tensors: Sequence[te.Tensor]) -> list[te.Tensor]:
    """TVM's CPU back end misreads it in an extern stage, and in a reduction to two values."""
    return [converted(one, "float32", f"{one.name}_wide") if one.dtype == "bfloat16" else one for one in tensors]
