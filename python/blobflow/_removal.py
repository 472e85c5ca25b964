"""The commands that remove history or BLOBs from a table."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from ._command import Command, Path
from ._inspect import _ask, _record
from ._options import ExpireOptions, with_keywords

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True, kw_only=True)
class Hold:
    """Something that keeps old snapshots or files from being removed."""

    kind: Literal["tag", "branch", "consumer", "job", "file"]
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
    """The consumers for which more snapshots remain."""


@with_keywords(ExpireOptions)
def expire(*, warehouse: Path, table: str, **options: Unpack[ExpireOptions]) -> Expiry:
    """Removes the old snapshots of `table`, and the files that only they need."""
    found = _ask(Command.of("expire", [], {"warehouse": warehouse, "table": table, **options}))
    found["held_by"] = [_record(Hold, hold) for hold in found["held_by"]]
    return _record(Expiry, found)
