"""Folders, tars, templates and media, through the keywords."""

import hashlib
import os
import shutil
import tarfile
from pathlib import Path

import blobflow

VIDEOS = Path(os.environ["BLOBFLOW_DOCS"]).parent / "tests/media/video"


def test_a_folder_and_a_tar_of_videos_are_checked_and_taken_once(scratch):
    shutil.copytree(VIDEOS, "clips")
    Path("clips/list.mp4").write_text("#EXTM3U\n")
    job = {"warehouse": "lake", "table": "clips", "format": "files"}
    first = blobflow.ingest("clips", **job, expect={"video": "blob"}, null_on_fetch_failure=True)
    assert (first.rows, first.nulls) == (10, {"wrong_kind": 1})
    assert blobflow.ingest(Path("clips"), **job).rows == 0

    with tarfile.open("clips.tar", "w") as archive:
        archive.add("clips/av1.mp4")
    short = blobflow.download("clips.tar", output="shards", expect="video", min_duration=2.5)
    assert (short.samples, short.nulls) == (0, {"duration": 1})


def test_a_template_fetches_and_the_summary_names_a_repeated_body(scratch):
    scratch.origin.body = lambda _: b"removed"
    scratch.job(free=1)
    url = scratch.columns()["url"][0]
    Path("ids.csv").write_text("id\n" + "".join(f"{n}\n" for n in range(25)))
    done = blobflow.download("ids.csv", output="shards", fetch={url + "?copy={id}": "image"})
    assert done.most_repeated == blobflow.RepeatedBody(
        count=25, sha256=hashlib.sha256(b"removed").hexdigest(), url=url
    )
