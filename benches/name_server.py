"""A loopback name server that answers after 40 ms. Only `hN.rot.test` exists, at 127.1.0.0 + N."""

import re
import socket
import struct
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress

ADDRESS, DELAY = "127.0.0.53", 0.04
FIRST_HOST = 0x7F01_0000
HOST = re.compile(rb".h(\d+)\x03rot\x04test", re.IGNORECASE | re.DOTALL)
HEADER_BYTES, TYPE_A, TIME_TO_LIVE = 12, b"\0\1", 300
# The flags of a recursive answer, and the code for a name that does not exist (RFC 1035, 4.1.1).
ANSWER, NO_SUCH_NAME = 0x8180, 3


def answer(query: bytes) -> bytes:
    name_end = query.index(0, HEADER_BYTES)
    host, question = (
        HOST.fullmatch(query, HEADER_BYTES, name_end),
        query[HEADER_BYTES : name_end + 5],
    )
    record = b""
    if host and question[-4:-2] == TYPE_A:
        # The record's name is a pointer to the question's.
        name, address = 0xC000 | HEADER_BYTES, FIRST_HOST + int(host[1])
        record = struct.pack(">H4sIHI", name, question[-4:], TIME_TO_LIVE, 4, address)
    flags = ANSWER if host else ANSWER | NO_SUCH_NAME
    return query[:2] + struct.pack(">5H", flags, 1, bool(record), 0, 0) + question + record


def answer_forever(server: socket.socket) -> None:
    # All answers wait equally long, so they fall due in order.
    waiting: deque[tuple[float, bytes, tuple[str, int]]] = deque()
    while True:
        now = time.monotonic()
        while waiting and waiting[0][0] <= now:
            _, reply, client = waiting.popleft()
            server.sendto(reply, client)
        server.settimeout(waiting[0][0] - now if waiting else None)
        with suppress(TimeoutError):
            query, client = server.recvfrom(4096)
            waiting.append((time.monotonic() + DELAY, answer(query), client))


@contextmanager
def serve() -> Iterator[int]:
    """Serves on port 53 from a process of its own, and gives that process's id."""
    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**22)
        server.bind((ADDRESS, 53))
        with subprocess.Popen([sys.executable, __file__], stdin=server.fileno()) as process:
            try:
                yield process.pid
            finally:
                process.terminate()


if __name__ == "__main__":
    answer_forever(socket.socket(fileno=sys.stdin.fileno()))
