"""Runs the recipes of the manual. That for Ray Data is in `test_ray.py`."""

from pathlib import Path

import pyarrow.parquet
from support import picture, run_recipe

import blobflow


def test_pandas_counts_a_retried_row_once_and_a_glob_twice(gallery):
    frame = run_recipe("Frames and SQL")["frame"]
    assert (len(frame), frame["blob_error"].count()) == (21, 1)
    files = Path("lake").rglob("*.parquet")
    assert sum(pyarrow.parquet.read_metadata(file).num_rows for file in files) > 21


def test_metadata_needs_no_blob_file(gallery):
    for file in Path("lake").rglob("*.blob"):
        file.unlink()
    assert run_recipe("Frames and SQL")["dead"] == [("20",)]


def test_one_image(gallery):
    assert run_recipe("One image")["image"] == picture(7)


def test_pypaimon_and_daft(gallery):
    found = run_recipe("Other engines")
    assert found["ids"].num_rows == 21
    assert dict(zip(found["images"]["id"], found["images"]["bytes"], strict=True)) == {
        str(n): picture(n) for n in range(20)
    }


def test_training(gallery):
    found = run_recipe("Train from a dataset", "guides/training.md")
    assert (found["images"].shape, len(found["captions"])) == ((20, 224, 224, 3), 20)
    blobflow.download("urls.csv", output="shards", caption="caption", resize=256)
    assert run_recipe("blobflow", "../README.md")["images"].shape == (20, 224, 224, 3)
