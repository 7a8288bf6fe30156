import json
import subprocess
import sys
from pathlib import Path

import pytest

from topi_ext import autotvm

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize(
    ("name", "last_line"),
    [
        ("tune_builtin", "Taps that reach a corner, an edge and the middle: 4.0 6.0 9.0"),
        ("custom_operator", "The product matches NumPy's"),
    ],
)
def test_example_tunes_and_computes(name, last_line, tmp_path):
    done = subprocess.run([sys.executable, EXAMPLES / f"{name}.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines()[-1] == last_line
    (log,) = tmp_path.glob("*.jsonl")
    assert [result.error_no for _, result in autotvm.record.load_from_file(log)] == [0] * 8


def test_a_torchvision_model_is_recorded_tuned_and_trained(tmp_path):
    small = ["--batch=8", "--size=32", "--steps=5", "--only=^3-conv2d", "--passes=forward", "--trials=2"]
    command = [sys.executable, EXAMPLES / "train_torchvision.py", *small]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    *_, first_loss, _, last_loss = done.stdout.split()
    assert float(last_loss) < float(first_loss)
    layers = json.loads((tmp_path / "step.json").read_bytes())
    assert sum(layer["count"] for layer in layers if layer["op"] == "conv2d" and "forward" in layer["passes"]) == 52
    trials = autotvm.record.load_from_file(tmp_path / "step.jsonl")
    assert {(inp.workload["groups"], result.error_no) for inp, result in trials} == {(16, 0)}
