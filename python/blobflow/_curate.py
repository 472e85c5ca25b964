"""The jobs that change a table in place."""

from __future__ import annotations

import logging
import operator
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from ._bar import OnProgress, with_bar
from ._batches import side_of
from ._command import Command, Path
from ._computation import Computation
from ._function import Function, name_of
from ._inspect import _ask_with_bar, _record
from ._options import (
    ComputeOptions,
    DedupeOptions,
    DeleteOptions,
    UpdateOptions,
    check_names,
    with_keywords,
)
from ._orders import supervise
from ._results import Summary
from ._rows import Inputs, Rows, open_inputs, values_file

if TYPE_CHECKING:
    from typing_extensions import Unpack

_log = logging.getLogger("blobflow")


@dataclass(frozen=True, kw_only=True)
class Update:
    """What `update` did."""

    rows: int
    """The rows that it has changed."""
    columns: Sequence[str]
    matched: int = 0
    """The list's keys that match a row."""
    unmatched: int = 0
    unmatched_values: Sequence[str] = ()
    """The first of the keys that match no row."""
    snapshot: int | None


@dataclass(frozen=True, kw_only=True)
class Duplicates:
    """What `dedupe` found."""

    rows: int
    groups: int
    """Those of one row included."""
    duplicates: int
    largest: int
    """The rows of the largest group."""
    regrouped: int
    """The rows that were in another group before."""
    hashed: int
    """The rows whose hashes were missing."""
    snapshot: int | None


@dataclass(frozen=True, kw_only=True)
class Deletion:
    """What `delete` did, or in a dry run would do."""

    rows: int
    unmatched: int
    """How many values match no row."""
    unmatched_values: Sequence[str]
    snapshot: int | None


@with_keywords(ComputeOptions)
def compute(
    function: Function,
    *,
    warehouse: Path | None = None,
    table: str,
    batch_size: int = 64,
    progress_bar: bool | None = None,
    on_progress: OnProgress | None = None,
    stop: threading.Event | None = None,
    **options: Unpack[ComputeOptions],
) -> Summary:
    """Adds the columns that `function` gives to `table`, once for each row that has a BLOB.

        compute(lambda batch: {"size": [len(it) for it in batch["blob"]]},
                warehouse="lake", table="images")

    It gets batches as a `Loader` gives them, and returns a dict with a list, an array or a tensor
    for each new column. A class is called with no arguments first, if any row is due.

    The same call goes on after a kill, and later takes only new rows. Another `version` computes
    all rows again. A row for which the function raises gets NULL, and the reason in `NAME_error`.
    `retry_failed` takes those rows again. Progress, `stop` and Ctrl-C are as for `ingest`.
    """
    flags = {"warehouse": warehouse, "table": table, **options}
    command, start = plan_computation(function, batch_size, flags)
    with with_bar("compute", progress_bar, on_progress) as show, start(command) as job:
        return warn_of_failures(supervise(job, show, stop))


def plan_computation(
    function: Function, batch_size: int, options: Mapping[str, Any]
) -> tuple[Command, Callable[..., Computation]]:
    check_names(compute, options)
    if not callable(function):
        raise TypeError(f"compute() takes a function or a class, not {type(function).__name__}")
    if operator.index(batch_size) < 1:
        raise ValueError("batch_size must be at least 1")
    flags = {**options, "function": name_of(function), "batch_size": batch_size}
    if options.get("select") is not None and not options["select"]:
        flags["select"] = ""
    start = partial(Computation, function, (batch_size, side_of(options)))
    return Command.of("compute", [], flags), start


def warn_of_failures(summary: Summary) -> Summary:
    if failed := sum(summary.nulls.values()):
        _log.warning("%d rows failed; %s_error says why", failed, summary.columns[0])
    return summary


@with_keywords(UpdateOptions)
def update(
    inputs: Inputs | None = None,
    *,
    warehouse: Path | None = None,
    table: str,
    progress_bar: bool | None = None,
    on_progress: OnProgress | None = None,
    **options: Unpack[UpdateOptions],
) -> Update:
    """Sets the columns of a frame or of list files on the rows of `table` that match them `on`.

        update(scores, warehouse="lake", table="images", on="id", add_columns=True)

    With no `inputs`, it fills the `details` or `images` columns from the stored bytes.
    """
    command = Command.of("update", [], {"warehouse": warehouse, "table": table, **options})
    with open_inputs([] if inputs is None else inputs) as source:
        if not isinstance(source, Rows):
            found = _ask_with_bar(command.with_inputs(source), progress_bar, on_progress)
        else:
            with source.as_file() as path:
                found = _ask_with_bar(command.with_inputs([path]), progress_bar, on_progress)
    return _record(Update, found)


@with_keywords(DedupeOptions)
def dedupe(
    *,
    warehouse: Path | None = None,
    table: str,
    progress_bar: bool | None = None,
    on_progress: OnProgress | None = None,
    **options: Unpack[DedupeOptions],
) -> Duplicates:
    """Marks equal BLOBs, and with `near` alike images, in `NAME_group` and `NAME_duplicate`."""
    command = Command.of("dedupe", [], {"warehouse": warehouse, "table": table, **options})
    return _record(Duplicates, _ask_with_bar(command, progress_bar, on_progress))


@with_keywords(DeleteOptions)
def delete(
    *,
    warehouse: Path | None = None,
    table: str,
    column: str | None = None,
    values: Path | Iterable[object] | None = None,
    progress_bar: bool | None = None,
    on_progress: OnProgress | None = None,
    **options: Unpack[DeleteOptions],
) -> Deletion:
    """Removes the rows that match `where`, or whose `column` holds one of `values`.

    A text or a path as `values` names a list of them.
    """
    with values_file(column, values) as path:
        flags = {"warehouse": warehouse, "table": table, "column": column, "values": path}
        command = Command.of("delete", [], {**flags, **options})
        return _record(Deletion, _ask_with_bar(command, progress_bar, on_progress))
