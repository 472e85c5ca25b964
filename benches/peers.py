"""Installs and runs Daft and img2dataset, and reads their output back."""

import json
import os
import subprocess
import sys
import tarfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import measure
from measure import Command, Cost
from tables import blobs_by_id
from workloads import HOME

Settings = tuple[int, ...]


@dataclass(frozen=True)
class Peer:
    name: str
    packages: list[str]
    # What each number of the settings is.
    knobs: list[str]
    # By workload. The first is the fastest, and `benches/run tune` tries them all.
    candidates: dict[str, list[Settings]]
    command: Callable[[Path, Path, Path, Settings], Command]
    rows: Callable[[Path], Iterator[tuple[int, bytes]]]

    def run(self, urls: Path, output: Path, settings: Settings) -> Cost:
        return measure.run(self.command(self.install(), urls, output, settings))

    def install(self) -> Path:
        environment = HOME / self.name
        if not (environment / "ready").exists():
            subprocess.run([sys.executable, "-m", "venv", environment], check=True)
            pip = environment / "bin/pip"
            subprocess.run([pip, "install", "--quiet", *self.packages], check=True)
            (environment / "ready").touch()
        return environment / "bin"


def daft_command(programs: Path, urls: Path, output: Path, settings: Settings) -> Command:
    script = Path(__file__).with_name("daft_ingest.py")
    return [programs / "python", script, urls, output, *map(str, settings)]


def img2dataset_command(
    programs: Path, urls: Path, output: Path, settings: Settings, timeout: int = 60
) -> Command:
    for_each_core, threads, shard_rows = settings
    processes = for_each_core * (os.cpu_count() or 1)
    flags = (
        "--input_format parquet --output_format webdataset --save_additional_columns [id] "
        "--disable_all_reencoding True --extract_exif False --compute_hash None "
        f"--timeout {timeout} --processes_count {processes} --thread_count {threads} "
        f"--number_sample_per_shard {shard_rows}"
    )
    return [programs / "img2dataset", "--url_list", urls, "--output_folder", output, *flags.split()]


def shard_samples(path: Path) -> Iterator[tuple[int, bytes]]:
    parts: dict[str, bytes] = {}
    with tarfile.open(path) as shard:
        for member in shard:
            if file := shard.extractfile(member):
                parts[member.name.partition(".")[2]] = file.read()
            if len(parts) == 2:
                yield json.loads(parts.pop("json"))["id"], parts.pop("jpg")


def tar_samples(folder: Path) -> Iterator[tuple[int, bytes]]:
    for path in folder.glob("*.tar"):
        yield from shard_samples(path)


def committed_samples(folder: Path) -> Iterator[tuple[int, bytes | None, float]]:
    """Also gives the time at which each sample's shard was marked as done, for a resume to skip."""
    for path in folder.glob("*.tar"):
        done = path.with_name(f"{path.stem}_stats.json").stat().st_mtime
        yield from ((n, blob, done) for n, blob in shard_samples(path))


DAFT = Peer(
    "daft",
    ["daft==0.7.26", "pypaimon==2.1.0"],
    ["connections", "batch rows"],
    {
        "small": [(32, 10_000), (16, 10_000), (32, 2000), (32, 25_000), (512, 10_000)],
        "images": [(16, 2000), (8, 1000), (32, 500), (64, 4000), (256, 10_000)],
        "large": [(1, 1), (4, 2), (8, 8)],
        "web": [(4096, 20_000), (2048, 20_000), (8192, 20_000), (4096, 10_000), (1024, 2000)],
        # `download` trusts only its built-in roots, so it cannot reach the origin of `https`.
        "hosts": [(16, 500), (8, 1000), (32, 1000), (256, 5000), (64, 10_000)],
    },
    daft_command,
    blobs_by_id,
)
IMG2DATASET = Peer(
    "img2dataset",
    ["img2dataset==1.47.0"],
    ["processes a core", "threads", "shard rows"],
    {
        "small": [(1, 8, 10_000), (1, 2, 10_000), (1, 32, 10_000)],
        "images": [(1, 2, 5000), (1, 1, 5000), (1, 8, 5000), (1, 32, 5000)],
        "large": [(1, 1, 16), (1, 2, 16), (2, 2, 8)],
        "web": [(1, 256, 10_000), (1, 512, 10_000), (2, 256, 5000)],
        "hosts": [(1, 8, 5000), (1, 2, 5000), (1, 32, 5000)],
        "https": [(1, 16, 5000), (1, 4, 5000), (1, 64, 5000)],
    },
    img2dataset_command,
    tar_samples,
)
PEERS = [DAFT, IMG2DATASET]
