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
        (CLEAN[:-2] + ",\n]", "no trailing comma"),
        ('[{"op": "conv2d",}]', "no trailing comma"),
        ("// Layers\n" + CLEAN, "no comment: line 1"),
        ('[{"op": "conv2d" /* dense */}]', "no comment"),
        (f"```json\n{CLEAN}\n```", "Markdown fence"),
        ("[{'op': 1}]", "double quotes"),
        ('[{"bias": True}]', "write true for True"),
        (CLEAN[:-1], "ends too early"),
        ("[" * 100_000, "nested too deeply"),
        (json.dumps([{}] * 100_001), "the limit is 100,000"),
        (json.dumps([dict.fromkeys(range(100_000))]), "entry 1: has 100,000 fields"),
        (json.dumps(dict.fromkeys(range(100_000))), "must hold a JSON list"),
        (json.dumps([{**CONV, "name": "x" * 9999, "y" * 9999: 1}]), "is no field"),
        (json.dumps([list(range(9999))]), "must be an object"),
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
                (CONV, "input", [1, 4, 10**9, 10**9], "its data would be 1x1000000000x1000000000x4, past the limit"),
                (
                    CONV,
                    "input",
                    [2**20, 4, 2**20, 2**20],
                    "its data would be 1048576x1048576x1048576x4, past the limit",
                ),
                (CONV, "stride", [1] * 9999, "stride must have one value"),
                (CONV, "stride", 10**999, "stride must be under 2^31"),
                (CONV, "dtype", "a\nb" * 999, "dtype must be"),
                (
                    RESIZE | {"size": None},
                    "scale_factor",
                    1e8,
                    "its grad would be 1x400000000x400000000x2, past the limit",
                ),
                (RESIZE | {"size": None}, "scale_factor", 1e308, "scale_factor must be finite"),
                (RESIZE | {"size": None}, "scale_factor", 10**400, "scale_factor must be finite"),
                (RESIZE, "mode", "sinc", "mode must be one of"),
                (RESIZE, "align_corners", "yes", "align_corners must be true or false"),
                (RESIZE, "recompute_scale_factor", "no", "recompute_scale_factor must be true or false"),
            ]
        ),
    ],
    ids=lambda value: value[:40],
)
def test_a_bad_file_gets_one_line_naming_the_file_entry_and_field(text, message, tmp_path, capsys):
    (path := tmp_path / "w.json").write_text(text)
    assert main(["explain", str(path), "--layouts", "channels_last"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"topi-ext: {path}: ")
    assert message in line
    assert len(line) < len(str(path)) + 400


def test_a_pipe_serves_as_a_file(capsys):
    reading, writing = os.pipe()
    with os.fdopen(writing, "w") as pipe:
        pipe.write(CLEAN)
    assert main(["explain", f"/dev/fd/{reading}", "--target", "llvm", "--only", "b"]) == 0
    assert "resize_backward" in capsys.readouterr().out
    os.close(reading)


def test_an_image_past_32_bits_is_taken_or_refused_by_name(tmp_path, capsys):
    (path := tmp_path / "w.json").write_text(json.dumps([{**RESIZE, "size": 40_000}]))
    assert main(["explain", str(path), "--target", "sm_90"]) == 0
    path.write_text(json.dumps([{**CONV, "weight": [4, 1, 2**16, 2**16], "padding": 2**16}]))
    assert main(["explain", str(path), "--target", "llvm"]) == 0
    path.write_text(json.dumps([{**CONV, "op": "deform_conv2d", "input": [1, 4, 2**16, 2**16]}]))
    assert main(["explain", str(path), "--target", "llvm"]) == 1
    assert re.fullmatch(r"topi-ext: a backward .* must have under 2\^31 pixels .*\n", capsys.readouterr().err)


def test_a_name_stays_on_its_line_and_sends_the_terminal_no_codes(tmp_path, capsys):
    (path := tmp_path / "w.json").write_text(json.dumps([{**RESIZE, "name": "é\x1b[2J\n\ud800"}]))
    assert main(["explain", str(path), "--target", "llvm"]) == 0
    assert capsys.readouterr().out.startswith(r"é\x1b[2J\n\ud800 backward")
