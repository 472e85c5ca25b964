"""The list and the servers of `rot`: a web with dead hosts and dead links, in a private network."""

import math
import os
import random
import socket
import subprocess
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import measure
import name_server
import nginx
import workloads
from workloads import CERTIFICATES, HOME, OBJECTS, Workload

# The shape of a sample of 10,000 rows of LAION.
SAMPLE_ROWS, HTTPS_SHARE = 10_000, 0.6
SMALL_HOSTS = [2] * 325 + [1] * 3605
LARGE_HOST_COUNT, LARGEST_HOST = 466, 562

# Shares of the small hosts, and of all URLs.
DEAD_HOSTS = {"unnamed": 0.03, "dropping": 0.01, "refusing": 0.005, "silent": 0.003}
STATUSES = {"404": 0.05, "403": 0.015, "500": 0.003, "503": 0.002}
# Every host has an address of its own, and the port decides who listens there.
PORTS = {"dropping": 8001, "refusing": 8002, "silent": 8003}


@dataclass(frozen=True)
class Web:
    work: Workload
    good_rows: set[int]

    def warm(self) -> None:
        """Brings the objects into the page cache."""
        for n in range(SAMPLE_ROWS):
            (OBJECTS / f"images/{n}.jpg").read_bytes()

    def stored(self, rows: Iterable[tuple[int, bytes | None, float]]) -> list[float]:
        """The commit times of the good rows that are there, in order. Any wrong row is fatal."""
        seen, times = set(), []
        for n, blob, committed in rows:
            if n in seen:
                raise SystemExit(f"row {n} is repeated")
            seen.add(n)
            if blob is not None:
                if n not in self.good_rows or zlib.crc32(blob) != self.work.crcs[n]:
                    raise SystemExit(f"row {n} has the wrong bytes")
                times.append(committed)
        return sorted(times)


def large_hosts() -> list[int]:
    """The number of URLs on each. They follow a power law, down to three."""
    sizes = [max(3, int(LARGEST_HOST / rank**0.853)) for rank in range(1, LARGE_HOST_COUNT + 1)]
    for n in range(SAMPLE_ROWS - sum(SMALL_HOSTS) - sum(sizes)):
        sizes[1 + n] += 1
    return sizes


def schemes(sizes: list[int]) -> list[str]:
    """Gives HTTPS to a host whenever the hosts before it have less than their share of it."""
    chosen, shortfall = [], 0.0
    for size in sizes:
        shortfall += HTTPS_SHARE * size
        chosen.append("https" if shortfall >= size / 2 else "http")
        shortfall -= size if chosen[-1] == "https" else 0
    return chosen


def deal(shares: dict[str, float], count: int, chance: random.Random) -> list[str]:
    """Exactly these shares of `count` in random order. The rest are empty."""
    dealt = [kind for kind, share in shares.items() for _ in range(round(share * count))]
    return chance.sample(dealt + [""] * (count - len(dealt)), count)


def origin(scheme: str, host: int, fate: str) -> str:
    name = f"gone{host}" if fate == "unnamed" else f"h{host}"
    return f"{scheme}://{name}.rot.test" + (f":{PORTS[fate]}" if fate in PORTS else "")


def make(rows: int, *, rot: bool, tls: bool = True) -> Web:
    """Copies of the sample, each with new small hosts. `rot` and `tls` change nothing else."""
    images, chance = workloads.make("images"), random.Random("rot")
    sizes = large_hosts() + SMALL_HOSTS
    host_schemes = schemes(sizes) if tls else ["http"] * len(sizes)
    slots = [host for host, size in enumerate(sizes) for _ in range(size)]
    urls: list[str] = []
    good_rows = set()
    copies = rows // SAMPLE_ROWS
    for copy in range(copies):
        fates = [""] * LARGE_HOST_COUNT + deal(DEAD_HOSTS, len(SMALL_HOSTS), chance)
        statuses = deal(STATUSES, SAMPLE_ROWS, chance)
        for n, host in enumerate(chance.sample(slots, SAMPLE_ROWS)):
            fate, status = (fates[host], statuses[n]) if rot else ("", "")
            number = host if host < LARGE_HOST_COUNT else host + copy * len(SMALL_HOSTS)
            delay = chance.lognormvariate(math.log(0.2), 0.6)
            path = f"status/{status}" if status else f"images/{n}.jpg"
            if not fate and not status:
                good_rows.add(len(urls))
            site = origin(host_schemes[host], number, fate)
            urls.append(f"{site}/after/{delay:.3f}/{path}?row={len(urls)}")
    sizes, crcs = images.sizes[:SAMPLE_ROWS] * copies, images.crcs[:SAMPLE_ROWS] * copies
    return Web(Workload("rot", urls, sizes, crcs), good_rows)


def enter_private_network() -> None:
    """Starts this program again in namespaces that have only loopback, and our name server."""
    # The id outlasts `exec`, and no other process can inherit it by mistake.
    mark = ("BLOBFLOW_BENCH_UNSHARED", str(os.getpid()))
    if mark not in os.environ.items():
        command = ["unshare", "--map-root-user", "--net", "--mount", sys.executable]
        os.execvpe("unshare", command + sys.orig_argv[1:], os.environ | dict([mark]))
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    for path, line in (
        ("/etc/resolv.conf", f"nameserver {name_server.ADDRESS}"),
        ("/etc/nsswitch.conf", "hosts: files dns"),
    ):
        file = HOME / f"rot-{Path(path).name}"
        if not file.exists():
            file.write_text(f"{line}\n")
        subprocess.run(["mount", "--bind", file, path], check=True)


@contextmanager
def serve() -> Iterator[Callable[[], float]]:
    """Starts all servers afresh. Gives a function that reads their processor seconds."""
    with ExitStack() as stack:
        # The kernel accepts connections for a listener while its backlog has room, and then drops
        # their packets. A backlog of 0 has room for one.
        stack.enter_context(socket.create_server(("", PORTS["silent"]), backlog=4096))
        stack.enter_context(socket.create_server(("", PORTS["dropping"]), backlog=0))
        stack.enter_context(socket.create_connection(("127.0.0.1", PORTS["dropping"])))
        web = nginx.serve(OBJECTS, ["80", "443 ssl"], delays=True, certificates=CERTIFICATES)
        servers = [stack.enter_context(web), stack.enter_context(name_server.serve())]
        yield lambda: sum(map(measure.cpu_seconds, servers))
