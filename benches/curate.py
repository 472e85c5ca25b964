"""Races `blobflow.compute` against Lance's `add_columns` and Daft, and times `update` and `dedupe`.

The case `model` downloads timm/resnet18.a1_in1k from Hugging Face.
"""

import json
import os
import shutil
import statistics
from collections.abc import Callable
from pathlib import Path

import measure
import numpy
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from loader import Bench, parser_for

# Each race's set, and its function in `curate_jobs.py`.
RACES = {
    "bytes": ("medium", "size"),
    "bytes-million": ("million", "size"),
    "vectors": ("medium", "vector"),
    "pixels": ("small", "brightness"),
    "originals": ("web", "brightness"),
}
CHUNK = 1_000_000


def linked_copy(source: Path, target: Path) -> Path:
    """No job changes a file in place, but for hints."""
    shutil.rmtree(target, ignore_errors=True)

    def link(old: str, new: str) -> None:
        (shutil.copy if os.path.getsize(old) < 4096 else os.link)(old, new)

    return Path(shutil.copytree(source, target, copy_function=link))


def race(bench: Bench, name: str, function: str) -> None:
    folder = bench.dataset(name)
    if not (folder / "parquet").exists():
        bench.reader("copy", folder, {}, "curate_jobs")
    jobs = {"scan": "lake/default.db", "blobflow": "lake/default.db"}
    jobs |= {"lance": "lake/lance", "daft": "parquet"} if bench.has_peers else {}
    for job, source in jobs.items():
        runs = []
        # The first run fills the page cache.
        for _ in range(bench.runs + (function != "model")):
            place = linked_copy(folder / source, folder / "copy/default.db")
            os.sync()
            runs.append(json.loads(bench.reader(job, place, {"function": function}, "curate_jobs")))
        rate, for_cpu = (
            statistics.median(it[key] for it in runs[-bench.runs :]) for key in runs[0]
        )
        print(f"  {job:10}{rate:11,.0f} rows a second {for_cpu:11,.0f} a CPU second", flush=True)


def write_list(
    path: Path, rows: int, columns: Callable[[numpy.ndarray], dict[str, object]]
) -> Path:
    """`columns` gets the numbers of some rows."""
    chunks = (pa.table(columns(numpy.arange(it, it + CHUNK))) for it in range(0, rows, CHUNK))
    first = next(chunks)
    with pq.ParquetWriter(path, first.schema) as writer:
        writer.write_table(first)
        for chunk in chunks:
            writer.write_table(chunk)
    return path


def rows_alone(bench: Bench, folder: Path, rows: int) -> list[object]:
    """A table of ids and no BLOB."""
    urls = write_list(
        folder / "urls.parquet", rows, lambda ids: {"id": ids, "url": pa.nulls(CHUNK, pa.string())}
    )
    table: list[object] = ["--warehouse", folder / "lake", "--table", "t"]
    bench.blobflow("ingest", urls, *table)
    return table


def show(bench: Bench, label: str, *arguments: object) -> None:
    cost = measure.run([bench.binary, *map(str, arguments), "--json", "--quiet"])
    result = {key: it for key, it in json.loads(cost.log).items() if isinstance(it, int)}
    print(f"  {label:24}{cost.seconds:7.1f} s {cost.peak_mib:6.0f} MiB  {result}", flush=True)


def update(bench: Bench, rows: int) -> None:
    with measure.scratch() as folder:
        table = rows_alone(bench, folder, rows)
        orders = {"in order": 1, "shuffled": 61_803_399}
        for name, (label, step) in zip("ab", orders.items(), strict=True):

            def scores(at: numpy.ndarray, name: str = name, step: int = step) -> dict[str, object]:
                return {"id": at * step % rows, name: numpy.sin(at)}

            scored = write_list(folder / "scores.parquet", rows, scores)
            flags = ["--on", "id", "--add-columns", "--spill-dir", folder]
            show(bench, label, "update", scored, *table, *flags)


def dedupe(bench: Bench, rows: int) -> None:
    """A tenth of the hashes are one placeholder, and a tenth are two bits from another."""
    random = numpy.random.default_rng(0)

    def hashes(ids: numpy.ndarray) -> dict[str, object]:
        bits = random.integers(1 << 64, size=CHUNK, dtype="uint64")
        bits[::10], bits[1::10] = 0x5555_AAAA_0F0F_F0F0, bits[2::10] ^ numpy.uint64(1 | 1 << 40)
        texts = pa.array(numpy.frombuffer(bits.byteswap().tobytes().hex().encode(), "S16"))
        return {"id": ids, "blob_phash": pc.cast(texts, pa.string())}

    with measure.scratch() as folder:
        table = rows_alone(bench, folder, rows)
        listed = write_list(folder / "hashes.parquet", rows, hashes)
        bench.blobflow("update", listed, *table, "--on", "id", "--add-columns")
        for label in ("first run", "again"):
            show(bench, label, "dedupe", *table, "--near", 4, "--spill-dir", folder)


def main() -> None:
    parser = parser_for(__doc__, [*RACES, "update", "dedupe"], ["model"])
    parser.add_argument("--millions", type=int, help="of rows, for update (100) and dedupe (10)")
    flags = parser.parse_intermixed_args()
    with measure.scratch() as scratch:
        bench = Bench(flags, flags.keep or scratch)
        # The model's hub needs the usual certificates.
        bench.variables["SSL_CERT_FILE"] = os.environ.get("SSL_CERT_FILE", "")
        bench.variables["HF_HUB_DISABLE_TELEMETRY"] = "1"
        for case in flags.cases:
            print(case, flush=True)
            if case == "update":
                update(bench, (flags.millions or 100) * CHUNK)
            elif case == "dedupe":
                dedupe(bench, (flags.millions or 10) * CHUNK)
            else:
                race(bench, *RACES.get(case, ("web", case)))


if __name__ == "__main__":
    main()
