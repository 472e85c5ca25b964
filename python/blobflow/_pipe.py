"""A command whose standard output is read as bytes."""

import os
import subprocess
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from io import BufferedReader
from typing import IO, cast

from ._child import error_message, forward_log
from ._command import Command
from ._results import IngestError

_BUFFER = 64 << 10
_END_SECONDS = 5.0


class Pipe:
    """Leaving the `with` block ends the process, and so does this one's death or dropping this."""

    def __init__(
        self,
        command: Command,
        cwd: str | None = None,
        shared: Sequence[int] = (),
        log_prefix: str = "",
    ) -> None:
        # In this session, a terminal's Ctrl-C would end the child before the caller could save.
        self._process = command.with_flag(f"--parent={os.getpid()}").start_piped(cwd, shared)
        self.output = BufferedReader(cast(BufferedReader, self._process.stdout).detach(), _BUFFER)
        self._complaint: deque[str] = deque(maxlen=50)
        arguments = (self._process.stderr, self._complaint, log_prefix)
        self._log = threading.Thread(target=_read_log, args=arguments, daemon=True)
        self._log.start()
        self.close = weakref.finalize(self, _end, self._process, self.output, os.getpid())

    def __enter__(self) -> "Pipe":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def ended_by_signal(self) -> bool:
        return not 0 <= (self._process.returncode or 0) <= 128

    def join(self) -> int:
        """Waits for the process to end, and gives its exit code."""
        code = self._process.wait()
        self._log.join()
        return code

    def wait(self) -> None:
        """Call it once the output has ended. It raises the command's error, if there is one."""
        code = self.join()
        if self.ended_by_signal:
            raise IngestError(f"blobflow was ended by signal {-code if code < 0 else code - 128}")
        if code:
            raise IngestError(error_message(self._complaint, code))

    def cut_short(self) -> IngestError:
        """The error for an output that has ended too soon."""
        try:
            self.wait()
        except IngestError as error:
            return error
        return IngestError("the output of blobflow ended too soon")


def _read_log(lines: IO[bytes], complaint: deque[str], prefix: str) -> None:
    with lines:
        texts = (line.decode(errors="replace") for line in lines)
        complaint.extend(text for text in texts if not forward_log(text, prefix))


def _end(process: "subprocess.Popen[bytes]", output: IO[bytes], owner: int) -> None:
    if os.getpid() != owner:
        return  # A forked copy must leave the process to its parent.
    # A scan lets go of its snapshot at this signal.
    process.terminate()
    try:
        process.wait(_END_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
    output.close()
