"""Reads a table back with pypaimon."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pypaimon import CatalogFactory


def open_table(warehouse: Path) -> Any:
    return CatalogFactory.create({"warehouse": str(warehouse)}).get_table("default.t")


def rows(warehouse: Path, *columns: str) -> Iterator[tuple[Any, ...]]:
    """These columns of each row of default.t, a batch at a time."""
    reader = open_table(warehouse).new_read_builder().with_projection(list(columns))
    for batch in reader.new_read().to_arrow_batch_reader(reader.new_scan().plan().splits()):
        yield from zip(*(batch[column].to_pylist() for column in columns), strict=True)


def blobs_by_id(warehouse: Path) -> Iterator[tuple[int, bytes]]:
    return ((int(n), blob) for n, blob in rows(warehouse, "id", "blob"))


def committed_blobs(warehouse: Path) -> Iterator[tuple[int, bytes | None, float]]:
    """Also gives the time at which each row's snapshot was written."""
    snapshots = (warehouse / "default.db/t/snapshot").glob("snapshot-*")
    times = {int(path.name.partition("-")[2]): path.stat().st_mtime for path in snapshots}
    # With row tracking, a row's sequence number is the id of the snapshot that added it.
    for n, blob, snapshot in rows(warehouse, "id", "blob", "_SEQUENCE_NUMBER"):
        yield int(n), blob, times[snapshot]
