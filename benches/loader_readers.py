"""One reader's pass over a dataset, for `loader.py`. It prints what it measured as JSON."""

import argparse
import io
import json
import os
import resource
import time
from collections.abc import Iterable, Iterator
from typing import Any

import numpy
import pyarrow  # noqa: F401  (no reader's imports are timed)
from PIL import Image

BATCH, SIDE = 64, 224
CURL = (
    "pipe:curl -sf --aws-sigv4 aws:amz:$AWS_REGION:s3 -H x-amz-content-sha256:UNSIGNED-PAYLOAD "
    "--user $AWS_ACCESS_KEY_ID:$AWS_SECRET_ACCESS_KEY $AWS_ENDPOINT_URL/"
)
Batch = tuple[Any, list[Any]]


def pixels_of(body: bytes, *, draft: bool) -> Any:
    """The centre square in one resize. `draft` lets libjpeg decode at a reduced scale."""
    image = Image.open(io.BytesIO(body))
    if draft:
        image.draft("RGB", (SIDE, SIDE))
    side = min(image.size)
    left, top = (image.width - side) / 2, (image.height - side) / 2
    rgb = image if image.mode == "RGB" else image.convert("RGB")
    box = (left, top, left + side, top + side)
    return numpy.asarray(rgb.resize((SIDE, SIDE), Image.Resampling.BILINEAR, box))


def collated(bodies: list[bytes], captions: list[Any], flags: argparse.Namespace) -> Batch:
    if not flags.pixels:
        return bodies, captions
    import torch

    # A tensor comes from a worker through shared memory.
    stacked = numpy.stack([pixels_of(body, draft=flags.draft) for body in bodies])
    return torch.from_numpy(stacked), captions


def blobflow_batches(flags: argparse.Namespace) -> Iterable[Batch]:
    import blobflow

    def batches() -> Iterator[Batch]:
        is_table = flags.reader == "table"
        place = {"warehouse": flags.place, "table": "t"} if is_table else {"folder": flags.place}
        images = {"resize": SIDE, "pixels": True} if flags.pixels else {}
        settings = {"shuffle": True, "shuffle_block": flags.block, "select": ["caption"]}
        for batch in blobflow.Loader(batch_size=BATCH, **place, **images, **settings):
            yield batch["blob"], batch["caption"]

    return batches()


def peer_batches(flags: argparse.Namespace) -> Iterable[Batch]:
    from torch.utils.data import DataLoader

    def loader(dataset: Any, blob: str, caption: str) -> Any:
        def collate(rows: list[Any]) -> Batch:
            return collated([row[blob] for row in rows], [row[caption] for row in rows], flags)

        return DataLoader(dataset, BATCH, num_workers=flags.workers, collate_fn=collate)

    if flags.reader == "webdataset":
        import webdataset

        place = flags.place.replace("s3://", CURL)
        shards = [f"{place}/shard-{number:06}.tar" for number in range(flags.shards)]
        samples = webdataset.WebDataset(shards, shardshuffle=100).shuffle(flags.buffer)
        return loader(samples, "jpg", "txt")  # type: ignore[no-any-return]
    if flags.reader == "pypaimon":
        from tables import open_table

        reader = open_table(flags.place).new_read_builder().with_projection(["caption", "blob"])
        splits = reader.new_scan().plan().splits()
        samples = reader.new_read().to_torch(splits, True, shuffle=True, buffer_size=flags.buffer)
        return loader(samples, "blob", "caption")  # type: ignore[no-any-return]

    opened: list[Any] = []

    def take(numbers: list[int]) -> Batch:
        # Lance cannot be used across a fork, so each worker imports it.
        import lance

        opened.extend([] if opened else [lance.dataset(flags.place)])
        rows = opened[0].take(numbers, ["caption", "blob"])
        return collated(rows["blob"].to_pylist(), rows["caption"].to_pylist(), flags)

    numbers = range(flags.rows)
    return DataLoader(numbers, BATCH, True, num_workers=flags.workers, collate_fn=take)  # type: ignore[no-any-return]


def processor_seconds() -> float:
    """Of this process, and of its children that have ended."""
    usages = map(resource.getrusage, [resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN])
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def copy_to_lance(flags: argparse.Namespace) -> None:
    import blobflow
    import lance

    rows = blobflow.scan(warehouse=flags.place, table="t", select=["caption", "blob"])
    lance.write_dataset(rows.to_reader(), os.path.join(flags.place, "lance"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reader")
    parser.add_argument("place")
    for name in ("rows", "shards", "workers", "buffer", "block", "seconds"):
        parser.add_argument(f"--{name}", type=int)
    for name in ("pixels", "draft"):
        parser.add_argument(f"--{name}", action="store_true")
    flags = parser.parse_args()
    if flags.reader == "copy":
        return copy_to_lance(flags)

    is_ours = flags.reader in ("table", "folder")
    batches = blobflow_batches(flags) if is_ours else peer_batches(flags)
    start, used = time.monotonic(), processor_seconds()
    rows, first, warm = 0, 0.0, (0, 0.0)
    for count, (bodies, captions) in enumerate(batches, 1):
        rows, seconds = rows + len(captions), time.monotonic() - start
        assert len(bodies) == len(captions) and len(bodies[0]) > 0
        first = first or seconds
        # A peer's rate leaves out each worker's start and first batch. blobflow's start counts.
        if not is_ours and count <= max(flags.workers, 1):
            warm = rows, seconds
        elif seconds - warm[1] > flags.seconds and count % (flags.workers or 1) == 0:
            break
    else:
        assert rows == flags.rows, f"{rows} rows of {flags.rows}"
    rate = (rows - warm[0]) / (time.monotonic() - start - warm[1])
    del batches
    cost = processor_seconds() - used
    print(json.dumps({"rate": rate, "for_cpu": rows / cost, "first": first}))


if __name__ == "__main__":
    main()
