"""Runs the recipes of docs/guides/reading.md. That for Ray Data is in `test_ray.py`."""

from pathlib import Path

import pyarrow.parquet
import pytest
from support import picture, run_recipe


def test_pandas_counts_a_retried_row_once_and_a_glob_twice(gallery):
    frame = run_recipe("Metadata into pandas")["frame"]
    assert (len(frame), frame["blob_error"].count()) == (21, 1)
    files = Path("lake").rglob("*.parquet")
    assert sum(pyarrow.parquet.read_metadata(file).num_rows for file in files) > 21


def test_metadata_needs_no_blob_file(gallery):
    for file in Path("lake").rglob("*.blob"):
        file.unlink()
    assert [row[0] for row in run_recipe("Metadata into DuckDB")["dead"]] == ["20"]


def test_one_image_by_key(gallery):
    assert run_recipe("One image by key")["image"] == picture(7)


def test_daft(gallery):
    images = run_recipe("Daft")["images"]
    assert dict(zip(images["id"], images["bytes"], strict=True)) == {
        str(n): picture(n) for n in range(20)
    }


def test_pytorch(gallery):
    pytest.importorskip("torch", reason="PyTorch is too large for CI")
    loader = run_recipe("PyTorch")["loader"]
    epochs = [[caption for _, captions in loader for caption in captions] for _ in range(2)]
    assert sorted(epochs[0]) == sorted(f"picture {n}" for n in range(20))
    assert epochs[0] != epochs[1]
