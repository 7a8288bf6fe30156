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
