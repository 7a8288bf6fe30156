import collections
import gc
import os

import pytest

import topi_ext  # noqa: F401
from topi_ext.runtime.target import has_gpu

pytest.register_assert_rewrite("support")
KERNEL_TESTS = ("_templates.py", "_backward.py", "_fused_data.py")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    taken = collections.Counter()
    for item in items:
        if item.get_closest_marker("gpu") and not has_gpu():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        if parameters.get("site") == "gpu" and item.path.name.endswith(KERNEL_TESTS):
            # One case of each kind, or two where the seed sets the layout.
            kind = (item.function, parameters.get("name"), parameters.get("direction"))
            taken[kind] += 1
            if taken[kind] <= 1 + ("seed" in parameters):
                item.add_marker(pytest.mark.sanitize)


def pytest_collection_finish():
    gc.freeze()  # Or every full collection goes through all the objects of PyTorch and TVM.


@pytest.fixture(scope="session", autouse=True)
def own_folders(tmp_path_factory):
    """Keeps the user's log and build cache out of the tests. Parallel workers share their builds."""
    own = tmp_path_factory.getbasetemp()
    of_the_run = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    os.environ["TOPI_EXT_LOG"] = str(own / "tuning.jsonl")
    os.environ["TOPI_EXT_CACHE"] = str(of_the_run / "cache")
