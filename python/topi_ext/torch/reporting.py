"""What ran where, and why."""

from typing import NamedTuple

from .routes import ledger


class ReportLine(NamedTuple):
    """One pass of one layer at one shape."""

    op: str
    shapes: tuple[tuple[int, ...], ...]  # Of the layer's tensors.
    dtype: str
    our_calls: int
    stock_calls: int
    implementation: str  # The one that the next call would run: a name of ours, or "stock".
    reason: str
    our_us: float | None  # The GPU's time for our best kernel and for the stock one, where they were measured.
    stock_us: float | None


class Report(list[ReportLine]):
    def summary(self) -> str:
        """A line for each implementation of ours in use, and for each reason to run the stock kernel."""
        groups: dict[str, list[ReportLine]] = {}
        for line in self:
            label = f"stock: {line.reason}" if line.implementation == "stock" else line.implementation
            groups.setdefault(label, []).append(line)
        return "\n".join(f"{len(some):4} passes {_calls(*some)}  {label}" for label, some in sorted(groups.items()))

    def __str__(self) -> str:
        lines = (
            f"{line.op:34} {' '.join('x'.join(map(str, shape)) for shape in line.shapes[:2]):36} {line.dtype:8} "
            f"{_calls(line)} {_times(line):26}  {line.implementation}: {line.reason.partition(': {')[0]}"
            for line in self
        )
        return "\n".join([*lines, "", self.summary()]) if self else "No call has been made."


def _calls(*lines: ReportLine) -> str:
    return f"{sum(line.our_calls for line in lines):6} ours {sum(line.stock_calls for line in lines):6} stock"


def _times(line: ReportLine) -> str:
    ours, stock = ("-" if time is None else f"{time:.1f}" for time in (line.our_us, line.stock_us))
    return f"{ours:>8} us against {stock}" if line.our_us or line.stock_us else ""


def report(clear: bool = False) -> Report:
    """The calls so far, as a list that prints as a table. With `clear`, the next report starts from here."""
    lines = Report()
    for route in list(ledger):
        calls = (route.calls[0], route.calls[1])
        if calls != route.reported:
            stock, ours = (now - before for now, before in zip(calls, route.reported))
            _, implementation, reason, _, *times = route.running()
            lines.append(ReportLine(route.op, route.shapes, route.dtype, ours, stock, implementation, reason, *times))
        if clear:
            route.reported = calls
    return lines
