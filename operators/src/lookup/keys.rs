//! A stream's join keys in the table's types, and routing by them.

use std::sync::Arc;

use arrow_array::{ArrayRef, BooleanArray, RecordBatch};
use arrow_cast::{can_cast_types, cast};
use arrow_schema::{ArrowError, DataType};
use arrow_select::nullif::nullif;
use blobflow_columns::batch::row_keys;
use blobflow_runtime::{Route, TaskError};
use blobflow_table::{ReadError, find_column};

use crate::router::rows::split;

/// The stream's key columns, each with the type of the table's column.
#[derive(Clone, Debug)]
pub(super) struct StreamKeys(pub Arc<[(String, DataType)]>);

impl StreamKeys {
    /// Casts a batch's keys to the table's types. A value that does not fit becomes NULL, and so
    /// matches nothing.
    pub fn of(&self, batch: &RecordBatch) -> Result<Vec<ArrayRef>, ReadError> {
        let convert = |(name, wanted): &(String, DataType)| {
            let column = batch.column(find_column("stream", batch.schema_ref(), name)?);
            let column = match column.data_type() {
                DataType::Dictionary(_, values) => cast(column, values)?,
                _ => column.clone(),
            };
            if !are_comparable(column.data_type(), wanted) {
                return Err(ReadError::key_type(name, column.data_type(), wanted));
            }
            Ok(cast_exactly(column, wanted)?)
        };
        self.0.iter().map(convert).collect()
    }
}

/// Sends each row to the task whose index holds its key.
impl Route<RecordBatch> for StreamKeys {
    fn route(
        &mut self,
        _sender: usize,
        batches: Vec<RecordBatch>,
        targets: &mut [Vec<RecordBatch>],
    ) -> Result<(), TaskError> {
        for batch in batches {
            let keys = row_keys(&self.of(&batch)?)?;
            split(&batch, targets, |row| keys.row(row).data())?;
        }
        Ok(())
    }
}

/// Whether keys of these types may be joined. Arrow would also cast an integer to a date, say,
/// where a match would mean nothing.
fn are_comparable(found: &DataType, wanted: &DataType) -> bool {
    let kinds = [DataType::is_numeric, DataType::is_temporal, DataType::is_binary];
    let related = found == wanted
        || found.is_null()
        || found.is_string()
        || wanted.is_string()
        || kinds.iter().any(|is_kind| is_kind(found) && is_kind(wanted));
    related && can_cast_types(found, wanted)
}

/// Casts, and makes each value that was rounded NULL. A plain cast would let 1.5 match 1.
fn cast_exactly(column: ArrayRef, wanted: &DataType) -> Result<ArrayRef, ArrowError> {
    let found = column.data_type().clone();
    let converted = cast(&column, wanted)?;
    let may_round = found != *wanted
        && (found.is_numeric() || found.is_temporal())
        && !wanted.is_string()
        && !(found.is_integer() && wanted.is_integer());
    if !may_round {
        return Ok(converted);
    }
    let (before, after) = (row_keys(&[column])?, row_keys(&[cast(&converted, &found)?])?);
    let changed = before.iter().zip(&after).map(|(a, b)| Some(a.data() != b.data()));
    nullif(&converted, &changed.collect::<BooleanArray>())
}
