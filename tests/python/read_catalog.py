"""Prints the id and the BLOB's size of each row of default.t, read through a REST catalog.

Usage: read_catalog.py URL WAREHOUSE TOKEN
"""

import sys

from pypaimon import CatalogFactory

options = dict(zip(["uri", "warehouse", "token"], sys.argv[1:], strict=True))
catalog = CatalogFactory.create({"metastore": "rest", "token.provider": "bear", **options})
reader = catalog.get_table("default.t").new_read_builder()
rows = reader.new_read().to_arrow(reader.new_scan().plan().splits()).to_pylist()
for row in sorted(rows, key=lambda row: row["id"]):
    print(row["id"], len(row["blob"]))
