"""Prints the rows of WAREHOUSE's table `t` as JSON by id, with each BLOB as its CRC-32."""

import json
import sys
import zlib

from pypaimon import CatalogFactory


def shown(value):
    if isinstance(value, bytes):
        return zlib.crc32(value)
    if isinstance(value, (list, tuple)):
        return [shown(element) for element in value]
    return value if value is None else str(value)


table = CatalogFactory.create({"warehouse": sys.argv[1]}).get_table("default.t")
reader = table.new_read_builder()
rows = reader.new_read().to_arrow(reader.new_scan().plan().splits()).to_pylist()
rows.sort(key=lambda row: int(row["id"]))
print(json.dumps([{name: shown(value) for name, value in row.items()} for row in rows]))
