"""Prints the column types and the rows of a folder that a FolderSink wrote, as pyarrow reads it."""

import json
import sys

import pyarrow.dataset

table = pyarrow.dataset.dataset(sys.argv[1], format=sys.argv[2]).to_table().sort_by("id")
types = {field.name: str(field.type) for field in table.schema}
print(json.dumps({"types": types, "rows": table.to_pylist()}, default=str))
