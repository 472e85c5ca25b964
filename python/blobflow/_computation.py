"""One run of a function over a table's rows. Its side of this is `src/cli/commands/compute.rs`."""

import json
import os
import queue
import select
import struct
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from ._batches import Batch, Batches, Ring
from ._command import Command
from ._function import Function, WrongResult, call, is_class, is_local_fault
from ._orders import Order
from ._pipe import Pipe
from ._results import IngestError, Outcome, Progress, Summary

_STEP_SECONDS = 0.1
_VALUES, _FAILED, _STOP = b"v", b"f", b"s"


class Computation:
    """Calls the function in the thread that steps it. Leaving the `with` block ends the process."""

    found_state_locked = False

    def __init__(
        self,
        function: Function,
        shape: tuple[int, int | None],
        command: Command,
        cwd: str | None = None,
        log_prefix: str = "",
    ) -> None:
        """`shape` is the most rows in a batch, and the side of its pixels if all have the same."""
        self.progress, self._counts = Progress(), dict[str, Any]()
        self._given, self._log_prefix, self._started_at = function, log_prefix, time.monotonic()
        self._function: Callable[[Batch], object] | None = None
        self._order, self._is_answering = Order.RUN, False
        # The first error that may be a row's, and the one that has ended the job.
        self._example: Exception | None = None
        self._fatal: tuple[str, Exception] | None = None
        # A model that frees the GIL never waits for the copying. The command limits how many wait.
        self._batches: queue.SimpleQueue[Any] = queue.SimpleQueue()
        with ExitStack() as stack, ExitStack() as theirs:
            ring = stack.enter_context(Ring())
            (answers, answering), (results, result) = os.pipe(), os.pipe()
            for number in (answers, result):
                theirs.callback(os.close, number)
            self._answers = stack.enter_context(open(answering, "wb", buffering=0))
            self._results = stack.enter_context(open(results, "rb"))
            shared = (*ring.shared, answers, result)
            for number in shared:
                command = command.with_flag(f"--channel=/dev/fd/{number}")
            self._pipe = stack.enter_context(Pipe(command, cwd, shared, log_prefix))
            self._reader = threading.Thread(target=self._read, args=(ring, shape), daemon=True)
            self._reader.start()
            self._cleanup = stack.pop_all()

    def __enter__(self) -> "Computation":
        return self

    def __exit__(self, *_: object) -> None:
        with self._cleanup:
            self._pipe.close()
            # It must not use the ring once that is closed.
            self._reader.join()

    @property
    def was_killed(self) -> bool:
        """Whether a signal that no order called for ended the process."""
        return self._pipe.ended_by_signal and self._order is Order.RUN

    def step(self, order: Order) -> bool:
        self._order = order
        if order is Order.CANCEL:
            self._pipe.close()
            return True
        if order is Order.STOP or self._fatal:
            self._hang_up()
        if self._answers.closed:
            if not select.select([self._results], [], [], _STEP_SECONDS)[0]:
                return False
            if (line := self._results.readline()).endswith(b"\n"):
                self._count(json.loads(line))
            self._pipe.join()
            return True
        try:
            news = self._batches.get(timeout=_STEP_SECONDS)
        except queue.Empty:
            return False
        if isinstance(news, tuple):
            self._count(news[1])
            self._answer(news[0])
        elif news is None or isinstance(news, IngestError):
            self._hang_up()
        else:
            self._fatal = "cannot read a batch", news
        return False

    def result(self) -> Summary:
        if self._order is Order.CANCEL:
            return self._summarise("cancelled")
        failed = self._summarise("failed")
        if self._fatal:
            what, cause = self._fatal
            reason = str(cause) if isinstance(cause, WrongResult) else _described(cause)
            raise IngestError(f"{self._log_prefix}{what}: {reason}", failed) from cause
        try:
            self._pipe.wait()
        except IngestError as error:
            raise IngestError(self._log_prefix + str(error), failed) from self._example
        return self._summarise("finished" if self._counts["is_finished"] else "stopped")

    def _summarise(self, outcome: Outcome) -> Summary:
        return Summary(
            **vars(self.progress),
            outcome=outcome,
            seconds=time.monotonic() - self._started_at,
            skipped=self._counts.get("skipped", 0),
            columns=self._counts.get("columns", ()),
        )

    def _count(self, counts: dict[str, Any]) -> None:
        if counts:
            self._counts = counts
            self.progress = Progress(
                **{it: counts[it] for it in vars(self.progress) if it in counts}
            )

    def _read(self, ring: Ring, shape: tuple[int, int | None]) -> None:
        try:
            for news in Batches(self._pipe, ring, *shape):
                self._batches.put(news)
            self._batches.put(None)
        except Exception as error:
            self._batches.put(error)

    def _answer(self, batch: Batch) -> None:
        try:
            if self._function is None:
                given: Any = self._given
                self._function = given() if is_class(given) else given
            values = call(self._function, batch)
        except Exception as error:
            if self._function is None:
                self._fatal = "cannot make an instance of the class", error
            elif isinstance(error, WrongResult):
                self._fatal = "the function cannot be used", error
            elif is_local_fault(error):
                self._fatal = "the function failed through no fault of a row", error
            else:
                # Its frames may hold a GPU's memory.
                traceback.clear_frames(error.__traceback__)
                self._example = self._example or error
                self._send(_FAILED, _described(error).encode(errors="replace"))
        else:
            self._send(_VALUES, values)

    def _send(self, kind: bytes, body: Any) -> None:
        self._is_answering = True
        rest = memoryview(struct.pack("<cQ", kind, len(body)) + memoryview(body).cast("B"))
        # If the command has ended, its batches end too.
        with suppress(BrokenPipeError):
            while rest:
                rest = rest[self._answers.write(rest) :]
        self._is_answering = False

    def _hang_up(self) -> None:
        """Has the command commit all that it has been given, and end."""
        if not self._answers.closed and not self._is_answering:
            # A process that the function has forked would keep the pipe open.
            self._send(_STOP, b"")
        self._answers.close()


def _described(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")
