"""What the shapes of one layer share: a budget of builds, and kernels with run-time sizes."""

import collections
from collections.abc import Iterator
from typing import Any

from ..autotvm.dispatch import Choice, DispatchContext, workspace_limit
from ..autotvm.task import Task
from .request import Request

_OWN_KERNELS = 16  # No more of a layer's shapes get kernels of their own.
_COMMON_BUCKET = 8  # From so many shapes on, a bucket is worth its own shared kernel, though another's would do.


class Layer:
    def __init__(self) -> None:
        self.shapes_with_own_kernels = 0
        self.shared: dict[Any, tuple[Task, Choice]] = {}  # By stand-in. Each is built or being built.
        self._shapes_in: collections.Counter[Any] = collections.Counter()

    def spend_on_a_shape(self) -> bool:
        """False if the budget is used up."""
        self.shapes_with_own_kernels += 1
        return self.shapes_with_own_kernels <= _OWN_KERNELS

    def is_common(self, stand_in: Any) -> bool:
        """Counts a new shape of the bucket."""
        self._shapes_in[stand_in] += 1
        return self._shapes_in[stand_in] >= _COMMON_BUCKET

    def serving(self, workload: Any) -> Iterator[tuple[Task, Choice]]:
        """The shared kernels that are right for a workload, that of its own bucket first."""
        own, limit = workload.stand_in(), workspace_limit()
        for stand_in, (task, choice) in sorted(self.shared.items(), key=lambda item: item[0] != own):
            template = task.templates[choice.config.implementation]
            fits = stand_in.serves(workload) and template.resizes(choice.config, stand_in, workload)
            if fits and (limit is None or task.workspace(choice.config, workload) <= limit):
                yield task, choice


class _Layers(collections.defaultdict[Any, Layer]):
    def __init__(self) -> None:
        super().__init__(Layer)


def layer_of(request: Request) -> Layer:
    sizes = tuple(request.workload.runtime_sizes)  # Their names tell a 2-D layer from a 3-D one.
    key = request.workload.layer_key, sizes, str(request.target), request.replaces_stock
    return DispatchContext.current.cache(_Layers)[key]
