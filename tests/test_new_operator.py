import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_guide_gives_every_front_end_a_new_operator(tmp_path):
    shutil.copytree(ROOT / "python/topi_ext", tmp_path / "python/topi_ext")
    (tmp_path / "tuning_logs").symlink_to(ROOT / "tuning_logs")
    for block in re.findall(r"```python\n(.*?)```", (ROOT / "docs/adding-an-operator.md").read_text(), re.DOTALL):
        name, _, code = block.removeprefix("# ").partition("\n")
        (tmp_path / name).parent.mkdir(exist_ok=True)
        with (tmp_path / name).open("a") as file:
            file.write(code)
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "python")}
    command = [sys.executable, "-W", "error:topi_ext leaves", "try_it.py"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.endswith("All are right\nEvery front end has it\n")
