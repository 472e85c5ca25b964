"""Turns interrupts and a caller's stop event into orders for a running job."""

import threading
from collections.abc import Callable
from enum import IntEnum
from typing import Protocol

from ._results import Progress, Summary


class Order(IntEnum):
    """What a job should do. An order is only ever followed by a higher one."""

    RUN = 0
    STOP = 1
    CANCEL = 2


class Job(Protocol):
    @property
    def progress(self) -> Progress: ...

    def step(self, order: Order) -> bool:
        """Passes the order on, waits a moment for news, and says whether the job has ended."""

    def result(self) -> Summary:
        """The summary of a job that has ended. Raises `IngestError` if it failed."""


def supervise(
    job: Job, on_progress: Callable[[Progress], object] | None, stop: threading.Event | None
) -> Summary:
    """Runs the job to its end. An exception in this thread ends it early, and is then raised."""
    order, shown, ended = Order.RUN, Progress(), False
    interruption: BaseException | None = None
    while not ended:
        try:
            if stop is not None and stop.is_set():
                order = max(order, Order.STOP)
            ended = job.step(order)
            if on_progress and order < Order.CANCEL and job.progress != shown:
                shown = job.progress
                on_progress(shown)
        except BaseException as error:
            if order is Order.CANCEL:
                raise
            first_interrupt = isinstance(error, KeyboardInterrupt) and order is Order.RUN
            order = Order.STOP if first_interrupt else Order.CANCEL
            interruption = error
    if interruption is not None:
        raise interruption
    return job.result()
