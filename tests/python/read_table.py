"""Prints the rows of default.t as JSON, in id order, with each BLOB as its SHA-256.

Usage: read_table.py WAREHOUSE [DAY]
"""

import hashlib
import json
import sys

from pypaimon import CatalogFactory
from pypaimon.table.row.blob import BlobDescriptor

table = CatalogFactory.create({"warehouse": sys.argv[1]}).get_table("default.t")


def stored_bytes(value):
    """For a primary-key table pypaimon gives descriptors, not bytes."""
    if not table.primary_keys:
        return value
    descriptor = BlobDescriptor.deserialize(value)
    with open(descriptor.uri, "rb") as pack:
        pack.seek(descriptor.offset)
        return pack.read(descriptor.length)


def shown(value):
    if isinstance(value, bytes):
        return hashlib.sha256(stored_bytes(value)).hexdigest()
    if isinstance(value, dict):
        return {key: shown(item) for key, item in value.items()}
    if isinstance(value, list) and value and isinstance(value[0], tuple):
        return shown(dict(value))
    if isinstance(value, list):
        return [shown(item) for item in value]
    return value


reader = table.new_read_builder()
for day in sys.argv[2:]:
    reader = reader.with_filter(reader.new_predicate_builder().equal("day", day))
rows = reader.new_read().to_arrow(reader.new_scan().plan().splits())
rows = sorted(rows.to_pylist(), key=lambda row: int(row["id"]))
json.dump(shown(rows), sys.stdout, default=str)
