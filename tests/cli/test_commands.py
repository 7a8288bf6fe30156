import csv
import functools
import json
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from tvm import ir, relax

from topi_ext.autotvm import record
from topi_ext.cli import main
from topi_ext.cli.logs import task_of

LAYER = {
    "name": "dw",
    "op": "conv2d",
    "input": [2, 16, 8, 8],
    "weight": [16, 1, 3, 3],
    "groups": 16,
    "passes": ["data"],
}
TARGETS = ["llvm", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture
def layer(tmp_path):
    (path := tmp_path / "layers.json").write_text(json.dumps([LAYER]))
    return [str(path), "--dtypes", "Float32", "--layouts", "channels_last"]


@pytest.mark.parametrize("target", TARGETS)
def test_tune_logs_its_trials_and_resumes_and_the_others_use_the_log(target, layer, tmp_path, capsys):
    log = tmp_path / "new" / "log.jsonl"
    common = [*layer, "--target", target, "--log", str(log)]
    assert main(["tune", *common, "--trials", "3"]) == 0
    printed = capsys.readouterr().out
    trials = list(record.load_from_file(log))
    standing = record.ranked(trials)
    (row,) = (line.split() for line in printed.splitlines() if line.startswith("dw "))
    default = next(result.seconds for inp, result in standing if inp.config == trials[0].input.config)
    tuned = standing[0].result.seconds
    assert [float(row[4]), float(row[5])] == pytest.approx([default * 1e6, tuned * 1e6], abs=0.06)
    assert float(row[6].removesuffix("x")) == pytest.approx(default / tuned, abs=0.01)
    assert (len(standing), row[-1], "\x1b" in printed) == (3, "NumPy", False)

    assert main(["tune", *common, "--trials", "4", "--budget", "9m30s"]) == 0
    assert len({inp.config for inp, _ in record.load_from_file(log)}) == 4

    assert main(["explain", *common, "--schedule"]) == 0
    printed = capsys.readouterr().out
    assert f"recorded in {log}" in printed
    assert "@T.prim_func" in printed

    assert main(["check", *common]) == 0
    assert "All are right" in capsys.readouterr().out


def test_a_random_search_times_the_default_first_and_a_log_without_it_shows_no_speed_up(layer, tmp_path, capsys):
    log = tmp_path / "log.jsonl"
    command = ["tune", *layer, "--target", "llvm", "--log", str(log), "--tuner", "random"]
    assert main([*command, "--trials", "2"]) == 0
    trials = list(record.load_from_file(log))
    (default,) = task_of(trials[0].input.key, "llvm").defaults()
    assert trials[0].input.config == default
    assert "Speed-up over the defaults" in capsys.readouterr().out

    log.unlink()
    record.append(log, others := [one for one in trials if one.input.config != default])
    assert main([*command, "--trials", "1"]) == 0
    (row,) = (line.split() for line in capsys.readouterr().out.splitlines() if line.startswith("dw "))
    assert float(row[4]) == pytest.approx(others[-1].result.seconds * 1e6, abs=0.06)
    assert row[5:7] == ["1", "conv.cpu"]


@pytest.mark.parametrize("target", TARGETS)
def test_bench_times_both_sides(target, layer, tmp_path):
    assert main(["bench", *layer, "--target", target, "--out", str(tmp_path / "rows.csv")]) == 0
    (row,) = csv.DictReader((tmp_path / "rows.csv").read_text().splitlines())
    assert (row["name"], row["pass"]) == ("dw", "data")
    assert min(float(row["peer_us"]), float(row["ours_us"])) > 0
    assert float(row["error"]) < 1e-5


def test_compile_fills_the_cache(layer, tmp_path, monkeypatch):
    monkeypatch.setenv("TOPI_EXT_CACHE", str(tmp_path / "cache"))
    assert main(["compile", *layer, "--passes", "forward", "weight"]) == 0
    assert len(list(tmp_path.glob("cache/*.so"))) == 2


def test_explain_shows_cuda_source_and_why_a_template_declines_with_no_gpu(layer, capsys):
    assert main(["explain", *layer, "--target", "sm_90", "--source"]) == 0
    printed = capsys.readouterr().out
    assert "__global__" in printed
    assert "conv_mma.cuda: does not apply: it would multiply mostly zeros" in printed


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_stopping_keeps_the_trials_so_far_and_leaves_no_worker(stop, layer, tmp_path):
    log = tmp_path / "log.jsonl"
    command = [sys.executable, "-m", "topi_ext", "tune", *layer, "--passes", "forward", "data", "weight", "--log", log]
    # A shell starts background jobs with Ctrl-C ignored, which a child would inherit.
    heed_ctrl_c = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, preexec_fn=heed_ctrl_c
    ) as process:
        while process.poll() is None and not (log.exists() and log.stat().st_size):
            time.sleep(0.05)
        workers = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(stop)
        printed, errors = process.communicate(timeout=60)
    if stop == signal.SIGINT:
        assert process.returncode == 130
        assert errors == f"topi-ext: interrupted; the same command resumes from the trials in {log}\n"
        assert re.search(r"^dw .* unfinished$", printed, re.MULTILINE)
    assert list(record.load_from_file(log))
    assert workers
    assert all(worker.status() == psutil.STATUS_ZOMBIE for worker in psutil.wait_procs(workers, timeout=60)[1])


def test_bench_can_time_the_compiled_peer_too(layer, monkeypatch):
    torch, ran = pytest.importorskip("torch"), []

    def backend(graph, _):
        return lambda *tensors: ran.append(graph) or graph(*tensors)

    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    assert main(["bench", *layer, "--target", "llvm", "--compile"]) == 0
    assert len(ran) > 3


@pytest.mark.parametrize("command", ["tune", "check", "bench"])
def test_a_workload_larger_than_the_device_is_refused(command, tmp_path, capsys):
    (path := tmp_path / "layers.json").write_text(json.dumps([{**LAYER, "input": [1 << 20, 16, 4096, 4096]}]))
    assert main([command, str(path)]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert re.search(r"dw data .* needs [\d,.]+ GiB of memory, and the device has", line)


@pytest.mark.parametrize("budget", ["soon", "0s", "2 days", "1e3", "m", "1,5m"])
def test_a_budget_must_be_a_time(budget, capsys):
    with pytest.raises(SystemExit):
        main(["tune", "--budget", budget])
    assert "must be a time such as" in capsys.readouterr().err


def test_tune_does_not_append_to_a_file_that_is_no_log(layer, capsys):
    assert main(["tune", *layer, "--log", layer[0]]) == 1
    assert "is not a tuning log" in capsys.readouterr().err
    assert json.loads(Path(layer[0]).read_text()) == [LAYER]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["check", "missing.json"], "missing.json: No such file"),
        (["explain", "--log", "missing.jsonl"], "missing.jsonl: No such file"),
        (["explain", "--only", "nothing"], "no layer matches"),
        (["explain", "--target", "abacus"], "target must be"),
        (["tune", "--target", "sm_61"], "target "),
    ],
)
def test_failures_are_one_line(args, message, capsys):
    assert main(args) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_explain_shows_the_workspace_and_its_limit(layer, capsys):
    assert main(["explain", *layer, "--target", "sm_90", "--workspace-limit", "1"]) == 0
    assert "0 bytes; the limit is 1\n" in capsys.readouterr().out


def test_a_saved_relax_module_gives_its_layers_and_their_gradients(tmp_path, capsys):
    builder = relax.BlockBuilder()
    x, w = (relax.Var(name, relax.TensorType(shape, "float32")) for name, shape in (("x", (1, 2, 5)), ("w", (3, 2, 3))))
    with builder.function("main", [x, w]):
        builder.emit_func_output(builder.emit(relax.op.nn.conv1d(x, w)))
    (path := tmp_path / "model.json").write_text(ir.save_json(builder.get()), encoding="utf-8-sig")
    assert main(["explain", str(path)]) == 0
    labels = [line.split()[0][2:] for line in capsys.readouterr().out.splitlines() if line[0] != " "]
    assert sorted(labels) == ["conv1d", "conv1d_backward_data", "conv1d_backward_weight"]
    for flag in (["--dtypes", "float16"], ["--layouts", "channels_last"]):
        assert main(["explain", str(path), *flag]) == 1
        assert f"leave out {flag[0]}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("passes", "ops"),
    [
        (["forward"], ["conv1d_backward_data"]),
        (["data"], ["conv1d"]),
        (["weight", "forward"], ["conv1d_backward_data", "conv1d_backward_weight"]),
        (["backward"], ["conv1d", "conv1d_backward_weight"]),
    ],
)
def test_passes_choose_among_a_models_workloads_even_for_a_transposed_layer(passes, ops, tmp_path, capsys):
    builder = relax.BlockBuilder()
    x, w = (relax.Var(name, relax.TensorType(shape, "float32")) for name, shape in (("x", (1, 2, 5)), ("w", (2, 3, 3))))
    with builder.function("main", [x, w]):
        builder.emit_func_output(builder.emit(relax.op.nn.conv1d_transpose(x, w)))
    (path := tmp_path / "model.json").write_text(ir.save_json(builder.get()))
    assert main(["explain", str(path), "--target", "llvm", "--passes", *passes]) == 0
    assert sorted(line.split()[0][2:] for line in capsys.readouterr().out.splitlines() if line[0] != " ") == ops


def test_a_flag_or_a_log_that_changes_nothing_warns(tmp_path, capsys):
    (path := tmp_path / "layers.json").write_text(json.dumps([{**LAYER, "dtype": "float32"}]))
    (log := tmp_path / "log").touch()
    assert main(["explain", str(path), "--dtypes", "float16", "--log", str(log)]) == 0
    flag, unused = capsys.readouterr().err.splitlines()
    assert ("--dtypes changes nothing" in flag, f"{log} served no look-up" in unused) == (True, True)


@pytest.mark.parametrize("command", ["tune", "compile"])
def test_a_missing_linker_stops_a_command_with_one_line_and_no_trial(command, layer, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("CXX", str(tmp_path / "g++"))
    monkeypatch.setenv("TOPI_EXT_CACHE", str(tmp_path / "cache"))
    (log := tmp_path / "log").touch()
    assert main([command, *layer, "--target", "llvm", "--log", str(log)]) == 1
    assert capsys.readouterr().err == f"topi-ext: cannot link a kernel with {tmp_path}/g++: No such file or directory\n"
    assert log.read_text() == ""
