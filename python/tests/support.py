import json
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

PATIENCE = 90


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return value


def commands_in(folder):
    """The live blobflow processes that work in the folder, with their arguments."""
    found = {}
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if (process / "comm").read_text() == "blobflow\n" and (
                process / "cwd"
            ).readlink() == folder:
                found[int(process.name)] = (process / "cmdline").read_text().split("\0")
    return found


def parent_of(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


def body(index):
    return f"object {index};" * 20


class Origin(ThreadingHTTPServer):
    """Serves /free/N at once and /held/N after `release`. All else is missing."""

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.released = threading.Event()
        self.requests = []
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def server_bind(self):
        # HTTPServer's own would ask DNS for the address's name.
        self.socket.bind(self.server_address)
        self.url = f"http://127.0.0.1:{self.socket.getsockname()[1]}"

    def release(self):
        self.released.set()

    def __exit__(self, *_):
        self.release()
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.path, self.headers))
        _, kind, index = self.path.split("/")
        if kind == "held":
            self.server.released.wait()
        with suppress(ConnectionError):
            self.send_response(404 if kind == "missing" else 200)
            self.send_header("Content-Length", len(body(index)))
            self.end_headers()
            self.wfile.write(body(index).encode())

    def log_message(self, *_):
        pass


class Scratch:
    def __init__(self, folder, origin):
        self.folder, self.origin = folder, origin

    def job(self, free=0, held=0, missing=0, name="urls.csv"):
        """Writes a list, and gives the arguments that ingest it."""
        self.kinds = ["free"] * free + ["held"] * held + ["missing"] * missing
        rows = [f"{n},{self.origin.url}/{kind}/{n}\n" for n, kind in enumerate(self.kinds)]
        (self.folder / name).write_text("id,url\n" + "".join(rows))
        return {
            "inputs": name,
            "warehouse": "lake",
            "table": "t",
            "checkpoint_interval": "200ms",
            "idle_timeout": "10m",
            "dns_server": "127.0.0.1",
        }

    def assert_each_row_once(self, column="blob", warehouse="lake"):
        script = Path(__file__).with_name("read_table.py")
        command = [os.environ["BLOBFLOW_PYTHON"], "-B", script, self.folder / warehouse]
        rows = json.loads(subprocess.check_output(command))
        assert sorted((int(row["id"]), row[column]) for row in rows) == [
            (n, None if kind == "missing" else body(n)) for n, kind in enumerate(self.kinds)
        ]

    def script(self, code):
        """Starts Python as a shell would, in a process group of its own."""
        # A test run that is a background job would pass on its ignored SIGINT.
        hear = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        return subprocess.Popen(
            [sys.executable, "-u", "-c", hear + code],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )


def when_committed(rows, action):
    """An `on_progress` that acts once, as soon as that many rows are committed."""
    pending = [action]
    return lambda progress: pending and progress.rows >= rows and pending.pop()()
