//! The sink's table, before the job starts.

use arrow_schema::{Schema, SchemaRef};
use blobflow_runtime::{BoxError, Cancelled, TaskError};
use blobflow_table::{TableError, holds_blobs};

use super::BlobSink;
use crate::sink::destination::Destination;

impl BlobSink {
    /// Creates or checks the table now, for rows with the columns `input`, as the job otherwise does
    /// when it starts. A table in a catalog then [has a folder](blobflow_table::Table::has_folder)
    /// for the job's state.
    pub async fn create_table(&self, input: &Schema) -> Result<(), BoxError> {
        self.settings.check()?;
        let destination = Destination::new(self.settings.clone());
        match destination.plan(input).await {
            Ok(_) => Ok(()),
            Err(TaskError::Failed(cause)) => Err(cause),
            Err(_) => Err(Cancelled.into()),
        }
    }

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
