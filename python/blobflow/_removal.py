"""The commands that remove history or BLOBs from a dataset."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from ._bar import OnProgress
from ._command import Command, Path
from ._inspect import _ask, _ask_with_bar, _record
from ._options import EraseOptions, ExpireOptions, with_keywords
from ._rows import values_file

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True, kw_only=True)
class Hold:
    """Something that keeps old snapshots or files from being removed."""

    kind: Literal["tag", "branch", "consumer", "export", "job", "file", "snapshot"]
    name: str


@dataclass(frozen=True, kw_only=True)
class Expiry:
    """What `expire` removed, or in a dry run would remove."""

    snapshots: int
    files: int
    bytes: int
    earliest: int | None
    """The oldest snapshot that remains."""
    held_by: Sequence[Hold]
    """The consumers and exports for which more snapshots remain."""


@dataclass(frozen=True, kw_only=True)
class Purge:
    """The history and the dead runs' files that an erasure removed."""

    snapshots: int
    files: int
    bytes: int
    held_by: Sequence[Hold]
    """What would keep the erased bytes. Outside a dry run, any of these is an error."""


@dataclass(frozen=True, kw_only=True)
class Erasure:
    """What `erase` did, or in a dry run would do."""

    rows: int
    """The rows that match."""
    erased: int
    """Those of them that were not erased before."""
    bytes: int
    unmatched: int
    """How many values match no row."""
    unmatched_values: Sequence[str]
    unchecked: int
    """The transformed rows that have no hash to compare. Outside a dry run, any is an error."""
    copies: int
    """The rows that do not match and so stay, but have the URL or the bytes of an erased row."""
    copied_hashes: Sequence[str]
    """The SHA-256 of each body that those rows share with an erased one."""
    lifted: int
    """The values that `lift=True` has lifted."""
    purge: Purge | None
    exports: Sequence[str]
    """The folders that were exported from the table, which may hold the rows too."""
    shards: int
    """The shards of a folder that were rewritten."""


@with_keywords(ExpireOptions)
def expire(
    *, warehouse: Path | None = None, table: str, **options: Unpack[ExpireOptions]
) -> Expiry:
    """Removes the old snapshots of `table`, and the files that only they need."""
    found = _ask(Command.of("expire", [], {"warehouse": warehouse, "table": table, **options}))
    found["held_by"] = [_record(Hold, hold) for hold in found["held_by"]]
    return _record(Expiry, found)


@with_keywords(EraseOptions)
def erase(
    folder: Path | None = None,
    *,
    warehouse: Path | None = None,
    table: str | None = None,
    column: str,
    values: Path | Iterable[object],
    progress_bar: bool | None = None,
    on_progress: OnProgress | None = None,
    **options: Unpack[EraseOptions],
) -> Erasure:
    """Takes down the BLOBs of each row of `table` or `folder` whose `column` holds one of `values`.

    A text or a path names a list of values. With `purge=True`, the bytes are in no file of the
    table once this returns. Later jobs do not store them again, until a call with `lift=True`.
    Its progress counts steps, not rows.
    """
    with values_file(column, values) as path:
        flags = {"warehouse": warehouse, "table": table, "column": column, "values": path}
        command = Command.of("erase", [folder], {**flags, **options})
        found = _ask_with_bar(command, progress_bar, on_progress, " steps")
    if purge := found["purge"]:
        purge["held_by"] = [_record(Hold, hold) for hold in purge["held_by"]]
        found["purge"] = _record(Purge, purge)
    return _record(Erasure, found)
