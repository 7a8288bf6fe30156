import os

import pytest


@pytest.fixture(scope="module", autouse=True)
def workers_without_torch(tmp_path_factory):
    """TVM imports torch if it can, which is half of the time that a worker takes to start."""
    (folder := tmp_path_factory.mktemp("no_torch")).joinpath("torch.py").write_text("raise ImportError")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
        yield
