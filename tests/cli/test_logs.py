import json
from pathlib import Path

import pytest

from topi_ext import strategy
from topi_ext.autotvm import ConfigEntity, MeasureErrorNo, MeasureInput, MeasureResult, record
from topi_ext.cli import main
from topi_ext.cli.plots import curves
from topi_ext.ops.conv import ConvWorkload
from topi_ext.runtime.target import cuda_target

H100 = "NVIDIA H100 80GB HBM3"


def layer(batch):
    return ConvWorkload.create([batch, 16, 8, 8], [16, 1, 3, 3], groups=16, dtype="float16")


def trial(microseconds, threads=64, batch=1, name="conv_general.cuda", version=1, device=H100, **fields):
    inp = MeasureInput(device, layer(batch).to_json() | fields, ConfigEntity({"threads": threads}, name, version))
    error = MeasureErrorNo.NO_ERROR if microseconds else MeasureErrorNo.RUN_TIMEOUT
    return record.Record(inp, MeasureResult.now([microseconds / 1e6], error))


@pytest.fixture
def log(tmp_path):
    default, timed = strategy.create_task(layer(1), cuda_target(90, H100)).defaults()[0], trial(30)
    first = (timed.input._replace(config=default), timed.result)
    record.append(tmp_path / "log", [first, trial(20), trial(10, 128), trial(0, 256), trial(40, batch=2)])
    return str(tmp_path / "log")


def times(path):
    return [round(result.seconds * 1e6) for _, result in record.load_from_file(path) if not result.error_no]


def test_show_lists_each_workloads_trials_and_best_config(log, capsys):
    assert main(["logs", "show", log, "--only", "1x16x8x8"]) == 0
    device, _, row = capsys.readouterr().out.splitlines()
    assert device == f"{H100}: 1 workloads"
    assert row.split()[-5:] == ["4", "1", "10.0", "conv_general.cuda", "threads=128"]


def test_best_prints_or_adds_to_a_file_and_never_thins_its_input(log, tmp_path, capsys):
    assert main(["logs", "best", log]) == 0
    assert [json.loads(line)["time_us"] for line in capsys.readouterr().out.splitlines()] == [10, 40]
    record.append(out := tmp_path / "best", [trial(35, 128, batch=2)])
    assert main(["logs", "best", log, "--out", str(out)]) == 0
    assert main(["logs", "best", log, "--out", log]) == 1
    assert (times(out), times(log)) == ([35, 10], [30, 20, 10, 40])


def test_merge_adds_each_record_once(log, tmp_path):
    record.append(out := tmp_path / "all", [trial(5, batch=3)])
    for _ in range(2):
        assert main(["logs", "merge", log, log, "--out", str(out)]) == 0
    assert times(out) == [5, 30, 20, 10, 40]


@pytest.mark.parametrize("action", ["best", "merge"])
@pytest.mark.parametrize("text", ["notes\n", '{"name": "settings"}\n'])
def test_a_file_that_is_no_log_is_left_alone(action, text, log, tmp_path, capsys):
    (out := tmp_path / "other").write_text(text)
    assert main(["logs", action, log, "--out", str(out)]) == 1
    assert "is not a tuning log" in capsys.readouterr().err
    assert out.read_text() == text


def test_verify_names_the_line_and_the_fault(log, capsys):
    assert main(["logs", "verify", log]) == 0
    assert capsys.readouterr().out == "4 records are usable, and 0 are not\n"
    faulty = {
        "stale: it is for version 0": trial(1, version=0),
        "stale: conv2d has no implementation gone": trial(1, name="gone"),
        "stale: conv2d has no such workload": trial(1, colour="red"),
        "illegal: conv_general.cuda threads=4096": trial(1, 4096),
    }
    record.append(log, [*faulty.values(), trial(1, device="Some GPU")])
    with Path(log).open("a") as file:
        file.write('{"format":1,"dev')
    assert main(["logs", "verify", log]) == 1
    *faults, damaged, unchecked, total = capsys.readouterr().out.splitlines()
    for number, (line, fault) in enumerate(zip(faults, faulty, strict=True), 6):
        assert line.startswith(f"{log}, line {number}: {fault}")
    assert damaged.startswith(f"{log}, line 11: damaged")
    assert ("1 records of Some GPU" in unchecked, total) == (True, "4 records are usable, and 5 are not")
    main(["logs", "verify", log, "--target", "sm_89"])
    assert "5 records are usable" in capsys.readouterr().out


def test_plot_draws_the_best_so_far_and_the_speed_ups(log, tmp_path):
    found = curves({"a": list(record.load_from_file(log)), "b": [trial(5), trial(7, 128)]})
    assert found == {"a": pytest.approx([6, 4, 2, 2]), "b": pytest.approx([1, 1])}
    assert main(["logs", "plot", log, "--out", str(tmp_path / "plot.svg")]) == 0
    assert "conv2d 1x16x8x8" in (tmp_path / "plot.svg").read_text()


@pytest.mark.parametrize("odd", [None, -1, 1e300, "text", [], [[1]], {"a": {}}], ids=repr)
def test_an_odd_value_in_any_field_stops_no_command(odd, log, tmp_path):
    fields = json.loads(record.encode(*trial(1)))
    changed = [fields | {name: odd} for name in fields if name != "format"]
    changed += [fields | {part: fields[part] | {name: odd}} for part in ("workload", "config") for name in fields[part]]
    with Path(log).open("a") as file:
        file.writelines(json.dumps(line) + "\n" for line in changed)
    near = {"op": "conv2d", "input": [4, 16, 8, 8], "weight": [16, 1, 3, 3], "groups": 16, "passes": ["forward"]}
    (layers := tmp_path / "layers.json").write_text(json.dumps([near]))
    options = ["--dtypes", "float16", "--layouts", "channels_first", "--target", str(cuda_target(90, H100))]
    commands = [["logs", name, log] for name in ("show", "best", "verify")]
    assert [main(args) for args in (*commands, ["explain", str(layers), *options, "--log", log])] == [0, 0, 1, 0]


def test_nothing_in_a_log_or_a_workload_file_is_run_or_used_as_a_path(tmp_path, monkeypatch):
    (folder := tmp_path / "inner" / "most").mkdir(parents=True)
    monkeypatch.chdir(folder)
    monkeypatch.setenv("TOPI_EXT_CACHE", str(folder / "cache"))
    texts = ["../escaped", str(tmp_path / "escaped"), f"__import__('os').mkdir('{tmp_path}/ran')", "$(touch ../ran)"]
    for text in texts:
        record.append("log", [trial(1, text), trial(1, name=text), trial(1, device=text), trial(1, op=text)])
        record.append("log", [trial(1, dtype=text), trial(1, size=[text, text])])
    layers = [{"name": text, "family": text, "op": "interpolate", "input": [1, 1, 4], "size": 8} for text in texts]
    (folder / "layers.json").write_text(json.dumps(layers))
    assert [main(["logs", name, "log"]) for name in ("show", "best", "verify")] == [0, 0, 1]
    assert main(["explain", "layers.json", "--log", "log", "--target", "sm_90", "--dtypes", "float16"]) == 0
    assert {path.name for path in tmp_path.rglob("*")} == {"inner", "most", "log", "layers.json"}


@pytest.mark.parametrize("name", ["kept.jsonl", "kept.png", "kept.csv"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_no_output_replaces_a_log(name, encoding, log, tmp_path, capsys):
    (out := tmp_path / name).write_text(Path(log).read_text(), encoding=encoding)
    before = out.read_bytes()
    for command in (["logs", "plot", log], ["bench", "--target", "llvm"]):
        assert main([*command, "--out", str(out)]) == 1
        assert "is a tuning log" in capsys.readouterr().err
    assert main(["logs", "plot", log, "--out", str(out.with_suffix(""))]) == 0
    assert out.read_bytes() == before


def test_a_target_that_no_record_needs_is_not_passed_over_in_silence(log, capsys):
    assert [main(["logs", "verify", log, "--target", target]) for target in ("sm_89", "llvm")] == [0, 1]
    unused, refused = capsys.readouterr().err.splitlines()
    assert ("changes nothing" in unused, "must be a GPU's architecture" in refused) == (True, True)
