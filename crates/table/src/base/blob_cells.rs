//! BLOB columns as a scan gives them.

use arrow_array::ArrayRef;
use arrow_array::cast::AsArray;
use blobflow_blob::{BlobValue, Descriptor, arrays};
use paimon::spec::{DataField, DataType, TableSchema};

use crate::{ReadError, ResolveError};

/// Whether a column is `BLOB`, `ARRAY<BLOB>` or `MAP<K, BLOB>`.
pub fn holds_blobs(column: &DataType) -> bool {
    let element = match column {
        DataType::Array(array) => array.element_type(),
        DataType::Map(map) => map.value_type(),
        scalar => scalar,
    };
    matches!(element, DataType::Blob(_))
}

/// Whether a column's bytes are in the table's `.blob` files or packs. A column of descriptors that
/// point elsewhere is stored like a plain one.
pub(crate) fn has_blob_files(table: &TableSchema, column: &DataField) -> bool {
    holds_blobs(column.data_type())
        && !table.core_options().blob_descriptor_fields().contains(column.name())
}

/// A row's value in a BLOB column that a scan has read.
pub fn descriptors(column: &ArrayRef, row: usize) -> Result<BlobValue<Descriptor>, ReadError> {
    let (stored, mut failure) = (arrays::elements(column).as_binary::<i64>(), None);
    let value = arrays::positions(column, row)?.filter_map(|_, at| {
        Descriptor::from_bytes(stored.value(at)).map_err(|error| failure = Some(error)).ok()
    });
    failure.map_or(Ok(value), |error| Err(ResolveError::from(error).into()))
}
