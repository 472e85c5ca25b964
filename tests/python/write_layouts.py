"""Creates default.t with pypaimon: one row with a value in every BLOB layout, and one of NULLs."""

import datetime
import sys

import pyarrow as pa
from pypaimon import CatalogFactory, Schema

BLOB = pa.large_binary()
columns = pa.schema(
    [
        ("id", pa.int64()),
        ("day", pa.date32()),
        ("image", BLOB),
        ("gallery", pa.list_(BLOB)),
        ("views", pa.map_(pa.int32(), BLOB)),
        ("spare", BLOB),
    ]
)
day = datetime.date(2019, 1, 1)
rows = [
    {
        "id": 1,
        "day": day,
        "image": b"one",
        "gallery": [b"x", None, b""],
        "views": [(7, b"y")],
        "spare": b"z",
    },
    {"id": 2, "day": day},
]

catalog = CatalogFactory.create({"warehouse": sys.argv[1]})
catalog.create_database("default", True)
options = {"row-tracking.enabled": "true", "data-evolution.enabled": "true"}
catalog.create_table("default.t", Schema.from_pyarrow_schema(columns, options=options), False)
builder = catalog.get_table("default.t").new_batch_write_builder()
writer = builder.new_write()
writer.write_arrow(pa.Table.from_pylist(rows, columns))
builder.new_commit().commit(writer.prepare_commit())
