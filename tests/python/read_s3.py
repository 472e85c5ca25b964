"""Prints each row's id and its BLOB's SHA-256, from the table `t` of an s3:// warehouse."""

import hashlib
import os
import sys

from pypaimon import CatalogFactory

catalog = CatalogFactory.create(
    {
        "warehouse": sys.argv[1],
        "fs.s3.endpoint": os.environ["AWS_ENDPOINT_URL"],
        "fs.s3.path-style-access": "true",
        "fs.s3.region": os.environ["AWS_REGION"],
        "fs.s3.accessKeyId": os.environ["AWS_ACCESS_KEY_ID"],
        "fs.s3.accessKeySecret": os.environ["AWS_SECRET_ACCESS_KEY"],
    }
)
reader = catalog.get_table("default.t").new_read_builder()
rows = reader.new_read().to_arrow(reader.new_scan().plan().splits()).to_pylist()
for row in sorted(rows, key=lambda row: int(row["id"])):
    print(row["id"], hashlib.sha256(row["blob"]).hexdigest())
