import json
import os
import re

import pytest

from topi_ext.cli import main
from topi_ext.cli.workload_file import Selection, read_rows, workload_counts

CONV = {"name": "a", "op": "conv2d", "input": [1, 4, 6, 6], "weight": [4, 1, 3, 3], "groups": 4}
RESIZE = {
    "name": "b",
    "op": "interpolate",
    "input": [1, 2, 4, 4],
    "size": 8,
    "mode": "bilinear",
    "passes": ["backward"],
}
CLEAN = json.dumps([CONV, RESIZE], indent=1)


def workloads(path, only="", passes=None):
    rows = read_rows(path, Selection(re.compile(only), ["float32"], ["channels_first"], passes, False))
    return [workload for row in rows for workload in row.workloads]


def test_omitted_attributes_take_pytorchs_defaults_and_rows_can_be_chosen(tmp_path):
    (path := tmp_path / "w.json").write_text(CLEAN)
    found = workloads(path)
    assert [w.op for w in found] == ["conv2d", "conv2d_backward_data", "conv2d_backward_weight", "resize_backward"]
    assert (found[0].stride, found[0].padding, found[3].coordinates) == ((1, 1), ((0, 0), (0, 0)), "half_pixel")
    assert [w.op for w in workloads(path, "b", ["forward"])] == ["resize"]


def test_counts_add_up_over_the_entries_of_a_workload(tmp_path):
    (path := tmp_path / "w.json").write_text(json.dumps([{**CONV, "count": 3, "passes": ["data"]}, CONV]))
    rows = read_rows(path, Selection(re.compile(""), ["float32"], ["channels_first"], None, False))
    assert list(workload_counts(rows).values()) == [4, 1, 1]


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n\r\n").encode(),
        CLEAN.upper().encode(),
    ],
    ids=["byte-order mark", "utf-16", "windows line ends", "upper case"],
)
def test_a_file_reads_the_same_however_it_was_saved(saved, tmp_path):
    (clean := tmp_path / "clean.json").write_text(CLEAN)
    (path := tmp_path / "w.json").write_bytes(saved)
    assert workloads(path) == workloads(clean)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not valid JSON"),
        ("[{]", "line 1 column 3"),
        ("{}", "must hold a JSON list"),
        ("[3]", "entry 1: must be an object"),
        ('[{"op": "conv2d", "OP": "conv3d"}]', "entry 1: op is given twice"),
        (json.dumps([CONV, {"name": "c", "op": "conv2d"}]), "entry 2 ('c'): input is missing"),
        *(
            (json.dumps([{**base, field: value}]), f"entry 1 ('{base['name']}'): {named}")
            for base, field, value, named in [
                (CONV, "op", "pool", "op must be one of"),
                (CONV, "strides", 2, "'strides' is no field"),
                (CONV, "stride", "2", "stride must be an integer"),
                (CONV, "input", [4, 6, 6], "input must have 4 axes"),
                (CONV, "weight", None, "weight must be a list"),
                (CONV, "count", 0, "count must be"),
                (CONV, "groups", 3, "groups must divide"),
                (CONV, "padding", {"top": 1}, "padding must be an integer"),
                (CONV, "passes", ["backward"], "passes must be one of"),
                (RESIZE, "mode", "sinc", "mode must be one of"),
                (RESIZE, "align_corners", "yes", "align_corners must be true or false"),
                (RESIZE, "recompute_scale_factor", "no", "recompute_scale_factor must be true or false"),
            ]
        ),
    ],
)
def test_a_bad_file_gets_one_line_naming_the_file_entry_and_field(text, message, tmp_path, capsys):
    (path := tmp_path / "w.json").write_text(text)
    assert main(["explain", str(path)]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"topi-ext: {path}: ")
    assert message in line


def test_a_pipe_serves_as_a_file(capsys):
    reading, writing = os.pipe()
    with os.fdopen(writing, "w") as pipe:
        pipe.write(CLEAN)
    assert main(["explain", f"/dev/fd/{reading}", "--target", "llvm", "--only", "b"]) == 0
    assert "resize_backward" in capsys.readouterr().out
    os.close(reading)
