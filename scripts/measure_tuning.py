"""Measures how much tuning a layer needs. Every step resumes from the logs in FOLDER.

python scripts/measure_tuning.py fresh FOLDER      # No trials against 32, by family.
python scripts/measure_tuning.py transfer FOLDER   # No trials and 32 against 200, and XGBoost against random search.
python scripts/measure_tuning.py short FOLDER      # Two minutes on a ResNeXt-50 step,
python scripts/measure_tuning.py long FOLDER       # eight more,
python scripts/measure_tuning.py gain FOLDER       # and the share of the gain that the first two got.

The configs that it compares are timed again in turns, since the least of many timings is too low.
"""

import argparse
import concurrent.futures
import contextlib
import csv
import os
import re
import shutil
import statistics
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from topi_ext import autotvm, strategy
from topi_ext.autotvm import record
from topi_ext.autotvm.budget import TrialScheduler
from topi_ext.autotvm.measure import MeasureOption
from topi_ext.cli.tune import Session
from topi_ext.cli.workload_file import Selection, distinct_workloads, read_rows, workload_counts
from topi_ext.runtime.target import device_model, is_cuda, resolve_target
from topi_ext.runtime.workload import CHANNELS_LAST, LAYOUTS

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


class Experiment:
    def __init__(self, args: argparse.Namespace, rows: list) -> None:
        self.folder, self.target = args.folder, resolve_target(args.target)
        self.labels, self.counts = distinct_workloads(rows), workload_counts(rows)
        self.families = {workload.plain: row.layer["family"] for row in rows for workload in row.workloads}
        self.measure = autotvm.measure_option()

    def search(self, log: str, trials: int | None = None, seconds: float | None = None, kind: str = "xgboost") -> None:
        session = Session(self.target, self.measure.builder, [self.measure.runner], self.folder / log, kind)
        counts = {tuner: self.counts[workload] for workload, tuner in session.tuners(self.labels).items()}
        for tuner, error in session.search(TrialScheduler(counts, trials, seconds), lambda: None):
            if error:
                print(f"{self.labels[tuner.task.workload]}: {error}")
        print(f"{log}: {sum(len(tuner.measured) for tuner in counts)} trials", flush=True)

    def snapshot(self, log: str, copy: str) -> None:
        shutil.copy(self.folder / log, self.folder / copy)

    def compare(self, report: str, logs: dict[str, list[str]]) -> list[dict]:
        """For each workload, the microseconds of the default and of what a user gets with each set of logs."""
        tasks = [strategy.create_task(workload, self.target) for workload in self.labels]
        chosen = {task: {"default": task.defaults()[0]} for task in tasks}
        for name, files in logs.items():
            with autotvm.apply_history_best([self.folder / file for file in files]) as context:
                for task in tasks:
                    chosen[task][name] = context.choose(task).config
        self.measure.runner.tasks_kept = threads = 6 if is_cuda(self.target) else 1
        with concurrent.futures.ThreadPoolExecutor(threads) as pool:
            times = list(pool.map(lambda task: microseconds(self.measure, task, chosen[task]), tasks))
        rows = [{"layer": self.labels[w], "count": self.counts[w], **row} for w, row in zip(self.labels, times)]
        with (self.folder / report).open("w", newline="") as file:
            table = csv.DictWriter(file, rows[0])
            table.writeheader()
            table.writerows(rows)
        print(f"{len(rows)} workloads on {device_model(self.target)}; each one's times are in {self.folder / report}")
        return rows


def microseconds(measure: MeasureOption, task: autotvm.task.Task, configs: dict) -> dict[str, float]:
    timed = {inp.config: result for inp, result in measure.measure_in_turns(task, [*dict.fromkeys(configs.values())])}
    return {name: round(timed[config].seconds * 1e6, 3) for name, config in configs.items()}


def search_briefly(experiment: Experiment, args: argparse.Namespace) -> None:
    """All get their few trials before any goes on, as they learn from each other."""
    if not (experiment.folder / "few.jsonl").exists():
        experiment.search("xgboost.jsonl", args.few)
        experiment.snapshot("xgboost.jsonl", "few.jsonl")


def fresh(experiment: Experiment, args: argparse.Namespace) -> None:
    search_briefly(experiment, args)
    rows = experiment.compare("fresh.csv", {"no trials": [], "tuned": ["few.jsonl"]})
    by_family = defaultdict(list)
    for workload, row in zip(experiment.labels, rows):
        by_family[experiment.families[workload]].append(row["no trials"] / row["tuned"])
    for family, ratios in by_family.items():
        mean = statistics.geometric_mean(ratios)
        print(f"{family}: {mean:.3f} x tuned (geometric mean of {len(ratios)}; worst {max(ratios):.2f})")


def transfer(experiment: Experiment, args: argparse.Namespace) -> None:
    from topi_ext.cli.plots import draw

    folder = experiment.folder
    search_briefly(experiment, args)
    experiment.search("random.jsonl", args.random, kind="random")
    experiment.search("xgboost.jsonl", args.many)
    logs = {"no trials": [], f"{args.few} trials": ["few.jsonl"], "best": ["xgboost.jsonl", "random.jsonl"]}
    rows = experiment.compare("transfer.csv", logs)
    for name in ("default", *list(logs)[:2]):
        ratios = [row[name] / min(row[other] for other in ("default", *logs)) for row in rows]
        print(f"{name}: {statistics.geometric_mean(ratios):.3f} x the best (geometric mean; worst {max(ratios):.2f})")
    searches = {name: list(record.load_from_file(folder / f"{name}.jsonl")) for name in ("xgboost", "random")}
    draw(searches, [], folder / "search.png")


def short(experiment: Experiment, args: argparse.Namespace) -> None:
    experiment.search("short.jsonl", seconds=args.short)


def long(experiment: Experiment, args: argparse.Namespace) -> None:
    experiment.snapshot("short.jsonl", "long.jsonl")
    experiment.search("long.jsonl", seconds=args.long - args.short)


def gain(experiment: Experiment, args: argparse.Namespace) -> None:
    rows = experiment.compare("gain.csv", {"untuned": [], "short": ["short.jsonl"], "long": ["long.jsonl"]})
    step = {name: sum(row["count"] * row[name] for row in rows) for name in ("default", "untuned", "short", "long")}
    print("A step's convolutions:", ", ".join(f"{name} {time:.1f} us" for name, time in step.items()))
    for start in ("default", "untuned"):
        whole = step[start] - step["long"]
        share = f"{(step[start] - step['short']) / whole:.0%} of the gain" if whole > 0 else "there is no gain"
        print(f"From {start}, in the short search: {share}")


def chosen_rows(args: argparse.Namespace) -> Iterator:
    on_gpu, unseen = is_cuda(resolve_target(args.target)), args.step in ("fresh", "transfer")
    path = args.workloads or BENCHMARKS / ("fresh_layers.json" if unseen else "resnext50_step.json")
    # The fresh layers take the two layouts in turn.
    by_layout = [
        read_rows(path, Selection(re.compile(""), [args.dtype], [layout], None, on_gpu))
        for layout in (LAYOUTS if unseen else [CHANNELS_LAST])
    ]
    return (rows[position % len(rows)] for position, rows in enumerate(zip(*by_layout)))


def main() -> None:
    steps = {step.__name__: step for step in (fresh, transfer, short, long, gain)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("step", choices=steps)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--workloads", type=Path)
    parser.add_argument("--target")
    parser.add_argument("--dtype", default="float16")
    for name, trials in (("few", 32), ("many", 200), ("random", 64)):
        parser.add_argument(f"--{name}", type=int, default=trials, help=f"trials (default: {trials})")
    for name, seconds in (("short", 120), ("long", 600)):
        parser.add_argument(f"--{name}", type=float, default=seconds, help=f"seconds (default: {seconds})")
    args = parser.parse_args()
    os.environ["TOPI_EXT_LOG"] = os.devnull  # Only what ships may help.
    experiment = Experiment(args, list(chosen_rows(args)))
    with contextlib.closing(experiment.measure):
        steps[args.step](experiment, args)


if __name__ == "__main__":
    main()
