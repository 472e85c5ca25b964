"""Fetches the URLs in lists into an Apache Paimon table, exactly once.

`ingest` runs the job on this machine, and `blobflow.ray.ingest` on a Ray cluster.
"""

from ._command import Inputs, Option
from ._local import ingest
from ._results import IngestError, Progress, Summary

__all__ = ["IngestError", "Inputs", "Option", "Progress", "Summary", "ingest"]
