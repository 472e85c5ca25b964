"""The commands that look at a dataset."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from ._bar import OnProgress, with_bar
from ._child import error_message, forward_log
from ._command import Command, Path
from ._options import StatusOptions, TableOptions, with_keywords
from ._results import IngestError, Progress

if TYPE_CHECKING:
    from _typeshed import DataclassInstance
    from typing_extensions import Unpack

Record = TypeVar("Record", bound="DataclassInstance")


@dataclass(frozen=True, kw_only=True)
class ColumnStatus:
    """What one BLOB column holds. Each element of a collection counts."""

    name: str
    objects: int
    bytes: int
    nulls: Mapping[str, int]
    """Dead links, by reason."""


@dataclass(frozen=True, kw_only=True)
class JobStatus:
    """A job that writes to the table."""

    name: str
    phase: Literal["running", "finished", "interrupted", "commit_pending", "unknown"]
    rows: int
    """The rows that it has committed."""
    rows_waiting: int | None
    """The rows that waited for a fetch at its last checkpoint."""
    snapshot: int | None


@dataclass(frozen=True, kw_only=True)
class UpkeepStatus:
    """What `compact` and `expire` could do for a table."""

    small_files: int
    old_snapshots: int
    needs_compact: bool
    needs_expire: bool


@dataclass(frozen=True, kw_only=True)
class Status:
    """A table's latest snapshot and its jobs, or what a folder holds."""

    snapshot: int | None
    rows: int
    columns: Sequence[ColumnStatus]
    failing_hosts: Mapping[str, int]
    """The ten hosts with the most dead links."""
    jobs: Sequence[JobStatus]
    upkeep: UpkeepStatus
    samples: int | None = None
    """In a folder, the rows that have a sample."""
    shards: int | None = None


@dataclass(frozen=True, kw_only=True)
class Problem:
    """A file that is damaged or gone."""

    path: str
    reason: str


@dataclass(frozen=True, kw_only=True)
class Verification:
    """What `verify` read, and what was wrong."""

    snapshot: int | None
    rows: int
    files: int
    """The data files that are intact."""
    bytes: int
    problems: Sequence[Problem]
    """Empty if the dataset is intact."""
    unchecked: int = 0
    """BLOBs with no CRC to check, as in a folder that an earlier release wrote."""


@dataclass(frozen=True, kw_only=True)
class TableOutline:
    """What a table's metadata says about it."""

    table: str
    snapshot: int | None = None
    rows: int | None = None
    """With a primary key, each stored version of a row counts."""
    primary_key: Sequence[str] = ()
    blob_columns: Sequence[str] = ()
    error: str | None = None
    """Why the table cannot be read, if it cannot."""


@with_keywords(TableOptions)
def tables(*, warehouse: Path | None = None, **options: Unpack[TableOptions]) -> list[TableOutline]:
    """Lists the tables of a warehouse or a catalog."""
    found = _ask(Command.of("tables", [], {"warehouse": warehouse, **options}))
    return [_record(TableOutline, table) for table in found["tables"]]


@with_keywords(StatusOptions)
def status(
    folder: Path | None = None,
    *,
    warehouse: Path | None = None,
    table: str | None = None,
    **options: Unpack[StatusOptions],
) -> Status:
    """Counts the rows, bytes and dead links of `table` or of a `folder`. It reads no BLOB."""
    found = _ask(
        Command.of("status", [folder], {"warehouse": warehouse, "table": table, **options})
    )
    found["upkeep"] = _record(UpkeepStatus, found["upkeep"])
    found["columns"] = [_record(ColumnStatus, column) for column in found["columns"]]
    found["jobs"] = [_record(JobStatus, job) for job in found["jobs"]]
    return _record(Status, found)


@with_keywords(TableOptions)
def verify(
    folder: Path | None = None,
    *,
    warehouse: Path | None = None,
    table: str | None = None,
    **options: Unpack[TableOptions],
) -> Verification:
    """Checks every CRC and index of `table` or of a `folder`. Damage is listed in `problems`."""
    found = _ask(
        Command.of("verify", [folder], {"warehouse": warehouse, "table": table, **options})
    )
    found["problems"] = [_record(Problem, problem) for problem in found["problems"]]
    return _record(Verification, found)


def _record(kind: type[Record], values: Mapping[str, Any]) -> Record:
    return kind(
        **{field.name: values[field.name] for field in fields(kind) if field.name in values}
    )


def _ask_with_bar(
    command: Command, wanted: bool | None, on_progress: OnProgress | None, unit: str = " rows"
) -> Any:
    with with_bar(command.name, wanted, on_progress, unit) as show:
        return _ask(command, show, allow_failure=False)


def _ask(
    command: Command, on_progress: OnProgress | None = None, *, allow_failure: bool = True
) -> Any:
    """The command's JSON result. `verify` gives one even when it exits with an error."""
    result, command = None, command.with_flag(f"--parent={os.getpid()}")
    with command.start() as process, ThreadPoolExecutor(1) as reader:
        try:
            log = reader.submit(lambda: [it for it in process.stderr or () if not forward_log(it)])
            for report in (json.loads(it) for it in process.stdout or () if it.endswith("\n")):
                if "event" not in report:
                    result = report
                elif on_progress:
                    done, total = report["done"], report["total"]
                    on_progress(Progress(written_rows=done, expected_rows=total))
            process.wait()
        finally:
            process.kill()
    if result is None or (process.returncode and not allow_failure):
        raise IngestError(error_message(log.result(), process.returncode))
    return result
