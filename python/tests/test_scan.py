"""`scan`, `get`, `tables`, and folders in `status`, `verify` and `export`."""

from pathlib import Path

import polars
import pytest
from support import commands_in, picture

import blobflow

TABLE = {"warehouse": "lake", "table": "images"}


def test_a_scan_can_be_read_again_and_left_early(gallery, scratch):
    rows = blobflow.scan(**TABLE, select=["id", "blob"], where="id % 10 = 7", shuffle=0)
    wanted = {"7": picture(7), "17": picture(17)}
    assert dict(polars.DataFrame(rows).rows()) == wanted == dict(rows.to_pandas().values)
    for _ in blobflow.scan(**TABLE, resize=2000, pixels=True):
        assert commands_in(scratch.folder)
        break
    assert not commands_in(scratch.folder) and not list(Path("lake").rglob(".scans/*"))


def test_an_error_is_raised_and_is_no_end_of_the_rows(gallery):
    with pytest.raises(blobflow.IngestError, match="lacks it"):
        blobflow.scan(**TABLE, select="nope").to_arrow()
    for file in Path("lake").rglob("*.blob"):
        file.write_bytes(file.read_bytes().replace(picture(3), picture(3)[::-1]))
    with pytest.raises(blobflow.IngestError, match="CRC"):
        blobflow.scan(**TABLE).to_arrow()
    with pytest.raises(Exception, match="CRC"):
        polars.DataFrame(blobflow.scan(**TABLE))


def test_tables_and_folders(gallery):
    assert [(it.table, it.rows) for it in blobflow.tables(warehouse="lake")] == [
        ("default.images", 21)
    ]
    blobflow.export("all", **TABLE, format="webdataset")
    blobflow.export("sets", source="all", split={"a": 1, "b": 1}, shuffle=0, format="parquet")
    counts = [blobflow.status(f"sets/{part}").samples for part in "ab"]
    assert sum(counts) == 20 and all(counts) and not blobflow.verify("sets/a").problems
    assert blobflow.get("all", column="id", value=7) == picture(7)
    with pytest.raises(blobflow.IngestError, match="not_found"):
        blobflow.get(**TABLE, column="id", value=20)
