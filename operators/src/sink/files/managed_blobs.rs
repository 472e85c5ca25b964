//! BLOBs in a primary-key table: rows hold descriptors that point into `.managed.blob` files, which
//! Paimon calls packs.
//!
//! The `paimon` crate would copy every BLOB into new packs. Ours are written already, so the crate
//! gets a schema in which descriptors are plain bytes, and the sink writes the sidecar file itself.

use arrow_array::RecordBatch;
use arrow_schema::{DataType, Field, Schema};
use blobflow_blob::arrays;
use blobflow_columns::batch::cast_strictly;
use blobflow_runtime::TaskError;
use blobflow_table::{Table, holds_blobs};
use paimon::arrow::{arrow_to_paimon_type, build_target_arrow_schema};

/// The positions of the BLOB columns whose bytes lie in packs.
pub(crate) fn packed_columns(table: &paimon::Table) -> Vec<usize> {
    let (fields, references) =
        (table.schema().fields(), table.schema().core_options().blob_descriptor_fields());
    let is_packed = |at: &usize| {
        holds_blobs(fields[*at].data_type()) && !references.contains(fields[*at].name())
    };
    (0..fields.len()).filter(is_packed).collect()
}

pub(crate) fn plain_table(
    address: &Table,
    table: &paimon::Table,
) -> Result<paimon::Table, TaskError> {
    let stored = build_target_arrow_schema(table.schema().fields())?;
    let mut schema = serde_json::to_value(table.schema())?;
    for index in packed_columns(table) {
        let field = stored.field(index);
        let plain = arrays::with_elements(field, DataType::Binary);
        schema["fields"][index]["type"] =
            serde_json::to_value(arrow_to_paimon_type(&plain, true)?)?;
        schema["options"][format!("fields.{}.stats-mode", field.name())] = "none".into();
    }
    Ok(address.with_schema(serde_json::from_str(&schema.to_string())?)?)
}

/// `stored` has all of the table's columns.
pub(crate) fn plain_rows(
    table: &paimon::Table,
    stored: &RecordBatch,
) -> Result<RecordBatch, TaskError> {
    let (mut fields, mut columns) = (stored.schema().fields().to_vec(), stored.columns().to_vec());
    for index in packed_columns(table) {
        let plain = arrays::with_elements(&fields[index], DataType::Binary);
        columns[index] = cast_strictly(&columns[index], &plain)?;
        fields[index] = Field::new(fields[index].name(), plain, true).into();
    }
    Ok(RecordBatch::try_new(Schema::new(fields).into(), columns)?)
}
