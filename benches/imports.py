"""Times imports of folders and tars against `cp` and `sync`, and measures their memory."""

import argparse
import json
import os
import struct
import subprocess
from collections import defaultdict
from pathlib import Path

import measure
from measure import ingest, scratch
from workloads import HOME

ROUNDS = 3
JPEG = b"\xff\xd8\xff\xe0"
SETS = [(20_000, 100_000), (100_000, 10_000), (100, 20_000_000)]
"""Each has a number of files and their size."""
FOLDER_FILES = 5_000


def write_set(folder: Path, count: int, size: int) -> None:
    for number in range(count):
        file = folder / f"files/{number // FOLDER_FILES}/{number:06}.jpg"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(JPEG + os.urandom(size - len(JPEG)))
    (folder / "webdataset").mkdir()
    for part in (folder / "files").iterdir():
        tar = folder / f"webdataset/{part.name}.tar"
        subprocess.run(["tar", "--sort=name", "-cf", tar, "-C", part, "."], check=True)


def run_job(command: measure.Command, rows: int) -> measure.Cost:
    cost = measure.run([*command, "--json", "--quiet"])
    if json.loads(cost.log.splitlines()[-1])["rows"] != rows:
        raise SystemExit(f"expected {rows} rows:\n{cost.log[-2000:]}")
    return cost


def against_cp(binary: Path, source: Path, count: int) -> str:
    costs, flags = defaultdict(list), ["--format", source.name]
    for _ in range(ROUNDS):
        with scratch() as out:
            costs["cp"].append(measure.run(["cp", "-r", "--reflink=never", source, out]))
        with scratch() as out:
            costs["ingest"].append(run_job(ingest(binary, source, out, *flags), count))
        with scratch() as out:
            download: measure.Command = [binary, "download", source, "--output", out, *flags]
            costs["download"].append(run_job(download, count))
    medians = {name: measure.median(all_rounds) for name, all_rounds in costs.items()}
    return ", ".join(
        f"{name} {it.seconds:.2f} s {it.peak_mib:.0f} MiB" for name, it in medians.items()
    )


def many_files(binary: Path, count: int) -> None:
    """They are hard links, which need no inodes."""
    with scratch() as folder:
        for number in range(count):
            file = f"{folder}/in/{number // FOLDER_FILES}/{number:09}.jpg"
            if number % FOLDER_FILES == 0:
                os.makedirs(os.path.dirname(first := file))
                Path(first).write_bytes(JPEG)
            else:
                os.link(first, file)
        flags = ["--format", "files", "--spill-dir", str(folder)]
        for title, rows in [("first run", count), ("rerun", 0)]:
            cost = run_job(ingest(binary, folder / "in", folder / "lake", *flags), rows)
            print(f"{count:,} files, {title}: {cost.seconds:.0f} s, {cost.peak_mib:.0f} MiB")


def large_video(binary: Path) -> None:
    """A small video with a box of padding."""
    video = (Path(__file__).parents[1] / "tests/media/video/index-first.mp4").read_bytes()
    for padding in [2 << 20, 2 << 30]:
        with scratch() as folder, (folder / "a.mp4").open("wb") as file:
            file.write(video + struct.pack(">I4s", padding, b"free"))
            file.truncate(len(video) + padding)
            flags = ["--format", "files", "--expect", "video"]
            cost = run_job(ingest(binary, file.name, folder / "lake", *flags), 1)
            print(f"a video of {padding >> 20} MiB: {cost.seconds:.1f} s, {cost.peak_mib:.0f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("--files", type=int, default=10_000_000, help="for the run on memory")
    arguments = parser.parse_args()
    HOME.mkdir(parents=True, exist_ok=True)
    for count, size in SETS:
        with scratch() as folder:
            write_set(folder, count, size)
            for kind in ["files", "webdataset"]:
                times = against_cp(arguments.binary, folder / kind, count)
                print(f"{count:,} x {size:,} bytes, {kind}: {times}", flush=True)
    large_video(arguments.binary)
    if arguments.files:
        many_files(arguments.binary, arguments.files)


if __name__ == "__main__":
    main()
