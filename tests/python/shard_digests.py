"""Prints the samples of FOLDER's shards as JSON by key, with each file as its CRC-32."""

import json
import sys
import zlib
from pathlib import Path

import webdataset

shards = sorted(str(path) for path in Path(sys.argv[1]).glob("*.tar"))
samples = {}
for sample in webdataset.WebDataset(shards, shardshuffle=False):
    assert sample["__key__"] not in samples, "a key is there twice"
    files = {name: data for name, data in sample.items() if not name.startswith("__")}
    samples[sample["__key__"]] = {name: zlib.crc32(data) for name, data in files.items()}
print(json.dumps(samples))
