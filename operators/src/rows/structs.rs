//! Converts between a user's structs and Arrow batches, with `serde_arrow`.

use std::any::type_name;
use std::fmt::Display;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{ArrayRef, RecordBatch, StructArray};
use arrow_schema::{ArrowError, DataType, Field, FieldRef, Fields, Schema, SchemaRef};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_arrow::schema::{SchemaLike, TracingOptions};

use super::reshape::{reshape, with_bytes, with_timestamps};

/// Why a struct and a batch do not fit each other.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct StructError(String);

/// A column for each field of `T`. Only an `Option` can be NULL.
///
/// At any depth, a `Vec<u8>` is `Binary`, and a `SystemTime` is a timestamp in UTC that keeps whole
/// microseconds.
///
/// ```
/// #[derive(serde::Deserialize)]
/// struct Link {
///     url: String,
/// }
/// assert_eq!(blobflow::rows::schema_of::<Link>()?.field(0).name(), "url");
/// # Ok::<(), blobflow::rows::StructError>(())
/// ```
pub fn schema_of<T: DeserializeOwned>() -> Result<SchemaRef, StructError> {
    Ok(Arc::new(Schema::new(StructColumns::of::<T>()?.in_arrow)))
}

/// The columns of one type of struct.
#[derive(Clone, Default)]
pub(crate) struct StructColumns {
    /// As serde writes and reads them, with a struct for each time.
    in_serde: Fields,
    in_arrow: Fields,
}

impl StructColumns {
    pub(crate) fn of<T: DeserializeOwned>() -> Result<Self, StructError> {
        let options = TracingOptions::new()
            .map_as_struct(false)
            .enums_without_data_as_strings(true)
            .strings_as_large_utf8(false)
            .sequence_as_large_list(false);
        let traced = Vec::<FieldRef>::from_type::<T>(options).map_err(|error| {
            let name = type_name::<T>();
            StructError(format!(
                "`{name}` gives no columns: {error}; use a struct whose fields have fixed types"
            ))
        })?;
        let in_serde = retyped(&traced, with_bytes);
        Ok(Self { in_arrow: retyped(&in_serde, with_timestamps), in_serde })
    }

    pub(crate) fn to_batch<T: Serialize>(&self, structs: &[T]) -> Result<RecordBatch, StructError> {
        let rows = serde_arrow::to_record_batch(&self.in_serde, &structs).map_err(misfit::<T>)?;
        reshaped(rows, &self.in_arrow).map_err(misfit::<T>)
    }

    pub(super) fn to_structs<T: DeserializeOwned>(
        &self,
        rows: RecordBatch,
    ) -> Result<Vec<T>, StructError> {
        let rows = reshaped(rows, &self.in_serde).map_err(misfit::<T>)?;
        serde_arrow::from_record_batch(&rows).map_err(misfit::<T>)
    }
}

fn retyped(fields: &[FieldRef], retype: fn(&DataType) -> DataType) -> Fields {
    fields.iter().map(|it| Field::clone(it).with_data_type(retype(it.data_type()))).collect()
}

fn reshaped(rows: RecordBatch, like: &Fields) -> Result<RecordBatch, ArrowError> {
    if like.is_empty() || rows.schema_ref().fields() == like {
        return Ok(rows);
    }
    let rows: ArrayRef = Arc::new(StructArray::from(rows));
    Ok(reshape(&rows, &DataType::Struct(like.clone()))?.as_struct().into())
}

fn misfit<T>(error: impl Display) -> StructError {
    StructError(format!(
        "cannot convert between `{}` and a row: {error}; give each field its column's name and \
         type, in an `Option` if it can be NULL",
        type_name::<T>()
    ))
}
