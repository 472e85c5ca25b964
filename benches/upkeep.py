"""Takes `ingest --follow --upkeep` through thousands of commits, and checks every row at the end.

In the part `files`, the counts of files must follow the bytes and not the commits, and the times
must stay flat. The part `memory` fails unless memory stays flat and within its budget.
"""

import argparse
import json
import os
import signal
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import measure
import soak
from pypaimon import CatalogFactory
from workloads import HOME

COLUMNS = (
    "Table | Commits | Stored MiB | Live files | Data files | Manifest files | Snapshots "
    "| ms a commit | CPU ms a commit | Plan ms | Peak MiB | Descriptors"
)
MEMORY_COLUMNS = "Table | Commits | Seconds | Peak MiB since the last row | Peak MiB | Threads"
MEMORY_MIB = 32
# The default is an hour, which at a commit each 10 s is as many snapshots as this is here.
HISTORY = "snapshot.time-retained=10s"


class Run(soak.Soak):
    def snapshots(self) -> int:
        """The job's own commits, since upkeep adds snapshots too."""
        for number in range(super().snapshots(), 0, -1):
            with suppress(FileNotFoundError):
                snapshot = json.loads((self.table / f"snapshot/snapshot-{number}").read_text())
                if snapshot["commitKind"] == "APPEND":
                    return int(snapshot["commitIdentifier"])
        return 0

    def plan(self) -> tuple[float, int]:
        """The milliseconds that pypaimon takes to plan a read, and the files in its plan."""
        catalog, seconds = CatalogFactory.create({"warehouse": str(self.folder / "lake")}), []
        for _ in range(5):
            started = time.perf_counter()
            splits = catalog.get_table("default.t").new_read_builder().new_scan().plan().splits()
            seconds.append(time.perf_counter() - started)
        return 1000 * statistics.median(seconds), sum(len(split.files) for split in splits)

    def follow(self, *arguments: str) -> soak.Process:
        self.add_list()
        upkeep = ("--upkeep",) if self.flags.upkeep else ()
        return self.start_ingest("--follow", "--table-option", HISTORY, *upkeep, *arguments)

    def end(self, job: soak.Process) -> None:
        job.child.kill()
        job.child.wait()
        if "upkeep failed" in job.log.read_text():
            job.fail("warned")
        self.start_ingest(*["--upkeep"] * self.flags.upkeep).finish(self.snapshots)
        self.read_back()

    def memory(self) -> str | None:
        """Says what is wrong, if anything."""
        job, peaks = self.follow("--memory", f"{MEMORY_MIB}MiB"), []
        for nth in range(1, self.flags.rounds + 1):
            self.feed(job, self.flags.commits * nth // self.flags.rounds)
            seconds, _, mib, _ = job.lap()
            peaks.append(mib)
            peak = measure.tree_mib(job.child.pid)
            threads = len(os.listdir(f"/proc/{job.child.pid}/task"))
            print(
                f"| {self.kind} | {self.snapshots()} | {seconds:.0f} | {mib:.0f} | {peak:.0f} "
                f"| {threads} |",
                flush=True,
            )
        self.end(job)
        # In the first round the history has yet to reach its full length.
        if peak > MEMORY_MIB + 128 or peaks[-1] > 1.1 * max(peaks[:2]):
            return f"the {self.kind} table's memory rose or passed its budget"
        return None

    def files(self) -> None:
        job = self.follow()
        for nth in range(1, self.flags.rounds + 1):
            job.lap()
            before = self.snapshots()
            self.feed(job, self.flags.commits * nth // self.flags.rounds)
            commits = self.snapshots()
            seconds, cpu, mib, descriptors = job.lap()
            data, manifests, snapshots = (
                list(self.table.glob(pattern))
                for pattern in ("bucket-*/*", "manifest/*", "snapshot/snapshot-*")
            )
            job.child.send_signal(signal.SIGSTOP)
            plan, live = self.plan()
            job.child.send_signal(signal.SIGCONT)
            stored, each = sum(map(soak.size, data)) / 2**20, 1000 / (commits - before)
            print(
                f"| {self.kind} | {commits} | {stored:.0f} | {live} | {len(data)} "
                f"| {len(manifests)} | {len(snapshots)} | {seconds * each:.0f} | {cpu * each:.0f} "
                f"| {plan:.0f} | {mib:.0f} | {descriptors} |",
                flush=True,
            )
        self.end(job)


# A table in RAM needs no time to sync, and is no part of the process's own memory.
PARTS: dict[str, tuple[str, Path, Callable[[Run], str | None]]] = {
    "memory": (MEMORY_COLUMNS, Path("/dev/shm"), Run.memory),
    "files": (COLUMNS, HOME, Run.files),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=lambda text: Path(text).resolve())
    parser.add_argument("--commits", type=int, default=10_000, help="of each table")
    parser.add_argument("--rounds", type=int, default=5, help="how often to measure")
    parser.add_argument("--rate", type=int, default=200, help="fetches a second")
    parser.add_argument("--upkeep", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--tables", nargs="+", choices=["append", "key"], default=["append", "key"])
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    flags = parser.parse_args()
    HOME.mkdir(parents=True, exist_ok=True)

    faults = []
    for columns, parent, part in map(PARTS.__getitem__, flags.parts):
        print(f"\n| {columns} |\n{'|---' * (columns.count('|') + 1)}|")
        for kind in flags.tables:
            with ExitStack() as cleanup:
                faults.append(part(Run(kind, flags, cleanup, parent)))
    if any(faults):
        raise SystemExit("\n".join(filter(None, faults)))


if __name__ == "__main__":
    main()
