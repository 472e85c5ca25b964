//! Copies a Parquet shard without some of its samples. It blocks.
//!
//! A row group that loses none is copied as it is. A large sample has a group of its own, and so is
//! never decoded.

use std::collections::HashMap;

use arrow_array::BooleanArray;
use arrow_select::filter::filter_record_batch;
use blobflow_runtime::BoxError;
use blobflow_storage::{Folder, WholeFile};
use parquet::arrow::ProjectionMask;
use parquet::basic::Compression;
use parquet::column::writer::ColumnCloseResult;

use super::parquet_reader::{self, FileParts};
use super::parquet_shard::{Shard, properties};
use crate::index::{self, KEY};

const COPY_BUFFER: usize = 4 << 20;

/// Writes the samples of the shard `name` for whose keys `stays` is true, and gives the file back.
pub(crate) fn copy(
    folder: &Folder,
    name: &str,
    to: WholeFile,
    stays: impl Fn(&str) -> bool,
) -> Result<WholeFile, BoxError> {
    let reader = parquet_reader::open(folder, name)?;
    let (schema, footer) = (reader.schema().clone(), reader.metadata().clone());
    let keys = ProjectionMask::roots(reader.parquet_schema(), [schema.index_of(KEY)?]);
    let mut all = Vec::new();
    for rows in reader.with_projection(keys).build()? {
        all.extend(index::keys_in(&rows?)?.map(&stays));
    }
    let first = footer.row_groups().first().into_iter().flat_map(|group| group.columns());
    let blobs = first
        .filter(|it| it.compression() == Compression::UNCOMPRESSED)
        .map(|it| it.column_path().clone());
    let mut shard = Shard::new(to, (schema.clone(), properties(&schema, blobs)))?;
    let (raw, mut rest) = (FileParts::open(folder, name, COPY_BUFFER)?, &all[..]);
    for (nth, group) in footer.row_groups().iter().enumerate() {
        let mut own = rest.split_off(..group.num_rows() as usize).ok_or("its footer is wrong")?;
        if !own.contains(&false) {
            let mut copy = shard.file.next_row_group()?;
            for (at, chunk) in group.columns().iter().enumerate() {
                let whole = ColumnCloseResult {
                    bytes_written: chunk.compressed_size().cast_unsigned(),
                    rows_written: group.num_rows().cast_unsigned(),
                    metadata: chunk.clone(),
                    bloom_filter: None,
                    column_index: None,
                    offset_index: footer
                        .offset_index()
                        .and_then(|all| all.get(nth)?.get(at))
                        .cloned(),
                };
                copy.append_column(&raw, whole)?;
            }
            copy.close()?;
        } else if own.contains(&true) {
            for rows in parquet_reader::open(folder, name)?.with_row_groups(vec![nth]).build()? {
                let rows = rows?;
                let stays = own.split_off(..rows.num_rows()).ok_or("its footer is wrong")?;
                shard.write(&filter_record_batch(&rows, &BooleanArray::from(stays.to_vec()))?)?;
            }
            shard.end_group(HashMap::new())?;
        }
    }
    Ok(shard.file.into_inner()?)
}
