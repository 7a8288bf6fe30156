"""Draws logs: the best time against trials, and the speed-up by layer."""

import itertools
import math
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from ..autotvm import record
from ..autotvm.record import Record

_MOST_BARS = 60


def curves(logs: Mapping[str, Sequence[Record]]) -> dict[str, list[float]]:
    """For each log, the best time after each trial over the best in any log.

    It is the geometric mean over the workloads that all have, and infinite until each has had a right trial.
    """
    so_far = {
        name: {
            key: list(itertools.accumulate((one.result.seconds for one in trials), min))
            for key, trials in record.by_workload(one for one in records if not one.result.finalist).items()
        }
        for name, records in logs.items()
    }
    shared = set.intersection(*({key for key in log if log[key][-1] < math.inf} for log in so_far.values()))
    if not shared:
        raise ValueError("the logs have no workload with a right trial in common")
    best = {key: min(log[key][-1] for log in so_far.values()) for key in shared}
    return {
        name: [
            statistics.geometric_mean(log[key][min(trial, len(log[key]) - 1)] / best[key] for key in shared)
            for trial in range(max(len(log[key]) for key in shared))
        ]
        for name, log in so_far.items()
    }


@matplotlib.rc_context({"text.parse_math": False})  # A dollar sign in a name is text.
def draw(logs: Mapping[str, Sequence[Record]], gains: Sequence[tuple[str, float]], out: Path) -> None:
    """`gains` are the speed-ups over the default. With none, only the curves are drawn."""
    bars = sorted(gains, key=lambda gain: gain[1])[-_MOST_BARS:]
    heights = [3.5, 1 + 0.17 * len(bars)][: 1 + bool(bars)]
    figure = Figure((10 if bars else 6, sum(heights)), layout="constrained")
    panels = figure.subfigures(len(heights), squeeze=False, height_ratios=heights)[:, 0]
    search = panels[0].subplots()
    for name, curve in curves(logs).items():
        search.step(range(1, len(curve) + 1), curve, where="post", label=Path(name).name.removesuffix(".jsonl"))
    search.set(xlabel="trials for each workload", ylabel="best so far / best found", xscale="log", yscale="log")
    for axis in (search.xaxis, search.yaxis):
        axis.set_major_formatter("{x:g}")
    search.yaxis.set_minor_formatter("{x:g}")
    search.grid(which="both", alpha=0.2)
    search.legend()
    if bars:
        layers = panels[1].subplots()
        layers.barh(range(len(bars)), [gain for _, gain in bars], tick_label=[name for name, _ in bars])
        layers.axvline(1, color="black", linewidth=0.8)
        layers.tick_params(axis="y", labelsize=7)
        shown = f" (the {len(bars)} largest of {len(gains)})" * (len(bars) < len(gains))
        layers.set(xlabel=f"speed-up over the default{shown}", ymargin=0.01)
    figure.savefig(out, format=out.suffix[1:] or "png")  # Or it would add a suffix, and replace another file.
