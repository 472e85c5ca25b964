"""Reads a table back with pypaimon."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pypaimon import CatalogFactory


def open_table(warehouse: Path) -> Any:
    return CatalogFactory.create({"warehouse": str(warehouse)}).get_table("default.t")


def blobs_by_id(warehouse: Path) -> Iterator[tuple[int, bytes]]:
    """The `id` and `blob` of each row of default.t, a batch at a time."""
    reader = open_table(warehouse).new_read_builder().with_projection(["id", "blob"])
    for batch in reader.new_read().to_arrow_batch_reader(reader.new_scan().plan().splits()):
        yield from zip(map(int, batch["id"].to_pylist()), batch["blob"].to_pylist(), strict=True)
