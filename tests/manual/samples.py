"""The files that the guides name, and the loopback server behind their URLs."""

import csv
import functools
import io
import json
import os
import tarfile
import threading
import wave
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pyarrow
import pyarrow.fs
import pyarrow.parquet
from PIL import Image

Row = dict[str, object]

ANIMALS = ["cat", "dog", "heron", "fox"]
GONE = {13, 33, 53, 73}
FORBIDDEN = {27}
RECOVERS = {41, 61}
"""These fail a first request and its three retries, and then work."""


@functools.cache
def picture(number: int) -> bytes:
    size = (48, 32) if number % 10 == 9 else (400, 300)
    grey = Image.radial_gradient("L").resize(size)
    colour = Image.merge("RGB", [grey, Image.new("L", size, number), grey.rotate(number)])
    file = io.BytesIO()
    colour.save(file, "JPEG")
    return file.getvalue()


class Origin(ThreadingHTTPServer):
    """Serves a picture at /NUMBER.jpg, except for the dead links above."""

    request_queue_size = 256

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.requests: Counter[int] = Counter()
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def server_bind(self) -> None:
        # HTTPServer's own would ask DNS for the address's name.
        self.socket.bind(self.server_address)

    def status(self, number: int) -> int:
        self.requests[number] += 1
        if number in RECOVERS and self.requests[number] <= 4:
            return 500
        return 404 if number in GONE else 403 if number in FORBIDDEN else 200

    def row(self, number: int) -> Row:
        return {
            "id": number,
            "url": f"http://127.0.0.1:{self.socket.getsockname()[1]}/{number}.jpg",
            "caption": f"a {ANIMALS[number % 4]}",
            "lang": ["en", "en", "de", "fr"][number % 4],
            "similarity": (20 + number % 20) / 100,
        }


class Handler(BaseHTTPRequestHandler):
    server: Origin

    def do_GET(self) -> None:
        name = self.path.removeprefix("/").removesuffix(".jpg")
        status = self.server.status(int(name)) if name.isdigit() else 404
        body = picture(int(name)) if status == 200 else b""
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def handle(self) -> None:
        try:
            super().handle()
        except ConnectionError:
            self.close_connection = True  # A job that stops hangs up.

    def log_message(self, format: str, *args: object) -> None:
        pass


def write_list(path: Path, rows: list[Row]) -> None:
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
        return
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


def write_samples(folder: Path, origin: Origin) -> None:
    rows = [origin.row(number) for number in range(150)]
    laion = [{"URL": row["url"], "TEXT": row["caption"]} for row in rows[:100]]
    lists = {
        "urls.csv": rows[:100],
        "week-2.csv": rows[90:120],
        "licensed.csv": [row | {"licence": "CC0"} for row in rows[120:]],
        "lists/part-0.parquet": rows[:50],
        "lists/part-1.parquet": rows[50:100],
        "laion/part-0.parquet": laion,
        "inbox/monday.csv": [row | {"day": "2026-05-04", "op": "+I"} for row in rows[:10]],
        "inbox/tuesday.csv": [row | {"day": "2026-05-05", "op": "+I"} for row in rows[:10]],
    }
    for name, content in lists.items():
        write_list(folder / name, content)
    (folder / "takedown.txt").write_text(f"{rows[7]['url']}\n{rows[8]['url']}\n")
    (folder / "damaged.txt").write_text("5\n")
    write_media(folder, rows[:10])


def write_media(folder: Path, rows: list[Row]) -> None:
    """A folder of photographs, img2dataset's shard of them with one failure, and recordings."""
    for name in ["pictures", "old-shards", "speech"]:
        (folder / name).mkdir()
    listed = [row | {"status": "success", "error_message": None} for row in rows]
    listed[-1] |= {"status": "failed_to_download", "error_message": "timed out"}
    write_list(folder / "old-shards/00000.parquet", listed)
    with tarfile.open(folder / "old-shards/00000.tar", "w") as shard:
        for number, row in enumerate(listed[:-1]):
            files = {"jpg": picture(number), "txt": str(row["caption"]).encode()}
            for ending, content in files.items():
                (folder / f"pictures/{number}.{ending}").write_bytes(content)
            for ending, content in (files | {"json": json.dumps(row).encode()}).items():
                member = tarfile.TarInfo(f"{number}.{ending}")
                member.size = len(content)
                shard.addfile(member, io.BytesIO(content))
    for name, seconds in [("hello", 1), ("story", 3)]:
        with wave.open(str(folder / f"speech/{name}.wav"), "wb") as recording:
            recording.setparams((1, 2, 16000, 0, "NONE", ""))
            recording.writeframes(bytes(32000 * seconds))
    (folder / "speech/cut.wav").write_bytes((folder / "speech/story.wav").read_bytes()[:9000])


def upload_lists(folder: Path, url: str) -> None:
    """Copies the Parquet lists to `url`/lists."""
    store = pyarrow.fs.S3FileSystem(
        endpoint_override=os.environ["AWS_ENDPOINT_URL"], region=os.environ["AWS_REGION"]
    )
    for file in (folder / "lists").iterdir():
        with store.open_output_stream(f"{url.removeprefix('s3://')}/lists/{file.name}") as upload:
            upload.write(file.read_bytes())
