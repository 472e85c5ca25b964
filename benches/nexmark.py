"""Races blobflow against Flink on Nexmark's queries: benches/run nexmark [FLAGS...]

Both sides read the same two files at parallelism 2, with checkpoints on, and only count their rows.
One more run digests every row, and the digests must be equal. Flink needs a JDK, 17 or later.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import measure
from workloads import HOME

FLINK_VERSION = "2.3.0"
FLINK = HOME / "flink"
JARS = FLINK / "pyflink/lib"
SOURCES = Path(__file__).parent / "streams/flink"
# Raise it when the generator or the files' format changes.
EVENTS_VERSION = 1
QUERIES = ("read", "q0", "q1", "q2", "q3", "q5", "q7", "q8", "q11")
# The forms that Flink has beside that on the DataStream API. The fastest is reported.
SQL_FORMS = {"q5": ["q5-sql"], "q7": ["q7-sql"]}
# More heap than this made Flink no faster, and would only count against its memory.
HEAP_MIB = dict.fromkeys(("read", "q0", "q1", "q2", "seen"), 256)
KEYED_HEAP_MIB = 512


@dataclass(frozen=True)
class Run:
    """The line that either side prints after a run."""

    seconds: float
    cpu_seconds: float
    rows: int
    digest: str | None
    checkpoints: int
    peak_kib: int


@dataclass(frozen=True)
class Result:
    """The medians of one program's timed runs, and what its runs gave."""

    name: str
    seconds: float
    cpu_seconds: float
    peak_mib: float
    checkpoints: float
    rows: int
    digest: str | None


def runs_of(command: measure.Command) -> list[Run]:
    cost = measure.run(command)
    lines = [json.loads(it) for it in cost.log.splitlines() if it.startswith('{"seconds"')]
    # A JVM holds several runs, so it states the processor time of each.
    return [Run(**{"cpu_seconds": cost.cpu_seconds, **line}) for line in lines]


def summarise(name: str, runs: Sequence[Run]) -> Result:
    if len({run.rows for run in runs}) != 1:
        raise SystemExit(f"{name} gave {[run.rows for run in runs]} rows in its runs")
    timed = [run for run in runs if run.digest is None]
    figures = [(it.seconds, it.cpu_seconds, it.peak_kib / 1024, it.checkpoints) for it in timed]
    seconds, cpu, peak, checkpoints = map(statistics.median, zip(*figures, strict=True))
    it = Result(name, seconds, cpu, peak, checkpoints, runs[-1].rows, runs[-1].digest)
    print(
        f"{name}: {seconds:.2f} s, {cpu:.2f} processor s, {peak:.0f} MiB, "
        f"{checkpoints:g} checkpoints, {it.rows} rows, digest {it.digest}",
        file=sys.stderr,
    )
    return it


def make_events(binary: Path, count: int) -> Path:
    folder = HOME / f"nexmark-v{EVENTS_VERSION}-{count}"
    if not folder.exists():
        print(f"writing {count:,} events to {folder}", file=sys.stderr)
        with measure.scratch() as partial:
            measure.run([binary, "generate", partial / "events", str(count)])
            (partial / "events").rename(folder)
    return folder


def warm(events: Path) -> None:
    """Brings the events into the page cache, from which the kernel may have dropped them."""
    for path in events.iterdir():
        with path.open("rb", buffering=0) as file:
            while file.read(1 << 20):
                pass


def compile_flink(classes: Path) -> None:
    if not shutil.which("javac"):
        raise SystemExit("Flink's side needs a JDK: install Debian's default-jdk-headless")
    if not (JARS / f"flink-dist-{FLINK_VERSION}.jar").exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--upgrade"]
        package = f"apache-flink-libraries=={FLINK_VERSION}"
        subprocess.run([*pip, "--target", str(FLINK), package], check=True)
    measure.run(["javac", "-proc:none", "-cp", JARS / "*", "-d", classes, *SOURCES.glob("*.java")])


def run_blobflow(flags: argparse.Namespace, query: str, events: Path) -> Result:
    runs = []
    for mode in [*["time"] * flags.rounds, "verify"]:
        with measure.scratch() as state:
            runs += runs_of([flags.binary, mode, query, events, state, str(flags.checkpoint_ms)])
    return summarise(f"blobflow {query}", runs)


def run_flink(flags: argparse.Namespace, classes: Path, job: str, source: str | Path) -> Result:
    """One JVM does all of a job's runs. It verifies last, or the JIT would tune for digests."""
    modes = ",".join(["warm", *["time"] * flags.rounds, *([] if job == "seen" else ["verify"])])
    heap = HEAP_MIB.get(job, KEYED_HEAP_MIB)
    java = ["java", "-XX:+UseParallelGC", f"-Xms{heap}m", f"-Xmx{heap}m", *flags.jvm.split()]
    java += ["-cp", f"{classes}:{JARS}/*", "Nexmark"]
    with measure.scratch() as state:
        runs = runs_of([*java, modes, job, source, state, str(flags.checkpoint_ms)])
    return summarise(f"Flink {job}", runs)


def table_row(query: str, events: int, ours: Result | None, flink: Result | None) -> list[str]:
    sides = (ours, flink)
    return [
        query,
        *(f"{events / it.seconds:,.0f}" if it else "" for it in sides),
        f"{flink.seconds / ours.seconds:.1f}" if ours and flink else "",
        *(f"{it.peak_mib:,.0f}" if it else "" for it in sides),
        ("SQL" if flink.name.endswith("-sql") else "DataStream") if flink else "",
        next(f"{it.rows:,}" for it in sides if it),
    ]


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(row), "|")


def race(flags: argparse.Namespace, classes: Path) -> None:
    events = make_events(flags.binary, flags.events)
    rows, unequal = [], []
    for query in flags.queries:
        warm(events)
        ours = None if flags.only == "flink" else run_blobflow(flags, query, events)
        jobs = [] if flags.only == "blobflow" else [query, *SQL_FORMS.get(query, [])]
        forms = [run_flink(flags, classes, job, events) for job in jobs]
        if len({(it.rows, it.digest) for it in (ours, *forms) if it}) != 1:
            unequal.append(query)
        fastest = min(forms, key=lambda it: it.seconds, default=None)
        rows.append(table_row(query, flags.events, ours, fastest))
    print(
        f"{flags.events:,} events, a checkpoint every {flags.checkpoint_ms} ms, "
        f"the median of {flags.rounds}.\n"
    )
    rates = ["blobflow, events/s", "Flink, events/s", "Ratio"]
    print_table(["Query", *rates, "blobflow, MiB", "Flink, MiB", "Flink's form", "Rows"], rows)
    if unequal:
        raise SystemExit(f"the results differ in {', '.join(unequal)}")


def seen(flags: argparse.Namespace, classes: Path) -> None:
    it = run_flink(flags, classes, "seen", str(flags.seen))
    if it.rows != flags.seen:
        raise SystemExit(f"Flink saw {it.rows:,} new URLs, not {flags.seen:,}")
    figures = [f"{it.seconds:.1f}", f"{it.rows / it.seconds:,.0f}", f"{it.peak_mib:,.0f}"]
    print_table(["URLs", "Seconds", "URLs/s", "MiB"], [[f"{it.rows:,}", *figures]])


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--binary", type=Path, help="a built `nexmark`; without it, benches/run builds one")
    add("--events", type=positive, default=16_000_000, help="each takes about 200 bytes of disk")
    add("--rounds", type=positive, default=3, help="timed runs of each query")
    add("--queries", nargs="+", choices=QUERIES, default=QUERIES, help="`read` only decodes")
    add("--only", choices=["blobflow", "flink"], help="run one side")
    add("--checkpoint-ms", type=positive, help="the pause between them: 200, or 10000 with --seen")
    add("--seen", type=positive, metavar="URLS", help="run only Flink's state job, on RocksDB")
    add("--jvm", default="", help="more flags for java, as in --jvm='-Xmx2g -Dflink.KEY=VALUE'")
    flags = parser.parse_args()
    if not flags.seen and not flags.binary:
        parser.error("--binary is needed, also to write the events")
    flags.checkpoint_ms = flags.checkpoint_ms or (10_000 if flags.seen else 200)

    # Both sides size their thread pools by the cores that they may use.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    HOME.mkdir(parents=True, exist_ok=True)
    with measure.scratch() as classes:
        if flags.seen or flags.only != "blobflow":
            compile_flink(classes)
        (seen if flags.seen else race)(flags, classes)


if __name__ == "__main__":
    main()
