import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
from datetime import timedelta
from importlib import metadata, resources
from pathlib import Path

import pytest
from support import PATIENCE, body, commands_in, wait_until, when_committed

import blobflow
from blobflow._command import Command


def test_the_wheel_ships_the_command_and_its_types():
    assert Path(blobflow.__file__).is_relative_to(sys.prefix)
    assert (resources.files(blobflow) / "py.typed").is_file()
    version = subprocess.check_output([Path(sys.prefix, "bin/blobflow"), "--version"], text=True)
    assert version == f"blobflow {metadata.version('blobflow')}\n"


def test_the_main_job_runs_and_a_second_call_adds_nothing(scratch, monkeypatch, caplog):
    monkeypatch.setenv("PATH", "")
    caplog.set_level(logging.INFO, "blobflow")
    job = scratch.job(free=50, missing=3) | {
        "fetch": {"url": "image"},
        "null_on_missing": True,
        "details": ["size", "sha256"],
        "timeout": timedelta(minutes=1.5),
        "retries": 0,
        "insecure": False,
        "job": None,
    }
    summary = blobflow.ingest(**job)
    assert (summary.outcome, summary.rows, summary.nulls) == ("finished", 53, {"not_found": 3})
    assert summary.bytes == sum(len(body(n)) for n in range(50))
    assert "starting job" in caplog.text
    again = blobflow.ingest(**job)
    assert (again.outcome, again.rows, again.snapshot) == ("finished", 0, summary.snapshot)
    scratch.assert_each_row_once("image")


@pytest.mark.parametrize("name", ["-", "--help", "-a $(b) 'c'; é"])
def test_text_stays_text(scratch, name):
    job = scratch.job(free=2, name=name)
    job |= {"warehouse": Path("--lake"), "format": "csv", "user_agent": "--json $HOME"}
    assert blobflow.ingest(**job).rows == 2
    assert {headers["User-Agent"] for _, headers in scratch.origin.requests} == {"--json $HOME"}
    assert Path("--lake/default.db/t").is_dir()


def test_an_error_names_both_null_keywords_and_no_flag(scratch):
    with pytest.raises(blobflow.IngestError) as failure:
        blobflow.ingest(**scratch.job(missing=1))
    said = str(failure.value)
    assert "`null_on_missing`" in said and "`null_on_fetch_failure`" in said and "--" not in said


def test_false_overrides_the_tables_option(scratch):
    job = scratch.job(missing=1) | {"table_option": {"blob-write-null-on-missing-file": True}}
    with pytest.raises(blobflow.IngestError, match="404") as failure:
        blobflow.ingest(**job, null_on_missing=False)
    copy = pickle.loads(pickle.dumps(failure.value))
    assert (str(copy), copy.summary) == (str(failure.value), failure.value.summary)
    assert blobflow.ingest(**job).nulls == {"not_found": 1}


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"concurency": 4}, blobflow.IngestError, "similar argument.*--concurrency"),
        ({"timeout": 30}, blobflow.IngestError, "--timeout.*unit"),
        ({"inputs": "absent.csv"}, blobflow.IngestError, "absent.csv"),
        ({"inputs": []}, blobflow.IngestError, "INPUT"),
        ({"help": True}, TypeError, "not an option"),
        ({"user_agent": b"x"}, TypeError, "user_agent .* not bytes"),
    ],
)
def test_a_wrong_call_names_the_cause(scratch, options, error, words):
    with pytest.raises(error, match=f"(?s){words}"):
        blobflow.ingest(**scratch.job(free=1) | options)


def test_secrets_reach_the_origin_and_no_log_or_repr(scratch, caplog):
    caplog.set_level(logging.DEBUG, "blobflow")
    job = scratch.job(free=1) | {"verbose": True, "header": {"127.0.0.1": "X-Key: hunter2"}}
    shown = [blobflow.ingest(**job), Command.of("ingest", ["a"], job)]
    assert scratch.origin.requests[0][1]["X-Key"] == "hunter2"
    for wrong in [{"header": "hunter2"}, {"storage_optoin": {"secret": "hunter2"}}]:
        with pytest.raises(blobflow.IngestError) as failure:
            blobflow.ingest(**job | wrong)
        shown.append(failure.value)
    assert caplog.text and "hunter2" not in repr(shown) + caplog.text


def test_no_secret_is_among_the_arguments_of_the_command(scratch):
    job, seen = scratch.job(free=1, held=1, name="hunter2.csv"), []
    secrets = {
        "header": {"127.0.0.1": "X-Key: hunter2"},
        "storage_option": {"secret_access_key": "hunter2\nof two lines"},
        "fetch_storage_option": ["session_token=hunter2"],
        # More than a pipe holds.
        "spill_dir": ["."] * 10_000,
    }

    def look():
        seen.extend(commands_in(scratch.folder).values())
        scratch.origin.release()

    blobflow.ingest(**job | secrets, on_progress=when_committed(1, look))
    assert len(seen) == 1 and "--table=t" in seen[0] and "hunter2" not in repr(seen)
    assert scratch.origin.requests[0][1]["X-Key"] == "hunter2"
    scratch.assert_each_row_once()
    with pytest.raises(ValueError, match="NUL"):
        blobflow.ingest(**job, user_agent="a\0--insecure")


def test_stop_commits_and_the_same_call_resumes(scratch):
    job, stop = scratch.job(free=20, held=10), threading.Event()
    first = blobflow.ingest(**job, stop=stop, on_progress=when_committed(20, stop.set))
    assert (first.outcome, first.rows) == ("stopped", 20)
    scratch.origin.release()
    assert blobflow.ingest(**job).rows == 10
    scratch.assert_each_row_once()


def test_a_stop_before_the_start_is_no_failure(scratch):
    stop = threading.Event()
    stop.set()
    assert blobflow.ingest(**scratch.job(held=1), stop=stop).outcome == "stopped"


def test_an_exception_in_the_callback_cancels(scratch):
    job = scratch.job(free=20, held=10) | {"checkpoint_interval": "1h"}
    with pytest.raises(ZeroDivisionError):
        blobflow.ingest(**job, on_progress=lambda progress: 1 / (20 - progress.written_rows))
    assert not commands_in(scratch.folder)
    scratch.origin.release()
    assert blobflow.ingest(**job).rows == 30


@pytest.mark.parametrize(("number", "rows_left"), [(signal.SIGINT, 10), (signal.SIGKILL, 30)])
def test_ctrl_c_commits_and_a_killed_caller_leaves_no_child(scratch, number, rows_left):
    job = scratch.job(free=20, held=10) | {"checkpoint_interval": "1h"}
    report = "lambda progress: progress.written_rows == 20 and print('written')"
    with scratch.script(f"import blobflow; blobflow.ingest(**{job}, on_progress={report})") as user:
        assert user.stdout.readline() == "written\n"
        assert commands_in(scratch.folder)
        os.killpg(user.pid, number)
        assert user.wait(PATIENCE) == -number
    wait_until(lambda: not commands_in(scratch.folder))
    scratch.origin.release()
    assert blobflow.ingest(**job).rows == rows_left


def test_a_killed_command_is_an_error(scratch):
    kill = when_committed(5, lambda: os.kill(*commands_in(scratch.folder), signal.SIGKILL))
    with pytest.raises(blobflow.IngestError, match="signal 9") as failure:
        blobflow.ingest(**scratch.job(free=5, held=1), on_progress=kill)
    assert failure.value.summary.rows == 5
