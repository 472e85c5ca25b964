"""The jobs on a Ray cluster. It needs the extra `blobflow[ray]`, on every node."""

from __future__ import annotations

import logging
import math
import os
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import ray
from ray import exceptions
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ._bar import OnProgress, with_bar
from ._child import Child
from ._command import Command, Path
from ._curate import plan_computation, warn_of_failures
from ._function import Function
from ._options import ComputeOptions, DownloadOptions, IngestOptions, with_keywords
from ._orders import Order, supervise
from ._results import (
    FINAL_COUNTS,
    IngestError,
    Outcome,
    Progress,
    Summary,
    add_counts,
    add_progress,
    add_repeats,
    join_attempts,
    usual_limit,
)
from ._rows import Inputs, Rows, open_inputs
from ._shard import Attempt, Board, End, ShippedRows, Site, Start, run_shard

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["compute", "download", "ingest"]

_log = logging.getLogger("blobflow")
_STEP_SECONDS = 0.2
_LONGEST_DELAY_SECONDS = 60
_LOSSES = (
    exceptions.LocalRayletDiedError,
    exceptions.NodeDiedError,
    exceptions.ObjectLostError,
    exceptions.OutOfMemoryError,
    exceptions.WorkerCrashedError,
)
# A download takes a folder that holds only such files for empty.
_MARKER = ".blobflow-driver-"
_WRITTEN_FOLDERS = ("warehouse", "output", "state_dir")
_PATH_OPTIONS = (
    *_WRITTEN_FOLDERS,
    "bad_records",
    "spill_dir",
    "allow_files",
    "ca_cert",
    "deny_hosts",
)


@with_keywords(IngestOptions)
def ingest(
    inputs: Inputs,
    *,
    warehouse: Path | None = None,
    table: str,
    shards: int,
    max_restarts: int = 10,
    ray_options: Mapping[str, Any] | None = None,
    progress_bar: bool | None = None,
    on_progress: OnProgress | None = None,
    stop: threading.Event | None = None,
    **options: Unpack[IngestOptions],
) -> Summary:
    """Does what `blobflow.ingest` does, as `shards` Ray tasks that commit to one table.

    A shard whose worker or node is lost resumes from its checkpoint, up to `max_restarts` times in
    a row with no commit between them. The first time is at once, and the delay then grows to 1 min.
    If a shard fails, the others commit what is done, and `IngestError` is raised. The same call,
    with the same `shards`, resumes, also when the same lists now lie at another path. To write
    their rows again, pass another `job`.

    `ray_options` go to each task, as in `{"num_cpus": 4}`. Limits in `options` hold for each
    shard. With `shard_by_host`, each host's rows go to one shard, so the limits for one host hold
    for the whole job. Local paths must be the same files on the driver and on every node. A frame
    or a list of URLs needs no shared disk: it reaches the nodes through Ray's object store.

    The shards of a Kafka topic each read some of its partitions. Unless `kafka_until_end` is set
    they never end, so the cluster must have room for all of them at once.
    """
    flags = {"warehouse": warehouse, "table": table, **options}
    with with_bar("ingest", progress_bar, on_progress) as show:
        return _fetch("ingest", inputs, flags, shards, max_restarts, ray_options, show, stop)


@with_keywords(DownloadOptions)
def download(
    inputs: Inputs,
    *,
    output: Path,
    shards: int,
    max_restarts: int = 10,
    ray_options: Mapping[str, Any] | None = None,
    progress_bar: bool | None = None,
    on_progress: OnProgress | None = None,
    stop: threading.Event | None = None,
    **options: Unpack[DownloadOptions],
) -> Summary:
    """Does what `blobflow.download` does, as `shards` Ray tasks that write to one folder.

    `shards` is the number of tasks, not of files. All else is as for `blobflow.ray.ingest`.
    """
    flags = {"output": output, **options}
    with with_bar("download", progress_bar, on_progress) as show:
        return _fetch("download", inputs, flags, shards, max_restarts, ray_options, show, stop)


@with_keywords(ComputeOptions)
def compute(
    function: Function,
    *,
    warehouse: Path | None = None,
    table: str,
    shards: int,
    batch_size: int = 64,
    max_restarts: int = 10,
    ray_options: Mapping[str, Any] | None = None,
    progress_bar: bool | None = None,
    on_progress: OnProgress | None = None,
    stop: threading.Event | None = None,
    **options: Unpack[ComputeOptions],
) -> Summary:
    """Does what `blobflow.compute` does, as `shards` Ray tasks that each take a share of the rows.

    Give a class, and each task makes one instance of it, which loads the model. `ray_options` may
    be `{"num_gpus": 1}`. A later call may have other `shards`. Lost workers and failures are as for
    `blobflow.ray.ingest`.
    """
    flags = {"warehouse": warehouse, "table": table, **options}
    task = _task_options(flags, shards, ray_options)
    command, start = plan_computation(function, batch_size, flags)
    with with_bar("compute", progress_bar, on_progress) as show, ExitStack() as cleanup:
        site = _mark_site(command, flags, cleanup)
        job = _Shards(start, command, None, shards, site, task, max_restarts)
        cleanup.callback(job.close)
        return warn_of_failures(supervise(job, show, stop))


def _task_options(
    options: Mapping[str, object], shards: int, ray_options: Mapping[str, Any] | None
) -> dict[str, Any]:
    if shards < 1:
        raise ValueError(f"shards must be 1 or more, not {shards}")
    if "shard" in options:
        raise TypeError("'shard' is not an option here; shards=N runs them all")
    # Ray would resume a lost task by itself, but unseen, and its counts would be lost.
    return {"num_cpus": 1, "scheduling_strategy": "SPREAD", **(ray_options or {}), "max_retries": 0}


def _fetch(
    name: str,
    inputs: Inputs,
    options: Mapping[str, object],
    shards: int,
    max_restarts: int,
    ray_options: Mapping[str, Any] | None,
    on_progress: OnProgress | None,
    stop: threading.Event | None,
) -> Summary:
    task = _task_options(options, shards, ray_options)
    command, rows = Command.of(name, [], options), None
    if name == "ingest" and options.get("parallelism") is None:
        command = command.with_flag(f"--parallelism={min(max(math.ceil(task['num_cpus']), 1), 8)}")
    with open_inputs(inputs) as source:
        if isinstance(source, Rows):
            source.file.seek(0)
            rows = (source.file.read(), source.digest, source.extension)
            command = source.name_job(command)
        else:
            command = command.with_inputs(source)
    with ExitStack() as cleanup:
        site = _mark_site(command, options, cleanup)
        job = _Shards(Child, command, rows, shards, site, task, max_restarts)
        cleanup.callback(job.close)
        is_topic = any(it.startswith("kafka:") for it in command.inputs)
        if options.get("follow") or (is_topic and not options.get("kafka_until_end")):
            _warn_if_crowded(shards, task["num_cpus"])
        return supervise(job, on_progress, stop)


def _warn_if_crowded(shards: int, cpus_each: float) -> None:
    """It is no error, since the cluster may grow."""
    cpus = ray.cluster_resources().get("CPU", 0)
    if shards * cpus_each > cpus:
        _log.warning(
            "%d shards that never end need %g CPUs, and the cluster has %g, so some of the input "
            "will wait; add nodes, or lower num_cpus in ray_options",
            shards,
            shards * cpus_each,
            cpus,
        )


def _mark_site(command: Command, options: Mapping[str, object], cleanup: ExitStack) -> Site:
    """Without the markers, nodes with no shared disk would each fill a folder of their own."""
    if options.get("catalog"):
        options = {**options, "warehouse": None}  # It is a name on the server, and no folder.
    markers = []
    for folder in _local_paths([options.get(name) for name in _WRITTEN_FOLDERS]):
        try:
            os.makedirs(folder, exist_ok=True)
            marker = tempfile.NamedTemporaryFile(dir=folder, prefix=_MARKER)  # noqa: SIM115
        except OSError as error:
            raise IngestError(f"cannot write to {folder}: {error.strerror}") from error
        markers.append(os.path.abspath(cleanup.enter_context(marker).name))
    paths = _local_paths([command.inputs, *map(options.get, _PATH_OPTIONS)])
    return Site(None if all(map(os.path.isabs, paths)) else os.getcwd(), tuple(markers))


def _local_paths(value: object) -> list[str]:
    if isinstance(value, str | os.PathLike):
        path = os.fsdecode(value)
        return [] if "://" in path else [path]
    if isinstance(value, Sequence):
        return [path for item in value for path in _local_paths(item)]
    return []


class _Shards:
    """The driver's side of the shards' tasks."""

    def __init__(
        self,
        start: Start,
        command: Command,
        rows: ShippedRows | None,
        count: int,
        site: Site,
        task: dict[str, Any],
        max_restarts: int,
    ) -> None:
        self._command, self._count, self._site = command, count, site
        self._max_restarts = max_restarts
        self._started_at = time.monotonic()
        self._task: Any = ray.remote(run_shard)
        self._task_options = task
        if not ray.is_initialized():
            ray.init()
        self._start, self._rows = ray.put(start), rows and ray.put(rows)
        # The driver's node is the one node whose loss ends the job anyway.
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        board: Any = ray.remote(Board)
        self._board = board.options(
            num_cpus=0, max_restarts=-1, max_task_retries=-1, scheduling_strategy=here
        ).remote()
        # With each attempt, the time at which it may start.
        self._waiting: dict[Attempt, float] = {(index, 0): 0.0 for index in range(count)}
        self._losses_in_a_row = [0] * count
        self._running: dict[Any, Attempt] = {}
        self._posted: dict[Attempt, Progress] = {}
        self._ends: dict[Attempt, End] = {}
        self._error: str | None = None

    @property
    def progress(self) -> Progress:
        return add_progress([self._progress_of(index) for index in range(self._count)])

    def _progress_of(self, index: int) -> Progress:
        attempts: list[Progress] = []
        while (attempt := (index, len(attempts))) in self._ends:
            attempts.append(self._ends[attempt].summary)
        if attempt in self._posted or not attempts:
            attempts.append(self._posted.get(attempt, Progress()))
        return join_attempts(attempts)

    def step(self, order: Order) -> bool:
        if self._error is not None:
            order = max(order, Order.STOP)
        self._posted |= ray.get(self._board.direct.remote(order))
        if order is Order.RUN:
            for attempt, due in list(self._waiting.items()):
                if due <= time.monotonic():
                    self._launch(attempt)
                    del self._waiting[attempt]
        else:
            self._waiting.clear()
            self._drop_unstarted()
        tasks = list(self._running)
        if self._waiting and not tasks:
            time.sleep(_STEP_SECONDS)
        done, _ = ray.wait(tasks, num_returns=len(tasks) or 1, timeout=_STEP_SECONDS)
        for task in done:
            self._collect(task)
        return not self._running and not self._waiting

    def result(self) -> Summary:
        summaries = [end.summary for end in self._ends.values()]
        finished = sum(summary.outcome == "finished" for summary in summaries)
        outcome: Outcome = "finished" if finished == self._count else "stopped"
        counts: dict[str, Any] = {
            name: sum(getattr(summary, name) for summary in summaries) for name in FINAL_COUNTS
        }
        summary = Summary(
            **vars(self.progress),
            **counts,
            outcome=outcome if self._error is None else "failed",
            seconds=time.monotonic() - self._started_at,
            limited_by=usual_limit(summaries),
            failing_hosts=add_counts(summary.failing_hosts for summary in summaries),
            most_repeated=add_repeats(summaries),
            columns=next((it.columns for it in summaries if it.columns), ()),
            restarts=sum(losses > 0 for _, losses in self._ends),
        )
        if self._error is not None:
            raise IngestError(self._error, summary)
        return summary

    def close(self) -> None:
        for task in self._running:
            ray.cancel(task, force=True)
        ray.kill(self._board)

    def _launch(self, attempt: Attempt) -> None:
        shard = f"{attempt[0]}/{self._count}"
        command = self._command.with_flag(f"--shard={shard}")
        task = self._task.options(**{"name": f"blobflow shard {shard}", **self._task_options})
        arguments = (self._start, command, self._rows, attempt, self._site, self._board)
        self._running[task.remote(*arguments)] = attempt

    def _drop_unstarted(self) -> None:
        """A task posts before it starts a child, so one that has not will see the order first."""
        for task, attempt in list(self._running.items()):
            if attempt not in self._posted and not ray.wait([task], timeout=0)[0]:
                ray.cancel(task)
                del self._running[task]

    def _collect(self, task: Any) -> None:
        attempt = index, losses = self._running[task]
        try:
            end = ray.get(task)
        except exceptions.RayError as error:
            lost = isinstance(error, _LOSSES)
            cause = f"its worker was lost ({type(error).__name__})" if lost else error
            counts = vars(self._posted.get(attempt, Progress()))
            end = End(Summary(**counts, outcome="failed"), f"shard {index}: {cause}", lost)
        self._ends[attempt] = end
        del self._running[task]
        in_a_row = 0 if end.summary.rows else self._losses_in_a_row[index]
        if end.lost and in_a_row < self._max_restarts:
            delay = min(2**in_a_row - 1, _LONGEST_DELAY_SECONDS)
            _log.warning("%s; resuming it in %d s", end.error, delay)
            self._waiting[index, losses + 1] = time.monotonic() + delay
            self._losses_in_a_row[index] = in_a_row + 1
        elif end.error is not None and self._error is None:
            limit = f", after max_restarts={self._max_restarts}" if end.lost else ""
            self._error = end.error + limit
