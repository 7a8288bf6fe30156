"""Copies tuning_logs/ into the built package. The metadata is in pyproject.toml."""

import shutil
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithLogs(build_py):
    def run(self) -> None:
        super().run()
        if not self.editable_mode:
            shipped = Path(self.build_lib, "topi_ext", "tuning_logs")
            shutil.rmtree(shipped, ignore_errors=True)
            shutil.copytree(Path(__file__).with_name("tuning_logs"), shipped, ignore=shutil.ignore_patterns("*.xz"))


setup(cmdclass={"build_py": BuildWithLogs})
