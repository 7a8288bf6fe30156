"""What a front end tells the chooser, and what it gets back."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, Self

from tvm.target import Target

from ..autotvm.space import ConfigEntity
from ..autotvm.task import Task

STOCK = "stock"  # As an implementation: the front end's own kernel.


class Request(NamedTuple):
    """One pass of one layer at one shape."""

    workload: Any
    target: Target
    load: Callable[[Task, ConfigEntity], Any]  # To a kernel of the front end's, whose `scratch_bytes` is known.
    deterministic: bool
    measures: bool  # Whether its calls can be timed.
    # The stock kernel is what the user asked for. It runs until ours is built, and whenever ours cannot.
    replaces_stock: bool
    has_stock: bool  # It can at least stand in for the library that it calls.
    stock_reason: str | None  # Why it is likely to be the faster, beyond that.
    uses_libraries: bool
    stock_times_engines: bool
    conditions: Any  # All else that a verdict depends on, as JSON.
    versions: Any  # The same for what lasts as long as the process.


class Running(NamedTuple):
    """What makes a request's calls, and why. The times are microseconds, where they were measured."""

    kernel: Any
    implementation: str
    reason: str
    own_config: ConfigEntity | None = None  # None for a kernel that other shapes share.
    our_us: float | None = None
    stock_us: float | None = None

    @classmethod
    def stock(cls, reason: str) -> Self:
        return cls(None, STOCK, reason)


BEING_BUILT = Running.stock("ours is being built")


class Bench(Protocol):
    """The tensors of one call."""

    @property
    def is_capturing(self) -> bool:
        """Whether the call goes into a graph, which keeps its kernel for good."""

    @property
    def may_block(self) -> bool:
        """Whether the host may wait for the device."""

    def microseconds(self, kernels: list[Any]) -> list[float]:
        """None stands for the stock kernel. One that fails, differs from the first or takes too much memory has inf."""
