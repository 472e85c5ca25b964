//! Applies an edit to a batch of rows.

use std::cmp::Ordering;

use arrow_array::{ArrayRef, BooleanArray, RecordBatch};
use arrow_ord::ord::make_comparator;
use arrow_schema::SortOptions;
use arrow_select::interleave::interleave;
use arrow_select::nullif::nullif;

use super::columns::fixed_columns;
use super::{Chosen, Edit};
use crate::read::stored::identify;
use crate::{ReadError, StoredRows, TableScan, find_column};

/// An edit, fitted to a table's columns.
pub(super) struct EditPlan {
    pub edit: Edit,
    /// The columns that are read: those of the partition, those that are set, and then the others.
    pub scan: TableScan,
    /// The positions of the second kind.
    sets: std::ops::Range<usize>,
}

/// A batch after the edit.
pub(super) struct Applied {
    pub rows: RecordBatch,
    /// The positions of the rows that have changed, or are to be deleted.
    pub changed: Vec<usize>,
}

impl EditPlan {
    /// `whole` has all columns.
    pub fn new(whole: &TableScan, edit: Edit) -> Result<Self, ReadError> {
        let (table, sets) = (whole.definition(), edit.sets.as_deref().unwrap_or_default());
        whole.check_editable(edit.sets.as_deref())?;
        let names = table.partition_keys().iter().chain(sets).chain(&edit.reads);
        // Only a column that the oldest files have gives the number of their rows.
        let mut oldest =
            (0..whole.schema().fields().len()).filter(|at| !whole.blob_columns().contains(at));
        let oldest = oldest.next().map(|at| whole.schema().field(at).name());
        let names =
            names.chain(table.primary_keys()).chain(oldest.filter(|_| edit.reads.is_empty()));
        let scan = whole.clone().with_row_ids().project(names)?;
        let start = table.partition_keys().len();
        Ok(Self { sets: start..start + sets.len(), scan, edit })
    }

    pub fn deletes(&self) -> bool {
        self.edit.sets.is_none()
    }

    /// The ids of the columns that it sets.
    pub fn field_ids(&self) -> impl Iterator<Item = (i32, &str)> {
        self.scan.fields()[self.sets.clone()].iter().map(|field| (field.id(), field.name()))
    }

    pub fn apply(&self, stored: &StoredRows) -> Result<Applied, ReadError> {
        let chosen = (self.edit.choose)(stored).map_err(ReadError::Edit)?;
        // A hidden version of a key cannot be told from the current one, and may as well change.
        let stays = |row: usize| !stored.are_current[row] && !self.scan.has_primary_key();
        let Chosen { rows: mut changed, values } = chosen;
        if self.deletes() || changed.is_empty() {
            changed.retain(|row| !stays(*row));
            return Ok(Applied { rows: stored.rows.clone(), changed });
        }
        let (schema, mut columns, count) = stored.rows.clone().into_parts();
        let mut sources: Vec<_> = (0..count).map(|row| (0, row)).collect();
        for (old, new) in columns[self.sets.clone()].iter().zip(&values) {
            let compare = make_comparator(old, new, SortOptions::default())?;
            for (nth, row) in changed.iter().copied().enumerate() {
                if sources[row].0 == 0 && !stays(row) && compare(row, nth) != Ordering::Equal {
                    sources[row] = (1, nth);
                }
            }
        }
        changed.retain(|row| sources[*row].0 == 1);
        for (old, new) in columns[self.sets.clone()].iter_mut().zip(values) {
            *old = match changed.len() {
                0 => continue,
                all if all == count => new,
                _ => interleave(&[old, &new], &sources)?,
            };
        }
        Ok(Applied { rows: RecordBatch::try_new(schema, columns)?, changed })
    }

    /// The columns of an append table's layer.
    pub fn layer_of(&self, rows: &RecordBatch) -> Result<RecordBatch, ReadError> {
        Ok(rows.project(&Vec::from_iter(0..self.sets.end))?)
    }

    /// Edits versions of keys that have all the table's columns, and gives those to make tombstones.
    pub fn apply_to_versions(
        &self,
        all: RecordBatch,
    ) -> Result<(RecordBatch, Vec<usize>), ReadError> {
        let own = self.scan.schema().fields().iter();
        let own = own.map(|field| find_column("table", all.schema_ref(), field.name()));
        let own = own.collect::<Result<Vec<_>, _>>()?;
        let rows = all.project(&own)?;
        let (names, are_current) = (identify(&self.scan, &rows, 0)?, vec![false; rows.num_rows()]);
        let Applied { rows, changed } = self.apply(&StoredRows { rows, names, are_current })?;
        let (schema, mut columns, count) = all.into_parts();
        if !self.deletes() {
            self.sets.clone().for_each(|at| columns[own[at]] = rows.column(at).clone());
            return Ok((RecordBatch::try_new(schema, columns)?, Vec::new()));
        }
        // An erasure does not look at tombstones, so they must keep nothing.
        let mut is_deleted = vec![false; count];
        changed.iter().for_each(|row| is_deleted[*row] = true);
        let (is_deleted, fixed) =
            (BooleanArray::from(is_deleted), fixed_columns(self.scan.definition()));
        for (field, column) in schema.fields().iter().zip(&mut columns) {
            if field.is_nullable() && !fixed.contains(field.name()) {
                *column = nullif(column, &is_deleted)? as ArrayRef;
            }
        }
        Ok((RecordBatch::try_new(schema, columns)?, changed))
    }
}
