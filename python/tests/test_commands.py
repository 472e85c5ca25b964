"""The calls other than `ingest`, the progress bar, S3 and images."""

import os
import pty
import subprocess
import sys
import termios
import threading
from contextlib import suppress
from pathlib import Path

import pandas
import pytest
from support import body, picture, samples_in, shape_of, when_committed

import blobflow

TABLE = {"warehouse": "lake", "table": "t"}


def test_retry_status_verify_and_export(scratch):
    blobflow.ingest(**scratch.job(free=5, flaky=2, missing=1), null_on_missing=True)
    status = blobflow.status(**TABLE)
    assert (status.rows, status.columns[0].nulls) == (8, {"not_found": 3})
    assert status.failing_hosts == {scratch.origin.url.removeprefix("http://"): 3}
    assert [(job.phase, job.rows) for job in status.jobs] == [("finished", 8)]

    assert blobflow.retry(**TABLE, reason=["timeout", "dns"]).skipped == 3
    scratch.origin.release()
    retried = blobflow.retry(**TABLE, public_only=False, robots_tags=["noai", "noindex"])
    assert (retried.outcome, retried.filled, retried.nulls) == ("finished", 2, {"not_found": 1})
    scratch.assert_each_row_once()

    exported = blobflow.export("out", **TABLE, format="webdataset", key="id", shard_samples=4)
    assert (exported.samples, exported.skipped, exported.shards) == (7, 1, 2)
    assert samples_in("out") == {str(n): body(n).encode() for n in range(7)}

    assert blobflow.verify(**TABLE).problems == []
    damaged = max(Path("lake").rglob("*.blob"), key=os.path.getsize)
    damaged.write_bytes(damaged.read_bytes()[:-1])
    assert [Path(it.path).name for it in blobflow.verify(**TABLE).problems] == [damaged.name]


def test_erase_and_expire(scratch):
    blobflow.ingest(**scratch.job(free=5))
    assert blobflow.erase(**TABLE, column="id", values=[]).rows == 0
    erased = blobflow.erase(**TABLE, column="id", values=[1, 3, 99])
    assert (erased.erased, erased.unmatched, erased.purge) == (2, 1, None)
    assert blobflow.status(**TABLE).columns[0].nulls == {"erased": 2}
    lifted = blobflow.erase(**TABLE, column="id", values=[3, 4], lift=True)
    assert (lifted.lifted, lifted.unmatched_values) == (1, ["4"])

    consumer = Path("lake/default.db/t/consumer/consumer-reader")
    consumer.parent.mkdir()
    consumer.write_text('{"nextSnapshot":1}')
    held = blobflow.expire(**TABLE, retain="0s", keep=1).held_by
    assert held == [blobflow.Hold(kind="consumer", name="reader")]
    Path("ids.txt").write_text("1\n")
    with pytest.raises(blobflow.IngestError, match="consumer reader"):
        blobflow.erase(**TABLE, column="id", values="ids.txt", purge=True)
    consumer.unlink()
    assert blobflow.erase(**TABLE, column="id", values="ids.txt", purge=True).purge.snapshots > 0


@pytest.mark.parametrize("call", [blobflow.status, blobflow.verify, blobflow.retry])
def test_an_absent_table_is_an_error(scratch, call):
    with pytest.raises(blobflow.IngestError, match="no table"):
        call(**TABLE)


def test_download_resumes_on_a_frame(scratch):
    job, stop = scratch.download_job(free=20, held=5, missing=2), threading.Event()
    job |= {"inputs": pandas.DataFrame(scratch.columns()), "shard_samples": 10}
    first = blobflow.download(**job, stop=stop, on_progress=when_committed(10, stop.set))
    scratch.origin.release()
    second = blobflow.download(**job)
    assert (first.outcome, second.outcome) == ("stopped", "finished")
    assert (first.samples + second.samples, first.skipped + second.skipped) == (25, 2)
    assert blobflow.download(**job).rows == 0
    assert samples_in("out") == {str(n): body(n).encode() for n in range(25)}


def test_a_terminal_shows_a_bar_and_a_pipe_does_not(scratch):
    code = f"import blobflow; blobflow.ingest(**{scratch.job(free=7)})"
    assert scratch.script(code.replace("lake", "quiet")).communicate() == ("", "")
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 120))
    with subprocess.Popen([sys.executable, "-c", code], stderr=terminal):
        os.close(terminal)
        shown = b""
        with suppress(OSError):
            while True:
                shown += os.read(screen, 4096)
    os.close(screen)
    assert b"100%" in shown and b"7/7" in shown and b"0 failed" in shown


def test_a_notebook_shows_a_bar(scratch):
    """A Jupyter kernel runs the call, and sends its front end a widget that ends full."""
    from jupyter_client.manager import run_kernel

    messages = []
    code = f"import blobflow; blobflow.ingest(**{scratch.job(free=7)});"
    with run_kernel(kernel_name="python3") as kernel:
        reply = kernel.execute_interactive(code, output_hook=messages.append, timeout=90)
    assert reply["content"]["status"] == "ok", reply
    widgets = {}
    for content in (it["content"] for it in messages if it["msg_type"].startswith("comm_")):
        widgets.setdefault(content["comm_id"], {}).update(content["data"].get("state", {}))
    (bar,) = (it for it in widgets.values() if it.get("_model_name") == "FloatProgressModel")
    assert (bar["value"], bar["max"], bar["bar_style"]) == (7, 7, "success")


def test_every_call_works_on_s3(scratch, bucket):
    table = {"warehouse": f"{bucket}/lake", "table": "t"}
    job = scratch.job(free=5, flaky=2) | {"inputs": pandas.DataFrame(scratch.columns())} | table
    assert [blobflow.ingest(**job, null_on_missing=True).rows for _ in range(2)] == [7, 0]
    scratch.origin.release()
    assert blobflow.retry(**table).filled == 2
    assert blobflow.status(**table).columns[0].objects == blobflow.verify(**table).rows == 7
    scratch.assert_each_row_once(warehouse=table["warehouse"])

    blobflow.export(f"{bucket}/exported", **table, format="webdataset", key="id")
    blobflow.download(**scratch.download_job(free=7) | {"output": f"{bucket}/downloaded"})
    wanted = {str(n): body(n).encode() for n in range(7)}
    assert samples_in(f"{bucket}/exported") == samples_in(f"{bucket}/downloaded") == wanted

    for source in [[f"{bucket}/downloaded"], [f"--warehouse={bucket}/lake", "--table=t"]]:
        subprocess.run([Path(sys.prefix, "bin/blobflow"), "report", *source], check=True)
        assert "of 7 sampled" in Path("report.html").read_text()


def test_images_are_resized_by_every_call_and_rows_are_chosen(scratch):
    scratch.origin.body = lambda n: b"<html>" if n == "0" else picture(n)
    job = scratch.job(free=5, flaky=1) | {"null_on_missing": True, "null_on_fetch_failure": True}
    summary = blobflow.ingest(**job, resize=20, encode="png", details=["phash"], where="id <> 1")
    assert (summary.rows, summary.nulls) == (5, {"not_image": 1, "not_found": 1})
    scratch.origin.release()
    assert blobflow.retry(**TABLE).filled == 1
    assert [shape_of(row["blob"]) for row in scratch.rows() if row["blob"]] == [("PNG", 30, 20)] * 4

    blobflow.export("small", **TABLE, format="webdataset", resize=8, resize_mode="crop")
    assert list(map(shape_of, samples_in("small").values())) == [("JPEG", 8, 8)] * 4
    blobflow.download(scratch.columns()["url"], output="out", images=True, limit=3)
    assert sorted(samples_in("out").values()) == sorted([picture(1), picture(2)])


@pytest.mark.parametrize("name", ["status", "verify", "retry", "compact", "expire", "erase"])
def test_a_catalog_takes_the_place_of_a_warehouse(name):
    more = {"column": "id", "values": [1]} if name == "erase" else {}
    with pytest.raises(blobflow.IngestError, match="cannot use the catalog"):
        getattr(blobflow, name)(catalog="no URL", table="t", **more)
