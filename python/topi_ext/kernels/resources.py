"""What a launch asks of the GPU: the limits that make a config illegal, and features for the cost model."""

from collections.abc import Iterable, Mapping
from typing import Any

from tvm.target import Target

from ..autotvm.implementation import Template
from ..autotvm.space import ConfigEntity, InstantiationError, require
from ..runtime.target import capability, shared_memory_limit
from ..runtime.workload import INT32_LIMIT

# An H100's. Other chips get the same features, and their own logs correct for the difference.
MULTIPROCESSORS = 132
REGISTER_FILE = 65536


def launch_features(
    target: Target, blocks: int, threads: int, shared: int, registers: int, resident: int = 0
) -> dict[str, float]:
    """Raises `InstantiationError` if the launch cannot run, or would spill most of its `registers`.

    `resident` is its launch bound, if it has one.
    """
    require(threads <= 1024, "needs over 1024 threads")
    require(0 < blocks * threads <= INT32_LIMIT, "needs an empty or too large grid")
    require(shared <= shared_memory_limit(target), "needs too much shared memory")
    require(registers <= min(255, REGISTER_FILE // threads), "needs too many registers")
    resident = resident or resident_blocks(target, threads, shared, registers)
    waves = blocks / (MULTIPROCESSORS * resident)
    return {
        "threads": threads,
        "shared_bytes": shared,
        "registers": registers,
        "resident_blocks": resident,
        "resident_threads": resident * threads * min(1.0, waves),
        "waves": waves,
        "last_wave_use": waves / -(-waves // 1),
    }


def resident_blocks(target: Target, threads: int, shared: int, registers: int) -> int:
    """How many blocks fit on a multiprocessor. As a launch bound, it keeps a thread to about `registers`."""
    warps = -(-threads // 32)
    most_warps = REGISTER_FILE // 4 // (32 * (-(-registers // 8) * 8)) * 4  # Each scheduler has its own quarter.
    by_shared = (shared_memory_limit(target) + 1024) // (shared + 1024)
    hopper_like = capability(target) in (80, 90, 100, 103)
    return max(1, min(32 if hopper_like else 16, min(most_warps, 64 if hopper_like else 32) // warps, by_shared))


def set_default(
    template: Template,
    cfg: ConfigEntity,
    workload: Any,
    target: Target,
    wishes: Iterable[Mapping[str, Any]],
    resident: int = 1,
) -> None:
    """Makes a wish the default, each value rounded to its knob's nearest candidate. Later wishes add to earlier ones.

    It is the first that leaves room for `resident` blocks on a multiprocessor, or else the first legal one.
    If none is legal, the template does not apply.
    """
    if not cfg.is_fallback:
        return
    legal, reason = [], None
    for wish in wishes:
        for name, value in wish.items():
            cfg[name] = min(cfg.knobs[name], key=lambda candidate: abs(candidate - value))
        try:
            if template.features(cfg, workload, target).get("resident_blocks", resident) >= resident:
                return
            legal.append(dict(cfg.values))
        except InstantiationError as error:
            reason = str(error)  # The exception would hold every caller's frame, and so its tensors.
    require(bool(legal), f"{reason}, even in its smallest config")
    cfg.values.update(legal[0])
