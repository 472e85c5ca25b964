//! The sink's table, before the job starts.

use arrow_schema::{DataType, Field, Schema, SchemaRef};
use blobflow_blob::arrays;
use blobflow_columns::column;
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

    /// The columns that the sink takes from its input, or `None` if the table does not exist yet.
    ///
    /// They are the table's columns without those that the sink fills, and with the sources of its
    /// BLOBs and the row kind. A source with no schema of its own can decode to them.
    pub async fn input_columns(&self) -> Result<Option<SchemaRef>, TableError> {
        let (settings, address) = (&self.settings, &self.settings.table);
        let Some(table) = address.load().await? else { return Ok(None) };
        let stored = paimon::arrow::build_target_arrow_schema(table.schema().fields());
        let stored = stored.map_err(address.fault("read the schema of"))?;
        let (mut filled, mut consumed) = (Vec::new(), Vec::new());
        for setting in &settings.columns {
            let Ok((_, blob)) = column::find(&stored, &setting.target) else { continue };
            let sides = settings.side_columns(setting, arrays::shape(blob).0);
            filled.extend(sides.into_iter().map(|side| side.field(blob.name())));
            filled.extend(settings.transform_of(setting).iter().flat_map(|it| it.fields(blob)));
            consumed.push(blob.clone().with_name(&setting.source).with_nullable(true));
        }
        consumed
            .extend(settings.row_kind.iter().map(|name| Field::new(name, DataType::Utf8, true)));
        let has = |all: &[Field], name: &str| all.iter().any(|it| column::is_same(it.name(), name));
        let plain = stored.fields().iter().zip(table.schema().fields());
        let plain =
            plain.filter(|(field, it)| !holds_blobs(it.data_type()) && !has(&filled, field.name()));
        let mut fields: Vec<_> = plain.map(|(field, _)| Field::clone(field)).collect();
        for field in consumed {
            if !has(&fields, field.name()) {
                fields.push(field);
            }
        }
        Ok(Some(Schema::new(fields).into()))
    }
}
