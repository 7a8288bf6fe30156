import collections
import os

import pytest

import topi_ext  # noqa: F401
from topi_ext.runtime.target import has_gpu

pytest.register_assert_rewrite("support")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    taken = collections.Counter()
    for item in items:
        if item.get_closest_marker("gpu") and not has_gpu():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        if parameters.get("site") == "gpu" and item.path.name.endswith("_templates.py"):
            # One case of each kind, or two where the seed sets the layout.
            kind = (item.function, parameters.get("name"), parameters.get("direction"))
            taken[kind] += 1
            if taken[kind] <= 1 + ("seed" in parameters):
                item.add_marker(pytest.mark.sanitize)


@pytest.fixture(scope="session", autouse=True)
def own_folders(tmp_path_factory):
    """Keeps the user's log and build cache out of the tests."""
    folder = tmp_path_factory.mktemp("home")
    os.environ["TOPI_EXT_LOG"] = str(folder / "tuning.jsonl")
    os.environ["TOPI_EXT_CACHE"] = str(folder / "cache")
