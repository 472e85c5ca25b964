"""Serves this machine's files, ingests them with a kill half way, and checks every SHA-256."""

import argparse
import hashlib
import os
import subprocess
import tempfile
import time
from itertools import islice
from pathlib import Path
from urllib.parse import quote

import nginx
from tables import blobs_by_id, open_table


def committed_rows(warehouse: Path) -> int:
    if not any(warehouse.glob("default.db/t/snapshot/snapshot-1")):
        return 0
    snapshot = open_table(warehouse).snapshot_manager().get_latest_snapshot()
    # Each row is counted in its Parquet file and in its BLOB file.
    return int(snapshot.total_record_count) // 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("--files", type=int, default=20_000)
    parser.add_argument("--root", type=Path, default=Path("/usr/share"))
    options = parser.parse_args()
    root = options.root.resolve()
    readable = (path for path in root.rglob("*") if path.is_file() and os.access(path, os.R_OK))
    files = list(islice(readable, options.files))

    address = f"127.0.0.1:{nginx.free_port()}"
    with tempfile.TemporaryDirectory() as folder, nginx.serve(root, [address]):
        urls, warehouse = Path(folder, "urls.csv"), Path(folder, "warehouse")
        paths = (quote(os.fsencode(path.relative_to(root))) for path in files)
        lines = (f"{n},http://{address}/{path}\n" for n, path in enumerate(paths))
        urls.write_text("id,url\n" + "".join(lines))
        command = [options.binary, "ingest", urls, "--warehouse", warehouse, "--table", "t"]
        command += ["--spill-dir", Path(folder, "spill")]
        environment = {**os.environ, "NO_PROXY": "*"}

        # Slowed to about five seconds, so that the kill finds it half way.
        slowly = ["--checkpoint-interval", "200ms", "--host-rate", str(len(files) / 5)]
        with subprocess.Popen([*command, *slowly], env=environment) as first:
            while committed_rows(warehouse) < len(files) // 2:
                if first.poll() is not None:
                    raise SystemExit("the first run ended before it could be killed")
                time.sleep(0.05)
            first.kill()
        before = committed_rows(warehouse)
        subprocess.run(command, env=environment, check=True)

        found = sorted((n, hashlib.sha256(blob).digest()) for n, blob in blobs_by_id(warehouse))
    expected = [(n, hashlib.sha256(path.read_bytes()).digest()) for n, path in enumerate(files)]
    if found != expected or before == len(files):
        raise SystemExit(
            f"wrong table: {len(found)} rows for {len(files)} files, {before} at first"
        )
    print(f"{len(files)} files, killed after {before}: each is there once with its SHA-256")


if __name__ == "__main__":
    main()
