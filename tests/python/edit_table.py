"""Changes default.t as a user of pypaimon would.

Usage: edit_table.py WAREHOUSE delete ROW_ID...
       edit_table.py WAREHOUSE nearest COLUMN NUMBER...

The second builds a vector index, and prints the id of the row that is nearest to the numbers.
"""

import sys

from pypaimon import CatalogFactory
from pypaimon.globalindex.create_global_index import create_global_index
from pypaimon.schema.schema_change import SchemaChange

warehouse, action, *arguments = sys.argv[1:]
catalog = CatalogFactory.create({"warehouse": warehouse})

if action == "delete":
    catalog.alter_table("default.t", [SchemaChange.set_option("deletion-vectors.enabled", "true")])
    builder = catalog.get_table("default.t").new_batch_write_builder()
    builder.new_commit().commit(builder.new_update().delete_by_row_id(list(map(int, arguments))))
else:
    table, (column, *numbers) = catalog.get_table("default.t"), arguments
    options = {
        "ivf-flat.dimension": len(numbers),
        "ivf-flat.nlist": 1,
        "ivf-flat.distance.metric": "l2",
    }
    create_global_index(table, column, "ivf-flat", options=options)
    search = table.new_vector_search_builder().with_vector_column(column).with_limit(1)
    found = search.with_query_vector(list(map(float, numbers))).execute_local()
    reader = table.new_read_builder().with_projection(["id"])
    splits = reader.new_scan().with_global_index_result(found).plan().splits()
    print(*reader.new_read().to_arrow(splits)["id"].to_pylist())
