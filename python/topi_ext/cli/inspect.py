"""The commands that look at the chosen kernels: compile, check and explain."""

import argparse
import contextlib
import functools
import itertools
import warnings
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import Future

from tvm.target import Target

from .. import strategy
from ..autotvm.dispatch import Choice, DispatchContext, workspace_limit
from ..autotvm.fallback import first_that_builds
from ..autotvm.implementation import Template
from ..autotvm.space import ConfigEntity
from ..autotvm.task import Task
from ..autotvm.trial import reference_error
from ..autotvm.workers import WorkerPool, cores, last_line
from ..runtime.build import cuda_source
from ..runtime.cache import Library, cache_folder
from ..runtime.faults import MachineError
from ..runtime.target import is_cuda, local_device
from ..runtime.workload import INT32_LIMIT, Workload
from .output import REST_BY_ONLY, Table, if_interrupted, print_fitted, progress
from .workload_file import LayerPass, distinct_workloads

_CHECKERS = 4  # Each holds several float64 copies of a layer's tensors.


def require_indexable(rows: Sequence[LayerPass], target: Target) -> None:
    """Few shapes past 2^31 elements have no kernel. This names the layer, before any work is done."""
    for workload, label in distinct_workloads(rows).items():
        if (largest := max(spec.size for spec in (*workload.inputs, *workload.outputs))) > INT32_LIMIT:
            try:
                task = strategy.create_task(workload, target)
                with warnings.catch_warnings(action="ignore"):
                    first_that_builds([Choice(config, "") for config in task.defaults()], task.program)
            except ValueError as error:
                raise ValueError(f"{label}, with a tensor of {largest:,} elements: {last_line(error)}") from None


def _library(workload: Workload, target: str, template: Template, config: ConfigEntity) -> Library:
    return Task(workload, Target(target), [template]).library(config)


def _built(
    pool: WorkerPool, workloads: Collection[Workload], target: Target
) -> Iterator[tuple[ConfigEntity, Library | Exception]]:
    """For each workload in turn, the best config that builds and its library, or else the best and its error."""
    tasks = {workload: strategy.create_task(workload, target) for workload in workloads}
    choices = [DispatchContext.current.choices(task) for task in tasks.values()]
    firsts = [next(ranked) for ranked in choices]

    @functools.cache
    def job(workload: Workload, config: ConfigEntity) -> Future[Library]:
        return pool.submit(_library, workload, str(target), tasks[workload].templates[config.implementation], config)

    def build(workload: Workload, config: ConfigEntity) -> Library:
        return job(workload, config).result()

    for workload, first in zip(workloads, firsts):  # On all cores at once.
        job(workload, first.config)
    for workload, first, others in zip(workloads, firsts, choices):
        try:
            choice, library = first_that_builds(itertools.chain([first], others), functools.partial(build, workload))
        except MachineError:
            raise
        except Exception as error:
            yield first.config, error
        else:
            yield choice.config, library


@if_interrupted("the same command resumes, since the kernels that are ready stay in the cache")
def compile_all(rows: Sequence[LayerPass], target: Target, args: argparse.Namespace) -> int:
    labels = distinct_workloads(rows, fused=True)
    table, failures = Table([*labels.values()], ("implementation", -24), ("", -1)), 0
    with contextlib.closing(WorkerPool(cores())) as pool, progress("compiling", len(labels)) as advance:
        for label, (config, built) in zip(labels.values(), _built(pool, labels, target)):
            failures += isinstance(built, Exception)
            table.add(
                label, config.implementation, f"FAILED: {last_line(built)}" if isinstance(built, Exception) else "ready"
            )
            advance(1)
    print(f"{failures} failed" if failures else f"The kernels are in {cache_folder()}")
    return int(failures > 0)


@if_interrupted(REST_BY_ONLY)
def check(rows: Sequence[LayerPass], target: Target, args: argparse.Namespace) -> int:
    local_device(target)
    columns = (("implementation", -24), ("error", 8), ("allowed", 8), ("", -1))
    labels = distinct_workloads(rows)
    table, failures = Table([*labels.values()], *columns), 0
    with contextlib.closing(WorkerPool(min(cores(), _CHECKERS))) as pool, progress("checking", len(labels)) as advance:
        jobs = []
        for workload, (config, built) in zip(labels, _built(pool, labels, target)):
            job: Future[float] = Future()
            if isinstance(built, Exception):
                job.set_exception(built)
            else:
                job = pool.submit(reference_error, workload, str(target), built)
            jobs.append((config, job))
        for (workload, label), (config, job) in zip(labels.items(), jobs):
            if isinstance(error := job.exception(), MachineError):
                raise error
            if error:
                found, verdict = "", f"FAILED: {last_line(error)}"
            else:
                found, verdict = f"{job.result():.1e}", "right" if job.result() <= workload.tolerance else "WRONG"
            failures += verdict != "right"
            table.add(label, config.implementation, found, f"{workload.tolerance:.1e}", verdict)
            advance(1)
    print(f"{failures} failed" if failures else "All are right")
    return int(failures > 0)


def _describe_default(task: Task, default: ConfigEntity) -> str:
    try:
        return f"the default's workspace is {task.workspace(default):,} bytes"
    except Exception as error:
        return f"the default fails to build: {last_line(error)}"


def explain(rows: Sequence[LayerPass], target: Target, args: argparse.Namespace) -> int:
    if args.source and not is_cuda(target):
        raise ValueError("--source shows CUDA, so it needs a CUDA target: add --target sm_90, for example")
    for workload, label in distinct_workloads(rows).items():
        old_limit = strategy.set_workspace_limit(limit := args.workspace_limit or workspace_limit())
        try:
            task = strategy.create_task(workload, target)
            (config, reason), program = first_that_builds(DispatchContext.current.choices(task), task.program)
        finally:
            strategy.set_workspace_limit(old_limit)
        lines = {
            "workload": workload.key,
            "device": task.device,
            "chosen": config,
            "why": reason,
            "workspace": f"{task.workspace(config):,} bytes; the limit is {'none' if limit is None else f'{limit:,}'}",
        }
        for line in (label, *(f"  {name:10}{text}" for name, text in lines.items())):
            print_fitted(line, " " * 12)
        for template, plevel in strategy.get_strategy(workload, target).implementations:
            space = task.config_space.spaces.get(template.name)
            if space is not None and not task.is_legal(space.default):
                state = "declines this workload"
            elif space is not None:
                state = f"{len(space):,} configs; {_describe_default(task, space.default)}"
            else:
                state = f"does not apply: it {task.declined[template.name]}"
            print_fitted(f"  plevel {plevel:<2} {template.name}: {state}", " " * 12)
        if args.schedule:
            print(program.func.script())
        if args.source:
            print(cuda_source(program.func, target))
    return 0
