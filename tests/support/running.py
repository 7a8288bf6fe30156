"""Runs one config of one workload on the CPU, the emulated GPU or the real one, and holds it to the reference."""

import contextlib
import itertools
import random
import tempfile
from pathlib import Path

import numpy as np
import pytest
import tvm

from topi_ext import strategy
from topi_ext.runtime import nvrtc
from topi_ext.runtime.build import cuda_source
from topi_ext.runtime.target import cuda_target, local_device, local_target
from topi_ext.runtime.workload import relative_error

from .cpu_run import CpuKernel

# Where a CUDA template's test runs.
CUDA_SITES = ["emulated", pytest.param("gpu", marks=pytest.mark.gpu)]


def task_at(site, workload):
    target = cuda_target(90) if site == "emulated" else local_target("cuda" if site == "gpu" else "llvm")
    return strategy.create_task(workload, target)


def default_config(task, implementation):
    assert implementation in task.templates, task.declined
    return task.config_space.spaces[implementation].default


def random_config(task, implementation, seed):
    """A legal config, drawn from the whole space."""
    assert implementation in task.templates, task.declined
    space, rng = task.config_space.spaces[implementation], random.Random(seed)
    draws = itertools.chain((rng.randrange(len(space)) for _ in range(300)), range(len(space)))
    config = next(filter(task.is_legal, map(space.get, draws)), None)
    assert config is not None, f"{implementation} has no legal config for {task}"
    return config


@contextlib.contextmanager
def built(site, task, config):
    """Yields run(workload, inputs, repeatable), for the task's workload or any that it serves.

    That gives the outputs, poisoned beforehand. A second run must give the same bits.
    """
    with tempfile.TemporaryDirectory() as folder:
        if site == "emulated":
            program = task.program(config)
            if nvrtc.version() != "none":
                nvrtc.compile_cubin(cuda_source(program.func, task.target), "sm_90a")
            scratch, kernel = (
                program.scratch,
                CpuKernel(tvm.IRModule({"main": program.func}), task.target, Path(folder)),
            )
        else:
            library = task.library(config)
            scratch, kernel = library.scratch, _on_device(library.load(), local_device(task.target))

        def run_twice(workload, inputs, repeatable):
            runs = []
            for backwards in (False, True):
                written = [spec.sized(workload.runtime_sizes).poison() for spec in (*workload.outputs, *scratch)]
                kernel(*(array.copy() for array in inputs), *written, backwards=backwards)
                runs.append(written[: len(workload.outputs)])
            if repeatable:
                assert [array.tobytes() for array in runs[0]] == [array.tobytes() for array in runs[1]], config
            return runs[0]

        yield run_twice


def run(site, task, config, inputs, repeatable=True):
    with built(site, task, config) as kernel:
        return kernel(task.workload, inputs, repeatable)


def _on_device(function, device):
    def kernel(*arrays, backwards):
        tensors = [tvm.runtime.tensor(array, device) for array in arrays]
        function(*tensors)
        for array, tensor in zip(arrays, tensors):
            array[...] = tensor.numpy()

    return kernel


def check(site, task, config, repeatable=True, workloads=None):
    """Builds once. A stand-in's task takes the exact `workloads` to run."""
    with built(site, task, config) as kernel:
        for workload in workloads or [task.workload]:
            assert task.workload.serves(workload), workload.key
            inputs = workload.sample_inputs(np.random.default_rng(0))
            error = relative_error(kernel(workload, inputs, repeatable), workload.reference(*inputs))
            assert error <= workload.tolerance, f"{workload.key} {config}"
