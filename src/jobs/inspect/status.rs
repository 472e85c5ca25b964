//! What a table holds.

use std::collections::BTreeMap;

use arrow_array::cast::AsArray;
use arrow_array::{ArrayRef, StringArray};
use blobflow_blob::{BlobValue, ErrorLine, SOURCE_OPTION, SideColumn};
use blobflow_table::{ReadError, TableScan, descriptors, mergeable_files, rows_in};
use futures::{StreamExt, TryStreamExt, stream};
use serde::Serialize;

use super::failing_hosts::{FailingHosts, links_in};
use super::{AT_ONCE, Inspector, JobStatus};
use crate::jobs::error::Error;
use crate::jobs::summary::SampleCounts;

/// From this many small files or old snapshots on, a table needs upkeep.
const CLUTTER: u64 = 100;

/// A table's latest snapshot and its jobs, or what a folder holds.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Status {
    /// The snapshot's id, if the table has one.
    pub snapshot: Option<i64>,
    /// Its rows.
    pub rows: u64,
    /// Its BLOB columns.
    pub columns: Vec<ColumnStatus>,
    /// The ten hosts with the most dead links, and how many each has.
    pub failing_hosts: BTreeMap<String, u64>,
    /// The jobs that write to the table, sorted by name.
    pub jobs: Vec<JobStatus>,
    /// What upkeep could do for the table.
    pub upkeep: UpkeepStatus,
    /// A folder's samples, skipped rows and shards.
    #[serde(flatten)]
    pub samples: Option<SampleCounts>,
}

/// What a table's metadata says about it.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Outline {
    /// The latest snapshot's id, if the table has one.
    pub snapshot: Option<i64>,
    /// Its rows. With a primary key, each stored version of a row counts.
    pub rows: u64,
    /// The columns of its primary key.
    pub primary_key: Vec<String>,
    /// The columns that hold BLOBs.
    pub blob_columns: Vec<String>,
}

/// What upkeep could do for a table.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct UpkeepStatus {
    /// Small files that a compaction would merge. A primary-key table's packs are not counted.
    pub small_files: u64,
    /// Snapshots that are older than the table's options keep.
    pub old_snapshots: u64,
    /// Whether there are enough small files to slow reads down.
    pub needs_compact: bool,
    /// Whether there are enough old snapshots to be worth an expiry.
    pub needs_expire: bool,
}

/// What one BLOB column holds. Each element of a collection counts.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct ColumnStatus {
    /// The column's name.
    pub name: String,
    /// BLOBs that are not NULL.
    pub objects: u64,
    /// Their size.
    pub bytes: u64,
    /// Dead links, by the reason in the column `NAME_error`, or as `unknown` if the table lacks it.
    pub nulls: BTreeMap<String, u64>,
}

impl Inspector {
    /// Outlines the table without reading a row.
    pub async fn outline(&self) -> Result<Outline, Error> {
        let scan = TableScan::open(&self.table).await?;
        let snapshot = scan.latest().await?.id;
        Ok(Outline {
            snapshot: Some(snapshot).filter(|id| *id > 0),
            rows: rows_in(&scan.plan_whole(snapshot).await?),
            primary_key: scan.definition().primary_keys().to_vec(),
            blob_columns: scan
                .blob_columns()
                .into_iter()
                .map(|at| scan.schema().field(at).name().clone())
                .collect(),
        })
    }

    /// Counts the latest snapshot. It reads BLOB files' indexes, and none of their payload.
    pub async fn status(&self) -> Result<Status, Error> {
        let whole = TableScan::open(&self.table).await?;
        let name = |at| whole.schema().field(at).name().clone();
        let blobs: Vec<_> = whole.blob_columns().into_iter().map(name).collect();
        let urls_of = |blob| whole.definition().options().get(&format!("{SOURCE_OPTION}{blob}"));
        let urls: Vec<_> = blobs.iter().map(urls_of).collect();
        let errors: Vec<_> =
            blobs.iter().map(|it| SideColumn::Error.field(it).name().clone()).collect();
        let beside = errors.iter().chain(urls.iter().flatten().copied());
        let beside = beside.filter(|name| whole.schema().index_of(name).is_ok());
        let first = blobs.is_empty().then(|| name(0));
        let scan = whole.project(blobs.iter().chain(beside).chain(&first))?;
        let snapshot = scan.latest().await?.id;
        let parts = scan.plan_whole(snapshot).await?;

        let column = |name| ColumnStatus { name, ..ColumnStatus::default() };
        let (mut rows, mut columns) = (0, blobs.into_iter().map(column).collect::<Vec<_>>());
        let mut hosts = FailingHosts::default();
        let reads = stream::iter(&parts).map(|part| scan.read(part));
        let mut chunks = reads.try_flatten_unordered(AT_ONCE).boxed();
        while let Some((batch, _)) = chunks.try_next().await? {
            rows += batch.num_rows() as u64;
            for (at, column) in columns.iter_mut().enumerate() {
                let urls = urls[at].and_then(|name| batch.column_by_name(name));
                let errors = batch.column_by_name(&errors[at]).and_then(|it| it.as_string_opt());
                column.add(batch.column(at), urls, errors)?;
                if let Some((urls, errors)) = urls.zip(errors) {
                    hosts.add(urls, errors)?;
                }
            }
        }
        let jobs = self.jobs(&scan, &parts).await?;
        let failing_hosts = hosts.worst_totals();
        let snapshot = Some(snapshot).filter(|id| *id > 0);
        let small_files = mergeable_files(&whole, &parts).await?;
        let old_snapshots = self.table.old_snapshots().await?;
        let (needs_compact, needs_expire) = (small_files >= CLUTTER, old_snapshots >= CLUTTER);
        let upkeep = UpkeepStatus { small_files, old_snapshots, needs_compact, needs_expire };
        Ok(Status { snapshot, rows, columns, failing_hosts, jobs, upkeep, samples: None })
    }
}

impl ColumnStatus {
    pub(super) fn add_errors(&mut self, errors: &StringArray) {
        for line in errors.iter().flatten().flat_map(ErrorLine::all_in) {
            *self.nulls.entry(line.code.to_owned()).or_default() += 1;
        }
    }

    /// Dead links are counted from the error column, or else as the URLs that have no BLOB.
    fn add(
        &mut self,
        blobs: &ArrayRef,
        urls: Option<&ArrayRef>,
        errors: Option<&StringArray>,
    ) -> Result<(), ReadError> {
        let (before, mut slots) = (self.objects, 0);
        for row in 0..blobs.len() {
            let value = descriptors(blobs, row)?;
            slots += match &value {
                BlobValue::Array(all) => all.len(),
                BlobValue::Map(all) => all.len(),
                _ => 1,
            };
            for blob in value.elements() {
                self.objects += 1;
                self.bytes += blob.length().unwrap_or(0);
            }
        }
        if let Some(errors) = errors {
            self.add_errors(errors);
            return Ok(());
        }
        if let Some(links) = urls.map(links_in).transpose()?.filter(|it| !it.is_empty()) {
            slots = links.iter().map(|it| it.elements().count()).sum();
        }
        if let missing @ 1.. = (slots as u64).saturating_sub(self.objects - before) {
            *self.nulls.entry("unknown".to_owned()).or_default() += missing;
        }
        Ok(())
    }
}
