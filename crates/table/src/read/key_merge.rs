//! Merges the files of a primary-key bucket in bounded memory, however many there are.
//!
//! A *version* is a row as such a file stores it: its sequence number, its kind, and then its
//! columns. A merge needs a decoder for each file at level 0, and each commit adds one such file.
//! So when there are many, the smallest are first merged into spill files, a few at a time.

use std::cmp::Reverse;

use arrow_array::RecordBatch;
use blobflow_runtime::{BoxError, SpillDir};
use futures::future::BoxFuture;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use paimon::DataSplit;
use paimon::spec::{
    BigIntType, DataField, DataFileMeta, DataType, MergeEngine, SEQUENCE_NUMBER_FIELD_ID,
    SEQUENCE_NUMBER_FIELD_NAME, TinyIntType, VALUE_KIND_FIELD_ID, VALUE_KIND_FIELD_NAME,
};
use paimon::table::AuditLogRead;

use super::check::blaming;
use super::pack_folder::PackFolder;
use crate::base::{batch_size, parts};
use crate::write::key_file::KeyFile;
use crate::{ReadError, TableScan};

/// The most files of level 0 that one merge reads, and the most columns of all those together.
const FAN_IN: usize = 32;
const MOST_DECODERS: usize = 2048;
/// The number of columns that a version has in front of the table's.
pub(crate) const SYSTEM_COLUMNS: usize = 2;

/// The columns of a version: those that `scan` reads, and those that decide which version wins.
pub(crate) fn version_fields(scan: &TableScan) -> Vec<DataField> {
    let (table, options) = (scan.definition(), scan.definition().core_options());
    let is_needed = |field: &&DataField| {
        scan.fields().contains(field)
            || table.primary_keys().iter().any(|key| key == field.name())
            || options.sequence_fields().contains(&field.name())
    };
    let sequence = DataType::BigInt(BigIntType::with_nullable(false));
    let kind = DataType::TinyInt(TinyIntType::with_nullable(false));
    let system = [
        DataField::new(SEQUENCE_NUMBER_FIELD_ID, SEQUENCE_NUMBER_FIELD_NAME.to_owned(), sequence),
        DataField::new(VALUE_KIND_FIELD_ID, VALUE_KIND_FIELD_NAME.to_owned(), kind),
    ];
    system.into_iter().chain(table.fields().iter().filter(is_needed).cloned()).collect()
}

/// The winning version of each key in `part`, tombstones included, in the order of the keys.
pub(crate) async fn newest_versions(
    scan: &TableScan,
    part: &DataSplit,
) -> Result<BoxStream<'static, Result<RecordBatch, ReadError>>, ReadError> {
    let table = scan.with_options(&[
        ("table-read.sequence-number.enabled", "true"),
        ("blob-as-descriptor", "true"),
        ("read.batch-size", &scan.batch_rows(part).await?.to_string()),
    ]);
    let fields = version_fields(scan);
    let packs = PackFolder::of(&table, &fields, part);
    let mut builder = table.new_read_builder();
    let read = builder.with_read_type(fields).new_read().and_then(AuditLogRead::new);
    let batches = read.and_then(|read| read.to_arrow(std::slice::from_ref(part)));
    let (batches, fault) = (batches.map_err(scan.fault())?, scan.clone());
    let relocate = move |batch: paimon::Result<RecordBatch>| {
        let (schema, mut columns, _) = batch.map_err(fault.fault())?.into_parts();
        packs.iter().try_for_each(|packs| packs.relocate(&mut columns))?;
        Ok(RecordBatch::try_new(schema, columns)?)
    };
    Ok(blaming(scan, part, batches.map(relocate)))
}

/// Whether a key's newest version simply replaces the others. Only then does the result stay the
/// same when some of the files are merged first.
pub(crate) fn newest_wins(scan: &TableScan) -> bool {
    matches!(scan.definition().core_options().merge_engine(), Ok(MergeEngine::Deduplicate))
}

/// A part with the same rows and few files at level 0. Keep the folder until the part is read.
pub(crate) async fn with_few_runs(
    scan: &TableScan,
    part: DataSplit,
) -> Result<(DataSplit, Option<SpillDir>), ReadError> {
    let fan_in = (MOST_DECODERS / batch_size::width(scan.schema()).max(1)).clamp(2, FAN_IN);
    if !scan.has_primary_key()
        || !newest_wins(scan)
        || part.data_files().iter().filter(|file| file.level == 0).count() <= fan_in
        || parts::has_deletions(&part)
    {
        return Ok((part, None));
    }
    let spill = SpillDir::new_in(std::env::temp_dir());
    let spill = spill.map_err(scan.address().fault("make a temporary folder for reading"))?;
    let (mut runs, mut files): (Vec<_>, Vec<_>) =
        part.data_files().iter().cloned().partition(|file| file.level == 0);
    runs.sort_by_key(|file| Reverse(file.row_count));
    while runs.len() > fan_in {
        let path = format!("{}/{}.parquet", spill.path().display(), runs.len());
        let smallest = runs.split_off((runs.len() - fan_in).max(fan_in - 1));
        let merged = merge_into(scan, &part, smallest, path).await;
        let merged = merged.map_err(|error| scan.explain("read", error))?;
        if merged.row_count > 0 {
            runs.insert(runs.partition_point(|file| file.row_count > merged.row_count), merged);
        }
    }
    files.extend(runs);
    Ok((parts::beside(&part, files).build().map_err(scan.fault())?, Some(spill)))
}

fn merge_into<'a>(
    scan: &'a TableScan,
    bucket: &'a DataSplit,
    files: Vec<DataFileMeta>,
    path: String,
) -> BoxFuture<'a, Result<DataFileMeta, BoxError>> {
    Box::pin(async move {
        let mut out =
            KeyFile::create(scan.table(), &path, &version_fields(scan), &files[0]).await?;
        let mut versions = newest_versions(scan, &parts::beside(bucket, files).build()?).await?;
        while let Some(batch) = versions.try_next().await? {
            out.write(&batch).await?;
        }
        Ok(DataFileMeta { external_path: Some(path), ..out.close().await? })
    })
}
