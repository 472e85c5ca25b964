"""Rows that are in memory: frames, Arrow streams and lists of URLs."""

import datetime
import os
import sys
import threading
from unittest import mock

import duckdb
import pandas
import polars
import pyarrow
import pyarrow.parquet
import pytest
from support import body, kept_lists, when_committed

import blobflow
from blobflow import _arrow


def stream(columns):
    table = pyarrow.table(columns)
    return pyarrow.RecordBatchReader.from_batches(table.schema, table.to_batches(max_chunksize=7))


def relation(columns):
    return duckdb.from_arrow(pyarrow.table(columns))


def test_each_kind_of_frame_resumes_the_job_that_another_began(scratch):
    job, stop = scratch.job(free=20, held=10), threading.Event()
    columns = scratch.columns()
    job["inputs"] = pandas.DataFrame(columns)
    first = blobflow.ingest(**job, stop=stop, on_progress=when_committed(20, stop.set))
    assert (first.outcome, first.rows, len(kept_lists())) == ("stopped", 20, 1)
    scratch.origin.release()
    kinds = [polars.DataFrame, pyarrow.table, stream, relation]
    assert [blobflow.ingest(**job | {"inputs": it(columns)}).rows for it in kinds] == [10, 0, 0, 0]
    scratch.assert_each_row_once()
    assert not kept_lists()


def test_another_pyarrow_never_writes_rows_twice(scratch):
    job, stop = scratch.job(free=5, held=5), threading.Event()
    job["inputs"] = pyarrow.table(scratch.columns())
    blobflow.ingest(**job, stop=stop, on_progress=when_committed(5, stop.set))
    scratch.origin.release()
    writer = pyarrow.parquet.ParquetWriter
    with mock.patch("pyarrow.parquet.ParquetWriter", lambda *it: writer(*it, compression="none")):
        assert blobflow.ingest(**job).rows == 5
        with pytest.raises(blobflow.IngestError, match="changed"):
            blobflow.ingest(**job)
    scratch.assert_each_row_once()


def test_batches_change_neither_the_file_nor_its_hash(tmp_path):
    table = pyarrow.table({"url": [f"u{n}" for n in range(150_000)], "l": [[1]] * 150_000})

    def write(table, batch_rows):
        with open(tmp_path / "rows", "wb") as file:
            digest = _arrow.write_parquet(table.to_reader(batch_rows), file)
        return digest, (tmp_path / "rows").read_bytes()

    assert write(table, 999) == write(table, None)
    assert pyarrow.parquet.read_table(tmp_path / "rows") == table
    other = table.set_column(1, "l", [[[1]] * 149_999 + [[2]]])
    assert write(other, None)[0] != write(table, None)[0]


def test_a_list_of_urls_resumes_and_another_list_is_a_new_job(scratch):
    job = scratch.job(free=3) | {"null_on_fetch_failure": True}
    urls = scratch.columns()["url"]
    untidy = ["no url", None, float("nan"), f'{urls[0]}?a,"b"\\']
    calls = [urls, iter(urls), set(urls), untidy, pandas.Series(urls[:2]), polars.Series(urls[:2])]
    assert [blobflow.ingest(**job | {"inputs": it}).rows for it in calls] == [3, 0, 0, 4, 2, 0]
    rows = scratch.rows()
    assert sum(row["url"] == urls[2] and row["blob"] == body(2).encode() for row in rows) == 1
    assert untidy[3] in [row["url"] for row in rows]


def test_columns_keep_their_types_and_only_a_named_index_is_one(scratch):
    job = scratch.job(free=3)
    day = datetime.date(2024, 2, 29)
    columns = scratch.columns() | {
        "lang": ["en", "de", None],
        "tags": [["a"], [], None],
        "day": [day] * 3,
    }
    frame = pandas.DataFrame(columns).astype({"lang": "category"}).iloc[[2, 0]]
    categorical = polars.DataFrame(columns).cast({"lang": polars.Categorical})[[2, 0]]
    for name, it in {"plain": frame, "named": frame.set_index("id"), "polars": categorical}.items():
        blobflow.ingest(**job | {"inputs": it, "warehouse": name})
        first, _ = sorted(scratch.rows(name), key=lambda row: row["id"])
        assert first == {
            **{"id": 0, "url": columns["url"][0], "lang": "en", "tags": ["a"], "day": day},
            **{"blob": body(0).encode(), "blob_error": None},
        }


@pytest.mark.parametrize(
    ("inputs", "error", "words"),
    [
        ({"url": ["http://a"]}, TypeError, "DataFrame.*not dict"),
        ([{"url": "http://a"}], TypeError, "not a list of dict"),
        (polars.LazyFrame({"url": []}), TypeError, "not LazyFrame"),
        (["http://127.0.0.1/a", 5], TypeError, "text or None, not int"),
        (pandas.DataFrame({"link": ["a"]}), blobflow.IngestError, "url.*link"),
    ],
)
def test_unusable_rows_name_the_cause(scratch, inputs, error, words):
    with pytest.raises(error, match=words):
        blobflow.ingest(**scratch.job() | {"inputs": inputs})


def test_a_bad_cache_names_the_remedy(scratch, monkeypatch):
    job = scratch.job(free=1)
    monkeypatch.setenv("XDG_CACHE_HOME", os.path.abspath(sys.executable))
    with pytest.raises(blobflow.IngestError, match="set XDG_CACHE_HOME"):
        blobflow.ingest(**job | {"inputs": scratch.columns()["url"]})
