"""Writes a frame or an Arrow stream as Parquet."""

import hashlib
from collections.abc import Iterator
from typing import IO, Any

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

_GROUP_ROWS = 65_536


def write_parquet(frame: Any, file: IO[bytes]) -> str:
    """Returns a hash of the content. Neither it nor the file depends on the stream's batches."""
    batches = _batches_of(frame)
    schema = pa.schema((field.name, _plain(field.type)) for field in batches.schema)
    digest = hashlib.sha256(repr(schema.names).encode())
    with pyarrow.parquet.ParquetWriter(file, schema) as writer:
        for group in _even_groups(batches, schema):
            writer.write_table(group)
            for column in group.columns:
                digest.update(_as_text(column))
    return digest.hexdigest()


def _batches_of(frame: Any) -> Any:
    if hasattr(frame, "iloc") and frame.ndim == 2:
        # A named pandas index is data. An unnamed one is only row numbers.
        has_names = any(name is not None for name in frame.index.names)
        return pa.Table.from_pandas(frame, preserve_index=has_names).to_reader()
    if hasattr(frame, "iloc"):
        return pa.table({"url": pa.Array.from_pandas(frame)}).to_reader()
    if isinstance(frame, pa.ChunkedArray) or hasattr(frame, "dtype"):
        return pa.table({"url": pa.chunked_array(frame)}).to_reader()
    return pa.RecordBatchReader.from_stream(frame)


def _plain(kind: Any) -> Any:
    """One spelling for each type, since pandas and Polars choose different ones."""
    if pa.types.is_dictionary(kind):
        return _plain(kind.value_type)
    if pa.types.is_large_string(kind) or pa.types.is_string_view(kind):
        return pa.string()
    if pa.types.is_large_binary(kind) or pa.types.is_binary_view(kind):
        return pa.binary()
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        return pa.list_(_plain(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct((field.name, _plain(field.type)) for field in kind)
    return kind


def _cast(column: Any, kind: Any) -> Any:
    if pa.types.is_dictionary(column.type):
        # pyarrow cannot look values up in a dictionary of string views, which Polars exports.
        return column.dictionary.cast(kind).take(column.indices)
    return column.cast(kind)


def _even_groups(batches: Any, schema: Any) -> Iterator[Any]:
    waiting, rows = [], 0
    for batch in batches:
        for start in range(0, batch.num_rows, _GROUP_ROWS):
            part = batch.slice(start, _GROUP_ROWS)
            waiting.append(pa.table(list(map(_cast, part.columns, schema.types)), schema=schema))
            rows += part.num_rows
            if rows >= _GROUP_ROWS:
                table = pa.concat_tables(waiting)
                yield table.slice(0, _GROUP_ROWS).combine_chunks()
                waiting, rows = [table.slice(_GROUP_ROWS)], rows - _GROUP_ROWS
    if rows:
        yield pa.concat_tables(waiting).combine_chunks()


def _as_text(column: Any) -> Any:
    """The values in a form that is the same in every version of pyarrow, as Parquet is not."""
    text = pa.BufferOutputStream()
    try:
        pyarrow.csv.write_csv(pa.table({"values": column}), text)
    except pa.ArrowException:
        # CSV is far quicker, but cannot hold collections or bytes.
        return repr(column.to_pylist()).encode()
    return text.getvalue()
