"""Runs on a real cluster of two nodes, which talks to loopback only."""

import os
import shutil
import signal
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pandas
import pytest
import ray
from ray._private.node import Node
from ray.cluster_utils import Cluster
from support import (
    PATIENCE,
    body,
    commands_in,
    kept_lists,
    parent_of,
    picture,
    run_recipe,
    samples_in,
    shape_of,
    wait_until,
    when_committed,
)

import blobflow
import blobflow.ray

NODE = {
    "node_ip_address": "127.0.0.1",
    "num_cpus": 2,
    # Ray asks a cloud's metadata server about any TPUs that it finds.
    "resources": {"TPU": 0},
    "include_dashboard": False,
    "no_monitor": True,
}
CONFIG = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 500,
    "enable_metrics_collection": False,
    # The tests are to show that the child ends by itself.
    "kill_child_processes_on_worker_exit": False,
    "process_group_cleanup_enabled": False,
}


@pytest.fixture(scope="module", autouse=True)
def cluster():
    # Short, because Ray's socket paths go under it.
    folder = tempfile.mkdtemp(prefix="ray", dir="/tmp")
    # Even with the dashboard and usage statistics off, this server asks which cloud it is in.
    with (
        mock.patch.object(Node, "start_api_server"),
        mock.patch.dict(os.environ, RAY_TMPDIR=folder),
    ):
        cluster = Cluster(enable_token_auth=False)
        try:
            cluster.add_node(**NODE, _system_config=CONFIG)
            cluster.add_node(**NODE)
            ray.init(address=cluster.address)
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()
            shutil.rmtree(folder, ignore_errors=True)


def shard_process(scratch, shard):
    (pid,) = (pid for pid, argv in commands_in(scratch.folder).items() if shard in argv)
    return pid


def test_shards_add_up(scratch):
    seen = []
    job = scratch.job(free=100, missing=10) | {"null_on_missing": True}
    summary = blobflow.ray.ingest(**job, shards=5, on_progress=seen.append)
    assert (summary.outcome, summary.rows, summary.restarts) == ("finished", 110, 0)
    assert summary.nulls == seen[-1].nulls == {"not_found": 10}
    assert [progress.rows for progress in seen] == sorted(progress.rows for progress in seen)
    assert summary.snapshot == int(Path("lake/default.db/t/snapshot/LATEST").read_text()) >= 5
    assert os.listdir("lake") == ["default.db"]
    scratch.assert_each_row_once()


def test_shards_of_a_topic_resume_after_a_kill_and_keep_their_number(scratch, topic):
    def kill():
        for pid in commands_in(scratch.folder):
            os.kill(pid, signal.SIGKILL)
        scratch.origin.release()

    job = topic.job(free=20, held=20)
    summary = blobflow.ray.ingest(**job, shards=2, on_progress=when_committed(20, kill))
    assert (summary.outcome, summary.rows, summary.restarts) == ("finished", 40, 2)
    with pytest.raises(blobflow.IngestError, match="started with 2 shard"):
        blobflow.ray.ingest(**job, shards=3)
    scratch.assert_each_row_once()


def test_endless_shards_that_do_not_fit_the_cluster_are_warned_of(topic, caplog):
    stop = threading.Event()
    stop.set()
    blobflow.ray.ingest(**topic.job(free=1) | {"kafka_until_end": False}, shards=9, stop=stop)
    assert "9 shards that never end need 9 CPUs" in caplog.text


def test_by_host_one_shard_gets_all_rows_of_the_only_host(scratch):
    job = scratch.job(free=30) | {"checkpoint_interval": "1h"}
    summary = blobflow.ray.ingest(**job, shards=3, shard_by_host=True)
    assert (summary.rows, summary.snapshot) == (30, 1)
    scratch.assert_each_row_once()


def test_a_killed_worker_and_a_killed_command_resume(scratch):
    def kill():
        orphan = shard_process(scratch, "--shard=0/2")
        os.kill(parent_of(orphan), signal.SIGKILL)
        os.kill(shard_process(scratch, "--shard=1/2"), signal.SIGKILL)
        wait_until(lambda: orphan not in commands_in(scratch.folder))
        scratch.origin.release()

    job = scratch.job(free=20, held=20)
    summary = blobflow.ray.ingest(**job, shards=2, on_progress=when_committed(20, kill))
    assert (summary.outcome, summary.restarts) == ("finished", 2)
    assert (summary.rows, summary.written_rows, summary.expected_rows) == (40, 40, 40)
    scratch.assert_each_row_once()


def test_progress_refills_the_restarts_and_unreported_commits_are_counted(scratch):
    kills = []

    def kill_after_a_commit(progress):
        if len(kills) < 3 and progress.rows > max(kills, default=0) + 1:
            for pid in commands_in(scratch.folder):
                kills.append(progress.rows)
                os.kill(pid, signal.SIGKILL)
        if len(kills) == 3:
            scratch.origin.release()

    job = scratch.job(free=150, held=1) | {"rate": 15, "checkpoint_interval": "10ms"}
    summary = blobflow.ray.ingest(**job, shards=1, max_restarts=2, on_progress=kill_after_a_commit)
    assert (summary.restarts, summary.rows, summary.expected_rows) == (3, 151, 151)
    scratch.assert_each_row_once()


def test_restarts_have_a_limit(scratch):
    kill = when_committed(4, lambda: os.kill(*commands_in(scratch.folder), signal.SIGKILL))
    with pytest.raises(blobflow.IngestError, match=r"shard 0: .* signal 9.*max_restarts=0"):
        blobflow.ray.ingest(
            **scratch.job(free=4, held=1), shards=1, max_restarts=0, on_progress=kill
        )


def test_a_shard_waits_for_its_locked_state(scratch, capfd):
    job, stop, holding = scratch.job(free=4, held=4), threading.Event(), threading.Event()
    logs = []
    with ThreadPoolExecutor() as pool:
        try:
            on_progress = when_committed(4, holding.set)
            holder = pool.submit(blobflow.ingest, **job, stop=stop, on_progress=on_progress)
            assert holding.wait(PATIENCE)
            with pytest.raises(blobflow.IngestError, match="another run"):
                blobflow.ingest(**job)
            waiter = pool.submit(blobflow.ray.ingest, **job, shards=1)
            wait_until(lambda: logs.extend(capfd.readouterr()) or "locked" in "".join(logs))
        finally:
            stop.set()
        assert holder.result().rows == 4
        scratch.origin.release()
        assert waiter.result().rows == 4


def test_stop_commits_running_shards_and_drops_waiting_ones(scratch):
    job, stop = scratch.job(free=60, held=6) | {"checkpoint_interval": "1h"}, threading.Event()

    def on_progress(progress):
        if progress.written_rows == 40:
            stop.set()

    first = blobflow.ray.ingest(**job, shards=6, stop=stop, on_progress=on_progress)
    assert (first.outcome, first.rows) == ("stopped", 40)
    assert not commands_in(scratch.folder)
    scratch.origin.release()
    assert blobflow.ray.ingest(**job, shards=6).rows == 26
    scratch.assert_each_row_once()


def test_a_job_resubmitted_from_another_folder_adds_no_row_twice(scratch):
    job, stop = scratch.job(free=20, held=1) | {"shards": 3}, threading.Event()

    def submit(folder, **options):
        os.mkdir(folder)
        return blobflow.ray.ingest(**job | {"inputs": shutil.copy("urls.csv", folder)}, **options)

    first = submit("first", stop=stop, on_progress=when_committed(20, stop.set))
    scratch.origin.release()
    assert [first.rows, submit("second").rows, submit("third").rows] == [20, 1, 0]
    scratch.assert_each_row_once()


def test_an_exception_in_the_callback_cancels_every_shard(scratch):
    job = scratch.job(free=20, held=2) | {"checkpoint_interval": "1h", "shards": 2}
    with pytest.raises(ZeroDivisionError):
        blobflow.ray.ingest(**job, on_progress=lambda progress: 1 / (20 - progress.written_rows))
    assert not commands_in(scratch.folder)
    scratch.origin.release()
    assert blobflow.ray.ingest(**job).rows == 22


@pytest.mark.parametrize(("number", "rows_left"), [(signal.SIGINT, 2), (signal.SIGKILL, 22)])
def test_ctrl_c_commits_and_a_killed_driver_leaves_no_child(scratch, cluster, number, rows_left):
    job = scratch.job(free=20, held=2) | {"checkpoint_interval": "1h", "shards": 2}
    report = "lambda progress: progress.written_rows == 20 and print('written')"
    code = (
        f"import ray, blobflow.ray; ray.init({cluster.address!r}, log_to_driver=False); "
        f"blobflow.ray.ingest(**{job}, on_progress={report})"
    )
    with scratch.script(code) as driver:
        assert driver.stdout.readline() == "written\n"
        assert len(commands_in(scratch.folder)) == 2
        os.killpg(driver.pid, number)
        assert driver.wait(PATIENCE) != 0
    wait_until(lambda: not commands_in(scratch.folder))
    scratch.origin.release()
    assert blobflow.ray.ingest(**job).rows == rows_left


def test_a_failed_shard_stops_the_others(scratch):
    with pytest.raises(blobflow.IngestError, match=r"shard \d: .*404") as failure:
        blobflow.ray.ingest(**scratch.job(held=1, missing=1), shards=2)
    assert (failure.value.summary.outcome, failure.value.summary.restarts) == ("failed", 0)


def test_a_warehouse_that_nodes_do_not_share_is_refused(scratch):
    # Each process has a folder of its own at this path.
    job = scratch.job(free=1) | {"warehouse": "/proc/self/cwd/lake"}
    with pytest.raises(blobflow.IngestError, match="share"):
        blobflow.ray.ingest(**job, shards=1)
    assert not scratch.origin.requests


def test_a_frame_reaches_the_shards_and_a_table_on_s3_resumes(scratch, bucket):
    job, stop = scratch.job(free=20, held=4) | {"warehouse": bucket}, threading.Event()
    job |= {"inputs": pandas.DataFrame(scratch.columns()), "shards": 2}
    first = blobflow.ray.ingest(**job, stop=stop, on_progress=when_committed(20, stop.set))
    scratch.origin.release()
    assert [first.rows, blobflow.ray.ingest(**job).rows] == [20, 4]
    scratch.assert_each_row_once(warehouse=bucket)
    assert not kept_lists()


@pytest.mark.parametrize("place", ["folder", "s3"])
def test_a_download_resumes_a_killed_shard(scratch, bucket, place):
    def kill():
        os.kill(shard_process(scratch, "--shard=1/2"), signal.SIGKILL)
        scratch.origin.release()

    output = bucket if place == "s3" else "out"
    job = scratch.download_job(free=20, held=10, missing=2) | {"output": output, "shards": 2}
    summary = blobflow.ray.download(**job, shard_samples=4, on_progress=when_committed(12, kill))
    assert (summary.outcome, summary.restarts) == ("finished", 1)
    assert samples_in(output) == {str(n): body(n).encode() for n in range(30)}


def test_shards_resize_images(scratch):
    scratch.origin.body = picture
    blobflow.ray.ingest(**scratch.job(free=6), shards=2, resize=20)
    summary = blobflow.ray.download(scratch.columns()["url"], output="out", shards=2, resize=20)
    images = [row["blob"] for row in scratch.rows()] + list(samples_in("out").values())
    assert (summary.samples, list(map(shape_of, images))) == (6, [("JPEG", 30, 20)] * 12)


def test_the_recipe_for_ray_data(gallery):
    sizes = {row["id"]: row["bytes"] for row in run_recipe("Ray Data")["sizes"]}
    assert sizes == {str(n): len(picture(n)) for n in range(20)}


def test_a_computation_on_s3_outlives_a_node_and_loads_one_model_for_each_task(
    scratch, bucket, cluster
):
    blobflow.ingest(**scratch.job(free=300) | {"warehouse": bucket})
    node, folder = cluster.add_node(**NODE), scratch.folder
    raylet = node.all_processes["raylet"][0].process.pid

    class Model:
        def __init__(self):
            (folder / f"loaded-{os.getpid()}").touch()
            self.calls = 0

        def __call__(self, batch):
            self.calls += 1
            while self.calls > 1 and not (folder / "go").exists():
                time.sleep(0.05)
            with open(folder / "seen", "a") as seen:
                seen.write(" ".join(batch["id"]) + " ")
            return {"size": [len(it) for it in batch["blob"]]}

    def lose_node():
        count = lambda: sum(bool(row.get("size")) for row in scratch.rows(bucket))  # noqa: E731
        wait_until(lambda: count() == 6 * 4)
        doomed = {pid for pid in commands_in(folder) if parent_of(parent_of(pid)) == raylet}
        cluster.remove_node(node, allow_graceful=False)
        wait_until(lambda: not doomed & commands_in(folder).keys())
        (folder / "go").touch()
        return len(doomed)

    job = {"warehouse": bucket, "table": "t", "batch_size": 4, "checkpoint_interval": "100ms"}
    # A relative path has each command work in the scratch folder.
    job["spill_dir"] = "."
    with ThreadPoolExecutor() as pool:
        lost = pool.submit(lose_node)
        summary = blobflow.ray.compute(Model, **job, shards=6)
    assert (summary.outcome, summary.restarts, lost.result()) == ("finished", 2, 2)
    assert len(list(folder.glob("loaded-*"))) <= 8
    assert sorted(map(int, (folder / "seen").read_text().split())) == list(range(300))
    assert all(row["size"] == len(row["blob"]) for row in scratch.rows(bucket))
    assert blobflow.ray.compute(Model, **job, shards=2).rows == 0


# Last, because it leaves the cluster with one node.
def test_a_lost_nodes_shards_resume_on_the_other(scratch, cluster):
    (node,) = cluster.worker_nodes
    raylet = node.all_processes["raylet"][0].process.pid

    def kill_node():
        running = commands_in(scratch.folder)
        doomed = {pid for pid in running if parent_of(parent_of(pid)) == raylet}
        assert (len(running), len(doomed)) == (4, 2)
        cluster.remove_node(node, allow_graceful=False)
        wait_until(lambda: not doomed & commands_in(scratch.folder).keys())
        scratch.origin.release()

    job = scratch.job(free=200, held=100)
    summary = blobflow.ray.ingest(**job, shards=4, on_progress=when_committed(200, kill_node))
    assert (summary.outcome, summary.restarts) == ("finished", 2)
    assert summary.rows >= 300
    assert sum(path.startswith("/free/") for path, _ in scratch.origin.requests) == 200
    scratch.assert_each_row_once()
