"""Measures the time and memory that --distinct and --skip-existing take for many values."""

import argparse
import subprocess
from pathlib import Path

import measure
from measure import ingest, scratch
from workloads import HOME


def write(path: Path, text: str) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def numbers(path: Path, count: int) -> Path:
    with write(path, "").open("w") as file:
        subprocess.run(["seq", str(count)], stdout=file, check=True)
    return path


def show(title: str, count: int, cost: measure.Cost) -> None:
    if f'"existing":{count}' not in cost.log:
        raise SystemExit(f"not every row was left out:\n{cost.log[-2000:]}")
    print(f"{title}, {count:,} values: {cost.seconds:.1f} s, {cost.peak_mib:.0f} MiB", flush=True)


def distinct(binary: Path, count: int) -> None:
    """Every value is new. The table holds the rows' folder column, so none is fetched."""
    with scratch() as folder:
        body = write(folder / "body", "x")
        seed = write(folder / "seed/part=1/a.txt", body.as_uri())
        measure.run(ingest(binary, seed, folder / "lake", "--allow-files", str(folder)))
        values = numbers(folder / "lists/part=1/a.txt", count)
        flags = ["--distinct", "url", "--skip-existing", "part", "--spill-dir", str(folder)]
        cost = measure.run(ingest(binary, values, folder / "lake", "--json", *flags))
        show("--distinct", count, cost)


def skip_existing(binary: Path, count: int) -> None:
    """The table holds every value of the list."""
    with scratch() as folder:
        url = write(folder / "body", "x").as_uri()
        rows = write(folder / "a.csv", "id,url\n" + "".join(f"{n},{url}\n" for n in range(count)))
        measure.run(ingest(binary, rows, folder / "lake", "--allow-files", str(folder)))
        flags = ["--job", "again", "--skip-existing", "id", "--spill-dir", str(folder)]
        cost = measure.run(ingest(binary, rows, folder / "lake", "--json", *flags))
        show("--skip-existing", count, cost)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("--distinct", type=int, default=100_000_000, metavar="VALUES")
    parser.add_argument("--existing", type=int, default=2_000_000, metavar="ROWS")
    arguments = parser.parse_args()
    HOME.mkdir(parents=True, exist_ok=True)
    if arguments.distinct:
        distinct(arguments.binary, arguments.distinct)
    if arguments.existing:
        skip_existing(arguments.binary, arguments.existing)


if __name__ == "__main__":
    main()
