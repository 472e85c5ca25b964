"""Resizes and pads with libvips, in a process a core. Usage: photos_libvips.py LIST OUTPUT"""

import os
import sys
from http.client import HTTPConnection
from multiprocessing import Process
from pathlib import Path
from urllib.parse import urlsplit

import pyarrow as pa
import pyarrow.parquet as pq


def work(ids: list[int], urls: list[str], output: Path) -> None:
    # The processes already fill the cores, and libvips's own threads would only get in the way.
    os.environ["VIPS_CONCURRENCY"] = "1"
    import pyvips

    pyvips.cache_set_max(0)
    origin, blobs = HTTPConnection(urlsplit(urls[0]).netloc), []
    for url in urls:
        origin.request("GET", urlsplit(url).path)
        image = pyvips.Image.thumbnail_buffer(origin.getresponse().read(), 256)
        image = image.gravity("centre", 256, 256, extend="white")
        blobs.append(image.jpegsave_buffer(Q=95, subsample_mode="on", keep="none"))
    pq.write_table(pa.table({"id": ids, "blob": blobs}), output, compression="none")


if __name__ == "__main__":
    rows, folder, cores = pq.read_table(sys.argv[1]).to_pydict(), Path(sys.argv[2]), os.cpu_count()
    folder.mkdir()
    for n in range(cores or 1):
        share = (rows["id"][n::cores], rows["url"][n::cores], folder / f"{n}.parquet")
        Process(target=work, args=share).start()
