"""Copies the best record of each workload in some logs into tuning_logs/, in place of the one there.

topi-ext tune benchmarks/workloads.json --log trials.jsonl
python scripts/ship_logs.py trials.jsonl
"""

import argparse
from collections import defaultdict
from pathlib import Path

from topi_ext.autotvm import record
from topi_ext.autotvm.dispatch import shipped_folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("logs", nargs="+", type=Path)
    trials = [trial for log in parser.parse_args().logs for trial in record.load_from_file(log)]
    by_file = defaultdict(dict)
    for best in record.best_records(trials):
        by_file[shipped_folder(best.input.device) / f"{best.input.workload['op']}.jsonl"][best.input.key] = best
    for path, fresh in by_file.items():
        # An old time may be that of an older kernel, so it does not compete.
        old = {one.input.key: one for one in record.load_from_file(path)} if path.exists() else {}
        record.write(path, record.best_records((old | fresh).values()))
        print(f"{path}: {len(fresh)} new records")


if __name__ == "__main__":
    main()
