"""Prints the CRC-32 of each file in a Parquet shard with the BLOB columns `one` and `many`."""

import json
import sys
import zlib

import pyarrow.parquet as pq

rows = pq.read_table(sys.argv[1]).to_pylist()
files = [file for row in rows for file in [row["one"], *(row["many"] or [])] if file]
print(json.dumps({file["path"]: zlib.crc32(file["bytes"]) for file in files}))
