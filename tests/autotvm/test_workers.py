import concurrent.futures
import importlib
import os
import subprocess
import sys
import time

import psutil
import pytest

from topi_ext import strategy
from topi_ext.autotvm import workers
from topi_ext.ops.resize import ResizeWorkload


@pytest.fixture
def pool():
    made = workers.WorkerPool(1, timeout=60)
    yield made
    made.close()


def has_ended(pid):
    return not psutil.wait_procs([one for one in psutil.Process().children() if one.pid == pid], timeout=30)[1]


def test_a_build_needs_no_pytorch_but_a_users_module_may_import_it(pool, tmp_path, monkeypatch):
    (tmp_path / "users_templates.py").write_text("import torch\ndef total():\n    return torch.ones(3).sum().item()\n")
    (tmp_path / "cudnn.py").write_text("try:\n    import torch\nexcept ImportError:\n    pass\n")
    monkeypatch.syspath_prepend(tmp_path)

    def build():
        importlib.import_module("cudnn")
        task = strategy.create_task(ResizeWorkload.create([1, 2, 5], 7, "linear", dtype="float32"), "sm_90")
        return task.library(task.defaults()[0]).path.exists(), "torch" in sys.modules

    assert pool.submit(build).result() == (True, False)
    assert pool.submit(importlib.import_module("users_templates").total).result() == 3


def test_a_crash_fails_only_its_own_job(pool):
    crashed, later = pool.submit(os._exit, 1), pool.submit(abs, -2)
    assert isinstance(crashed.exception(), ChildProcessError)
    assert later.result() == 2


def test_closing_fails_the_job_in_progress_and_cancels_the_rest(pool):
    pid = pool.submit(os.getpid).result()
    busy, queued = pool.submit(time.sleep, 600), pool.submit(int)
    while not busy.running():
        time.sleep(0.01)
    pool.close()
    assert isinstance(busy.exception(timeout=30), ChildProcessError)
    with pytest.raises(concurrent.futures.CancelledError):
        queued.result(timeout=30)
    assert has_ended(pid)
    with pytest.raises(RuntimeError, match="closed"):
        pool.submit(int)


def test_an_idle_worker_ends_and_a_later_job_gets_another(pool, monkeypatch):
    monkeypatch.setattr(workers, "_IDLE_SECONDS", 0.1)
    first = pool.submit(os.getpid).result()
    assert has_ended(first)
    assert pool.submit(os.getpid).result() != first


def test_a_program_exits_without_waiting_for_its_jobs():
    script = """
import sys, time
sys.modules["torch"] = None
from topi_ext.autotvm.workers import WorkerPool
pool = WorkerPool(1)
jobs = [pool.submit(time.sleep, 1) for _ in range(600)]
jobs[0].result()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_job_whose_worker_is_killed_gets_another(pool):
    first = pool.submit(os.getpid).result()
    os.kill(first, 9)
    assert pool.submit(os.getpid).result() != first
