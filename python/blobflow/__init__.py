"""Fetches URLs into an Apache Paimon table or into dataset shards, exactly once.

`ingest` and `download` run on this machine, and their namesakes in `blobflow.ray` on a Ray
cluster. `retry`, `status`, `verify` and `export` work on a table that `ingest` has filled.
"""

from ._command import Option
from ._compact import Compaction, compact
from ._inspect import (
    ColumnStatus,
    JobStatus,
    Problem,
    Status,
    UpkeepStatus,
    Verification,
    status,
    verify,
)
from ._local import download, export, ingest, retry
from ._options import DownloadOptions, ExportOptions, IngestOptions, RetryOptions
from ._removal import Erasure, Expiry, Hold, Purge, erase, expire
from ._results import IngestError, Progress, Summary
from ._rows import Inputs

__all__ = [
    "ColumnStatus",
    "Compaction",
    "DownloadOptions",
    "Erasure",
    "Expiry",
    "ExportOptions",
    "Hold",
    "IngestError",
    "IngestOptions",
    "Inputs",
    "JobStatus",
    "Option",
    "Problem",
    "Progress",
    "Purge",
    "RetryOptions",
    "Status",
    "Summary",
    "UpkeepStatus",
    "Verification",
    "compact",
    "download",
    "erase",
    "expire",
    "export",
    "ingest",
    "retry",
    "status",
    "verify",
]
