"""Runs blobflow, img2dataset and Daft on a list with dead hosts and links, and prints a table."""

import argparse
import itertools
import math
import os
import shlex
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import measure
import peers
import rot_web
import workloads
from measure import Child, Command
from rot_web import SAMPLE_ROWS
from tables import committed_blobs

# In seconds. It is img2dataset's default, and a third of Daft's.
PEER_TIMEOUT = 10
COLUMNS = (
    "Rows | Rot | Contestant | Wall s | 99% committed, s | CPU s | Servers' CPU s | Peak MiB "
    "| Good rows | Lost"
)


@dataclass(frozen=True)
class Contestant:
    name: str
    # Takes the list, a path for the output and the number of rows.
    command: Callable[[Path, Path, int], Command]
    # Gives each row's id, its bytes and the time of its commit.
    read: Callable[[Path], Iterator[tuple[int, bytes | None, float]]]
    trusts_our_certificate: bool = True


def blobflow(line: str) -> Contestant:
    binary, *flags = shlex.split(line)

    def command(urls: Path, output: Path, _: int) -> Command:
        policies = ("--null-on-missing", "--null-on-fetch-failure")
        return measure.ingest(Path(binary).absolute(), urls, output, *policies, *flags)

    return Contestant(shlex.join([Path(binary).name, *flags]), command, committed_blobs)


def img2dataset(threads: int) -> Contestant:
    programs, cores = peers.IMG2DATASET.install(), os.cpu_count() or 1

    def command(urls: Path, output: Path, rows: int) -> Command:
        # Each shard ends with a wait for its dead hosts, so a process gets only one.
        settings = (1, threads // cores, math.ceil(rows / cores))
        return peers.img2dataset_command(programs, urls, output, settings, PEER_TIMEOUT)

    return Contestant(f"img2dataset, {threads} threads", command, peers.committed_samples)


def daft(connections: int) -> Contestant:
    programs = peers.DAFT.install()

    def command(urls: Path, output: Path, _: int) -> Command:
        return peers.daft_command(programs, urls, output, (connections, SAMPLE_ROWS, PEER_TIMEOUT))

    name = f"Daft, {connections} connections, no HTTPS"
    return Contestant(name, command, committed_blobs, trusts_our_certificate=False)


class Stopwatch:
    """Notes when a command starts, and kills its processes after `cap` seconds."""

    def __init__(self, cap: float) -> None:
        self.cap, self.started, self.has_killed = cap, 0.0, False

    def drive(self, child: Child) -> None:
        self.started = time.time()
        timer = threading.Timer(self.cap, self.kill, [child.pid])
        timer.start()
        try:
            os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
        finally:
            timer.cancel()

    def kill(self, pid: int) -> None:
        self.has_killed = True
        for member in measure.tree(pid):
            with suppress(ProcessLookupError):
                os.kill(member, signal.SIGKILL)


def run(contestant: Contestant, rows: int, rot: bool, flags: argparse.Namespace) -> str:
    web = rot_web.make(rows, rot=rot, tls=contestant.trusts_our_certificate)
    web.warm()
    watch, good = Stopwatch(flags.cap), len(web.good_rows)
    with measure.scratch() as folder:
        command = contestant.command(web.work.write_list(folder), folder / "output", rows)
        with rot_web.serve() as servers_cpu_seconds:
            try:
                cost = measure.run(command, watch.drive)
            except SystemExit:
                if watch.has_killed:
                    return f"over {flags.cap:.0f} | | | | | {good} |"
                raise
            servers = servers_cpu_seconds()
        if flags.log:
            with flags.log.open("a") as log:
                print(f"== {contestant.name}, {rows} rows, rot: {rot}\n{cost.log}", file=log)
        commits = web.stored(contestant.read(folder / "output"))
    most = math.ceil(0.99 * good)
    committed = f"{commits[most - 1] - watch.started:.1f}" if len(commits) >= most else "never"
    return (
        f"{cost.seconds:.1f} | {committed} | {cost.cpu_seconds:.1f} | {servers:.1f} "
        f"| {cost.peak_mib:.0f} | {good} | {good - len(commits)}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = [SAMPLE_ROWS, 10 * SAMPLE_ROWS]
    parser.add_argument("builds", nargs="*", help="a binary, or in quotes a binary and its flags")
    parser.add_argument("--rows", nargs="+", type=int, choices=sizes, default=sizes[:1])
    parser.add_argument("--rot", nargs="+", choices=["yes", "no"], default=["yes"])
    parser.add_argument("--img2dataset", nargs="+", type=int, default=[], metavar="THREADS")
    parser.add_argument("--daft", nargs="+", type=int, default=[], metavar="CONNECTIONS")
    parser.add_argument("--runs", type=int, default=1)
    parser.add_argument("--cap", type=float, default=900, help="the seconds that a run may take")
    parser.add_argument("--log", type=Path, help="a file to append the contestants' output to")
    flags = parser.parse_args()

    # The peers are installed first, while there is still a network.
    contestants = [
        *map(blobflow, flags.builds),
        *map(img2dataset, flags.img2dataset),
        *map(daft, flags.daft),
    ]
    workloads.make_certificates()
    rot_web.enter_private_network()
    print(f"| {COLUMNS} |\n{'|---' * (COLUMNS.count('|') + 1)}|", flush=True)
    for rows, rot, contestant in itertools.product(flags.rows, flags.rot, contestants * flags.runs):
        figures = run(contestant, rows, rot == "yes", flags)
        print(f"| {rows:,} | {rot} | {contestant.name} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
