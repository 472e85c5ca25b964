"""Runs every command through thousands of commits, with idle spells, and checks every row.

One `ingest --follow` fills each table. After each round of commits it idles, and the other commands
run beside it. It is then killed and resumed, and `retry` fills the append table's NULLs. A cost
that grows faster than the column `Snapshots` is a fault.
"""

import argparse
import json
import os
import random
import shutil
import signal
import struct
import subprocess
import tarfile
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import measure
from tables import blobs_by_id
from workloads import HOME

KEYS = 500
CHECKPOINTS = ("--checkpoint-interval", "10ms")
# No step waits this long unless the job hangs.
PATIENCE = 600
COLUMNS = (
    "Table | Snapshots | Step | Wall s | CPU s | ms a commit | Peak MiB | Descriptors "
    "| Data files | Manifest files | State files | Metadata MiB"
)


def body(number: int) -> bytes:
    return random.Random(number).randbytes(200 + number % 2000)


class Origin(ThreadingHTTPServer):
    """Serves /NUMBER. Odd numbers are missing until it is `healed`, and one in 50 always is."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.healed = False
        self.requested: set[int] = set()
        self.awake = threading.Event()
        self.awake.set()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def answer(self, number: int) -> bytes | None:
        return None if number % 50 == 1 or (number % 2 and not self.healed) else body(number)

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A killed job resets its connections."""


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Origin

    def do_GET(self) -> None:
        number = int(self.path[1:])
        self.server.awake.wait()
        self.server.requested.add(number)
        content = self.server.answer(number)
        self.send_response_only(200 if content else 404)
        self.send_header("Content-Length", str(len(content or b"")))
        self.end_headers()
        self.wfile.write(content or b"")


class Process:
    """A running command, sampled every 10 ms. Its figures cover the time since the last `lap`."""

    def __init__(self, command: measure.Command, folder: Path, cleanup: ExitStack) -> None:
        self.output, self.log = folder / f"{id(self)}.out", folder / f"{id(self)}.log"
        with self.output.open("wb") as output, self.log.open("wb") as log:
            self.child = subprocess.Popen(
                command, cwd=folder, env=measure.ENVIRONMENT, stdout=output, stderr=log
            )
        cleanup.callback(self.child.wait)
        cleanup.callback(self.child.kill)
        self.started, self.cpu, self.cpu_before = time.monotonic(), 0.0, 0.0
        self.mib, self.descriptors = 0.0, 0

    def sample(self) -> None:
        proc = Path(f"/proc/{self.child.pid}")
        # It may end between two of these.
        with suppress(OSError, IndexError):
            self.cpu = measure.cpu_seconds(self.child.pid)
            self.descriptors = max(self.descriptors, len(os.listdir(proc / "fd")))
            resident = int((proc / "status").read_text().split("VmRSS:")[1].split()[0])
            self.mib = max(self.mib, resident / 1024)

    def watch(self, is_done: Callable[[], bool], may_end: bool = False) -> None:
        deadline = time.monotonic() + PATIENCE
        while not is_done():
            self.sample()
            if self.child.poll() is not None:
                if may_end:
                    return
                self.fail(f"ended with {self.child.returncode}")
            if time.monotonic() > deadline:
                self.fail(f"made no progress in {PATIENCE} s")
            time.sleep(0.01)

    def watch_for(self, seconds: float, may_end: bool = False) -> None:
        end = time.monotonic() + seconds
        self.watch(lambda: time.monotonic() > end, may_end)

    def finish(self, progress: Callable[[], object] = lambda: None) -> Any:
        """Waits for the command, as long as `progress` changes, and gives its JSON report."""
        while self.child.poll() is None:
            before = progress()
            self.watch(lambda: progress() != before, may_end=True)  # noqa: B023
        if self.child.returncode != 0:
            self.fail(f"ended with {self.child.returncode}")
        return json.loads(self.output.read_text())

    def fail(self, problem: str) -> None:
        raise SystemExit(f"{self.child.args!r} {problem}:\n{self.log.read_text()[-2000:]}")

    def lap(self) -> tuple[float, float, float, int]:
        """Wall and CPU seconds, and the peaks of memory and descriptors."""
        now = time.monotonic()
        figures = (now - self.started, self.cpu - self.cpu_before, self.mib, self.descriptors)
        self.started, self.cpu_before, self.mib, self.descriptors = now, self.cpu, 0.0, 0
        return figures


class Soak:
    """One table, and a model of what it must hold."""

    def __init__(
        self, kind: str, flags: argparse.Namespace, cleanup: ExitStack, parent: Path = HOME
    ) -> None:
        self.kind, self.flags, self.cleanup = kind, flags, cleanup
        self.folder = cleanup.enter_context(measure.scratch(parent))
        self.table = self.folder / "lake/default.db/t"
        self.origin = cleanup.enter_context(Origin())
        cleanup.callback(self.origin.shutdown)
        self.random = random.Random(1)
        self.objects_by_id: dict[int, int] = {}
        self.objects = self.lists = 0
        (self.folder / "inbox").mkdir()

    def start(self, *arguments: str) -> Process:
        command = [self.flags.binary, *arguments, "--warehouse", "lake", "--table", "t", "--json"]
        return Process(command, self.folder, self.cleanup)

    def start_ingest(self, *arguments: str) -> Process:
        keyed = ("--primary-key", "id", "--row-kind", "op") if self.kind == "key" else ()
        pace = ("--host-rate", str(self.flags.rate), *CHECKPOINTS)
        return self.start("ingest", "inbox", "--null-on-missing", *keyed, *pace, *arguments)

    def snapshots(self) -> int:
        with suppress(OSError, ValueError):
            return int((self.table / "snapshot/LATEST").read_text())
        return 0

    def add_list(self) -> None:
        """One second's rows. With a key, they replace earlier ones, and a tenth delete theirs."""
        lines = ["id,op,url"]
        for _ in range(self.flags.rate):
            key = self.random.randrange(KEYS) if self.kind == "key" else self.objects
            if self.kind == "key" and self.random.random() < 0.1:
                self.objects_by_id.pop(key, None)
                lines.append(f"{key},-D,")
            else:
                self.objects_by_id[key] = self.objects
                lines.append(f"{key},+I,http://127.0.0.1:{self.origin.server_port}/{self.objects}")
                self.objects += 1
        draft = self.folder / "list.tmp"
        draft.write_text("\n".join(lines))
        draft.rename(self.folder / f"inbox/{self.lists:06}.csv")
        self.lists += 1

    def feed(self, job: Process, snapshots: int) -> None:
        """The job takes up to two seconds to see a list, so the lists stay that far ahead."""
        while self.snapshots() < snapshots:
            self.add_list()
            job.watch(lambda: self.objects - len(self.origin.requested) <= 2 * self.flags.rate)

    def drain(self, job: Process) -> None:
        """Waits until all rows are in a checkpoint's files, and removes their lists."""

        def is_drained() -> bool:
            state = self.start("status").finish()["jobs"][0]
            return bool(state["lists_done"] == self.lists and not state["rows_waiting"])

        job.watch(is_drained)
        for path in (self.folder / "inbox").iterdir():
            path.unlink()

    def report(self, step: str, process: Process, commits: int = 0) -> None:
        seconds, cpu, mib, descriptors = process.lap()
        data, manifests, snapshots, state = (
            list(self.table.glob(pattern))
            for pattern in ("bucket-*/*", "manifest/*", "snapshot/snapshot-*", "blobflow/*/*")
        )
        metadata = sum(size(path) for path in manifests + snapshots + state) / 2**20
        pace = f"{1000 * seconds / commits:.0f}" if commits else ""
        print(
            f"| {self.kind} | {len(snapshots)} | {step} | {seconds:.2f} | {cpu:.2f} | {pace} "
            f"| {mib:.0f} | {descriptors} | {len(data)} | {len(manifests)} | {len(state)} "
            f"| {metadata:.1f} |",
            flush=True,
        )

    def run(self, step: str, *arguments: str) -> Any:
        process = self.start(*arguments)
        result = process.finish()
        self.report(step, process)
        return result

    def expect(self, reader: str, found: Iterable[tuple[int, bytes | None]], nulls: bool) -> None:
        rows = ((key, self.origin.answer(number)) for key, number in self.objects_by_id.items())
        expected = {key: content for key, content in rows if nulls or content}
        for key, content in found:
            if expected.pop(key, b"") != content:
                raise SystemExit(f"{reader}: row {key} is wrong, repeated or deleted")
        if expected:
            raise SystemExit(f"{reader}: {len(expected)} rows are missing, such as {min(expected)}")

    def inspect(self) -> None:
        """Runs the commands that read, after `clean`, so that they would miss what it removed."""
        self.run("clean", "clean")
        for command in ("status", "verify"):
            if (rows := self.run(command, command)["rows"]) != len(self.objects_by_id):
                raise SystemExit(f"{command} counts {rows} rows of {len(self.objects_by_id)}")

        export, out = ("export", "out", "--key", "id", "--extension", "bin"), self.folder / "out"
        self.run("export files", *export, *CHECKPOINTS)
        files = ((int(path.stem), path.read_bytes()) for path in out.glob("*.bin"))
        self.expect("export files", files, nulls=False)
        shutil.rmtree(out)
        self.run("export tars", *export, *CHECKPOINTS, "--format=webdataset", "--shard-samples=100")
        samples = (sample for path in out.glob("*.tar") for sample in samples_in(path))
        self.expect("export tars", samples, nulls=False)
        shutil.rmtree(out)

    def ingest(self) -> None:
        self.add_list()
        job = self.start_ingest("--follow")
        for nth in range(1, self.flags.rounds + 1):
            job.lap()
            before = self.snapshots()
            self.feed(job, self.flags.commits * nth // self.flags.rounds)
            self.report("ingest", job, self.snapshots() - before)
            job.watch(lambda: len(self.origin.requested) == self.objects)
            self.drain(job)
            job.lap()
            job.watch_for(self.flags.idle)
            self.report("idle", job)
            self.inspect()
            job.sample()

        self.feed(job, self.snapshots() + 5)
        job.child.send_signal(signal.SIGKILL)
        job.child.wait()
        resumed = self.start_ingest()
        resumed.finish(self.snapshots)
        self.report("resume after a kill", resumed)

    def retry(self) -> None:
        """At half the rate, since half of the rows are NULL. The origin pauses half way."""
        self.origin.healed = True
        self.origin.requested.clear()
        before, idle = self.snapshots(), self.flags.idle
        pace = ("--host-rate", str(self.flags.rate / 2), *CHECKPOINTS)
        job = self.start("retry", *pace, "--idle-timeout", f"{idle + 30}s")
        for fetched in range(self.objects // 4):
            job.watch(lambda: len(self.origin.requested) > fetched)  # noqa: B023
        self.report("retry", job, self.snapshots() - before)
        self.origin.awake.clear()
        job.watch_for(idle)
        self.report("retry, origin silent", job)
        before = self.snapshots()
        self.origin.awake.set()
        job.finish(self.snapshots)
        self.report("retry", job, self.snapshots() - before)

    def read_back(self) -> None:
        rows: Iterable[tuple[int, bytes | None]] = blobs_by_id(self.folder / "lake")
        if self.kind == "key":
            rows = ((key, cell and self.resolve(cell)) for key, cell in rows)
        self.expect("pypaimon", rows, nulls=True)

    def resolve(self, descriptor: bytes) -> bytes:
        """pypaimon gives a primary-key table's BLOBs as descriptors."""
        name = Path(descriptor[13:-16].decode()).name
        offset, length = struct.unpack("<qq", descriptor[-16:])
        with (self.table / "bucket-0" / name).open("rb") as pack:
            return os.pread(pack.fileno(), length, offset)


def size(path: Path) -> int:
    """A live job removes its old checkpoints."""
    with suppress(FileNotFoundError):
        return path.stat().st_size
    return 0


def samples_in(shard: Path) -> Iterable[tuple[int, bytes]]:
    with tarfile.open(shard) as archive:
        for member in archive:
            if member.name.endswith(".bin") and (content := archive.extractfile(member)):
                yield int(Path(member.name).stem), content.read()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=lambda text: Path(text).resolve())
    parser.add_argument("--commits", type=int, default=3000, help="of each table's ingest")
    parser.add_argument("--rounds", type=int, default=4, help="how often to idle and inspect")
    parser.add_argument("--idle", type=int, default=30, help="the seconds of each idle spell")
    parser.add_argument("--rate", type=int, default=50, help="fetches a second")
    parser.add_argument("--tables", nargs="+", choices=["append", "key"], default=["append", "key"])
    flags = parser.parse_args()
    HOME.mkdir(parents=True, exist_ok=True)

    print(f"| {COLUMNS} |\n{'|---' * (COLUMNS.count('|') + 1)}|")
    checked = []
    for kind in flags.tables:
        with ExitStack() as cleanup:
            soak = Soak(kind, flags, cleanup)
            soak.ingest()
            if kind == "append":
                soak.retry()
            soak.inspect()
            soak.read_back()
            checked.append(f"{len(soak.objects_by_id)} rows of the {kind} table")
    print(f"\nChecked {' and '.join(checked)}.")


if __name__ == "__main__":
    main()
