"""The commands that look at the chosen kernels: compile, check and explain."""

import argparse
import concurrent.futures
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tvm.target import Target

from .. import strategy
from ..autotvm.dispatch import workspace_limit
from ..autotvm.space import ConfigEntity
from ..autotvm.trial import reference_error
from ..autotvm.workers import WorkerPool, cores, last_line
from ..runtime.build import cuda_source
from ..runtime.cache import Library, cache_folder
from ..runtime.target import is_cuda, local_device
from ..runtime.workload import Workload
from .output import Table, progress
from .workload_file import LayerPass, distinct_workloads

_CHECKERS = 4  # Each holds several float64 copies of a layer's tensors.


def _library(workload: Workload, target: str, config: ConfigEntity) -> Library:
    return strategy.create_task(workload, Target(target)).library(config)


def _error(workload: Workload, target: str, config: ConfigEntity) -> float:
    return reference_error(workload, target, _library(workload, target, config))


def _in_workers(
    verb: str, job: Callable[..., Any], rows: Sequence[LayerPass], target: Target, most: int | None = None
) -> Iterator[tuple[str, Workload, ConfigEntity, concurrent.futures.Future]]:
    """Runs `job` on each workload's chosen config, and yields the finished jobs in order."""
    labels = distinct_workloads(rows)
    configs = {workload: strategy.select_implementation(workload, target)[1].config for workload in labels}
    pool = WorkerPool(min(cores(), most or len(labels)))
    try:
        jobs = {workload: pool.submit(job, workload, str(target), config) for workload, config in configs.items()}
        with progress(verb, len(jobs)) as advance:
            for workload, future in jobs.items():
                concurrent.futures.wait([future])
                advance(1)
                yield labels[workload], workload, configs[workload], future
    finally:
        pool.close()


def compile_all(rows: Sequence[LayerPass], target: Target, args: argparse.Namespace) -> int:
    table, failures = Table([*distinct_workloads(rows).values()], ("implementation", -24), ("", -1)), 0
    for label, _, config, job in _in_workers("compiling", _library, rows, target):
        error = job.exception()
        failures += bool(error)
        table.add(label, config.implementation, f"FAILED: {last_line(error)}" if error else "ready")
    print(f"{failures} failed" if failures else f"The kernels are in {cache_folder()}")
    return int(failures > 0)


def check(rows: Sequence[LayerPass], target: Target, args: argparse.Namespace) -> int:
    local_device(target)
    columns = (("implementation", -24), ("error", 8), ("allowed", 8), ("", -1))
    table, failures = Table([*distinct_workloads(rows).values()], *columns), 0
    for label, workload, config, job in _in_workers("checking", _error, rows, target, _CHECKERS):
        if error := job.exception():
            found, verdict = "", f"FAILED: {last_line(error)}"
        else:
            found, verdict = f"{job.result():.1e}", "right" if job.result() <= workload.tolerance else "WRONG"
        failures += verdict != "right"
        table.add(label, config.implementation, found, f"{workload.tolerance:.1e}", verdict)
    print(f"{failures} failed" if failures else "All are right")
    return int(failures > 0)


def explain(rows: Sequence[LayerPass], target: Target, args: argparse.Namespace) -> int:
    if args.source and not is_cuda(target):
        raise ValueError("--source shows CUDA, so it needs a CUDA target: add --target sm_90, for example")
    for workload, label in distinct_workloads(rows).items():
        old_limit = strategy.set_workspace_limit(limit := args.workspace_limit or workspace_limit())
        try:
            task, (config, reason) = strategy.select_implementation(workload, target)
        finally:
            strategy.set_workspace_limit(old_limit)
        program = task.program(config)
        lines = {
            "workload": workload.key,
            "device": task.device,
            "chosen": config,
            "why": reason,
            "workspace": f"{task.workspace(config):,} bytes; the limit is {'none' if limit is None else f'{limit:,}'}",
        }
        print(label, *(f"  {name:10}{text}" for name, text in lines.items()), sep="\n")
        for template, plevel in strategy.get_strategy(workload, target).implementations:
            space = task.config_space.spaces.get(template.name)
            if space is not None and not task.is_legal(space.default):
                state = "declines this workload"
            elif space is not None:
                state = f"{len(space):,} configs; the default's workspace is {task.workspace(space.default):,} bytes"
            else:
                state = f"does not apply: it {task.declined[template.name]}"
            print(f"  plevel {plevel:<2} {template.name}: {state}")
        if args.schedule:
            print(program.func.script())
        if args.source:
            print(cuda_source(program.func, target))
    return 0
