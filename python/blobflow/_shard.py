"""What runs in a Ray cluster: the shards' tasks, and the board that links them to the driver."""

import io
import logging
import os
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ._child import Child
from ._command import Command
from ._computation import Computation
from ._orders import Order
from ._results import IngestError, Progress, Summary
from ._rows import Rows

Attempt = tuple[int, int]
"""A shard's index, and how often it had been lost before."""

_log = logging.getLogger("blobflow")
_POST_SECONDS = 0.5
# A lost worker's child lives on until Ray has ended that worker, and then for up to 5 seconds.
_LOCK_SECONDS = 60.0
_LOCK_RETRY_SECONDS = 2.0


class Board:
    """Tasks post their progress here and the driver its order, since Ray can only kill a task."""

    def __init__(self) -> None:
        self._order = Order.RUN
        self._news: dict[Attempt, Progress] = {}

    def post(self, attempt: Attempt, progress: Progress) -> Order:
        self._news[attempt] = progress
        return self._order

    def direct(self, order: Order) -> dict[Attempt, Progress]:
        self._order = order
        return self._news


@dataclass(frozen=True)
class Site:
    """The driver's view of the file system, which a shard has to share."""

    cwd: str | None
    """The folder that relative paths start from, if the job has any."""
    markers: tuple[str, ...]
    """Files that the driver has put in the local folders that hold the output and the state."""

    def check(self, prefix: str) -> None:
        unseen = [os.path.dirname(path) for path in self.markers if not os.path.exists(path)]
        if self.cwd is not None and not os.path.isdir(self.cwd):
            unseen.append(self.cwd)
        if unseen:
            raise IngestError(
                f"{prefix}node {socket.gethostname()} does not share {unseen[0]} with "
                "the driver; use s3:// or a file system that every node mounts at the same path"
            )


@dataclass(frozen=True)
class End:
    """How an attempt ended. An error travels as a value, so that Ray logs no traceback."""

    summary: Summary
    error: str | None = None
    lost: bool = False


ShippedRows = tuple[bytes, str, str]
"""The content, digest and extension of a list that the driver holds in memory."""


Start = Callable[[Command, str | None, str], Child | Computation]
"""Starts a command in a working folder, with a prefix for its log."""


def run_shard(
    start: Start,
    command: Command,
    rows: ShippedRows | None,
    attempt: Attempt,
    site: Site,
    board: Any,
) -> End:
    prefix, kept = f"shard {attempt[0]}: ", None
    try:
        site.check(prefix)
        if rows is not None:
            kept = Rows(io.BytesIO(rows[0]), *rows[1:]).keep_for(command.destination())
            command = command.with_inputs([kept])
    except IngestError as error:
        return End(error.summary, str(error))
    end = _run_when_unlocked(start, command, attempt, site, board, prefix)
    if kept is not None and end.summary.outcome == "finished":
        kept.unlink(missing_ok=True)
    return end


def _run_when_unlocked(
    start: Start, command: Command, attempt: Attempt, site: Site, board: Any, prefix: str
) -> End:
    give_up_at = time.monotonic() + _LOCK_SECONDS
    while _post(board, attempt, Progress()) is Order.RUN:
        with start(command, site.cwd, prefix) as child:
            _relay(child, attempt, board)
        try:
            return End(child.result())
        except IngestError as error:
            if not child.found_state_locked or time.monotonic() > give_up_at:
                return End(error.summary, str(error), lost=child.was_killed)
        _log.warning("%sits state is locked by another run; waiting", prefix)
        time.sleep(_LOCK_RETRY_SECONDS)
    return End(Summary(outcome="stopped"))


def _relay(child: Child | Computation, attempt: Attempt, board: Any) -> None:
    order, posted, posted_at = Order.RUN, Progress(), time.monotonic()
    while not child.step(order):
        progress = child.progress
        # A commit is posted at once, because what is not posted is not counted after a loss.
        has_news = (progress.rows, progress.earlier_rows) != (posted.rows, posted.earlier_rows)
        if has_news or time.monotonic() - posted_at > _POST_SECONDS:
            order = max(order, _post(board, attempt, progress))
            posted, posted_at = progress, time.monotonic()


def _post(board: Any, attempt: Attempt, progress: Progress) -> Order:
    # `ray.get` would lend out this task's CPUs, and Ray would start more shards than fit.
    return Order(board.post.remote(attempt, progress).future().result())
