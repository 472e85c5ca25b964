"""The job on this machine."""

import threading
from collections.abc import Callable

from ._child import Child
from ._command import Command, Inputs, Option, Path
from ._orders import supervise
from ._results import Progress, Summary


def ingest(
    inputs: Inputs,
    *,
    warehouse: Path,
    table: str,
    on_progress: Callable[[Progress], object] | None = None,
    stop: threading.Event | None = None,
    **options: Option,
) -> Summary:
    """Fetches the URLs in `inputs` into `table`. The same call resumes.

    `options` are the flags of `blobflow ingest --help`, with underscores. A list repeats its
    flag, and a dict gives pairs:

        ingest("urls.csv", warehouse="lake", table="images",
               fetch={"url": "image"}, null_on_missing=True, timeout="30s")

    `on_progress` is called in this thread when the counts change. Setting `stop` commits what is
    done and returns. So does a first Ctrl-C, which then raises `KeyboardInterrupt`. A second one,
    or an exception from `on_progress`, cancels the job. Raises `IngestError` if the job fails.
    """
    with Child(Command.of(inputs, {"warehouse": warehouse, "table": table, **options})) as child:
        return supervise(child, on_progress, stop)
