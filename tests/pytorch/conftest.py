import pytest
import torch

import topi_ext.torch as ours
from topi_ext import autotvm
from topi_ext.torch import choosing, routes


@pytest.fixture
def serving_the_cpu(monkeypatch):
    """The CPU's kernels stand in for the GPU's. Every test starts with no route, and float32 means float32."""
    routes.SERVED_DEVICES.add("cpu")
    routes.ledger.clear()
    monkeypatch.setattr(choosing, "_warned", set())
    stock_reason = choosing.Chooser._stock_reason

    def as_with_cudnn(chooser):
        is_dense = chooser._workload.op.startswith("conv") and chooser._workload.groups == 1
        return "dense" if is_dense else stock_reason(chooser)

    monkeypatch.setattr(choosing.Chooser, "_stock_reason", as_with_cudnn)
    with autotvm.apply_history_best([]), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield
    ours.disable()
    routes.SERVED_DEVICES.remove("cpu")
