//! The values that the sink's table holds.

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, BooleanArray, RecordBatch};
use arrow_select::filter::filter;
use blobflow_blob::{ErrorLine, SideColumn, arrays};
use blobflow_columns::column;
use blobflow_fetch::Reason;
use blobflow_lists::{ExistingValues, ValueBatches};
use blobflow_runtime::{BoxError, async_trait};
use blobflow_table::{Chunk, ReadError, Table, TableScan};
use futures::{StreamExt, TryStreamExt, stream};

use super::BlobSink;
use crate::sink::base::settings::SinkSettings;

impl BlobSink {
    /// The table's rows that have a BLOB in at least one of the columns that this sink fills, or a
    /// dead link that a retry may fill.
    ///
    /// Give them to [`Files::existing`](blobflow_lists::Files::existing). Call this after
    /// [`fetch`](Self::fetch) and [`inline`](Self::inline).
    pub fn existing_values(&self) -> impl ExistingValues + use<> {
        let SinkSettings { fetch, row_kind, recorded_row_kind, input, .. } = &self.settings;
        let recorded = recorded_row_kind.as_ref().zip(input.as_ref());
        StoredValues {
            table: self.table.clone(),
            blobs: fetch.pairs().map(|(_, blob)| blob.to_owned()).collect(),
            has_row_kinds: row_kind.is_some()
                || recorded.is_some_and(|(name, input)| column::position(input, name).is_some()),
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
        let scan = TableScan::open(&self.table).await?;
        // An upsert of the same key replaces a dead link's row. Any other row would stand beside it.
        let replaces_dead_rows =
            matches!(scan.definition().primary_keys(), [key] if column::is_same(key, &column));
        let named = match &self.blobs[..] {
            [] => scan
                .blob_columns()
                .iter()
                .map(|at| scan.schema().field(*at).name().clone())
                .collect(),
            named => named.to_vec(),
        };
        let errors = named.iter().map(|blob| SideColumn::Error.field(blob).name().clone());
        let errors = errors.filter_map(|name| column::position(scan.schema(), &name));
        let errors: Vec<_> = errors.map(|at| scan.schema().field(at).name().clone()).collect();
        let scan = scan.project([&column].into_iter().chain(&named).chain(&errors))?;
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
                    || errors
                        .iter()
                        .flat_map(|name| reasons(&rows, name, row))
                        .any(|code| !replaces_dead_rows || code == Reason::Erased.as_str())
            };
            let is_held: Vec<_> = (0..rows.num_rows()).map(is_held).collect();
            Ok(filter(rows.column(0), &BooleanArray::from(is_held))?)
        };
        Ok((id, chunks.map(held).boxed()))
    }
}

/// Whether a cell of a BLOB column holds bytes: in a collection, for at least one element.
fn has_blob(column: &ArrayRef, row: usize) -> bool {
    arrays::positions(column, row).is_ok_and(|value| value.elements().next().is_some())
}

fn reasons<'a>(
    rows: &'a RecordBatch,
    error_column: &str,
    row: usize,
) -> impl Iterator<Item = &'a str> {
    let errors = rows.column_by_name(error_column).and_then(|it| it.as_string_opt::<i32>());
    let text = errors.filter(|errors| errors.is_valid(row)).map_or("", |errors| errors.value(row));
    ErrorLine::all_in(text).map(|line| line.code)
}
