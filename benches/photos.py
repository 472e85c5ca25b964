"""Races img2dataset, Daft and libvips from URLs of photographs to JPEGs of 256 by 256."""

import argparse
import io
import math
import os
import statistics
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import measure
import nginx
import peers
import pyarrow as pa
import pyarrow.parquet as pq
from measure import Command, Cost
from photos_sets import photographs
from PIL import Image, ImageChops, ImageStat
from tables import blobs_by_id
from workloads import OBJECTS

SIDE, CORES = 256, os.cpu_count() or 1
# For each set: the rows for each core, and the rows in a batch of Daft's.
SETS = {"web": (1650, 100), "camera": (80, 4)}
LIBVIPS = replace(
    peers.DAFT, name="libvips", packages=["pyvips==3.2.0", "pyvips-binary==8.18.7", "pyarrow"]
)
Rows = Iterator[tuple[int, bytes]]


def parquet_rows(folder: Path) -> Rows:
    rows = pq.read_table(folder).to_pydict()
    return zip(rows["id"], rows["blob"], strict=True)


READERS: dict[str, Callable[[Path], Rows]] = {
    "blobflow": blobs_by_id,
    "img2dataset": peers.tar_samples,
    "daft": parquet_rows,
    "libvips": parquet_rows,
}


def command(name: str, binary: Path, urls: Path, output: Path, rows: int, batch: int) -> Command:
    script = Path(__file__).with_name(f"photos_{name}.py")
    if name == "blobflow":
        return measure.ingest(binary, urls, output, "--resize", str(SIDE), "--resize-mode", "pad")
    if name == "daft":
        return [peers.DAFT.install() / "python", script, urls, output, str(batch)]
    if name == "libvips":
        return [LIBVIPS.install() / "python", script, urls, output]
    flags = (
        "--input_format parquet --output_format webdataset --save_additional_columns [id] "
        f"--processes_count {CORES} --thread_count 2 --number_sample_per_shard {rows // CORES}"
    )
    program = peers.IMG2DATASET.install() / "img2dataset"
    return [program, "--url_list", urls, "--output_folder", output, *flags.split()]


def psnr(original: Image.Image, stored: bytes, *, is_padded: bool) -> float:
    """Of the picture without its borders, against Pillow's Lanczos from the full-size original."""
    width, height = (round(side * SIDE / max(original.size)) for side in original.size)
    width, height = (width, height) if is_padded else (SIDE, SIDE)
    left, top = (SIDE - width) // 2, (SIDE - height) // 2
    found = Image.open(io.BytesIO(stored)).convert("RGB")
    found = found.crop((left, top, left + width, top + height))
    wanted = original.convert("RGB").resize(found.size, Image.Resampling.LANCZOS)
    errors = ImageStat.Stat(ImageChops.difference(found, wanted)).rms
    return 10 * math.log10(255**2 / statistics.mean(error**2 for error in errors))


def judge(name: str, output: Path, photos: list[Path], rows: int) -> str:
    """Checks every row, and gives the mean PSNR and the mean file size."""
    blobs = dict(READERS[name](output))
    sizes = {Image.open(io.BytesIO(blob)).size for blob in blobs.values()}
    if sorted(blobs) != list(range(rows)) or sizes != {(SIDE, SIDE)}:
        raise SystemExit(f"{name}: wrong output, {len(blobs)} rows of the sizes {sizes}")
    originals = enumerate(map(Image.open, photos))
    decibels = [psnr(photo, blobs[n], is_padded=name != "daft") for n, photo in originals]
    kilobytes = statistics.mean(map(len, blobs.values())) / 1000
    return f"{statistics.mean(decibels):.2f} | {kilobytes:.1f}"


def race(options: argparse.Namespace, set_name: str, address: str) -> None:
    photos, (rows_per_core, batch) = photographs(set_name), SETS[set_name]
    urls = [f"http://{address}/{photo.relative_to(OBJECTS)}" for photo in photos]
    rows, quality = rows_per_core * CORES, {}

    def run(name: str, count: int) -> Cost:
        with measure.scratch() as folder:
            listed = {"id": range(count), "url": [urls[n % len(urls)] for n in range(count)]}
            pq.write_table(pa.table(listed), path := folder / "urls.parquet")
            cost = measure.run(command(name, options.binary, path, folder / "out", count, batch))
            if count == rows and name not in quality:
                quality[name] = judge(name, folder / "out", photos, rows)
            return cost

    # The first run of each warms the caches. The second shows its start-up time.
    start_up = {name: min(run(name, CORES).seconds for _ in range(2)) for name in options.only}
    rounds = [{name: run(name, rows) for name in options.only} for _ in range(options.runs)]
    costs = {name: measure.median([each[name] for each in rounds]) for name in options.only}
    first = options.only[0]
    for name, cost in costs.items():
        ratio = cost.seconds / costs[first].seconds
        steady = (cost.seconds - start_up[name]) / (costs[first].seconds - start_up[first])
        figures = f"{cost.seconds:.1f} | {cost.cpu_seconds:.1f} | {cost.peak_mib:.0f}"
        print(f"| {set_name} | {name} | {figures} | {ratio:.2f} | {steady:.2f} | {quality[name]} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--only", nargs="+", choices=READERS, default=list(READERS))
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    OBJECTS.mkdir(parents=True, exist_ok=True)
    print("| Set | Contestant | Wall s | CPU s | Peak MiB | Ratio | After start-up | PSNR | KB |")
    address = f"127.0.0.1:{nginx.free_port()}"
    with nginx.serve(OBJECTS, [address]):
        for set_name in options.sets:
            race(options, set_name, address)


if __name__ == "__main__":
    main()
