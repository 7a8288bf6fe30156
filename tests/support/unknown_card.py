"""Makes this machine's GPUs pass for a card that has no logs, for tests and benchmarks."""

import contextlib
import json
from unittest import mock

from tvm.target import Target

from topi_ext.autotvm.dispatch import forget_kernels
from topi_ext.runtime import target

NAME = "NVIDIA Unknown Card"


@contextlib.contextmanager
def unknown_card(name=NAME, hopper_templates=False):
    """An H100 cannot run an sm_80 cubin, so it becomes plain sm_90, which the `wgmma` templates decline.

    The target itself holds the disguise, so it reaches the build workers.
    """
    real = target._gpu_target

    def disguised(index):
        described = json.loads(str(real(index)))
        arch = described["arch"] if hopper_templates else described["arch"].removesuffix("a")
        return Target({**described, "arch": arch, "model": name})

    def forget():
        target.local_target.cache_clear()
        forget_kernels()

    try:
        with mock.patch.object(target, "_gpu_target", disguised):
            forget()
            yield
    finally:
        forget()
