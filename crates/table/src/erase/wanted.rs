//! The values that choose the rows to erase.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, BooleanArray, RecordBatch, StringArray};
use arrow_schema::Field;
use blobflow_blob::{SideColumn, arrays};
use blobflow_columns::batch::row_keys;
use blobflow_columns::convert::convert;

use crate::{ReadError, Scan, find_column};

pub(super) struct Wanted {
    /// As the table spells it.
    pub column: String,
    /// Each value, and whether a row has had it.
    values: HashMap<Box<[u8]>, AtomicBool>,
}

impl Wanted {
    /// Converts `values` as a list's cells would be, so that `007` finds a BIGINT 7.
    pub fn new(scan: &Scan, column: &str, values: &[ArrayRef]) -> Result<Self, ReadError> {
        let at = find_column("table", scan.schema(), column)?;
        let column = scan.schema().field(at).name().clone();
        if scan.blob_columns().contains(&at) {
            return Err(ReadError::Invalid(format!(
                "{column:?} is a BLOB column; choose rows by their id, URL or hash"
            )));
        }
        let element = arrays::shape(scan.schema().field(at)).2.data_type();
        let stored = Field::new(&column, element.clone(), true);
        let is_hash = column.ends_with(SideColumn::Sha256.field("").name());
        let mut all = HashMap::new();
        for values in values {
            let unfit = |error| ReadError::Invalid(format!("cannot look for the values: {error}"));
            let mut values = convert(arrays::elements(values), &stored).map_err(unfit)?;
            // Some tools print a hash in capitals.
            if let Some(texts) = values.as_string_opt::<i32>().filter(|_| is_hash) {
                let texts = texts.iter().map(|text| text.map(str::to_ascii_lowercase));
                values = Arc::new(texts.collect::<StringArray>());
            }
            let keys = row_keys(&[trimmed(&values)])?;
            let present = keys.iter().enumerate().filter(|(row, _)| values.is_valid(*row));
            all.extend(present.map(|(_, key)| (key.data().into(), AtomicBool::new(false))));
        }
        Ok(Self { column, values: all })
    }

    /// For each row, whether it matches. An ARRAY or MAP does if any of its elements does.
    pub fn matches_in(&self, rows: &RecordBatch) -> Result<BooleanArray, ReadError> {
        let column = rows.column(rows.schema_ref().index_of(&self.column)?);
        let keys = row_keys(&[trimmed(arrays::elements(column))])?;
        let mut matches = Vec::with_capacity(column.len());
        for row in 0..column.len() {
            let elements = arrays::positions(column, row)?;
            let hits = elements.elements().filter_map(|at| self.values.get(keys.row(*at).data()));
            matches.push(hits.inspect(|seen| seen.store(true, Relaxed)).count() > 0);
        }
        Ok(matches.into())
    }

    /// The numbers of the rows that have NULL to compare with.
    pub fn nulls_in(&self, rows: &RecordBatch) -> Result<Vec<usize>, ReadError> {
        let column = rows.column(rows.schema_ref().index_of(&self.column)?);
        Ok((0..column.len()).filter(|row| column.is_null(*row)).collect())
    }

    /// How many values no row has had so far.
    pub fn unmatched(&self) -> u64 {
        self.values.values().filter(|seen| !seen.load(Relaxed)).count() as u64
    }
}

/// A stray space, in the values or in the table, must not save a row from a takedown.
fn trimmed(values: &ArrayRef) -> ArrayRef {
    match values.as_string_opt::<i32>() {
        Some(texts) => Arc::new(texts.iter().map(|it| it.map(str::trim)).collect::<StringArray>()),
        None => values.clone(),
    }
}
