import json

import pytest
from topi_ext import autotvm
from topi_ext.autotvm import ConfigEntity, MeasureErrorNo, MeasureInput, MeasureResult, record


def trial(microseconds, size=1, version=1, device="GPU", error=MeasureErrorNo.NO_ERROR):
    config = ConfigEntity({"tile": [-1, 4], "time": microseconds}, "some.cuda", version)
    return MeasureInput(device, {"op": "some", "size": size}, config), MeasureResult.now(
        [microseconds / 1e6], error, "why"
    )


def times(path):
    return [inp.config["time"].val for inp, _ in record.load_from_file(path)]


def test_a_record_names_everything_and_survives_a_round_trip():
    inp, result = trial(12.5)
    fields = json.loads(record.encode(inp, result))
    assert fields.keys() == {
        *("format", "device", "workload", "implementation", "implementation_version", "config"),
        *("time_us", "timestamp", "versions"),
    }
    assert (fields["format"], fields["time_us"], set(fields["versions"])) == (1, 12.5, {"topi_ext", "tvm", "nvrtc"})
    again = record.decode(record.encode(inp, result))
    assert (again.input, again.result.seconds) == (inp, 12.5e-6)


def test_a_failed_trial_keeps_its_cause():
    _, result = record.decode(record.encode(*trial(1, error=MeasureErrorNo.RUN_TIMEOUT)))
    assert (result.error_no, result.message, result.seconds) == (MeasureErrorNo.RUN_TIMEOUT, "why", float("inf"))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", "\n\n  \n"])
def test_a_log_reads_the_same_however_an_editor_saved_it(encoding, end, tmp_path):
    (log := tmp_path / "log").write_bytes(end.join(record.encode(*trial(n)) for n in (1, 2)).encode(encoding))
    record.append(log, [trial(3)])
    assert times(log) == [1, 2, 3]


def test_a_utf16_log_is_refused_with_the_cause(tmp_path):
    (log := tmp_path / "log").write_text(record.encode(*trial(1)), encoding="utf-16")
    with pytest.raises(ValueError, match="not UTF-8"):
        times(log)


@pytest.mark.parametrize(
    "damage", [lambda line: line[:50], lambda line: "[]", lambda line: line.replace("2.0,", "-2,")]
)
def test_a_damaged_line_is_skipped_with_its_number_and_harms_no_other(damage, tmp_path):
    (log := tmp_path / "log").write_text(record.encode(*trial(1)) + "\n" + damage(record.encode(*trial(2))))
    record.append(log, [trial(3)])
    with pytest.warns(UserWarning, match="line 2"):
        assert times(log) == [1, 3]


def test_a_newer_format_says_so(tmp_path):
    (log := tmp_path / "log").write_text('{"format": 99}\n')
    with pytest.raises(ValueError, match="format 99"):
        autotvm.apply_history_best(log)


def test_pick_best_keeps_the_fastest_right_trial_of_each_workload_and_device(tmp_path):
    log, best = tmp_path / "log", tmp_path / "best"
    record.append(best, [trial(4, size=3)])
    wrong = trial(1, error=MeasureErrorNo.WRONG_ANSWER)
    record.append(
        log, [trial(9), trial(5), wrong, trial(2, size=2), trial(7, size=2, version=2), trial(8, device="Other")]
    )
    record.pick_best(log, best)
    assert times(best) == [5, 7, 4, 8]
