import json
import multiprocessing
import resource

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
    assert times(best) == [4, 5, 7, 8]


def again(microseconds, second_time, timestamp=0):
    inp, result = trial(microseconds)
    return record.Record(inp, result._replace(costs=(second_time / 1e6,), finalist=True, timestamp=timestamp))


def test_finalists_count_with_their_latest_second_timing(tmp_path):
    def standing(*later):
        (log := tmp_path / "log").unlink(missing_ok=True)
        record.append(log, [trial(100), trial(101), trial(102), again(100, 106), again(101, 104), *later])
        return [inp.config["time"].val for inp, _ in record.ranked(list(record.load_from_file(log)))]

    assert standing() == [101, 100, 102]
    assert standing(trial(90)) == [90, 101, 100, 102]
    assert standing(again(100, 103, timestamp=5)) == [100, 101, 102]
    inp, failure = trial(101, error=MeasureErrorNo.WRONG_ANSWER)
    assert standing((inp, failure._replace(finalist=True))) == [100, 102]


def test_a_log_reads_as_its_lines_do_in_any_order_of_fields(tmp_path):
    lines = [record.encode(*one) for one in (trial(1.5), again(2, 3), trial(4, error=MeasureErrorNo.RUN_TIMEOUT))]
    lines += [json.dumps(json.loads(line), sort_keys=True, separators=(",", ":")) for line in lines]
    (log := tmp_path / "log").write_text("\n".join(lines))
    assert list(record.load_from_file(log)) == list(map(record.decode, lines))


def test_two_processes_can_append_to_one_log(tmp_path):
    def write(first):
        for microseconds in range(first, first + 300):
            record.append(tmp_path / "log", [trial(microseconds)])

    writers = [multiprocessing.get_context("fork").Process(target=write, args=(first,)) for first in (1, 301)]
    for step in ("start", "join"):
        for writer in writers:
            getattr(writer, step)()
    assert sorted(times(tmp_path / "log")) == list(range(1, 601))
    assert len((tmp_path / "log").read_text().splitlines()) == 600


def test_a_full_disk_names_the_log_and_loses_only_the_trial_in_progress(tmp_path):
    record.append(log := tmp_path / "log", [trial(1), trial(2)])
    record.append(best := tmp_path / "best", [trial(3)])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        resource.setrlimit(resource.RLIMIT_FSIZE, (log.stat().st_size + 50, limits[1]))
        with pytest.raises(OSError, match=str(log)):
            record.append(log, [trial(4)])
        with pytest.raises(OSError, match="too large"):
            record.add_best(best, [record.Record(*trial(5, size)) for size in range(2, 9)])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    record.append(log, [trial(6)])
    with pytest.warns(UserWarning, match="line 3"):
        assert (times(log), times(best)) == ([1, 2, 6], [3, 5])
    assert sorted(tmp_path.iterdir()) == [best, log]


def test_a_long_log_parses_each_workload_and_config_once(tmp_path, monkeypatch):
    record.append(log := tmp_path / "log", [trial(1 + number % 7, size=number % 10) for number in range(5000)])
    parsed, loads = [], json.loads
    monkeypatch.setattr(json, "loads", lambda text: parsed.append(text) or loads(text))
    assert len(times(log)) == 5000
    assert len(parsed) == 7 + 10 + 1  # And the versions.


def test_pick_best_keeps_every_stored_trial_the_mode_and_a_link(tmp_path):
    record.append(log := tmp_path / "log", [trial(9), trial(2)])
    record.append(stored := tmp_path / "stored", [trial(5), trial(6), trial(1, error=MeasureErrorNo.WRONG_ANSWER)])
    stored.chmod(0o640)
    (link := tmp_path / "link").symlink_to(stored)
    before = stored.read_bytes()
    for source in (log, log, stored):
        record.pick_best(source, link)
    assert (times(stored), stored.stat().st_mode & 0o777, link.is_symlink()) == ([5, 6, 1, 2], 0o640, True)
    assert stored.read_bytes().startswith(before)


def test_a_comment_or_a_trailing_comma_in_a_log_is_named(tmp_path):
    (log := tmp_path / "log").write_text(f"# Tuned in May\n{record.encode(*trial(1))[:-1]},}}\n")
    comment, comma = record.read(log)[1].values()
    assert ("no comment" in comment, "no trailing comma" in comma) == (True, True)
