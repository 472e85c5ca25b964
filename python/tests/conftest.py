import os
import shutil
import signal
import uuid

import pytest
from kafka_support import Topic
from support import PATIENCE, Origin, Scratch, commands_in, picture, wait_until

import blobflow

# Ray reads these on import, and its processes inherit them.
os.environ |= {
    # Without this Ray opens a socket towards a public DNS server, to learn its own address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_raylet_start_wait_time_s": str(PATIENCE),
    "NO_PROXY": "*",
    # For Daft.
    "DAFT_ANALYTICS_ENABLED": "0",
    "DO_NOT_TRACK": "true",
    "SCARF_NO_ANALYTICS": "true",
}


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    """One folder for all tests, since Ray's workers keep the environment that they start with."""
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    return os.environ["XDG_CACHE_HOME"]


@pytest.fixture
def scratch(tmp_path, monkeypatch, cache):
    """The working directory, with an origin. No command may outlive a test."""
    monkeypatch.chdir(tmp_path)
    shutil.rmtree(os.path.join(cache, "blobflow"), ignore_errors=True)
    signal.signal(signal.SIGALRM, lambda *_: pytest.fail("the test hangs"))
    signal.alarm(2 * PATIENCE)
    with Origin() as origin:
        yield Scratch(tmp_path, origin)
        signal.alarm(0)
        wait_until(lambda: not commands_in(tmp_path))


@pytest.fixture
def topic(scratch):
    with Topic(scratch) as topic:
        yield topic


@pytest.fixture
def bucket():
    """An empty folder on the S3 server of `.ci/with-s3`."""
    return f"{os.environ['BLOBFLOW_TEST_S3']}/{uuid.uuid4().hex}"


@pytest.fixture
def gallery(scratch):
    """The table of docs/guides/reading.md: 20 pictures, 5 filled by a retry, and a dead link."""
    scratch.origin.body = picture
    job = scratch.job(free=15, flaky=5, missing=1) | {"table": "images"}
    rows = [f"{n},{url},picture {n}\n" for n, url in enumerate(scratch.columns()["url"])]
    (scratch.folder / "urls.csv").write_text("id,url,caption\n" + "".join(rows))
    blobflow.ingest(**job, null_on_missing=True, null_on_fetch_failure=True)
    scratch.origin.release()
    assert blobflow.retry(warehouse="lake", table="images").filled == 5
