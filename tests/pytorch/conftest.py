import pytest
import torch

import topi_ext.torch as ours
from topi_ext import autotvm
from topi_ext.torch.reroute import route


@pytest.fixture
def serving_the_cpu():
    """The CPU's kernels stand in for the GPU's. Every test starts with no route, and float32 means float32."""
    route.SERVED_DEVICES.add("cpu")
    route.ledger.clear()
    with autotvm.apply_history_best([]), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield
    ours.disable()
    route.SERVED_DEVICES.remove("cpu")
