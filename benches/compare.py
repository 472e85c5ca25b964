"""Runs blobflow, Daft and img2dataset on the same lists, checks each output, and prints a table."""

import argparse
import json
import os
import subprocess
import sys
import tarfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import measure
import workloads
from measure import Cost
from tables import blobs_by_id
from workloads import HOME, Workload

PEERS = {"daft": ["daft==0.7.26", "pypaimon==2.1.0"], "img2dataset": ["img2dataset==1.47.0"]}
# Daft's connections and batch rows, and img2dataset's threads for each process and shard rows.
DAFT_SETTINGS = {
    "small": (128, 10_000),
    "images": (64, 4000),
    "large": (4, 2),
    "web": (1024, 10_000),
    "https": (256, 5000),
}
IMG2DATASET_SETTINGS = {
    "small": (8, 10_000),
    "images": (8, 5000),
    "large": (2, 16),
    "web": (256, 10_000),
    "https": (16, 5000),
}


def install(peer: str) -> Path:
    environment = HOME / peer
    if not (environment / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", environment], check=True)
        subprocess.run([environment / "bin/pip", "install", "--quiet", *PEERS[peer]], check=True)
        (environment / "ready").touch()
    return environment / "bin"


def tar_samples(folder: Path) -> Iterator[tuple[int, bytes]]:
    for path in folder.glob("*.tar"):
        parts: dict[str, bytes] = {}
        with tarfile.open(path) as shard:
            for member in shard:
                if file := shard.extractfile(member):
                    parts[member.name.partition(".")[2]] = file.read()
                if len(parts) == 2:
                    yield json.loads(parts.pop("json"))["id"], parts.pop("jpg")


def daft(work: Workload, urls: Path, output: Path) -> Cost:
    script, settings = Path(__file__).with_name("daft_ingest.py"), DAFT_SETTINGS[work.name]
    cost = measure.run([install("daft") / "python", script, urls, output, *map(str, settings)])
    work.check(blobs_by_id(output))
    return cost


def img2dataset(work: Workload, urls: Path, output: Path) -> Cost:
    threads, shard_rows = IMG2DATASET_SETTINGS[work.name]
    flags = (
        "--input_format parquet --output_format webdataset --save_additional_columns [id] "
        "--disable_all_reencoding True --extract_exif False --compute_hash None --timeout 60 "
        f"--processes_count {os.cpu_count()} --thread_count {threads} "
        f"--number_sample_per_shard {shard_rows}"
    )
    program = install("img2dataset") / "img2dataset"
    cost = measure.run([program, "--url_list", urls, "--output_folder", output, *flags.split()])
    work.check(tar_samples(output))
    return cost


def curl(work: Workload, _: Path, output: Path) -> Cost:
    output.write_text("".join(f'url = "{url}"\noutput = /dev/null\n' for url in work.urls))
    return measure.run(["curl", "--silent", "--fail", "--parallel", "--config", output])


def write_and_sync(work: Workload, _: Path, output: Path) -> Cost:
    piece, start = os.urandom(2**20), time.monotonic()
    with open(output, "wb", buffering=0) as file:
        for _nth in range(sum(work.sizes) // len(piece)):
            file.write(piece)
    os.sync()
    return Cost(time.monotonic() - start, 0, 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("discard", type=Path, help="the built benches/discard.rs")
    parser.add_argument("--workloads", nargs="+", default=workloads.NAMES, choices=workloads.NAMES)
    parser.add_argument("--only", nargs="+", help="contestants to run")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()

    def blobflow(work: Workload, urls: Path, output: Path) -> Cost:
        cost = measure.run(measure.ingest(options.binary, urls, output))
        work.check(blobs_by_id(output))
        return cost

    def discard(work: Workload, _: Path, output: Path) -> Cost:
        output.write_text("\n".join(work.urls))
        return measure.run([options.discard, output])

    peers: list[Callable[[Workload, Path, Path], Cost]] = [daft, img2dataset]
    print("| Workload | Contestant | Wall s | CPU s | Peak MiB | Wall / blobflow's |")
    print("|---|---|---|---|---|---|")
    with workloads.origin():
        for work in map(workloads.make, options.workloads):
            floors = [discard, write_and_sync] if work.name in workloads.NAMES[:3] else []
            everyone = [blobflow, *peers, *floors, *([curl] if work.name == "images" else [])]
            chosen = [it for it in everyone if not options.only or it.__name__ in options.only]
            costs: dict[str, list[Cost]] = {it.__name__: [] for it in chosen}
            for contestant in chosen * options.runs:
                with measure.scratch() as folder:
                    cost = contestant(work, work.write_list(folder), folder / "output")
                costs[contestant.__name__].append(cost)
            medians = {name: measure.median(runs) for name, runs in costs.items()}
            for name, cost in medians.items():
                ratio = cost.seconds / medians.get("blobflow", cost).seconds
                figures = f"{cost.seconds:.1f} | {cost.cpu_seconds:.1f} | {cost.peak_mib:.0f}"
                print(f"| {work.name} | {name} | {figures} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main()
