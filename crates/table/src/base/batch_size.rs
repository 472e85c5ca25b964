//! How many rows and parts to read from a table at once.
//!
//! A small Parquet file can hold gigabytes, because it stores a repeated value once. Its footer
//! tells how large the rows are when decoded.

use std::collections::HashSet;

use arrow_schema::Schema;
use paimon::DataSplit;
use paimon::io::{FileIO, FileRead};
use parquet::file::metadata::ParquetMetaDataReader;

use super::parts::plain_files;

const BATCH_BYTES: i64 = 8 << 20;
/// The footer of a file with at most this many rows is not read.
const FEW_ROWS: i64 = 8;

const MOST_PARTS: usize = 8;
/// The memory for the parts that are open together.
const PARTS_BYTES: i64 = 32 << 20;
/// About what a Parquet reader takes for each column, however few rows it has.
const COLUMN_BYTES: i64 = 64 << 10;
/// About what the index of a `.blob` file, and the plan for its copy, take for each row.
const ROW_BYTES: i64 = 96;

/// The number of Parquet columns, at most, that hold these.
pub(crate) fn width(columns: &Schema) -> usize {
    columns.flattened_fields().len()
}

/// Cuts `items` into slices that are worked on one after the other. Small parts go together, to hide
/// the store's latency, and a large or wide one goes alone.
pub(crate) fn handfuls<'a, T, Parts: IntoIterator<Item = &'a DataSplit>>(
    columns: &Schema,
    items: &'a [T],
    parts_of: impl Fn(&'a T) -> Parts,
) -> Vec<&'a [T]> {
    let (mut all, mut start, mut sum) = (Vec::new(), 0, 0_i64);
    let decoders = width(columns) as i64 * COLUMN_BYTES;
    for (at, item) in items.iter().enumerate() {
        let files = parts_of(item).into_iter().flat_map(plain_files);
        let weights = files.map(|it| decoders + 4 * it.file_size + ROW_BYTES * it.row_count);
        let weight = weights.fold(0, i64::saturating_add);
        sum = sum.saturating_add(weight);
        if at > start && (sum > PARTS_BYTES || at - start == MOST_PARTS) {
            all.push(&items[start..at]);
            (start, sum) = (at, weight);
        }
    }
    all.extend((start < items.len()).then(|| &items[start..]));
    all
}

/// How many of the first `parts` to read together.
pub(crate) fn first_handful(columns: &Schema, parts: &[DataSplit]) -> usize {
    let first = &parts[..parts.len().min(MOST_PARTS)];
    handfuls(columns, first, |part| [part]).first().map_or(0, |it| it.len())
}

/// How many rows of `part` make one batch when only `columns` are read.
pub(crate) async fn for_part(io: &FileIO, part: &DataSplit, columns: &Schema) -> usize {
    let mut widest = 1;
    for file in part.data_files() {
        if file.row_count > FEW_ROWS && file.file_name.ends_with(".parquet") {
            // Ignore errors here. Reading the rows reports a damaged or unreachable file.
            let (path, size) = (part.data_file_path(file), file.file_size.cast_unsigned());
            widest = widest.max(row_size(io, &path, size, columns).await.unwrap_or(0));
        }
    }
    (BATCH_BYTES / widest).max(1) as usize
}

/// The average size of a decoded row, in the row group where that is largest.
async fn row_size(io: &FileIO, path: &str, size: u64, columns: &Schema) -> Option<i64> {
    let file = io.new_input(path).ok()?.reader().await.ok()?;
    // A file ends in its footer, the footer's length and four magic bytes.
    let mut tail = file.read(size.saturating_sub(16 << 10)..size).await.ok()?;
    let length = u32::from_le_bytes(*tail.last_chunk::<8>()?.first_chunk()?) as usize + 8;
    if length > tail.len() {
        tail = file.read(size.checked_sub(length as u64)?..size).await.ok()?;
    }
    let footer = tail.get(tail.len().checked_sub(length)?..tail.len() - 8)?;
    let metadata = ParquetMetaDataReader::decode_metadata(footer).ok()?;
    let names: HashSet<_> = columns.fields().iter().map(|field| field.name()).collect();
    let sizes = metadata.row_groups().iter().map(|group| {
        let read = group.columns().iter().filter(|chunk| {
            chunk.column_path().parts().first().is_some_and(|name| names.contains(name))
        });
        let bytes = read.map(|it| {
            let text = it.unencoded_byte_array_data_bytes().unwrap_or(0);
            it.uncompressed_size().max(text).max(it.num_values().saturating_mul(8))
        });
        bytes.fold(0, i64::saturating_add) / group.num_rows().max(1)
    });
    sizes.max()
}
