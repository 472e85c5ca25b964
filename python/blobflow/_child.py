"""One run of the command, as a child process. Its side of this is `src/cli/driver.rs`."""

import json
import logging
import os
import re
import signal
import subprocess
import threading
import time
from collections import deque
from collections.abc import Iterable
from dataclasses import replace
from typing import IO, Any

from ._command import Command
from ._orders import Order
from ._results import FINAL_COUNTS, IngestError, Outcome, Progress, RepeatedBody, Summary

_log = logging.getLogger("blobflow")
_LOG_LINE = re.compile(r"\S+Z +(DEBUG|INFO|WARN|ERROR) (.*)")
_LEVELS = {
    "DEBUG": logging.DEBUG,
    "INFO": logging.INFO,
    "WARN": logging.WARNING,
    "ERROR": logging.ERROR,
}
_SIGNALS = {Order.STOP: signal.SIGTERM, Order.CANCEL: signal.SIGINT}
_STEP_SECONDS = 0.1
_CANCEL_SECONDS = 10.0


class Child:
    """Leaving the `with` block kills the process. If this one dies, the child ends itself."""

    def __init__(self, command: Command, cwd: str | None = None, log_prefix: str = "") -> None:
        self.progress = Progress()
        self.found_state_locked = False
        self._log_prefix = log_prefix
        self._summary: dict[str, Any] = {}
        self._complaint: deque[str] = deque(maxlen=50)
        self._order = Order.RUN
        self._ordered_at = self._started_at = time.monotonic()
        # In this session, a terminal's Ctrl-C would reach the child too, and cancel it.
        self._process = command.with_flag(f"--driver={os.getpid()}").start(cwd, new_session=True)
        self._readers = [
            threading.Thread(target=self._read_reports, args=[self._process.stdout], daemon=True),
            threading.Thread(target=self._read_log, args=[self._process.stderr], daemon=True),
        ]
        for reader in self._readers:
            reader.start()

    def __enter__(self) -> "Child":
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.wait()

    def step(self, order: Order) -> bool:
        if self._order < order:
            self._order, self._ordered_at = order, time.monotonic()
            self._process.send_signal(_SIGNALS[order])
        if order is Order.CANCEL and time.monotonic() - self._ordered_at > _CANCEL_SECONDS:
            self._process.kill()
        try:
            self._process.wait(_STEP_SECONDS)
        except subprocess.TimeoutExpired:
            return False
        for reader in self._readers:
            reader.join()
        return True

    @property
    def was_killed(self) -> bool:
        """Whether a signal that no order called for ended the process."""
        return self._ended_by_signal and self._order is Order.RUN

    def result(self) -> Summary:
        code = self._process.returncode
        if code == 0:
            return self._summarise("finished")
        if self._ended_by_signal and not self.was_killed:
            # With no summary, the signal came before the job began or ended it by force.
            unsaid: Outcome = "stopped" if self._order is Order.STOP else "cancelled"
            return self._summarise(self._summary.get("outcome", unsaid))
        if self.was_killed:
            message = f"blobflow was ended by signal {-code if code < 0 else code - 128}"
        else:
            message = error_message(self._complaint, code)
        raise IngestError(self._log_prefix + message, self._summarise("failed"))

    @property
    def _ended_by_signal(self) -> bool:
        return not 0 <= self._process.returncode <= 128

    def _summarise(self, outcome: Outcome) -> Summary:
        reported = {name: self._summary[name] for name in FINAL_COUNTS if name in self._summary}
        # `retry` counts what it left alone by reason.
        if isinstance(reported.get("skipped"), dict):
            reported["skipped"] = sum(reported["skipped"].values())
        repeated = self._summary.get("most_repeated")
        return Summary(
            **vars(self.progress),
            **reported,
            outcome=outcome,
            seconds=time.monotonic() - self._started_at,
            limited_by=self._summary.get("limited_by"),
            failing_hosts=self._summary.get("failing_hosts", {}),
            most_repeated=repeated and RepeatedBody(**repeated),
        )

    def _read_reports(self, lines: IO[str]) -> None:
        with lines:
            for line in lines:
                if not line.endswith("\n"):
                    return  # The process was killed in mid-line.
                report = json.loads(line)
                if report.get("event") == "locked":
                    self.found_state_locked = True
                    continue
                if "event" not in report:
                    # The summary of `export` calls its rows samples.
                    report.setdefault("rows", report.get("samples", self.progress.rows))
                    self._summary = report
                counts = {name: report[name] for name in vars(self.progress) if name in report}
                progress = replace(self.progress, **counts)
                written = max(progress.written_rows, progress.rows)
                is_complete = report.get("outcome") == "finished"
                expected = written if is_complete else progress.expected_rows
                self.progress = replace(progress, written_rows=written, expected_rows=expected)

    def _read_log(self, lines: IO[str]) -> None:
        with lines:
            for line in lines:
                if not forward_log(line, self._log_prefix):
                    self._complaint.append(line)


def forward_log(line: str, prefix: str = "") -> bool:
    """Passes a line of standard error to the logger. Returns False if it is no log line."""
    if logged := _LOG_LINE.match(line):
        _log.log(_LEVELS[logged[1]], "%s%s", prefix, logged[2])
    return logged is not None


def error_message(complaint: Iterable[str], code: int) -> str:
    """The command's error without its usage text, which is no help to a Python caller."""
    message = "".join(complaint).partition("\nUsage:")[0].removeprefix("error: ")
    return message.strip() or f"blobflow exited with code {code}"
