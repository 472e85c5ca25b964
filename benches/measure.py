"""Runs a command, and measures its process tree."""

import os
import statistics
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from workloads import CERTIFICATES, HOME

ENVIRONMENT = {
    **{name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")},
    "SSL_CERT_FILE": str(CERTIFICATES / "ca.pem"),
    "AWS_EC2_METADATA_DISABLED": "true",
    "DAFT_ANALYTICS_ENABLED": "0",
    "DAFT_PROGRESS_BAR": "0",
    "DO_NOT_TRACK": "1",
    "NO_ALBUMENTATIONS_UPDATE": "1",
    "WANDB_MODE": "disabled",
    "WANDB_ERROR_REPORTING": "false",
}
Command = Sequence[str | Path]
Child = subprocess.Popen[bytes]


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float
    peak_mib: float
    log: str = ""


def median(costs: Sequence[Cost]) -> Cost:
    fields = zip(*((it.seconds, it.cpu_seconds, it.peak_mib) for it in costs), strict=True)
    seconds, cpu_seconds, peak_mib = map(statistics.median, fields)
    return Cost(seconds, cpu_seconds, peak_mib, costs[0].log)


def tree(pid: int) -> list[int]:
    """A process and its live descendants."""
    with suppress(OSError):
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        return [pid, *(member for child in children for member in tree(int(child)))]
    return []


def tree_mib(pid: int) -> float:
    """The sum of each live process's own peak."""
    kib = 0
    for member in tree(pid):
        with suppress(OSError, IndexError):
            kib += int(Path(f"/proc/{member}/status").read_text().split("VmHWM:")[1].split()[0])
    return kib / 1024


def cpu_seconds(pid: int) -> float:
    """The processor time of a live process so far."""
    fields = Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def run(command: Command, drive: Callable[[Child], None] | None = None, code: int = 0) -> Cost:
    """Wall time lasts until all that was written is on disk. `drive` may feed or signal it."""
    os.sync()
    peaks, ended = [0.0], threading.Event()
    with tempfile.TemporaryFile() as log:
        start = time.monotonic()
        child = subprocess.Popen(
            command, env=ENVIRONMENT, stdin=subprocess.PIPE, stdout=log, stderr=log
        )

        def watch_memory() -> None:
            while not ended.wait(0.05):
                peaks.append(tree_mib(child.pid))

        threading.Thread(target=watch_memory, daemon=True).start()
        if drive:
            drive(child)
        _, status, usage = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
        ended.set()
        os.sync()
        seconds = time.monotonic() - start
        log.seek(0)
        text = log.read().decode(errors="replace")
    if child.returncode != code:
        raise SystemExit(f"{command} exited with {child.returncode}:\n{text[-2000:]}")
    return Cost(seconds, usage.ru_utime + usage.ru_stime, max(peaks), text)


@contextmanager
def scratch(parent: Path = HOME) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        yield Path(folder)


def ingest(binary: Path, urls: str | Path, output: Path, *flags: str) -> Command:
    return [binary, "ingest", urls, "--warehouse", output, "--table", "t", *flags]
