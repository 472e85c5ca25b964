//! What a table holds.

use std::collections::BTreeMap;

use arrow_array::cast::AsArray;
use arrow_array::{ArrayRef, RecordBatch};
use futures::{StreamExt, TryStreamExt, stream};
use serde::Serialize;

use super::{AT_ONCE, InspectError, Inspector, JobStatus, descriptors, error_lines};
use crate::lookup::ReadError;
use crate::lookup::scan::Scan;

/// A table's latest snapshot, and its jobs.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Status {
    /// The snapshot's id, if the table has one.
    pub snapshot: Option<i64>,
    /// Its rows.
    pub rows: u64,
    /// Its BLOB columns.
    pub columns: Vec<ColumnStatus>,
    /// By name.
    pub jobs: Vec<JobStatus>,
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
    /// Dead links, by the reason in the column `NAME_error`.
    pub nulls: BTreeMap<String, u64>,
}

impl Inspector {
    /// Counts the latest snapshot. It reads BLOB files' indexes, and none of their payload.
    pub async fn status(&self) -> Result<Status, InspectError> {
        let whole = Scan::open(&self.table).await?;
        let name = |at| whole.schema().field(at).name().clone();
        let blobs: Vec<_> = whole.blob_columns().into_iter().map(name).collect();
        let errors: Vec<_> = blobs.iter().map(|blob| format!("{blob}_error")).collect();
        let errors = errors.iter().filter(|name| whole.schema().index_of(name).is_ok());
        let first = name(0);
        let scan = whole.project(blobs.iter().chain(errors).chain([&first]))?;
        let snapshot = scan.latest().await?.id;
        let parts = scan.plan_whole(snapshot).await?;

        let column = |name| ColumnStatus { name, ..ColumnStatus::default() };
        let (mut rows, mut columns) = (0, blobs.into_iter().map(column).collect::<Vec<_>>());
        let reads = stream::iter(&parts).map(|part| scan.read(part));
        let mut chunks = reads.try_flatten_unordered(AT_ONCE).boxed();
        while let Some((batch, _)) = chunks.try_next().await? {
            rows += batch.num_rows() as u64;
            for (at, column) in columns.iter_mut().enumerate() {
                column.add(batch.column(at), &batch)?;
            }
        }
        let jobs = self.jobs(&self.table.open().await?, &parts).await?;
        Ok(Status { snapshot: Some(snapshot).filter(|id| *id > 0), rows, columns, jobs })
    }
}

impl ColumnStatus {
    fn add(&mut self, blobs: &ArrayRef, batch: &RecordBatch) -> Result<(), ReadError> {
        for row in 0..batch.num_rows() {
            for blob in descriptors(blobs, row)?.elements() {
                self.objects += 1;
                self.bytes += blob.length().unwrap_or(0);
            }
        }
        let errors = batch.column_by_name(&format!("{}_error", self.name));
        let errors = errors.and_then(|errors| errors.as_string_opt::<i32>());
        for line in errors.into_iter().flatten().flatten().flat_map(error_lines) {
            *self.nulls.entry(line.code.to_owned()).or_default() += 1;
        }
        Ok(())
    }
}
