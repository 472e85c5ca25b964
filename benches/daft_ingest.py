"""The same job in Daft. Usage: daft_ingest.py LIST WAREHOUSE CONNECTIONS BATCH_ROWS [TIMEOUT]

With a timeout in seconds, a dead link becomes NULL, after the four tries that Daft always makes.
"""

import sys

import daft
import pyarrow as pa
from pypaimon import CatalogFactory, Schema

urls, warehouse, connections, batch_rows, *timeout = sys.argv[1:]
catalog = CatalogFactory.create({"warehouse": warehouse})
catalog.create_database("default", True)
columns = pa.schema([("id", pa.int64()), ("url", pa.string()), ("blob", pa.large_binary())])
options = {"row-tracking.enabled": "true", "data-evolution.enabled": "true"}
catalog.create_table("default.t", Schema.from_pyarrow_schema(columns, options=options), False)

rows = daft.read_parquet(urls).into_batches(int(batch_rows))
impatience = {}
if timeout:
    limit = 1000 * int(timeout[0])
    http = daft.io.HTTPConfig(num_tries=0, connect_timeout_ms=limit, read_timeout_ms=limit)
    impatience = {"on_error": "null", "io_config": daft.io.IOConfig(http=http)}
fetched = daft.functions.download(rows["url"], max_connections=int(connections), **impatience)
rows.with_column("blob", fetched).write_paimon(catalog.get_table("default.t"))
