"""Races `blobflow.Loader` against webdataset, Lance's `take` and pypaimon's streaming loader.

Two cases need a server: .ci/with-s3 benches/run loader s3 s3-longer
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import measure
import nginx
import pyarrow as pa
import pyarrow.parquet as pq
from photos_sets import photographs
from PIL import Image, ImageOps
from workloads import HOME

CORES = os.cpu_count() or 1
PACKAGES = [
    "webdataset==1.0.2",
    "pylance==15.0.0",
    "pypaimon==2.1.0",
    "pillow",
    "tqdm",
    "daft==0.7.26",
]
DELAY = 0.02
Flags = dict[str, object]


@dataclass(frozen=True)
class Samples:
    photos: str
    rows: int
    # Each photograph is cut to a square of this side first.
    side: int | None
    shards: int
    # The peers shuffle through a buffer of this many samples.
    buffer: int = 1000


SETS = {
    "small": Samples("web", 20_000, 256, 10),
    "medium": Samples("web", 60_000, 256, 30),
    "million": Samples("web", 1_000_000, 64, 100),
    "web": Samples("web", 6400, None, 10),
    "camera": Samples("camera", 640, None, 10, buffer=64),
}
# Each case's set, and whether it gives pixels.
CASES = {
    "bytes": ("small", False),
    "bytes-million": ("million", False),
    "pixels": ("small", True),
    "pixels-million": ("million", True),
    "originals": ("web", True),
    "camera": ("camera", True),
}
BUCKET_CASES = {"s3": "small", "s3-longer": "medium"}


def environment() -> Path:
    prefix = HOME / "loader"
    if not (prefix / "ready").exists():
        channel = ["--override-channels", "--channel", "conda-forge"]
        create = ["micromamba", "create", "-qy", "--prefix", str(prefix), *channel]
        subprocess.run([*create, "python=3.11", "pytorch-cpu", "timm", "pip"], check=True)
        subprocess.run([prefix / "bin/pip", "install", "--quiet", *PACKAGES], check=True)
        (prefix / "ready").touch()
    return prefix / "bin/python"


class Bench:
    def __init__(self, flags: argparse.Namespace, folder: Path) -> None:
        self.binary, self.runs, self.seconds = flags.binary, flags.runs, flags.seconds
        self.has_peers, self.folder, self.python = not flags.alone, folder, environment()
        # The package finds its command through its record of installed files.
        record = folder / "site/blobflow-0.dist-info/RECORD"
        shutil.rmtree(folder / "site", ignore_errors=True)
        record.parent.mkdir(parents=True)
        record.write_text("blobflow-0.dist-info/blobflow,,\n")
        record.with_name("blobflow").symlink_to(self.binary)
        source = Path(__file__).parent.parent / "python"
        self.variables = measure.ENVIRONMENT | {"PYTHONPATH": f"{folder}/site:{source}"}

    def blobflow(self, *arguments: object) -> None:
        measure.run([self.binary, *map(str, arguments)])

    def reader(self, name: str, place: object, flags: Flags, script: str = "loader_readers") -> str:
        words = [
            f"--{key}" if it is True else f"--{key}={it}"
            for key, it in flags.items()
            if it is not False
        ]
        command = [str(self.python), "-B", f"{Path(__file__).parent}/{script}.py", name, str(place)]
        return subprocess.check_output([*command, *words], env=self.variables, text=True)

    def write_list(self, name: str, late_every: int = 0) -> Path:
        """With `late_every`, some files lie in a folder `late` that does not exist yet."""
        samples, files = SETS[name], self.folder / name / "files"
        files.mkdir(parents=True, exist_ok=True)
        photos = photographs(samples.photos)
        for number, photo in enumerate(photos):
            if samples.side:
                square = ImageOps.fit(Image.open(photo).convert("RGB"), (samples.side,) * 2)
                square.save(files / f"{number}.jpg", quality=95 if samples.side > 100 else 80)
            else:
                shutil.copy(photo, files / f"{number}.jpg")
        rows = range(samples.rows)
        late = ["late/" if late_every and n % late_every == 0 else "" for n in rows]
        urls = [f"{files}/{late[n]}{n % len(photos)}.jpg" for n in rows]
        captions = [f"a photograph of thing {n * 7919 % 1_000_003} on a table" for n in rows]
        pq.write_table(
            pa.table({"id": rows, "caption": captions, "url": urls}), files / "l.parquet"
        )
        return files / "l.parquet"

    def store(self, name: str, lake: object, shards: object) -> None:
        urls, samples = self.write_list(name), SETS[name]
        self.blobflow(
            "ingest", urls, "--warehouse", lake, "--table", "t", "--allow-files", urls.parent
        )
        sizes = ["--caption", "caption", "--shard-samples", samples.rows // samples.shards]
        self.blobflow(
            "export", shards, "--warehouse", lake, "--table", "t", "--format", "webdataset", *sizes
        )

    def dataset(self, name: str) -> Path:
        folder = self.folder / name
        if not (folder / "lake/lance").exists():
            self.store(name, folder / "lake", folder / "shards")
            self.reader("copy", folder / "lake", {})
            os.sync()
        return folder

    def time(self, label: str, reader: str, place: object, name: str, flags: Flags) -> None:
        """Prints the medians. The reader has its files in the page cache."""
        samples = SETS[name]
        flags = flags | {"rows": samples.rows, "shards": samples.shards, "buffer": samples.buffer}
        if isinstance(place, Path):
            warm = "find . -path ./lance -prune -o -type f -exec cat {} + > /dev/null"
            subprocess.run(warm, shell=True, cwd=place, check=True)
        runs = [
            json.loads(self.reader(reader, place, flags | {"seconds": self.seconds}))
            for _ in range(self.runs)
        ]
        rate, for_cpu, first = (statistics.median(run[key] for run in runs) for key in runs[0])
        rates = f"{rate:9,.0f} a second {for_cpu:9,.0f} a CPU second"
        print(f"  {label:34}{rates} {first:6.2f} s to the first batch", flush=True)

    def race(self, name: str, pixels: bool) -> None:
        folder = self.dataset(name)
        self.time("blobflow, table", "table", folder / "lake", name, {"pixels": pixels})
        self.time("blobflow, shards", "folder", folder / "shards", name, {"pixels": pixels})
        peers = {"webdataset": "shards", "lance": "lake/lance", "pypaimon": "lake"}
        for peer, place in peers.items() if self.has_peers else []:
            # Decoding is always quickest with a worker for each core.
            for workers in [CORES] if pixels else [0, CORES]:
                for draft in [False, True] if SETS[name].side is None else [False]:
                    flags: Flags = {"pixels": pixels, "workers": workers, "draft": draft}
                    label = f"{peer}, {workers} workers{', draft' if draft else ''}"
                    self.time(label, peer, folder / place, name, flags)

    def after_commits(self) -> None:
        """The million, written in over 1,000 commits, with one row in 20 filled by a retry."""
        lake = self.folder / "million/patched"
        if not lake.exists():
            urls = self.write_list("million", late_every=20)
            table = ["--warehouse", lake, "--table", "t", "--allow-files", urls.parent]
            # Each run commits about twice.
            for limit in range(1600, 1_000_001, 1600):
                self.blobflow(
                    "ingest",
                    urls,
                    *table,
                    "--null-on-missing",
                    "--checkpoint-interval",
                    "1ms",
                    "--concurrency",
                    64,
                    "--limit",
                    limit,
                )
            (urls.parent / "late").symlink_to(".")
            self.blobflow("retry", *table, "--reason", "not_found")
        commits = (lake / "default.db/t/snapshot/LATEST").read_text()
        self.time(f"blobflow, {commits} commits", "table", lake, "million", {})

    def from_bucket(self, name: str) -> None:
        bucket = os.environ["BLOBFLOW_TEST_S3"]
        lake, shards = f"{bucket}/{name}/lake", f"{bucket}/{name}/shards"
        self.store(name, lake, shards)
        os.sync()
        with self.delayed():
            for block in (1, 32):
                self.time(
                    f"blobflow, table, blocks of {block}", "table", lake, name, {"block": block}
                )
                self.time(
                    f"blobflow, shards, blocks of {block}",
                    "folder",
                    shards,
                    name,
                    {"block": block},
                )
            for workers in (0, CORES) if self.has_peers else ():
                self.time(
                    f"webdataset, {workers} workers",
                    "webdataset",
                    shards,
                    name,
                    {"workers": workers},
                )

    @contextmanager
    def delayed(self) -> Iterator[None]:
        address, server = f"127.0.0.1:{nginx.free_port()}", os.environ["AWS_ENDPOINT_URL"]
        with nginx.serve(
            self.folder, [address], delayed_proxy=(server.removeprefix("http://"), DELAY)
        ):
            self.variables["AWS_ENDPOINT_URL"] = f"http://{address}"
            yield
            self.variables["AWS_ENDPOINT_URL"] = server


def parser_for(description: str, usual: list[str], others: list[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("binary", type=Path)
    parser.add_argument("cases", nargs="*", default=usual, help=f"{usual + others}")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--seconds", type=int, default=8, help="a reader stops after this long")
    parser.add_argument("--alone", action="store_true", help="run no peer")
    parser.add_argument(
        "--keep", type=Path, help="keep the datasets in this folder, for later runs"
    )
    return parser


def main() -> None:
    parser = parser_for(__doc__, [*CASES, "commits"], [*BUCKET_CASES])
    flags = parser.parse_intermixed_args()
    with measure.scratch() as scratch:
        bench = Bench(flags, flags.keep or scratch)
        for case in flags.cases:
            print(case, flush=True)
            if case == "commits":
                bench.after_commits()
            elif case in BUCKET_CASES:
                bench.from_bucket(BUCKET_CASES[case])
            else:
                bench.race(*CASES[case])


if __name__ == "__main__":
    main()
