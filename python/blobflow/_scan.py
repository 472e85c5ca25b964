"""Reads a dataset's rows as Arrow, and single BLOBs."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ._command import Command, Path, Value
from ._options import GetOptions, ScanOptions, with_keywords
from ._pipe import Pipe

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Rows:
    """What `scan` gives: an Arrow stream, which pandas, Polars, DuckDB and Ray Data take.

    Nothing is read until it is used, and each use reads the dataset again.
    """

    def __init__(self, command: Command) -> None:
        self._command, self._cwd = command, os.getcwd()

    def to_reader(self) -> Any:
        """A `pyarrow.RecordBatchReader`."""
        import pyarrow

        pipe = Pipe(self._command, self._cwd)
        try:
            stream = pyarrow.ipc.open_stream(pipe.output)
        except (pyarrow.ArrowInvalid, OSError):
            with pipe:
                raise pipe.cut_short() from None

        def batches() -> Iterator[Any]:
            with pipe:
                try:
                    yield from stream
                except (pyarrow.ArrowInvalid, OSError):
                    raise pipe.cut_short() from None
                pipe.wait()

        return pyarrow.RecordBatchReader.from_batches(stream.schema, batches())

    def to_arrow(self) -> Any:
        """All rows, as a `pyarrow.Table`."""
        return self.to_reader().read_all()

    def to_pandas(self) -> Any:
        """All rows, as a `pandas.DataFrame`."""
        return self.to_arrow().to_pandas()

    def __iter__(self) -> Iterator[Any]:
        """Gives each `pyarrow.RecordBatch`."""
        yield from self.to_reader()

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self.to_reader().__arrow_c_stream__(requested_schema)


@with_keywords(ScanOptions)
def scan(
    folder: Path | None = None,
    *,
    warehouse: Path | None = None,
    table: str | None = None,
    **options: Unpack[ScanOptions],
) -> Rows:
    """The rows of `table`, or of a `folder` of shards, with each BLOB as its bytes."""
    flags = {"warehouse": warehouse, "table": table, **options, "output_format": "arrow"}
    if flags.get("shuffle") is True:
        flags["shuffle"] = 0
    return Rows(Command.of("scan", [folder], flags))


@with_keywords(GetOptions)
def get(
    folder: Path | None = None,
    *,
    warehouse: Path | None = None,
    table: str | None = None,
    column: str,
    value: Value,
    **options: Unpack[GetOptions],
) -> bytes:
    """The first BLOB in the rows whose `column` has this `value`."""
    # As a flag's value, True and False would switch it on and off.
    text = str(value).lower() if isinstance(value, bool) else value
    flags = {"warehouse": warehouse, "table": table, "column": column, "value": text, **options}
    with Pipe(Command.of("get", [folder], flags)) as pipe:
        body = pipe.output.read()
        pipe.wait()
    return body
