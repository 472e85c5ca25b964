"""Merges a table's small files."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from ._command import Command, Path
from ._inspect import _ask, _record
from ._options import CompactOptions, with_keywords

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True, kw_only=True)
class Compaction:
    """What `compact` did."""

    files_merged: int
    """The files that were replaced. A dry run counts those that would be read."""
    bytes_merged: int
    files_written: int
    bytes_written: int
    files_busy: int
    """Files that were left as they are, because other writers kept changing their rows."""
    snapshot: int | None


@with_keywords(CompactOptions)
def compact(
    *, warehouse: Path | None = None, table: str, **options: Unpack[CompactOptions]
) -> Compaction:
    """Merges the small files of `table`. It changes no value, and is safe while jobs run."""
    command = Command.of("compact", [], {"warehouse": warehouse, "table": table, **options})
    return _record(Compaction, _ask(command))
