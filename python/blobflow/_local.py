"""The jobs, on this machine."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING

from ._bar import OnProgress, with_bar
from ._child import Child
from ._command import Command, Path
from ._options import DownloadOptions, ExportOptions, IngestOptions, RetryOptions, with_keywords
from ._orders import supervise
from ._results import Summary
from ._rows import Inputs, Rows, open_inputs

if TYPE_CHECKING:
    from typing_extensions import Unpack


@with_keywords(IngestOptions)
def ingest(
    inputs: Inputs,
    *,
    warehouse: Path | None = None,
    table: str,
    progress_bar: bool | None = None,
    on_progress: OnProgress | None = None,
    stop: threading.Event | None = None,
    **options: Unpack[IngestOptions],
) -> Summary:
    """Fetches the URLs in `inputs` into `table`. The same call resumes.

    `inputs` names list files, or holds the rows: a list of URLs, a pandas or Polars frame, or any
    Arrow stream. The other keywords are the flags of `blobflow ingest --help`, with underscores. A
    list repeats its flag, and a dict gives pairs:

        ingest("urls.csv", warehouse="lake", table="images",
               fetch={"url": "image"}, null_on_missing=True, timeout="30s")

    `on_progress` is called in this thread when the counts change. Without it, a terminal or a
    notebook shows a progress bar. Setting `stop` commits what is done and returns. So does a first
    Ctrl-C, which then raises `KeyboardInterrupt`. A second one, or an exception from `on_progress`,
    cancels the job. Raises `IngestError` if the job fails.
    """
    flags = {"warehouse": warehouse, "table": table, **options}
    return _fetch("ingest", inputs, flags, progress_bar, on_progress, stop)


@with_keywords(DownloadOptions)
def download(
    inputs: Inputs,
    *,
    output: Path,
    progress_bar: bool | None = None,
    on_progress: OnProgress | None = None,
    stop: threading.Event | None = None,
    **options: Unpack[DownloadOptions],
) -> Summary:
    """Fetches the URLs in `inputs` into shards in `output`, with no table. The same call resumes.

        download(frame, output="shards", resize=256, caption="text")

    The keywords are the flags of `blobflow download --help`. All else is as for `ingest`.
    """
    flags = {"output": output, **options}
    return _fetch("download", inputs, flags, progress_bar, on_progress, stop)


@with_keywords(RetryOptions)
def retry(
    *,
    warehouse: Path | None = None,
    table: str,
    progress_bar: bool | None = None,
    on_progress: OnProgress | None = None,
    stop: threading.Event | None = None,
    **options: Unpack[RetryOptions],
) -> Summary:
    """Fetches the dead links of `table` again, and fills them in place.

    The summary's `filled` counts those that work now, and `nulls` those that are still dead.
    """
    command = Command.of("retry", [], {"warehouse": warehouse, "table": table, **options})
    return _run(command, progress_bar, on_progress, stop)


@with_keywords(ExportOptions)
def export(
    output: Path,
    *,
    warehouse: Path | None = None,
    table: str | None = None,
    progress_bar: bool | None = None,
    on_progress: OnProgress | None = None,
    stop: threading.Event | None = None,
    **options: Unpack[ExportOptions],
) -> Summary:
    """Writes the BLOBs of `table` or of the folder `source` to `output`. The same call resumes."""
    command = Command.of("export", [output], {"warehouse": warehouse, "table": table, **options})
    return _run(command, progress_bar, on_progress, stop)


def _fetch(
    name: str,
    inputs: Inputs,
    options: Mapping[str, object],
    progress_bar: bool | None,
    on_progress: OnProgress | None,
    stop: threading.Event | None,
) -> Summary:
    command = Command.of(name, [], options)
    with open_inputs(inputs) as source:
        if not isinstance(source, Rows):
            return _run(command.with_inputs(source), progress_bar, on_progress, stop)
        kept = source.keep_for(command.destination())
        command = source.name_job(command.with_inputs([kept]))
    summary = _run(command, progress_bar, on_progress, stop)
    if summary.outcome == "finished":
        kept.unlink(missing_ok=True)
    return summary


def _run(
    command: Command,
    progress_bar: bool | None,
    on_progress: OnProgress | None,
    stop: threading.Event | None,
) -> Summary:
    with with_bar(command.name, progress_bar, on_progress) as show, Child(command) as child:
        return supervise(child, show, stop)
