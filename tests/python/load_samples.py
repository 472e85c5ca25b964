"""Loads FOLDER, which is in FORMAT, with each standard loader, and prints what each one found.

A loader's result maps a sample's `id` to the width of its decoded image and its caption.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

cache = tempfile.TemporaryDirectory()
os.environ.update(
    HF_HOME=cache.name, HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1"
)

import datasets  # noqa: E402
import webdataset  # noqa: E402

kind, folder = sys.argv[1:]
builder = "imagefolder" if kind == "files" else kind
# A download's index lies beside its tars.
files = {"data_files": f"{folder}/*.tar"} if kind == "webdataset" else {"data_dir": folder}
loaders = {
    name: datasets.load_dataset(builder, **files, split="train", streaming=streaming)
    for name, streaming in [("datasets", False), ("streaming", True)]
}
if kind == "webdataset":
    loaders["folder"] = datasets.load_dataset(folder, split="train")
    shards = sorted(str(path) for path in Path(folder).glob("*.tar"))
    loaders["webdataset"] = webdataset.WebDataset(shards, shardshuffle=False).decode("pil")


def describe(sample: dict) -> tuple[str, list]:
    if kind == "webdataset":
        return sample["json"]["id"], [sample["jpg"].width, sample["txt"]]
    return sample["id"], [sample["image" if kind == "files" else "blob"].width, sample["alt"]]


print(json.dumps({name: sorted(map(describe, samples)) for name, samples in loaders.items()}))
# A streaming reader's pyarrow threads can abort the interpreter while it shuts down.
sys.stdout.flush()
cache.cleanup()
os._exit(0)
