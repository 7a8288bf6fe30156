"""A real tracker and worker on loopback."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import time

import psutil
import pytest
from tvm import te, tirx

from topi_ext import autotvm
from topi_ext.autotvm import MeasureErrorNo, record
from topi_ext.autotvm.measure import DeviceLostError
from topi_ext.autotvm.remote import tracker_keys
from topi_ext.cli import main
from topi_ext.runtime.faults import MachineError

HOST = "127.0.0.1"


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@contextlib.contextmanager
def running(*args):
    with subprocess.Popen([sys.executable, "-m", "topi_ext", *args], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()


def worker_of(port, key):
    return running("worker", "--tracker", f"{HOST}:{port}", "--key", key, "--target", "llvm")


@pytest.fixture(scope="module")
def tracker():
    with running("tracker", "--port", "0") as process:
        yield process, int(re.search(r":(\d+)", process.stdout.readline())[1])


@pytest.fixture(scope="module")
def port(tracker):
    return tracker[1]


@pytest.fixture(scope="module")
def worker(port):
    with worker_of(port, "cpu") as process:
        wait_until(lambda: tracker_keys((HOST, port))["cpu"])
        yield psutil.Process(process.pid)


def test_servers_listen_on_loopback_only(tracker, worker):
    processes = [psutil.Process(tracker[0].pid), *worker.children()]
    listening = [one.laddr.ip for process in processes for one in process.net_connections() if one.status == "LISTEN"]
    assert listening == [HOST, HOST]


def test_a_killed_worker_loses_no_trial_and_a_faulty_trial_no_worker(port, worker, tmp_path):
    once = str(tmp_path / "killed")  # Only the first run of the "kill" trial ends its server.

    @autotvm.template("test/remote")
    def faulty(length):
        cfg = autotvm.get_config()
        cfg.define_knob("fault", ["none", "kill", "wrong", "hang", "crash", "none again"])
        fault, a = cfg["fault"].val, te.placeholder((length,), "float32")
        call = {
            "kill": ("system", f"mkdir {once} 2>/dev/null && kill -9 $PPID; true"),
            "hang": ("pause",),
            "crash": ("abort",),
        }.get(fault, ("abs", 0))
        scale = 2.01 if fault == "wrong" else 2
        b = te.compute(a.shape, lambda i: a[i] * scale + tirx.call_extern("int32", *call).astype("float32"))
        return autotvm.create_schedule(b, [a, b]), [a, b]

    (first_server,) = worker.children()
    found = {}

    def note(_, inputs, results):
        found[inputs[0].config["fault"].val] = results[0].error_no

    runner = autotvm.RPCRunner("cpu", HOST, port, timeout=10)
    with contextlib.closing(autotvm.measure_option(autotvm.LocalBuilder(n_parallel=1), runner)) as measure:
        tuner = autotvm.GridSearchTuner(autotvm.task.create("test/remote", (1,), "llvm"))
        tuner.batch_size = lambda _: 6
        tuner.tune(6, measure, callbacks=[note])
    assert (tmp_path / "killed").exists()
    assert not first_server.is_running()
    assert found == {
        **dict.fromkeys(["none", "kill", "none again"], MeasureErrorNo.NO_ERROR),
        "wrong": MeasureErrorNo.WRONG_ANSWER,
        "hang": MeasureErrorNo.RUN_TIMEOUT,
        "crash": MeasureErrorNo.RUNTIME_ERROR,
    }


def test_tune_uses_every_worker_of_a_key(port, worker, tmp_path, capsys, monkeypatch):
    layer = {"op": "conv2d", "input": [2, 16, 8, 8], "weight": [16, 1, 3, 3], "groups": 16}
    (layers := tmp_path / "layers.json").write_text(json.dumps([layer]))
    used, run = set(), autotvm.RPCRunner.run
    monkeypatch.setattr(autotvm.RPCRunner, "run", lambda self, *args: used.add(self) or run(self, *args))
    with worker_of(port, "cpu") as second:
        wait_until(lambda: tracker_keys((HOST, port))["cpu"] == 2)
        servers = psutil.Process(second.pid).children()
        options = ["--dtypes", "float32", "--layouts", "channels_last", "--trials", "2", "--log", str(tmp_path / "log")]
        assert main(["tune", str(layers), "--tracker", f"{HOST}:{port}", "--key", "cpu", *options]) == 0
    printed = capsys.readouterr().out
    assert ("on 2 x CPU" in printed, printed.count("matches NumPy"), len(used)) == (True, 3, 2)
    trials = [result.error_no for _, result in record.load_from_file(tmp_path / "log") if not result.finalist]
    assert trials == [MeasureErrorNo.NO_ERROR] * 6
    assert not any(server.is_running() for server in servers)


def test_waiting_for_a_worker_ends(port):
    runner = autotvm.RPCRunner("gone", HOST, port, patience=0.5)
    with contextlib.closing(runner), pytest.raises(DeviceLostError, match="none came free"):
        runner._call(1, os.getpid)


def test_a_wrong_key_or_address_is_one_line(port, worker, capsys):
    with socket.socket() as unused:
        unused.bind((HOST, 0))
        nowhere = f"{HOST}:{unused.getsockname()[1]}"
        for args, message in [
            (["tune", "--tracker", f"{HOST}:{port}", "--key", "gpu"], "key 'gpu' has no worker at the tracker"),
            (["tune", "--tracker", nowhere, "--key", "cpu"], f"no tracker at {nowhere}"),
            (["worker", "--tracker", nowhere, "--key", "cpu"], f"no tracker at {nowhere}"),
            (["tracker", "--port", str(port)], "Address already in use"),
            (["tune", "--key", "cpu"], "go together"),
        ]:
            assert main(args) == 1
            (line,) = capsys.readouterr().err.splitlines()
            assert message in line


def test_a_fault_of_the_workers_machine_is_no_trial(port, worker, monkeypatch):
    def run_out_of_memory(*_):
        raise MemoryError

    monkeypatch.setattr(autotvm.trial, "run_locally", run_out_of_memory)
    task, trials = autotvm.task.create("resize", (te.placeholder((1, 1, 4)), 8, "NCW"), "llvm"), []
    measure = autotvm.measure_option(autotvm.LocalBuilder(n_parallel=1), autotvm.RPCRunner("cpu", HOST, port))
    wait_until(lambda: tracker_keys((HOST, port))["cpu"])
    with contextlib.closing(measure), pytest.raises(MachineError, match=r"on the worker .* out of memory"):
        autotvm.GridSearchTuner(task).tune(1, measure, callbacks=[lambda *trial: trials.append(trial)])
    assert trials == []
