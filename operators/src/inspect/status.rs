//! What a table holds.

use std::collections::BTreeMap;

use arrow_array::cast::AsArray;
use arrow_array::{ArrayRef, RecordBatch};
use blobflow_blob::{BlobValue, ErrorLine, SOURCE_OPTION, SideColumn};
use blobflow_fetch::ColumnReader;
use blobflow_table::{ReadError, Scan, descriptors};
use futures::{StreamExt, TryStreamExt, stream};
use serde::Serialize;

use super::{AT_ONCE, InspectError, Inspector, JobStatus};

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
    /// The jobs that write to the table, sorted by name.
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
    /// Dead links, by the reason in the column `NAME_error`, or as `unknown` if the table lacks it.
    pub nulls: BTreeMap<String, u64>,
}

impl Inspector {
    /// Counts the latest snapshot. It reads BLOB files' indexes, and none of their payload.
    pub async fn status(&self) -> Result<Status, InspectError> {
        let whole = Scan::open(&self.table).await?;
        let name = |at| whole.schema().field(at).name().clone();
        let blobs: Vec<_> = whole.blob_columns().into_iter().map(name).collect();
        // A BLOB column's dead links are counted from its error column, or else from its URL
        // column.
        let evidence_of = |blob: &String| {
            let source =
                whole.definition().options().get(&format!("{SOURCE_OPTION}{blob}")).cloned();
            [Some(SideColumn::Error.field(blob).name().clone()), source]
                .into_iter()
                .flatten()
                .find(|name| whole.schema().index_of(name).is_ok())
        };
        let evidence: Vec<_> = blobs.iter().map(evidence_of).collect();
        let first = blobs.is_empty().then(|| name(0));
        let scan = whole.project(blobs.iter().chain(evidence.iter().flatten()).chain(&first))?;
        let snapshot = scan.latest().await?.id;
        let parts = scan.plan_whole(snapshot).await?;

        let column = |name| ColumnStatus { name, ..ColumnStatus::default() };
        let (mut rows, mut columns) = (0, blobs.into_iter().map(column).collect::<Vec<_>>());
        let reads = stream::iter(&parts).map(|part| scan.read(part));
        let mut chunks = reads.try_flatten_unordered(AT_ONCE).boxed();
        while let Some((batch, _)) = chunks.try_next().await? {
            rows += batch.num_rows() as u64;
            for (at, column) in columns.iter_mut().enumerate() {
                column.add(batch.column(at), &batch, evidence[at].as_deref())?;
            }
        }
        let jobs = self.jobs(&scan, &parts).await?;
        Ok(Status { snapshot: Some(snapshot).filter(|id| *id > 0), rows, columns, jobs })
    }
}

impl ColumnStatus {
    fn add(
        &mut self,
        blobs: &ArrayRef,
        batch: &RecordBatch,
        evidence: Option<&str>,
    ) -> Result<(), ReadError> {
        let (before, mut slots) = (self.objects, 0);
        for row in 0..batch.num_rows() {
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
        if let Some(errors) = batch
            .column_by_name(SideColumn::Error.field(&self.name).name())
            .and_then(|it| it.as_string_opt::<i32>())
        {
            for line in errors.iter().flatten().flat_map(ErrorLine::all_in) {
                *self.nulls.entry(line.code.to_owned()).or_default() += 1;
            }
            return Ok(());
        }
        if let Some((at, urls)) =
            evidence.and_then(|name| batch.schema_ref().column_with_name(name))
            && let Ok(reader) = ColumnReader::new(urls, urls, false)
        {
            slots = reader.read(batch.column(at))?.iter().map(|it| it.elements().count()).sum();
        }
        if let missing @ 1.. = (slots as u64).saturating_sub(self.objects - before) {
            *self.nulls.entry("unknown".to_owned()).or_default() += missing;
        }
        Ok(())
    }
}
