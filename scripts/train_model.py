"""Trains the model that ships with each GPU's logs, on the trials stored beside them and those in some new logs.

python scripts/train_model.py trials.jsonl   # Stores the trials too. A workload's old ones stay unless --replace.
python scripts/train_model.py --evaluate     # Writes nothing: scores models on layers that they were not trained on.
"""

import argparse
import json
import lzma
import math
import re
import statistics
import zlib
from collections import defaultdict
from pathlib import Path

from topi_ext.autotvm import record
from topi_ext.autotvm.features import FeatureExtractor
from topi_ext.autotvm.pretrained import PretrainedModel, Times
from topi_ext.autotvm.shipped import MODEL_FILE, shipped_devices, shipped_folder
from topi_ext.cli.logs import task_of
from topi_ext.cli.workload_file import Selection, distinct_workloads, read_rows
from topi_ext.runtime.workload import FLOAT_DTYPES, LAYOUTS, Workload

TRIALS_FILE = "trials.xz"
BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
TRAINING_LAYERS, HELD_OUT = BENCHMARKS / "training_layers.json", BENCHMARKS / "fresh_layers.json"
FOLDS = 6
LEAST_TRIALS, LEAST_LAYERS = 4, 4


def stored_trials(device: str) -> list[record.Record]:
    path = shipped_folder(device) / TRIALS_FILE
    return list(map(record.decode, lzma.decompress(path.read_bytes()).splitlines())) if path.exists() else []


def layer_of(logged: dict) -> str:
    """The same for all passes, dtypes and layouts of a layer."""
    variants = ("op", "direction", "dtype", "layout", "kernel_layout", "tf32", "deterministic")
    return json.dumps({name: value for name, value in logged.items() if name not in variants}, sort_keys=True)


def workloads_in(path: Path) -> list[Workload]:
    return list(
        distinct_workloads(read_rows(path, Selection(re.compile(""), FLOAT_DTYPES[:1], LAYOUTS[:1], None, True)))
    )


def examples(trials: list[record.Record]) -> tuple[list[Times], list[record.Record]]:
    """Each workload's times, and the records behind them: those of our own kernels that are legal today.

    It leaves out the operators that have no training layers, as the model would rank them worse than their defaults do.
    """
    held_out = {layer_of(workload.to_json()) for workload in workloads_in(HELD_OUT)}
    kinds = {type(workload) for workload in workloads_in(TRAINING_LAYERS)}
    found: list[Times] = []
    used = []
    for key, group in sorted(record.by_workload(trials).items()):
        try:
            task = task_of(key)
        except ValueError:
            continue
        if task is None or type(task.workload) not in kinds or layer_of(group[0].input.workload) in held_out:
            continue
        extractor, ours = FeatureExtractor(task), {name for name, one in task.templates.items() if not one.is_extern}
        latest = {one.input.config: one for one in sorted(group, key=lambda one: one.result.timestamp)}
        legal = [
            one for config, one in latest.items() if config.implementation in ours and extractor.config_features(config)
        ]
        if sum(not one.result.error_no for one in legal) >= LEAST_TRIALS:
            found.append((extractor, {inp.config: result.seconds for inp, result in legal}))
            used += legal
    return without_rare_implementations(found), used


def without_rare_implementations(workloads: list[Times]) -> list[Times]:
    """One that the model lacks has its default timed, which beats ranking it on the evidence of a layer or two."""
    layers = defaultdict(set)
    for extractor, times in workloads:
        for config in times:
            layers[config.implementation].add(layer_of(extractor.task.workload.to_json()))
    kept = (
        (
            extractor,
            {config: time for config, time in times.items() if len(layers[config.implementation]) >= LEAST_LAYERS},
        )
        for extractor, times in workloads
    )
    return [(extractor, times) for extractor, times in kept if sum(map(math.isfinite, times.values())) > 1]


def fold_of(extractor: FeatureExtractor) -> int:
    return zlib.crc32(layer_of(extractor.task.workload.to_json()).encode()) % FOLDS


def evaluate(workloads: list[Times], borrowed: list[Times]) -> None:
    """Only measured configs can be scored, so this ranks the trials of each layer's own search."""
    layers = {layer_of(extractor.task.workload.to_json()) for extractor, _ in workloads}
    slowdowns = defaultdict(list)
    for fold in range(FOLDS):
        model = PretrainedModel.train(
            *([one for one in group if fold_of(one[0]) != fold] for group in (workloads, borrowed))
        )
        for extractor, times in (one for one in workloads if fold_of(one[0]) == fold):
            right = {config: seconds / min(times.values()) for config, seconds in times.items() if seconds < math.inf}
            if default := next((config for config in extractor.task.defaults() if config in right), None):
                speeds = model.speeds([extractor.all_features(config) for config in right])
                ranked = [list(right.values())[position] for position in (-speeds).argsort(kind="stable")]
                slowdowns["a random trial"].append(statistics.geometric_mean(ranked))
                slowdowns["the default"].append(right[default])
                slowdowns["the model's first"].append(ranked[0])
                slowdowns["the best of its first 4"].append(min(ranked[:4]))
    print(f"  Time over the best trial's, on {len(slowdowns['the default'])} workloads of {len(layers)} unseen layers")
    for name, values in slowdowns.items():
        mean, high = statistics.geometric_mean(values), statistics.quantiles(values, n=10)[-1]
        print(f"  {name:24} {mean:.3f} (geometric mean), {high:.2f} (90th percentile), {max(values):.2f} (worst)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("logs", nargs="*", type=Path)
    parser.add_argument("--replace", action="store_true", help="drop the stored trials of the logs' workloads")
    parser.add_argument("--evaluate", action="store_true")
    args = parser.parse_args()
    fresh = [trial for log in args.logs for trial in record.load_from_file(log) if not trial.result.is_machine_fault]
    keys = {trial.input.key for trial in fresh}
    if unknown := {device for device, _ in keys} - set(shipped_devices()):
        parser.error(f"{min(unknown)} needs a line in tuning_logs/devices.json, and its folder from ship_logs.py")
    devices, found = shipped_devices(), {}
    for device in devices:
        kept = [trial for trial in stored_trials(device) if not (args.replace and trial.input.key in keys)]
        found[device] = examples([*kept, *(trial for trial in fresh if trial.input.device == device)])
    for device, (workloads, used) in found.items():
        alike = [other for other in devices if other != device and devices[other] == devices[device]]
        borrowed = [one for other in alike for one in found[other][0]]
        print(f"{device}: {len(used)} trials of {len(workloads)} workloads")
        if workloads and args.evaluate:
            evaluate(workloads, borrowed)
        elif workloads:
            PretrainedModel.train(workloads, borrowed).save(shipped_folder(device) / MODEL_FILE)
            text = "".join(record.encode(*trial) + "\n" for trial in used)
            (shipped_folder(device) / TRIALS_FILE).write_bytes(lzma.compress(text.encode(), preset=9))


if __name__ == "__main__":
    main()
