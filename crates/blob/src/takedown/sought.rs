//! The values that a user has named to choose rows by.

use std::collections::HashMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use arrow_array::ArrayRef;
use arrow_schema::Field;
use blobflow_columns::column::ColumnError;
use blobflow_columns::convert::convert;

use super::{Digest, ValueColumn, ValueKind};
use crate::arrays;

/// Some values of one column, and which of them a row has had.
pub struct SoughtValues {
    /// The column.
    pub column: ValueColumn,
    values: HashMap<Digest, (String, AtomicBool)>,
}

impl SoughtValues {
    /// Converts `values` as a list's cells would be, so that `007` finds a BIGINT 7.
    pub fn new(field: &Field, kind: ValueKind, values: &[ArrayRef]) -> Result<Self, ColumnError> {
        let (column, mut all) = (ValueColumn::new(field, kind), HashMap::new());
        let stored = Field::new(field.name(), arrays::shape(field).2.data_type().clone(), true);
        for values in values {
            let add =
                |_, value, text: &str| drop(all.insert(value, (text.to_owned(), false.into())));
            let values = convert(arrays::elements(values), &stored)?;
            column.visit(&values, add).map_err(ColumnError::at(field.name()))?;
        }
        Ok(Self { column, values: all })
    }

    /// Adds values whose text is not known.
    pub fn add(&mut self, values: Vec<Digest>) {
        self.values.extend(values.into_iter().map(|value| (value, Default::default())));
    }

    /// All of them, in no order.
    pub fn all(&self) -> impl ExactSizeIterator<Item = Digest> {
        self.values.keys().copied()
    }

    /// Whether this is one of them.
    pub fn has(&self, value: &Digest) -> bool {
        self.values.contains_key(value)
    }

    /// Notes that a row has this value, and tells whether it is one of them.
    pub fn see(&self, value: Digest) -> bool {
        self.values.get(&value).inspect(|(_, seen)| seen.store(true, Relaxed)).is_some()
    }

    /// Takes it that no row has had any.
    pub fn forget_sightings(&self) {
        self.values.values().for_each(|(_, seen)| seen.store(false, Relaxed));
    }

    /// Whether a row has had any.
    pub fn has_matched(&self) -> bool {
        self.values.values().any(|(_, seen)| seen.load(Relaxed))
    }

    /// Those that no row has had so far, sorted.
    pub fn unmatched(&self) -> Vec<String> {
        let unseen = self.values.values().filter(|(_, seen)| !seen.load(Relaxed));
        let mut texts: Vec<_> = unseen.map(|(text, _)| text.clone()).collect();
        texts.sort_unstable();
        texts
    }
}
