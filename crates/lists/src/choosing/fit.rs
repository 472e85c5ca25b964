//! Finds the rows with a value that the target table's column cannot hold.

use std::collections::BTreeMap;

use arrow_array::{ArrayRef, RecordBatch, UInt32Array};
use arrow_schema::{Field, Schema};
use arrow_select::take::take;
use blobflow_columns::column;
use blobflow_columns::convert::{convert, fits};
use blobflow_columns::secrets::without_secrets;

/// The columns that need checking: each one's index in the batch, and its field in the target.
pub(crate) struct Fit(Vec<(usize, Field)>);

impl Fit {
    /// Checks these `columns` of `schema`.
    ///
    /// Skips a column whose type cannot be converted at all. No single row is at fault there, so
    /// the sink reports it.
    pub fn new(schema: &Schema, columns: &[usize], target: Option<&Schema>) -> Self {
        let checked = columns.iter().filter_map(|&index| {
            let field = schema.field(index);
            let wanted = target?.field(column::position(target?, field.name())?);
            let (from, to) = (field.data_type(), wanted.data_type());
            let needs_check = if from == to { !wanted.is_nullable() } else { fits(from, to) };
            needs_check.then(|| (index, wanted.clone()))
        });
        Self(checked.collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The first problem of each row that has one.
    pub fn misfits(&self, batch: &RecordBatch) -> BTreeMap<usize, String> {
        let mut misfits = BTreeMap::new();
        for (index, wanted) in &self.0 {
            let values = batch.column(*index);
            if convert(values, wanted).is_ok() {
                continue;
            }
            for row in 0..values.len() {
                if let Some(problem) = problem_of(values, row, wanted) {
                    misfits.entry(row).or_insert(problem);
                }
            }
        }
        misfits
    }
}

fn problem_of(values: &ArrayRef, row: usize, wanted: &Field) -> Option<String> {
    // A slice of a list would still hold the other rows' items.
    let value = take(values, &UInt32Array::from(vec![row as u32]), None).ok()?;
    convert(&value, wanted)
        .err()
        .map(|error| format!("{:.500}", without_secrets(&error.to_string())))
}
