"""What a job reports, and how the reports of its shards add up."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

Outcome = Literal["finished", "stopped", "cancelled", "failed"]
Limit = Literal["hosts", "dns", "processor", "disk"]


@dataclass(frozen=True, kw_only=True)
class Progress:
    """What this call has done so far, over all its shards."""

    rows: int = 0
    """Committed rows."""
    written_rows: int = 0
    """Rows in data files, committed or not."""
    expected_rows: int | None = None
    """An estimate of `written_rows` at the end of the call, if there is one."""
    earlier_rows: int | None = None
    """`ingest`: the rows that the job had committed before this call."""
    bytes: int = 0
    """The bytes of the committed BLOBs."""
    nulls: Mapping[str, int] = field(default_factory=dict)
    """Committed elements that are NULL for a dead link, or failed rows of `compute`, by reason."""
    bad_records: int = 0
    """Records of the lists that were set aside."""
    snapshot: int | None = None
    """The job's last snapshot, from this call or an earlier one."""


@dataclass(frozen=True, kw_only=True)
class RepeatedBody:
    """Bytes that many URLs gave."""

    count: int
    sha256: str
    url: str
    """One of those URLs, without its query."""


@dataclass(frozen=True, kw_only=True)
class Summary(Progress):
    """What one call did, and how it ended."""

    outcome: Outcome
    seconds: float = 0.0
    limited_by: Limit | None = None
    """What limited the run, or most of its shards. `None` if it was too short to tell."""
    failing_hosts: Mapping[str, int] = field(default_factory=dict)
    """Failures at each shard's five worst hosts."""
    most_repeated: RepeatedBody | None = None
    """The body that came most often, if 20 times or more. It may be a site's placeholder."""
    restarts: int = 0
    """How often a lost shard was resumed. Each time may put counts off by one commit, though not
    the `rows` of `ingest`."""
    samples: int = 0
    """`download` and `export`: the rows that became samples."""
    shards: int = 0
    """`download` and `export`: the shards that were written."""
    skipped: int = 0
    """Rows without a sample in `download` and `export`, NULLs that `retry` left alone, and rows
    that changed while `compute` worked on them."""
    filled: int = 0
    """`retry`: the NULLs that now have their bytes."""
    columns: Sequence[str] = ()
    """`compute`: the columns that the function gives."""


FINAL_COUNTS = ("samples", "shards", "skipped", "filled")
"""The numbers that only the command's summary holds. They add up over shards."""


class IngestError(Exception):
    """The job was refused or has failed. What it committed stays, and the same call resumes."""

    def __init__(self, message: str, summary: Summary | None = None) -> None:
        super().__init__(message)
        self.summary = summary or Summary(outcome="failed")
        """What was committed before the failure."""


def add_counts(counts: Iterable[Mapping[str, int]]) -> dict[str, int]:
    total: Counter[str] = Counter()
    for count in counts:
        total.update(count)
    return dict(total.most_common())


def add_repeats(summaries: Iterable[Summary]) -> RepeatedBody | None:
    bodies = [it.most_repeated for it in summaries if it.most_repeated]
    counts = add_counts({body.sha256: body.count} for body in bodies)
    most = max(bodies, key=lambda body: counts[body.sha256], default=None)
    return most and replace(most, count=counts[most.sha256])


def usual_limit(summaries: Iterable[Summary]) -> Limit | None:
    limits = [it.limited_by for it in summaries if it.limited_by]
    return max(limits, key=limits.count, default=None)


def add_progress(parts: list[Progress]) -> Progress:
    earlier = [part.earlier_rows for part in parts if part.earlier_rows is not None]
    # A shard with no estimate yet is taken to be like the others.
    expected = [part.expected_rows for part in parts if part.expected_rows is not None]
    written = sum(part.written_rows for part in parts)
    return Progress(
        rows=sum(part.rows for part in parts),
        written_rows=written,
        expected_rows=max(written, sum(expected) * len(parts) // len(expected))
        if expected
        else None,
        earlier_rows=sum(earlier) if earlier else None,
        bytes=sum(part.bytes for part in parts),
        nulls=add_counts(part.nulls for part in parts),
        bad_records=sum(part.bad_records for part in parts),
        snapshot=max((part.snapshot for part in parts if part.snapshot), default=None),
    )


def join_attempts(attempts: list[Progress]) -> Progress:
    """One shard's progress, from that of its attempts in order. A lost one's may be out of date."""
    total, last = add_progress(attempts), attempts[-1]
    rows, earlier = total.rows, None
    known = [(it.earlier_rows, it.rows) for it in attempts if it.earlier_rows is not None]
    if known:
        earlier = known[0][0]
        rows = max(map(sum, known)) - earlier
    # What a lost attempt wrote and did not commit is written again.
    before = rows - last.rows
    return replace(
        total,
        rows=rows,
        earlier_rows=earlier,
        written_rows=before + last.written_rows,
        expected_rows=None if last.expected_rows is None else before + last.expected_rows,
    )
