//! Removes rows.

use std::path::PathBuf;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{ArrayRef, Int64Array, RecordBatch};
use blobflow_blob::takedown::{SoughtValues, ValueKind};
use blobflow_blob::{Descriptor, SOURCE_OPTION};
use blobflow_columns::column::{self, ColumnError};
use blobflow_lists::{RowFilter, blob_stand_in};
use blobflow_table::{Chosen, Edit, Editor, StoredRows, Table, TableScan, find_column};
use serde::Serialize;

use super::edit_error;
use crate::jobs::error::Error;
use crate::jobs::values::{Values, shown};

/// What `blobflow delete` does. An append table gets deletion vectors, and a primary-key table
/// tombstones.
///
/// Older snapshots still show the rows, and a later job may add them again. Their bytes go with a
/// [`Compact`](crate::upkeep::Compact) of the BLOBs and an expiry. To take bytes down for good, use
/// [`Erase`](crate::upkeep::Erase), which reaches deleted rows too.
///
/// ```no_run
/// use blobflow::{curate::Delete, table::Table};
///
/// # async fn run() -> Result<(), Box<dyn std::error::Error>> {
/// let delete = Delete::by_column(Table::new("lake", "images")?, "id").values(["3", "7"]);
/// println!("{} rows would go", delete.dry_run(true).run(|_done, _total| {}).await?.rows);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Delete {
    table: Table,
    filter: Option<RowFilter>,
    values: Values,
    dry_run: bool,
}

/// What a [`Delete`] did, or in a dry run would do.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Deletion {
    /// The rows that were deleted.
    pub rows: u64,
    /// How many of the values match no row.
    pub unmatched: u64,
    /// Those values, sorted. A URL's password or signature is masked.
    pub unmatched_values: Vec<String>,
    /// Its last snapshot, if it deleted any.
    pub snapshot: Option<i64>,
}

impl Delete {
    /// Deletes the rows that match a condition.
    pub fn matching(table: Table, filter: RowFilter) -> Self {
        Self { table, filter: Some(filter), values: Values::default(), dry_run: false }
    }

    /// Deletes the rows whose `column` has one of the [values](Self::values). An ARRAY or MAP matches
    /// if any of its elements does.
    pub fn by_column(table: Table, column: impl Into<String>) -> Self {
        Self { table, filter: None, values: Values::of(column.into()), dry_run: false }
    }

    /// Adds values, written as a CSV would have them.
    pub fn values(mut self, values: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        self.values.add(values);
        self
    }

    /// Takes values from a list: a `.txt` file with one on each line, or any other format with a
    /// column of that name.
    pub fn values_in(mut self, list: impl Into<PathBuf>) -> Self {
        self.values.lists.push(list.into());
        self
    }

    /// Counts what would go, and changes nothing.
    pub fn dry_run(self, dry_run: bool) -> Self {
        Self { dry_run, ..self }
    }

    /// Deletes the rows. `progress` gets the rows that it has looked at, and their total.
    pub async fn run(&self, progress: impl Fn(u64, u64) + Send + Sync) -> Result<Deletion, Error> {
        let scan = TableScan::open(&self.table).await?.with_row_ids();
        let (edit, sought) = match &self.filter {
            Some(filter) => (by_condition(&scan, filter.clone())?, None),
            None => self.by_values(&scan).await.map(|(edit, sought)| (edit, Some(sought)))?,
        };
        let (editor, mut done) = (Editor::new(&self.table), Deletion::default());
        // Only a merge of a primary-key table's files tells its rows from their old versions.
        if self.dry_run || scan.has_primary_key() {
            done.rows = editor.count(&edit, &progress).await.map_err(edit_error)?;
        }
        if !self.dry_run && (done.rows > 0 || !scan.has_primary_key()) {
            let edited = editor.run(&edit, &progress).await.map_err(edit_error)?;
            (done.rows, done.snapshot) =
                (if scan.has_primary_key() { done.rows } else { edited.rows }, edited.snapshot);
        }
        let unmatched_values = shown(&sought.map(|it| it.unmatched()).unwrap_or_default());
        Ok(Deletion { unmatched: unmatched_values.len() as u64, unmatched_values, ..done })
    }

    async fn by_values(&self, scan: &TableScan) -> Result<(Edit, Arc<SoughtValues>), Error> {
        let at = find_column("table", scan.schema(), &self.values.column)?;
        let (field, options) = (scan.schema().field(at), scan.definition().options());
        if scan.blob_columns().contains(&at) {
            return Err(ColumnError::new(
                field.name(),
                "it holds BLOBs; name an id, a URL or a hash",
            )
            .into());
        }
        let urls = options.iter().filter(|it| it.0.starts_with(SOURCE_OPTION)).map(|it| it.1);
        let values = self.values.read(&self.table.storage()).await?;
        let sought =
            Arc::new(SoughtValues::new(field, ValueKind::of(field.name(), urls), &values)?);
        let (name, values) = (field.name().clone(), sought.clone());
        let edit =
            Edit::delete(vec![name.clone()], move |StoredRows { rows, are_current, .. }| {
                let mut chosen = Chosen::default();
                values.column.visit(
                    rows.column(rows.schema_ref().index_of(&name)?),
                    |row, value, _| {
                        let matches =
                            if are_current[row] { values.see(value) } else { values.has(&value) };
                        chosen
                            .rows
                            .extend((matches && chosen.rows.last() != Some(&row)).then_some(row));
                    },
                )?;
                Ok(chosen)
            });
        Ok((edit, sought))
    }
}

fn by_condition(scan: &TableScan, filter: RowFilter) -> Result<Edit, Error> {
    let (schema, name) = (scan.schema(), |at: usize| scan.schema().field(at).name().clone());
    let blobs: Vec<_> = scan.blob_columns().into_iter().map(name).collect();
    let reads =
        filter.columns().iter().filter_map(|it| column::position(schema, it)).map(name).collect();
    let matches = move |rows: &RecordBatch| {
        let mut columns = Vec::new();
        for (field, values) in rows.schema_ref().fields().iter().zip(rows.columns()) {
            let is_scalar_blob = blobs.contains(field.name()) && !values.data_type().is_nested();
            columns.push((
                field.name(),
                if is_scalar_blob { blob_stand_in(sizes(values))? } else { values.clone() },
                true,
            ));
        }
        Ok::<_, Error>(filter.matches(&RecordBatch::try_from_iter_with_nullable(columns)?)?)
    };
    matches(&RecordBatch::new_empty(schema.clone()))?;
    Ok(Edit::delete(reads, move |stored| {
        Ok(Chosen {
            rows: matches(&stored.rows)?.values().set_indices().collect(),
            values: Vec::new(),
        })
    }))
}

fn sizes(descriptors: &ArrayRef) -> ArrayRef {
    let size =
        |stored| Descriptor::parts_of(stored).ok().and_then(|it| it.2).unwrap_or(0).cast_signed();
    Arc::new(descriptors.as_binary::<i64>().iter().map(|it| it.map(size)).collect::<Int64Array>())
}
