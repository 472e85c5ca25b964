"""Measures blobflow alone: memory as input grows, checkpoints, stops and backfills."""

import argparse
import datetime
import hashlib
import os
import random
import re
import signal
import statistics
import subprocess
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, cast

import measure
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import workloads
from measure import Child, Cost, ingest, scratch
from photos_sets import photographs
from tables import open_table
from workloads import OBJECTS, PORT, SCATTERED_PORTS, WEB_HOSTS, speaks_tls

SMALL = f"http://127.0.0.1:{PORT}/small/"
LIVE_DAY = "29990101"


def checkpoint_seconds(log: str) -> list[float]:
    units = {"µs": 1e-6, "ms": 1e-3, "s": 1}
    found = re.findall(r"checkpoint committed.*elapsed=([\d.]+)(\S+)", log)
    return [float(number) * units[unit] for number, unit in found]


def percentile(values: Iterable[float], share: float) -> float:
    ordered = sorted(values)
    return ordered[min(int(len(ordered) * share), len(ordered) - 1)]


def small_list(folder: Path, rows: int) -> Path:
    """In one row group, however many rows."""
    ids = pa.array(range(rows))
    names = pc.subtract(ids, pc.multiply(pc.divide(ids, 100_000), 100_000)).cast(pa.string())
    urls = pc.binary_join_element_wise(SMALL, names, ".jpg?", ids.cast(pa.string()), "")
    pq.write_table(pa.table({"id": ids, "url": urls}), folder / "urls.parquet", row_group_size=rows)
    return folder / "urls.parquet"


def terminate_after(seconds: float) -> Callable[[Child], None]:
    def drive(child: Child) -> None:
        time.sleep(seconds)
        child.send_signal(signal.SIGTERM)

    return drive


def stop_under_load(binary: Path, work: workloads.Workload, after: float) -> tuple[Cost, float]:
    """Also gives the seconds from SIGTERM to exit."""
    delays = []

    def drive(child: Child) -> None:
        terminate_after(after)(child)
        sent = time.monotonic()
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
        delays.append(time.monotonic() - sent)

    with scratch() as folder:
        command = ingest(binary, work.write_list(folder), folder / "output")
        return measure.run(command, drive, 143), delays[0]


def growth(binary: Path) -> str:
    workloads.make("small").warm()
    figures = []
    for rows in (100_000, 1_000_000, 20_000_000):
        with scratch() as folder:
            command = ingest(binary, small_list(folder, rows), folder / "output")
            stops = rows > 1_000_000
            cost = measure.run(command, terminate_after(15) if stops else None, 143 * stops)
        time_taken = "stopped after 15 s" if stops else f"{cost.seconds:.1f} s"
        figures.append(f"{rows:,} rows: {time_taken}, {cost.peak_mib:.0f} MiB")
    return "; ".join(figures)


def run_workload(binary: Path, work: workloads.Workload, *flags: str) -> Cost:
    work.warm()
    with scratch() as folder:
        return measure.run(ingest(binary, work.write_list(folder), folder / "output", *flags))


def budgets(binary: Path) -> str:
    figures = []
    for work in map(workloads.make, workloads.NAMES):
        cost = run_workload(binary, work, "--memory", "64MiB")
        figures.append(f"{work.name}: {cost.seconds:.1f} s, {cost.peak_mib:.0f} MiB")
    return "with --memory 64MiB, " + "; ".join(figures)


def crowd(binary: Path) -> str:
    """Every slot gets a large body faster than the disk takes it."""
    workloads.make("large").warm()
    plain = [f"http://{host}" for host in WEB_HOSTS]
    secure = [f"https://127.0.2.1:{port}" for port in filter(speaks_tls, SCATTERED_PORTS)]
    figures = []
    for name, hosts, seconds in (("HTTP", plain, 4), ("HTTPS", secure, 20)):
        urls = [f"{hosts[n % len(hosts)]}/large/{n % 32}.jpg" for n in range(4000)]
        cost, delay = stop_under_load(binary, workloads.Workload("", urls, [], []), seconds)
        figures.append(
            f"{len(hosts)} {name} hosts for {seconds} s: {cost.peak_mib:.0f} MiB, "
            f"stops in {delay:.2f} s"
        )
    return "objects of 64 MiB from " + "; ".join(figures)


def checkpoints(binary: Path) -> str:
    figures = []
    for work in map(workloads.make, ("small", "images", "web")):
        runs: dict[str, list[Cost]] = {"1s": [], "1h": []}
        for interval in [*runs] * (3 if work.name == "web" else 15):
            runs[interval].append(
                run_workload(binary, work, "-v", "--checkpoint-interval", interval)
            )
        often, never = (measure.median(costs).seconds for costs in runs.values())
        p99 = percentile(checkpoint_seconds("".join(cost.log for cost in runs["1s"])), 0.99)
        figures.append(f"{work.name}: {often:.2f} s against {never:.2f} s, p99 {p99:.2f} s")
    return "; ".join(figures)


def commits(binary: Path) -> str:
    workloads.make("small").warm()
    with scratch() as folder:
        last = folder / "output/default.db/t/snapshot/snapshot-2000"

        def drive(child: Child) -> None:
            while not last.exists():
                time.sleep(0.2)
            child.send_signal(signal.SIGTERM)

        flags = "-v", "--checkpoint-interval", "5ms", "--concurrency", "8", "--host-rate", "1000"
        command = ingest(binary, small_list(folder, 500_000), folder / "output", *flags)
        times = checkpoint_seconds(measure.run(command, drive, 143).log)
    first, final = (statistics.median(part) * 1000 for part in (times[:200], times[-200:]))
    return f"median of the first 200 of 2,000: {first:.1f} ms; of the last 200: {final:.1f} ms"


def stop_delays(binary: Path, name: str) -> str:
    """A stop waits for whatever the disk is busy with, so it is tried at many moments."""
    work = workloads.make(name)
    work.warm()
    longer = workloads.Workload(name, work.urls * 10, [], [])
    delays = [stop_under_load(binary, longer, 0.4 * n)[1] for n in range(1, 16)]
    return f"{name}: median {statistics.median(delays):.2f} s, longest {max(delays):.2f} s"


def stopping(binary: Path) -> str:
    return "; ".join(stop_delays(binary, name) for name in ("small", "images", "large", "web"))


def busy_disk(binary: Path) -> str:
    """Stops while two other writers take all of the disk that they can get."""
    measured = threading.Event()

    def keep_writing(path: Path) -> None:
        flags = "if=/dev/zero bs=16M count=64 oflag=direct conv=notrunc status=none"
        while not measured.is_set():
            subprocess.run(["dd", f"of={path}", *flags.split()], check=True)

    workloads.make("large")
    with scratch() as folder, ThreadPoolExecutor() as pool:
        writers = [pool.submit(keep_writing, folder / name) for name in "ab"]
        try:
            return stop_delays(binary, "large")
        finally:
            measured.set()
            for writer in writers:
                writer.result()


def run_backfill(binary: Path, days: int) -> tuple[Cost, list[float]]:
    """Sends 100 live rows a second for 12 s, behind 60,000 rows for `days` old partitions."""
    chance = random.Random(days)

    def line(day: str) -> bytes:
        url = f"http://{chance.choice(WEB_HOSTS)}/after/0.05/small/{chance.randrange(100_000)}.jpg"
        return f"{day},{time.time()},{url}\n".encode()

    def drive(child: Child) -> None:
        start = datetime.date(2015, 1, 1)
        old = [f"{start + datetime.timedelta(day):%Y%m%d}" for day in range(days)]
        with cast(IO[bytes], child.stdin) as pipe:
            pipe.write(b"day,sent,url\n")
            pipe.write(b"".join(map(line, chance.choices(old, k=60_000) if old else [])))
            for _ in range(120):
                pipe.write(b"".join(line(LIVE_DAY) for _ in range(10)))
                pipe.flush()
                time.sleep(0.1)

    flags = "--format csv --partition-by day --partition-retention 7d --checkpoint-interval 1s"
    with scratch() as folder:
        cost = measure.run(ingest(binary, "-", folder, *flags.split()), drive)
        table, latencies = open_table(folder), []
        for split in table.new_read_builder().new_scan().plan().splits():
            for file in split.files:
                if LIVE_DAY in file.file_path and file.file_name.endswith(".parquet"):
                    commit = table.snapshot_manager().get_snapshot_by_id(file.max_sequence_number)
                    sent = pq.ParquetFile(file.file_path).read()["sent"].to_pylist()
                    latencies += [commit.time_millis / 1000 - float(at) for at in sent]
    return cost, latencies


def backfill(binary: Path) -> str:
    workloads.make("small").warm()
    figures = []
    for days in (0, 200, 2000):
        cost, latencies = run_backfill(binary, days)
        median, p99 = percentile(latencies, 0.5), percentile(latencies, 0.99)
        figures.append(
            f"{days} old partitions: {cost.seconds:.0f} s, {cost.peak_mib:.0f} MiB, "
            f"live rows commit in {median:.2f} s (p99 {p99:.2f} s)"
        )
    return "; ".join(figures)


def huge_object(binary: Path) -> str:
    size, digest, noise = 2**31 + 1, hashlib.sha256(), random.Random(0).randbytes(2**24 - 1)
    with scratch() as folder, open(OBJECTS / "huge", "wb") as source:
        while piece := noise[: size - source.tell()]:
            digest.update(piece)
            source.write(piece)
        source.flush()
        (folder / "urls.txt").write_text(f"http://127.0.0.1:{PORT}/huge\n")
        cost = measure.run(ingest(binary, folder / "urls.txt", folder, "--memory", "64MiB"))
        Path(source.name).unlink()
        reader = open_table(folder).new_read_builder()
        rows = reader.new_read().to_arrow(reader.new_scan().plan().splits())
        if hashlib.sha256(rows["blob"][0].as_buffer()).digest() != digest.digest():
            raise SystemExit("the huge object was stored wrongly")
    return (
        f"2 GiB + 1 byte with --memory 64MiB: exact, {cost.seconds:.1f} s, {cost.peak_mib:.0f} MiB"
    )


def download(binary: Path, urls: Iterable[object], *flags: str) -> str:
    """Each row's number is in the column `id`."""
    with scratch() as folder:
        with open(folder / "urls.csv", "w") as file:
            file.write("id,url\n")
            file.writelines(f"{n},{url}\n" for n, url in enumerate(urls))
        places = folder / "urls.csv", "--output", folder / "output", "--allow-files", OBJECTS
        cost = measure.run([binary, "download", *places, *flags])
    return f"{cost.seconds:.1f} s, {cost.peak_mib:.0f} MiB"


def pixels(binary: Path) -> str:
    """6,600 photographs, from a folder and from many hosts, and 160 large ones from a table."""
    local = photographs("web") * 100
    served = [
        f"http://{WEB_HOSTS[n % len(WEB_HOSTS)]}/{photo.relative_to(OBJECTS)}"
        for n, photo in enumerate(local)
    ]
    figures = [
        f"download {flags} from {place}: {download(binary, urls, *flags.split())}"
        for place, urls in (("a folder", local), ("the network", served))
        for flags in ("--resize 256", "--images")
    ]
    with scratch() as folder:
        (folder / "urls.txt").write_text("".join(f"{it}\n" for it in photographs("camera") * 40))
        measure.run(ingest(binary, folder / "urls.txt", folder, "--allow-files", str(OBJECTS)))
        table = "--warehouse", folder, "--table", "t"
        cost = measure.run([binary, "export", folder / "output", *table, "--resize", "2048"])
    figures.append(f"export --resize 2048: {cost.seconds:.1f} s, {cost.peak_mib:.0f} MiB")
    return "; ".join(figures)


def parquet_bodies(binary: Path) -> str:
    film, flags = OBJECTS / "film", ("--output-format", "parquet", "--shard-size", "200MiB")
    figures = []
    for count, mib in ((6, 100), (1, 1500)):
        with open(film, "wb") as file:
            file.truncate(mib << 20)
        figures.append(f"{count} of {mib} MiB: {download(binary, [film] * count, *flags)}")
    film.unlink()
    return "; ".join(figures)


def keys(binary: Path) -> str:
    """No row has a URL, so nothing is fetched."""
    return "10 million keys: " + download(binary, [""] * 10_000_000, "--key", "id")


def rewrite(binary: Path, warehouse: Path, *arguments: str | Path) -> str:
    cost = measure.run([binary, *arguments, "--warehouse", warehouse, "--table", "t"])
    return f"{arguments[0]}: {cost.seconds:.1f} s, {cost.peak_mib:.0f} MiB"


def erasure(binary: Path) -> str:
    """Erases 1% of a million rows, before and after a compaction."""
    workloads.make("small").warm()
    figures, rows = [], 1_000_000
    for kind, flags in (("append", ()), ("primary key", ("--primary-key", "id"))):
        with scratch() as folder:
            measure.run(ingest(binary, small_list(folder, rows), folder, *flags))
            for first in (0, 1):
                (folder / f"{first}.txt").write_text("\n".join(map(str, range(first, rows, 100))))
            steps = (
                rewrite(binary, folder, "erase", "--column=id", "--values", folder / "0.txt"),
                rewrite(binary, folder, "compact", "--blobs"),
                rewrite(binary, folder, "erase", "--column=id", "--values", folder / "1.txt"),
            )
        figures.append(f"{kind}, " + ", ".join(steps))
    return "; ".join(figures)


def wide_rows(binary: Path) -> str:
    """1,000 rows of 4,000 columns."""
    workloads.make("small")
    with scratch() as folder:
        columns = {f"c{n}": [f"v{row * n % 997}" for row in range(1000)] for n in range(3998)}
        urls = [f"{SMALL}{row}.jpg" for row in range(1000)]
        pq.write_table(pa.table({"id": range(1000), "url": urls, **columns}), folder / "a.parquet")
        (folder / "ids.txt").write_text("7\n")
        steps = (
            rewrite(binary, folder, "ingest", folder / "a.parquet", "--parallelism=4"),
            rewrite(binary, folder, "compact"),
            rewrite(binary, folder, "erase", "--column=id", "--values", folder / "ids.txt"),
            rewrite(binary, folder, "expire", "--retain=0s", "--keep=1"),
        )
    return "; ".join(steps)


def main() -> None:
    every = (
        growth,
        budgets,
        crowd,
        checkpoints,
        commits,
        stopping,
        busy_disk,
        backfill,
        huge_object,
        pixels,
        parquet_bodies,
        keys,
        erasure,
        wide_rows,
    )
    cases = {it.__name__: it for it in every}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("--cases", nargs="+", default=cases, choices=cases)
    options = parser.parse_args()
    OBJECTS.mkdir(parents=True, exist_ok=True)
    with workloads.origin():
        for name in options.cases:
            print(f"| {name} | {cases[name](options.binary)} |", flush=True)


if __name__ == "__main__":
    main()
