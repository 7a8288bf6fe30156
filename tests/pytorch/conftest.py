import pytest
import torch
from filelock import FileLock

import topi_ext.torch as ours
from topi_ext import autotvm
from topi_ext.choosing import chooser, guess
from topi_ext.torch import routes


@pytest.fixture(autouse=True)
def no_measuring(monkeypatch):
    """On a test's tiny tensors the stock kernel would win, and ours would go untested."""
    monkeypatch.setenv("TOPI_EXT_MEASURE", "0")


@pytest.fixture(autouse=True)
def spare_gpu_memory():
    """Parallel test processes share one card."""
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 1 << 30:
        torch.cuda.empty_cache()


@pytest.fixture
def much_gpu_memory(tmp_path_factory):
    """One such test at a time, across processes."""
    with FileLock(tmp_path_factory.getbasetemp().parent / "gpu-memory.lock"):
        yield
        torch.cuda.empty_cache()


@pytest.fixture
def serving_the_cpu(monkeypatch):
    """The CPU's kernels stand in for the GPU's. Every test starts with no route, and float32 means float32."""
    routes.SERVED_DEVICES.add("cpu")
    routes.ledger.clear()
    monkeypatch.setattr(chooser, "_warned", set())
    library_reason = guess.library_reason

    def as_with_cudnn(request):
        is_dense = request.workload.op.startswith("conv") and request.workload.groups == 1
        return "dense" if is_dense and request.replaces_stock else library_reason(request)

    monkeypatch.setattr(guess, "library_reason", as_with_cudnn)
    with autotvm.apply_history_best([]), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield
    ours.disable()
    routes.SERVED_DEVICES.remove("cpu")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """One that our kernels serve, with no tuning record and an empty report."""
    if request.param == "cpu":
        request.getfixturevalue("serving_the_cpu")
    with autotvm.apply_history_best([]):
        ours.report(clear=True)
        yield request.param
