"""Measures large keyed state: benches/run state [--keys N] [--modes process ttl disk]

`benches/run nexmark --seen N` runs the same job on Flink with RocksDB.
"""

import argparse
import json
import statistics
from pathlib import Path

import measure
from workloads import HOME

COLUMNS = {
    "intake_s": "Intake, s",
    "peak_mib": "Peak MiB",
    "change_mb": "Checkpoint of 1%, MB",
    "pause_ms": "Its pause, ms",
    "restore_s": "Restore, s",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("--keys", type=int, default=5_000_000)
    parser.add_argument("--modes", nargs="+", default=["process", "ttl", "disk"])
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    HOME.mkdir(parents=True, exist_ok=True)
    print("| Mode | Keys |", " | ".join(COLUMNS.values()), "|")
    print("|---" * (2 + len(COLUMNS)) + "|")
    for mode in flags.modes:
        runs = []
        for _ in range(flags.rounds):
            with measure.scratch() as folder:
                log = measure.run([flags.binary, mode, str(flags.keys), folder]).log
            runs.append(json.loads(log))
        medians = (statistics.median(run[name] for run in runs) for name in COLUMNS)
        print(f"| {mode} | {flags.keys:,} |", " | ".join(f"{it:g}" for it in medians), "|")


if __name__ == "__main__":
    main()
