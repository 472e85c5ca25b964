"""The benchmark's objects, lists and origin. Everything is seeded."""

import math
import os
import random
import subprocess
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import nginx
import pyarrow as pa
import pyarrow.parquet as pq

HOME = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "blobflow-bench")
OBJECTS, CERTIFICATES = HOME / "objects", HOME / "tls"
PORT = 18080
WEB_HOSTS = [f"127.0.1.{n}:{PORT}" for n in range(1, 201)]
# A port stands for a host: each needs connections and handshakes of its own.
SCATTERED_PORTS = range(20_000, 24_397)
NAMES = ("small", "images", "large", "web", "https", "hosts")


@dataclass(frozen=True)
class Workload:
    name: str
    urls: list[str]
    sizes: list[int]
    crcs: list[int]

    def write_list(self, folder: Path) -> Path:
        path = folder / "urls.parquet"
        pq.write_table(pa.table({"id": range(len(self.urls)), "url": self.urls}), path)
        return path

    def warm(self) -> None:
        """Brings the objects into the page cache, from which the kernel may have dropped them."""
        for url in set(self.urls):
            OBJECTS.joinpath(*url.split("/")[-2:]).read_bytes()

    def check(self, rows: Iterable[tuple[int, bytes]]) -> None:
        found = sorted((n, zlib.crc32(blob or b"")) for n, blob in rows)
        if found != list(enumerate(self.crcs)):
            raise SystemExit(f"{self.name}: wrong output, {len(found)} rows for {len(self.crcs)}")


def stored(name: str, sizes: Sequence[int]) -> Workload:
    """Writes incompressible objects, unless an earlier run has."""
    folder, noise = OBJECTS / name, memoryview(random.Random(name).randbytes(max(sizes) + 2**24))
    is_new = not (folder / "complete").exists()
    folder.mkdir(parents=True, exist_ok=True)
    crcs = []
    for n, size in enumerate(sizes):
        body = noise[n * 104_729 % 2**24 :][:size]
        crcs.append(zlib.crc32(body))
        if is_new:
            (folder / f"{n}.jpg").write_bytes(body)
    (folder / "complete").touch()
    urls = [f"http://127.0.0.1:{PORT}/{name}/{n}.jpg" for n in range(len(sizes))]
    return Workload(name, urls, list(sizes), crcs)


def images_at(name: str, count: int, origin: Callable[[int], str]) -> Workload:
    images = make("images")
    urls = [f"{origin(n)}/images/{n}.jpg" for n in range(count)]
    return Workload(name, urls, images.sizes[:count], images.crcs[:count])


def scattered(name: str, *, allows_tls: bool) -> Workload:
    """Every host serves one object, and a few popular ones serve the rest."""
    chance = random.Random("https")
    popular = chance.choices(SCATTERED_PORTS[:500], [1 / (n + 5) for n in range(500)], k=5603)
    ports = chance.sample([*SCATTERED_PORTS, *popular], 10_000)

    def host(n: int) -> str:
        is_tls = allows_tls and speaks_tls(ports[n])
        return f"https://127.0.2.1:{ports[n]}" if is_tls else f"http://127.0.2.2:{ports[n]}"

    return images_at(name, 10_000, host)


def speaks_tls(port: int) -> bool:
    return port % 5 < 3


def make(name: str) -> Workload:
    chance = random.Random(name)

    def slow_host(_: int) -> str:
        delay = 5 if chance.random() < 0.005 else chance.lognormvariate(math.log(0.15), 0.6)
        return f"http://{chance.choice(WEB_HOSTS)}/after/{delay:.3f}"

    if name == "small":
        return stored(name, [chance.randint(4_000, 12_000) for _ in range(100_000)])
    if name == "images":
        return stored(name, [int(chance.lognormvariate(11.1, 0.9)) for _ in range(20_000)])
    if name == "large":
        return stored(name, [64 * 2**20] * 32)
    if name == "web":
        return images_at(name, 20_000, slow_host)
    return scattered(name, allows_tls=name == "https")


def make_certificates() -> None:
    if (CERTIFICATES / "server.pem").exists():
        return
    CERTIFICATES.mkdir(parents=True, exist_ok=True)
    new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 3650"
    for command in (
        f"{new} -subj /CN=benchmark -keyout ca.key -out ca.pem",
        f"{new} -subj /CN=origin -keyout server.key -out server.pem -CA ca.pem -CAkey ca.key"
        " -addext subjectAltName=IP:127.0.2.1,DNS:*.rot.test -addext basicConstraints=CA:FALSE",
    ):
        subprocess.run(command.split(), cwd=CERTIFICATES, check=True, capture_output=True)


@contextmanager
def origin() -> Iterator[None]:
    make_certificates()
    secure = [f"127.0.2.1:{port} ssl" for port in filter(speaks_tls, SCATTERED_PORTS)]
    plain = [f"127.0.2.2:{port}" for port in SCATTERED_PORTS]
    listens = [f"127.0.0.1:{PORT}", *WEB_HOSTS, *secure, *plain]
    with nginx.serve(OBJECTS, listens, delays=True, certificates=CERTIFICATES):
        yield
