"""Fetches URLs into an Apache Paimon table or into dataset shards, exactly once.

`ingest` and `download` run on this machine, and their namesakes in `blobflow.ray` on a Ray
cluster. `Loader` trains from what they wrote, and `scan` reads it as Arrow. `compute`, `update`,
`dedupe` and `delete` curate a table in place.
"""

from ._command import Option
from ._compact import Compaction, compact
from ._curate import Deletion, Duplicates, Update, compute, dedupe, delete, update
from ._inspect import (
    ColumnStatus,
    JobStatus,
    Problem,
    Status,
    TableOutline,
    UpkeepStatus,
    Verification,
    status,
    tables,
    verify,
)
from ._loader import Loader
from ._local import download, export, ingest, retry
from ._options import (
    ComputeOptions,
    DownloadOptions,
    ExportOptions,
    IngestOptions,
    LoaderOptions,
    RetryOptions,
    ScanOptions,
)
from ._removal import Erasure, Expiry, Hold, Purge, erase, expire
from ._results import IngestError, Progress, RepeatedBody, Summary
from ._rows import Inputs
from ._scan import Rows, get, scan

__all__ = [
    "ColumnStatus",
    "Compaction",
    "ComputeOptions",
    "Deletion",
    "DownloadOptions",
    "Duplicates",
    "Erasure",
    "Expiry",
    "ExportOptions",
    "Hold",
    "IngestError",
    "IngestOptions",
    "Inputs",
    "JobStatus",
    "Loader",
    "LoaderOptions",
    "Option",
    "Problem",
    "Progress",
    "Purge",
    "RepeatedBody",
    "RetryOptions",
    "Rows",
    "ScanOptions",
    "Status",
    "Summary",
    "TableOutline",
    "Update",
    "UpkeepStatus",
    "Verification",
    "compact",
    "compute",
    "dedupe",
    "delete",
    "download",
    "erase",
    "expire",
    "export",
    "get",
    "ingest",
    "retry",
    "scan",
    "status",
    "tables",
    "update",
    "verify",
]
