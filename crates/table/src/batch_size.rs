//! How many rows to read from a table at once.
//!
//! A small Parquet file can hold gigabytes, because it stores a repeated value once. Its footer
//! tells how large the rows are when decoded.

use arrow_schema::Schema;
use paimon::DataSplit;
use paimon::io::{FileIO, FileRead};
use parquet::file::metadata::ParquetMetaDataReader;

const BATCH_BYTES: i64 = 8 << 20;
/// The footer of a file with at most this many rows is not read.
const FEW_ROWS: i64 = 8;

/// How many rows of `part` make one batch when only `columns` are read.
pub(super) async fn for_part(io: &FileIO, part: &DataSplit, columns: &Schema) -> usize {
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
    let sizes = metadata.row_groups().iter().map(|group| {
        let read = group.columns().iter().filter(|chunk| {
            chunk
                .column_path()
                .parts()
                .first()
                .is_some_and(|name| columns.fields().find(name).is_some())
        });
        let bytes = read.map(|it| {
            it.uncompressed_size().max(it.unencoded_byte_array_data_bytes().unwrap_or(0))
        });
        bytes.fold(0, i64::saturating_add) / group.num_rows().max(1)
    });
    sizes.max()
}
