"""PyTorch's own test samples for its operators."""

import functools
import importlib.util
import sys
import types
import unittest
import unittest.mock


@functools.cache
def _all_opinfos():
    """The import takes seconds. Of `expecttest`, which PyTorch does not install, it needs only a base class."""
    stand_in = types.ModuleType("expecttest")
    stand_in.TestCase = unittest.TestCase
    if not importlib.util.find_spec("expecttest"):
        sys.modules["expecttest"] = stand_in
    # It would forbid setting `torch.backends`' flags, for the rest of the process.
    with unittest.mock.patch("torch.backends.disable_global_flags"):
        from torch.testing._internal.common_methods_invocations import op_db
    return op_db


def opinfo(name, variant=""):
    """For a function of `torch.nn.functional`."""
    wanted = f"nn.functional.{name}", variant
    return next(one for one in _all_opinfos() if (one.name, one.variant_test_name) == wanted)
