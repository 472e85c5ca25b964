"""Changes the table `default.t` with pypaimon, for the tests of lookups and the table source.

Usage: lookup_table.py WAREHOUSE STEP...

A step is `create-append`, `create-keyed`, `create-plain`, or `write`, `overwrite`, `retag` or
`delete` followed by a range of ids and a tag, as in `write:0:10:red`.
"""

import sys

import pyarrow as pa
from pypaimon import CatalogFactory, Schema

NAME = "default.t"
COLUMNS = pa.schema(
    [
        ("id", pa.int64()),
        ("tag", pa.string()),
        ("image", pa.large_binary()),
        ("frames", pa.list_(pa.large_binary())),
        ("sizes", pa.map_(pa.string(), pa.large_binary())),
    ]
)
PLAIN_COLUMNS = pa.schema([("id", pa.int64()), ("tag", pa.string())])
EVOLVING = {
    "row-tracking.enabled": "true",
    "data-evolution.enabled": "true",
    "deletion-vectors.enabled": "true",
}


def row(number, tag):
    """The same values as `expected` in tests/all/lookup_support.rs."""
    if number % 5 == 3:
        return {"id": number, "tag": tag}
    image = f"{tag}{number};".encode() * (50_000 if number == 1 else 1)
    if number % 5 == 4:
        return {"id": number, "tag": tag, "image": b"", "frames": [], "sizes": []}
    return {
        "id": number,
        "tag": tag,
        "image": image,
        "frames": [b"first", None, image],
        "sizes": [("small", image), ("none", None)],
    }


def create(catalog, kind):
    schemas = {
        "create-append": lambda: Schema.from_pyarrow_schema(COLUMNS, options=EVOLVING),
        "create-plain": lambda: Schema.from_pyarrow_schema(PLAIN_COLUMNS),
        "create-keyed": lambda: Schema.from_pyarrow_schema(
            PLAIN_COLUMNS, primary_keys=["id"], options={"bucket": "2"}
        ),
    }
    catalog.create_database("default", True)
    catalog.create_table(NAME, schemas[kind](), False)


def change(table, action, ids, tag):
    builder = table.new_batch_write_builder()
    if action == "overwrite":
        builder = builder.overwrite()
    chosen = table.new_read_builder().new_predicate_builder().is_in("id", list(ids))
    if action == "retag":
        messages = builder.new_update().update_by_predicate(chosen, {"tag": tag})
    elif action == "delete":
        messages = builder.new_update().delete_by_predicate(chosen)
    else:
        columns = pa.schema([COLUMNS.field(name) for name in table.field_names])
        if table.primary_keys:
            columns = columns.set(0, columns.field(0).with_nullable(False))
        writer = builder.new_write()
        writer.write_arrow(pa.Table.from_pylist([row(it, tag) for it in ids], columns))
        messages = writer.prepare_commit()
    builder.new_commit().commit(messages)


def main(warehouse, *steps):
    catalog = CatalogFactory.create({"warehouse": warehouse})
    for step in steps:
        if step.startswith("create-"):
            create(catalog, step)
        else:
            action, start, end, tag = step.split(":")
            change(catalog.get_table(NAME), action, range(int(start), int(end)), tag)


if __name__ == "__main__":
    main(*sys.argv[1:])
