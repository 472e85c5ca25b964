import io
import os
import re
import subprocess
import sys
import tarfile
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pyarrow.fs
from PIL import Image
from pypaimon import CatalogFactory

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


def picture(index):
    """A PNG of 60 by 40 pixels, in a colour of its own."""
    file = io.BytesIO()
    Image.new("RGB", (60, 40), (int(index) * 10, 100, 200)).save(file, "png")
    return file.getvalue()


def shape_of(content):
    image = Image.open(io.BytesIO(content))
    return image.format, *image.size


def kept_lists():
    return list(Path(os.environ["XDG_CACHE_HOME"]).glob("blobflow/lists/*"))


def samples_in(output):
    """Each sample's bytes by key, from the tar files in a folder or under an s3:// URL."""
    if output.startswith("s3://"):
        store = pyarrow.fs.S3FileSystem(
            endpoint_override=os.environ["AWS_ENDPOINT_URL"], region=os.environ["AWS_REGION"]
        )
    else:
        store = pyarrow.fs.LocalFileSystem()
    samples = {}
    for shard in store.get_file_info(pyarrow.fs.FileSelector(output.removeprefix("s3://"))):
        if shard.extension == "tar":
            with store.open_input_file(shard.path) as file, tarfile.open(fileobj=file) as archive:
                for member in (it for it in archive if not it.name.endswith(".json")):
                    key = member.name.partition(".")[0]
                    assert key not in samples
                    samples[key] = archive.extractfile(member).read()
    return samples


def recipe(title, page):
    """The Python of a page's section, or of its start."""
    sections = Path(os.environ["BLOBFLOW_DOCS"], page).read_text().split("\n## ")
    (section,) = (text for text in sections if text.removeprefix("# ").startswith(title + "\n"))
    return "".join(re.findall(r"```python\n(.*?)```", section, re.S))


def run_recipe(title, page="guides/reading.md"):
    """Gives the variables that it leaves."""
    variables = {}
    exec(recipe(title, page), variables)
    return variables


class Origin(ThreadingHTTPServer):
    """Serves /free/N at once. Until `release`, /held/N waits and /flaky/N is missing."""

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.released = threading.Event()
        self.requests = []
        self.body = lambda index: body(index).encode()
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
        is_missing = kind == "missing" or (kind == "flaky" and not self.server.released.is_set())
        content = self.server.body(index)
        with suppress(ConnectionError):
            self.send_response(404 if is_missing else 200)
            self.send_header("Content-Length", len(content))
            self.end_headers()
            self.wfile.write(content)

    def log_message(self, *_):
        pass


class Scratch:
    def __init__(self, folder, origin):
        self.folder, self.origin = folder, origin

    def job(self, free=0, held=0, missing=0, flaky=0, name="urls.csv"):
        """Writes a list, and gives the arguments that ingest it."""
        self.kinds = ["free"] * free + ["held"] * held + ["flaky"] * flaky + ["missing"] * missing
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

    def download_job(self, **kinds):
        """Writes a list, and gives the arguments that download it into `out`."""
        job = self.job(**kinds) | {"output": "out", "key": "id"}
        del job["warehouse"], job["table"]
        return job

    def columns(self):
        """The rows of the last list."""
        urls = [f"{self.origin.url}/{kind}/{n}" for n, kind in enumerate(self.kinds)]
        return {"id": list(range(len(urls))), "url": urls}

    def rows(self, warehouse="lake"):
        """The rows of the table `t`, read by pypaimon."""
        options = {"warehouse": str(self.folder / warehouse)}
        if warehouse.startswith("s3://"):
            options = {
                "warehouse": warehouse,
                "fs.s3.endpoint": os.environ["AWS_ENDPOINT_URL"],
                "fs.s3.path-style-access": "true",
                "fs.s3.region": os.environ["AWS_REGION"],
                "fs.s3.accessKeyId": os.environ["AWS_ACCESS_KEY_ID"],
                "fs.s3.accessKeySecret": os.environ["AWS_SECRET_ACCESS_KEY"],
            }
        reader = CatalogFactory.create(options).get_table("default.t").new_read_builder()
        splits = reader.new_scan().plan().splits()
        return reader.new_read().to_arrow(splits).to_pylist() if splits else []

    def assert_each_row_once(self, column="blob", warehouse="lake"):
        rows = self.rows(warehouse)
        assert sorted((int(row["id"]), row[column]) for row in rows) == [
            (n, None if kind == "missing" else body(n).encode())
            for n, kind in enumerate(self.kinds)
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
