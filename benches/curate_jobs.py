"""One job that adds a column, for `curate.py`. It prints what it measured as JSON.

Each gets the same function of a batch of bodies, or of pixels. The peers decode with Pillow.
"""

import argparse
import json
import os
import time
from collections.abc import Callable
from typing import Any

import numpy
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
from loader_readers import BATCH, SIDE, pixels_of, processor_seconds

Function = Callable[[Any], Any]
VECTORS = numpy.random.default_rng(0).random((60_000, 512), "float32")


def size(bodies: list[bytes]) -> Any:
    return [len(body) for body in bodies]


def vector(bodies: list[bytes]) -> Any:
    return VECTORS[numpy.random.randint(len(VECTORS), size=len(bodies))]


def brightness(pixels: Any) -> Any:
    return pixels[:, ::16, ::16].mean(axis=(1, 2, 3))


def model() -> Function:
    import timm
    import torch

    network = timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True, num_classes=0)
    network.eval()

    def embed(pixels: Any) -> Any:
        with torch.inference_mode():
            return network(torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255).numpy()

    return embed


def as_arrow(function: Function, takes_pixels: bool) -> Function:
    def call(column: Any) -> Any:
        given = column.to_pylist()
        values = function(
            numpy.stack([pixels_of(it, draft=True) for it in given]) if takes_pixels else given
        )
        if getattr(values, "ndim", 1) == 1:
            return pa.array(values)
        return pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])

    return call


def prepare(job: str, place: str, function: Function, takes_pixels: bool) -> Callable[[], int]:
    """Imports what the job needs. It gives the number of rows."""
    import blobflow

    table = {"warehouse": os.path.dirname(place), "table": "t", "select": ["blob"]}
    table |= {"resize": SIDE, "pixels": True} if takes_pixels else {}  # type: ignore[dict-item]
    call = as_arrow(function, takes_pixels)
    if job == "scan":
        return lambda: sum(len(batch) for batch in blobflow.scan(**table).to_reader())
    if job == "blobflow":
        return lambda: int(blobflow.compute(lambda it: {"x": function(it["blob"])}, **table).rows)
    if job == "lance":
        import lance

        def add_columns() -> int:
            rows = lance.dataset(place)
            udf = lambda batch: pa.record_batch({"x": call(batch["blob"])})  # noqa: E731
            rows.add_columns(udf, read_columns=["blob"], batch_size=BATCH)
            return int(rows.count_rows())

        return add_columns
    import daft

    first = next(pq.ParquetFile(f"{place}/part-0.parquet").iter_batches(1))
    kind = daft.DataType.from_arrow_type(call(first["blob"]).type)
    udf = daft.func.batch(return_dtype=kind, batch_size=BATCH)(lambda it: call(it.to_arrow()))

    def write_beside() -> int:
        """Daft changes no table in place, so it writes only the ids and the values."""
        rows = daft.read_parquet(f"{place}/*.parquet")
        rows.select("id", udf(rows["blob"]).alias("x")).write_parquet(f"{place}/out")
        return int(pyarrow.dataset.dataset(f"{place}/out").count_rows())

    return write_beside


def copy_to_parquet(folder: str) -> None:
    import blobflow

    rows = blobflow.scan(warehouse=f"{folder}/lake", table="t", select=["id", "blob"]).to_reader()
    options = pyarrow.dataset.ParquetFileFormat().make_write_options(
        compression="none", use_dictionary=False
    )
    sizes = {"min_rows_per_group": 1024, "max_rows_per_group": 1024, "max_rows_per_file": 16_384}
    pyarrow.dataset.write_dataset(
        rows, f"{folder}/parquet", format="parquet", file_options=options, **sizes
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("job", "place", "--function"):
        parser.add_argument(name)
    flags = parser.parse_args()
    if flags.job == "copy":
        return copy_to_parquet(flags.place)
    function = model() if flags.function == "model" else globals()[flags.function]
    run = prepare(flags.job, flags.place, function, function not in (size, vector))
    start, used = time.monotonic(), processor_seconds()
    rows = run()
    rate, for_cpu = rows / (time.monotonic() - start), rows / (processor_seconds() - used)
    print(json.dumps({"rate": rate, "for_cpu": for_cpu}))


if __name__ == "__main__":
    main()
