//! Converts between a user's structs and Arrow batches, with `serde_arrow`.

use std::any::type_name;
use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_schema::{FieldRef, Schema, SchemaRef};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_arrow::schema::{SchemaLike, TracingOptions};

/// Why a struct and a batch do not fit each other.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct StructError(String);

/// A column for each field of `T`. Only an `Option` can be NULL.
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
    let options = TracingOptions::new()
        .map_as_struct(false)
        .enums_without_data_as_strings(true)
        .strings_as_large_utf8(false)
        .sequence_as_large_list(false);
    let fields = Vec::<FieldRef>::from_type::<T>(options).map_err(|error| {
        let name = type_name::<T>();
        StructError(format!(
            "`{name}` gives no columns: {error}; use a struct whose fields have fixed types"
        ))
    })?;
    Ok(Arc::new(Schema::new(fields)))
}

pub(super) fn to_batch<T: Serialize>(
    schema: &Schema,
    structs: &[T],
) -> Result<RecordBatch, StructError> {
    serde_arrow::to_record_batch(schema.fields(), &structs).map_err(misfit::<T>)
}

pub(super) fn from_batch<T: DeserializeOwned>(rows: &RecordBatch) -> Result<Vec<T>, StructError> {
    serde_arrow::from_record_batch(rows).map_err(misfit::<T>)
}

fn misfit<T>(error: serde_arrow::Error) -> StructError {
    StructError(format!(
        "cannot convert between `{}` and a row: {error}; give each field its column's name and \
         type, in an `Option` if it can be NULL",
        type_name::<T>()
    ))
}
