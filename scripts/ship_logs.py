"""Copies the best record of each workload in some logs into tuning_logs/, in place of the one there.

topi-ext tune benchmarks/workloads.json --log trials.jsonl
python scripts/ship_logs.py trials.jsonl
"""

import argparse
from collections import defaultdict
from pathlib import Path

from topi_ext.autotvm import record
from topi_ext.autotvm.shipped import shipped_folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("logs", nargs="+", type=Path)
    trials = [trial for log in parser.parse_args().logs for trial in record.load_from_file(log)]
    # A record of cuBLAS would make similar layers' exported libraries need Python, even without the `cudnn` extra.
    trials = [trial for trial in trials if "cublas" not in trial.input.config.implementation]
    # Where cuDNN wins, our own best is kept too, for those without it.
    own = [trial for trial in trials if "cudnn" not in trial.input.config.implementation]
    by_file = defaultdict(list)
    for best in [*record.best_records(trials), *record.best_records(own)]:
        kept = by_file[shipped_folder(best.input.device) / f"{best.input.workload['op']}.jsonl"]
        kept += [best] * (best not in kept)
    for path, fresh in by_file.items():
        # An old time may be that of an older kernel, so it does not compete.
        retuned = {best.input.key for best in fresh}
        old = [one for one in record.load_from_file(path) if one.input.key not in retuned] if path.exists() else []
        path.parent.mkdir(exist_ok=True)
        path.write_text(
            "".join(record.encode(*one) + "\n" for one in sorted([*old, *fresh], key=lambda one: one.input.key))
        )
        print(f"{path}: {len(retuned)} workloads")


if __name__ == "__main__":
    main()
