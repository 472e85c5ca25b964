//! Takes a scan's parts (Paimon's splits) apart and puts them together.

use std::collections::BTreeMap;
use std::ops::Range;

use paimon::spec::DataFileMeta;
use paimon::{DataSplit, DataSplitBuilder, RowRange};

use super::names::is_blob_file;

/// Begins a part with other `files` of the same bucket, which a read merges.
pub(crate) fn beside(part: &DataSplit, files: Vec<DataFileMeta>) -> DataSplitBuilder {
    DataSplit::builder()
        .with_snapshot(part.snapshot_id())
        .with_partition(part.partition().clone())
        .with_bucket(part.bucket())
        .with_bucket_path(part.bucket_path().to_owned())
        .with_total_buckets(part.total_buckets())
        .with_raw_convertible(false)
        .with_data_files(files)
}

/// The parts of each bucket, in the order that they had.
pub(crate) fn by_bucket(parts: &[DataSplit]) -> impl Iterator<Item = Vec<&DataSplit>> {
    let mut buckets = BTreeMap::<_, Vec<_>>::new();
    for part in parts {
        buckets.entry(part.bucket_path()).or_default().push(part);
    }
    buckets.into_values()
}

/// One part for each bucket of a primary-key table.
pub(crate) fn whole_buckets(parts: &[DataSplit]) -> paimon::Result<Vec<DataSplit>> {
    let join = |parts: Vec<&DataSplit>| {
        let files = parts.iter().flat_map(|part| part.data_files()).cloned().collect();
        beside(parts[0], files).build()
    };
    by_bucket(parts).map(join).collect()
}

/// How many rows the parts have. For a primary-key table it may count old versions too.
pub fn rows_in(parts: &[DataSplit]) -> u64 {
    let rows = parts.iter().map(|part| part.merged_row_count().unwrap_or(part.row_count()));
    rows.sum::<i64>().cast_unsigned()
}

/// Whether deletion vectors hide rows of `part`. A part that [`beside`] begins would show them.
pub(crate) fn has_deletions(part: &DataSplit) -> bool {
    part.data_deletion_files().is_some_and(|all| all.iter().any(Option::is_some))
}

/// The part with its deleted rows, so that each row's id follows from its position.
pub(crate) fn with_deleted(part: &DataSplit) -> paimon::Result<DataSplit> {
    if !has_deletions(part) || row_ids_of_part(part).is_none() {
        return Ok(part.clone());
    }
    let whole = beside(part, part.data_files().to_vec());
    match part.row_ranges() {
        Some(ranges) => whole.with_row_ranges(ranges.to_vec()).build(),
        None => whole.build(),
    }
}

/// The oldest plain file of an append table's part, under whose name its deletion vector is kept.
pub(crate) fn anchor(part: &DataSplit) -> Option<&DataFileMeta> {
    let files = plain_files(part).filter(|file| !file.file_name.contains(".vector."));
    files.min_by_key(|file| (file.max_sequence_number, &file.file_name))
}

/// The files that hold a part's columns other than BLOBs.
pub(crate) fn plain_files(part: &DataSplit) -> impl Iterator<Item = &DataFileMeta> {
    part.data_files().iter().filter(|file| !is_blob_file(file))
}

/// A file's row ids, if the table has them.
pub(crate) fn row_ids(file: &DataFileMeta) -> Option<Range<i64>> {
    file.first_row_id.map(|first| first..first + file.row_count)
}

/// The row ids of a part of an append table.
pub(crate) fn row_ids_of_part(part: &DataSplit) -> Option<Range<i64>> {
    plain_files(part).next().and_then(row_ids)
}

/// The part that holds all of these rows. `parts` are in the order of their row ids.
fn holder<'a>(parts: &'a [DataSplit], rows: &Range<i64>) -> Option<&'a DataSplit> {
    let is_before = |part: &DataSplit| row_ids_of_part(part).is_none_or(|it| it.end < rows.end);
    let part = parts.get(parts.partition_point(is_before))?;
    (row_ids_of_part(part)?.start <= rows.start).then_some(part)
}

/// A part that reads only the rows that `file` held, from the one of `parts` that holds them now.
/// `parts` are a whole snapshot's, in the order of their plan.
pub fn part_with_rows(parts: &[DataSplit], file: &DataFileMeta) -> Option<DataSplit> {
    let rows = row_ids(file)?;
    let part = holder(parts, &rows)?;
    let mut only = beside(part, part.data_files().to_vec());
    if let Some(vectors) = part.data_deletion_files() {
        only = only.with_data_deletion_files(vectors.to_vec());
    }
    only.with_row_ranges(vec![RowRange::new(rows.start, rows.end - 1)]).build().ok()
}
