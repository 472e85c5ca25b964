//! The columns that an existing table expects of the sink's input.

use arrow_schema::SchemaRef;
use blobflow_table::{TableError, holds_blobs};

use super::BlobSink;

impl BlobSink {
    /// The table's columns other than BLOBs, or `None` if it does not exist yet.
    ///
    /// Give them to [`Files::fit_to`](crate::source::Files::fit_to), so that a value which the
    /// sink would refuse becomes a bad record.
    pub async fn table_columns(&self) -> Result<Option<SchemaRef>, TableError> {
        let address = &self.settings.table;
        let Some(table) = address.load().await? else { return Ok(None) };
        let mut plain = table.schema().fields().to_vec();
        plain.retain(|field| !holds_blobs(field.data_type()));
        let schema = paimon::arrow::build_target_arrow_schema(&plain);
        let schema = schema.map_err(address.fault("read the schema of"))?;
        Ok(Some(schema))
    }
}
