//! Keeps the samples of rows that were erased after they went into a draft from being published.
//!
//! Each row that an export lists in a draft has a hidden last column with the name by which a
//! table's record of takedowns knows it.

use std::collections::HashSet;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::Decimal128Type;
use arrow_array::{Decimal128Array, RecordBatch};
use arrow_schema::{ArrowError, Field};
use arrow_select::filter::filter_record_batch;
use blobflow_blob::Takedowns;
use blobflow_blob::takedown::Digest;
use blobflow_runtime::TaskError;
use blobflow_storage::DraftReader;

use crate::sample::Sample;
use crate::{index, takedowns};

/// The field metadata that marks the hidden column. Its value is the export's snapshot.
const ROW_OF: &str = "blobflow.row_of_snapshot";

/// Gives the rows of `samples`, which share a batch, the hidden column.
pub fn name_rows(
    samples: &mut [Sample],
    names: impl Iterator<Item = Digest>,
    snapshot: i64,
) -> Result<(), ArrowError> {
    let Some((rows, _)) = samples.first().and_then(|sample| sample.row.clone()) else {
        return Ok(());
    };
    let names = Decimal128Array::from_iter_values(names.map(|name| name.0.cast_signed()));
    let field = Field::new("", arrow_array::Array::data_type(&names).clone(), true);
    let field = field.with_metadata([(ROW_OF.to_owned(), snapshot.to_string())].into());
    let rows =
        Arc::new(index::batch_of(index::columns_of(&rows).chain([(field, Arc::new(names) as _)]))?);
    samples.iter_mut().flat_map(|sample| &mut sample.row).for_each(|row| row.0 = rows.clone());
    Ok(())
}

/// The snapshot that listed rows were read from, if they have the hidden column.
pub(crate) fn snapshot_of(rows: &RecordBatch) -> Option<i64> {
    rows.schema_ref().fields().last()?.metadata().get(ROW_OF)?.parse().ok()
}

/// Takes the hidden column away, and tells for each row whether it is taken down.
fn judge(rows: &mut RecordBatch, takedowns: &Takedowns) -> Result<Vec<bool>, ArrowError> {
    let Some(snapshot) = snapshot_of(rows) else { return takedowns.erased_nameless_rows(rows) };
    let mut erased = takedowns.erased_rows(rows)?;
    let names = rows.remove_column(rows.num_columns() - 1);
    let damaged = || ArrowError::SchemaError("a draft's row names have the wrong type".into());
    let names = names.as_primitive_opt::<Decimal128Type>().ok_or_else(damaged)?;
    for (erased, name) in erased.iter_mut().zip(names.values()) {
        *erased |= takedowns.has_row(Digest(name.cast_unsigned()), snapshot);
    }
    Ok(erased)
}

/// Calls `visit` with each batch of a draft's rows, as they are to be published.
pub(crate) fn for_each_batch(
    draft: DraftReader,
    takedowns: &Takedowns,
    mut visit: impl FnMut(RecordBatch) -> Result<(), TaskError>,
) -> Result<(), TaskError> {
    index::for_each_batch(draft, |mut rows| {
        let stays: Vec<_> = judge(&mut rows, takedowns)?.into_iter().map(|it| !it).collect();
        visit(filter_record_batch(&rows, &stays.into())?)
    })
}

/// The same for a download's index, which goes on listing the rows that are taken down.
pub(crate) fn for_each_marked_batch(
    draft: DraftReader,
    takedowns: &Takedowns,
    mut visit: impl FnMut(RecordBatch) -> Result<(), TaskError>,
) -> Result<(), TaskError> {
    index::for_each_batch(draft, |mut rows| {
        let erased = judge(&mut rows, takedowns)?;
        visit(if erased.contains(&true) { takedowns::marked(&rows, &erased.into())? } else { rows })
    })
}

/// What a draft holds that is taken down.
#[derive(Default)]
pub(crate) struct Withdrawn {
    /// The keys of its samples.
    pub keys: HashSet<String>,
    /// How many skipped rows.
    pub skipped: u64,
}

impl Withdrawn {
    pub fn among(draft: DraftReader, takedowns: &Takedowns) -> Result<Self, TaskError> {
        let mut all = Self::default();
        if takedowns.is_empty() {
            return Ok(all);
        }
        index::for_each_batch(draft, |mut rows| {
            let erased = judge(&mut rows, takedowns)?;
            let rows = filter_record_batch(&rows, &erased.into())?;
            let samples = index::samples_in(&rows)?;
            let keys = samples.column_by_name(index::KEY).and_then(|it| it.as_string_opt::<i32>());
            all.keys.extend(keys.into_iter().flatten().flatten().map(str::to_owned));
            all.skipped += (rows.num_rows() - samples.num_rows()) as u64;
            Ok(())
        })?;
        Ok(all)
    }

    /// Whether the file of this name belongs to one of the samples.
    pub fn has_file(&self, name: &str) -> bool {
        self.keys.contains(index::key_in(name))
    }
}
