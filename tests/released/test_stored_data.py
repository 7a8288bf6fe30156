"""Logs and workload files of every release still open whole.

A release's folder has samples of what it shipped: a record of each implementation, and layers with every field.
"""

import json
import re
from pathlib import Path

import pytest

from topi_ext.autotvm import record
from topi_ext.cli import main
from topi_ext.cli.workload_file import Selection, read_rows

each_release = pytest.mark.parametrize("folder", sorted(Path(__file__).parent.glob("[0-9]*")), ids=lambda one: one.name)


@each_release
def test_every_record_is_read_and_its_config_is_still_legal(folder, capsys):
    stored = [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]
    found = [(inp.config.implementation, result.seconds) for inp, result in record.load_from_file(folder / "log.jsonl")]
    assert found == [(one["implementation"], pytest.approx(one["time_us"] / 1e6)) for one in stored]
    assert main(["logs", "verify", str(folder / "log.jsonl")]) == 0
    usable = int(re.search(r"(\d+) records are usable, and 0 are not", capsys.readouterr().out)[1])
    assert usable >= sum("cudnn" not in one["implementation"] for one in stored)  # Those need their GPU.


@each_release
def test_every_layer_is_read(folder):
    rows = read_rows(folder / "layers.json", Selection(re.compile(""), ["float16"], ["channels_last"], None, True))
    stored = json.loads((folder / "layers.json").read_text())
    assert {row.layer["name"]: row.layer["input"] for row in rows} == {one["name"]: one["input"] for one in stored}
