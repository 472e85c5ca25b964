//! The values that the sink's table holds with a BLOB.

use arrow_array::cast::AsArray;
use arrow_array::{Array, BooleanArray, RecordBatch};
use arrow_select::filter::filter;
use blobflow_blob::{ErrorLine, SideColumn};
use blobflow_columns::column;
use blobflow_fetch::Reason;
use blobflow_lists::{ExistingValues, ValueBatches};
use blobflow_runtime::{BoxError, async_trait};
use blobflow_table::{Chunk, ReadError, Scan, Table};
use futures::{StreamExt, TryStreamExt, stream};

use super::BlobSink;
use crate::sink::replacements::has_blob;

impl BlobSink {
    /// The table's rows that have a BLOB in at least one of the columns that this sink fills.
    ///
    /// Give them to [`Files::existing`](crate::source::Files::existing). Call this after
    /// [`fetch`](Self::fetch) and [`inline`](Self::inline).
    pub fn existing_values(&self) -> impl ExistingValues + use<> {
        StoredValues {
            table: self.settings.table.clone(),
            blobs: self.settings.columns.iter().map(|column| column.target.clone()).collect(),
            has_row_kinds: self.settings.row_kind.is_some(),
        }
    }
}

#[derive(Debug)]
struct StoredValues {
    table: Table,
    blobs: Vec<String>,
    has_row_kinds: bool,
}

#[async_trait]
impl ExistingValues for StoredValues {
    async fn read(
        &self,
        column: &str,
        version: Option<i64>,
    ) -> Result<(i64, ValueBatches), BoxError> {
        let table = self.table.load().await?;
        if self.has_row_kinds
            || table.as_ref().is_some_and(|it| it.schema().options().contains_key("rowkind.field"))
        {
            return Err("it would leave out the rows that delete a key; drop it".into());
        }
        if table.is_none() {
            return Ok((0, stream::empty().boxed()));
        }
        let column = column.to_owned();
        let scan = Scan::open(&self.table).await?;
        let errors = self.blobs.iter().map(|blob| SideColumn::Error.field(blob).name().clone());
        let errors = errors.filter_map(|name| column::position(scan.schema(), &name));
        let errors: Vec<_> = errors.map(|at| scan.schema().field(at).name().clone()).collect();
        let scan = scan.project([&column].into_iter().chain(&self.blobs).chain(&errors))?;
        let blobs = scan.blob_columns();
        if blobs.contains(&0) {
            return Err(format!("the table holds `{column}` as a BLOB; name another column").into());
        }
        let latest = scan.latest().await?.id;
        let mut id = version.unwrap_or(latest);
        if id > 0 && matches!(scan.snapshot(id).await, Err(ReadError::Expired { .. })) {
            tracing::warn!(
                "snapshot {id}, with which this job began, is gone; it now skips the values that \
                 snapshot {latest} holds"
            );
            id = latest;
        }
        let parts = stream::iter(scan.plan_whole(id).await?);
        let chunks = parts.map(move |part| scan.read(&part)).try_flatten();
        let held = move |chunk: Result<Chunk, ReadError>| {
            let (rows, _) = chunk?;
            let is_held = |row| {
                blobs.iter().any(|&blob| has_blob(rows.column(blob), row))
                    || errors.iter().any(|name| is_erased(&rows, name, row))
            };
            let is_held: Vec<_> = (0..rows.num_rows()).map(is_held).collect();
            Ok(filter(rows.column(0), &BooleanArray::from(is_held))?)
        };
        Ok((id, chunks.map(held).boxed()))
    }
}

/// An erased row counts as held, so that the next list does not bring its BLOB back.
fn is_erased(rows: &RecordBatch, error_column: &str, row: usize) -> bool {
    let errors = rows.column_by_name(error_column).and_then(|it| it.as_string_opt::<i32>());
    let text = errors.filter(|errors| errors.is_valid(row)).map_or("", |errors| errors.value(row));
    ErrorLine::all_in(text).any(|line| line.code == Reason::Erased.as_str())
}
