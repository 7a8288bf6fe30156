import os

import pytest
import topi_ext  # noqa: F401
from topi_ext.runtime.target import has_gpu

pytest.register_assert_rewrite("support")


def pytest_collection_modifyitems(items):
    if not has_gpu():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session", autouse=True)
def own_folders(tmp_path_factory):
    """Keeps the user's log and build cache out of the tests."""
    folder = tmp_path_factory.mktemp("home")
    os.environ["TOPI_EXT_LOG"] = str(folder / "tuning.jsonl")
    os.environ["TOPI_EXT_CACHE"] = str(folder / "cache")
