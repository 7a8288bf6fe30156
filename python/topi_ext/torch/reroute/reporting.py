"""What ran where, and why."""

from typing import NamedTuple

from .route import Route, ledger


class Row(NamedTuple):
    """One pass of one layer at one shape."""

    op: str
    shapes: tuple[tuple[int, ...], ...]  # Of the call's tensors.
    dtype: str
    our_calls: int
    stock_calls: int
    implementation: str  # The one that the next call would run: a name of ours, or "stock".
    reason: str


class Report(list[Row]):
    def summary(self) -> str:
        """A line for each implementation of ours in use, and for each reason to run the stock kernel."""
        groups: dict[str, list[Row]] = {}
        for row in self:
            groups.setdefault(
                f"stock: {row.reason}" if row.implementation == "stock" else row.implementation, []
            ).append(row)
        return "\n".join(f"{len(rows):4} passes {_calls(*rows)}  {label}" for label, rows in sorted(groups.items()))

    def __str__(self) -> str:
        lines = (
            f"{row.op:34} {' '.join('x'.join(map(str, shape)) for shape in row.shapes[:2]):36} {row.dtype:8} "
            f"{_calls(row)}  {row.implementation}: {row.reason.partition(': {')[0]}"
            for row in self
        )
        return "\n".join([*lines, "", self.summary()]) if self else "No rerouted call has been made."


def _calls(*rows: Row) -> str:
    return f"{sum(row.our_calls for row in rows):6} ours {sum(row.stock_calls for row in rows):6} stock"


def report(clear: bool = False) -> Report:
    """The rerouted calls so far, as a list that prints as a table. With `clear`, the next report starts from here."""
    rows = Report()
    for _, _, route in list(ledger):
        route.collect_builds()
        if route.our_calls or route.stock_calls:
            rows.append(_row(route))
        if clear:
            route.cleared_calls += route.our_calls + route.stock_calls
            route.our_calls = route.stock_calls = 0
    return rows


def _row(route: Route) -> Row:
    dtype = str(route.dtype).removeprefix("torch.")
    return Row(route.op, route.shapes, dtype, route.our_calls, route.stock_calls, route.implementation, route.reason)
