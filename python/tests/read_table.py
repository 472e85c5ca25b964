"""Prints the rows of the table `t` as JSON, read by pypaimon."""

import json
import sys

from pypaimon import CatalogFactory

reader = CatalogFactory.create({"warehouse": sys.argv[1]}).get_table("default.t").new_read_builder()
splits = reader.new_scan().plan().splits()
rows = reader.new_read().to_arrow(splits).to_pylist() if splits else []
json.dump(rows, sys.stdout, default=bytes.decode)
