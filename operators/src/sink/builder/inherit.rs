//! What the sink learns from its table before the job starts.

use arrow_array::RecordBatch;
use arrow_schema::{DataType, Field, Schema, SchemaRef};
use blobflow_columns::column;
use blobflow_fetch::{Record, Transform};
use blobflow_lists::Files;
use blobflow_runtime::{BoxError, Cancelled, TaskError};
use blobflow_table::{Table, TableError, holds_blobs};
use paimon::arrow::build_target_arrow_schema;

use super::BlobSink;
use crate::sink::destination::Destination;
use crate::sink::plan::definition::record_of;
use crate::sink::plan::{PASSING_ROW_KIND, ROW_KIND_OPTION, is_after};

impl BlobSink {
    /// Takes the table's primary key, unless it has one, and settles which columns it fetches. If
    /// neither it nor the table names any, that is `default_source`.
    #[doc(hidden)]
    pub async fn inherit(mut self, default_source: Option<&str>) -> Result<Self, BoxError> {
        let (settings, mut record) = (&mut self.settings, Record::default());
        if std::mem::replace(&mut settings.has_inherited, true) {
            return Ok(self);
        }
        if let Some(table) = self.table.load().await? {
            record = record_of(table.schema(), self.table.has_rows(&table).await?);
            if settings.primary_key.is_empty() {
                settings.primary_key = table.schema().primary_keys().to_vec();
            }
        }
        let wants_none = settings.row_kind.take_if(|name| name.is_empty()).is_some();
        settings.recorded_row_kind =
            record.options.get(ROW_KIND_OPTION).filter(|_| !wants_none).cloned();
        settings.fetch.default_source = default_source.map(str::to_owned);
        settings.fetch.settle_columns(&record)?;
        Ok(self)
    }

    /// Fits `files` to the sink, and lets it read the bodies that their rows bring.
    #[doc(hidden)]
    pub async fn take_from(&mut self, files: Files) -> Result<Files, BoxError> {
        let table = self.table.load().await?;
        let record = table.map(|it| record_of(it.schema(), true)).unwrap_or_default();
        Ok(files.feeding(&mut self.settings.fetch, &record, self.table.location().as_ref())?)
    }

    /// Judges whether a new table's lists are public by these rows, besides its own first ones.
    #[doc(hidden)]
    pub fn judge_by(mut self, first_rows: Vec<RecordBatch>) -> Self {
        self.settings.fetch.first_rows = first_rows;
        self
    }

    /// Its table, and whether it adds the columns that the table lacks.
    #[doc(hidden)]
    pub fn target(&self) -> (&Table, bool) {
        (&self.table, self.settings.add_columns)
    }

    /// The names of the BLOB columns that it fills.
    #[doc(hidden)]
    pub fn blob_columns(&self) -> impl Iterator<Item = &str> {
        self.settings.fetch.pairs().map(|(_, blob)| blob)
    }

    /// The columns of URLs that its input must have.
    #[doc(hidden)]
    pub fn required_columns(&self) -> impl Iterator<Item = &str> {
        self.settings.fetch.required_sources()
    }

    /// Gets ready for a source that makes deletes of its own. Gives the columns that a delete needs,
    /// and the one for its kind. `None` without a primary key.
    #[doc(hidden)]
    pub async fn expect_deletes(&mut self) -> Result<Option<(Vec<String>, String)>, TableError> {
        let settings = &mut self.settings;
        if settings.primary_key.is_empty() {
            return Ok(None);
        }
        let options = match self.table.load().await? {
            Some(table) => table.schema().options().clone(),
            None => settings.options.iter().cloned().collect(),
        };
        // A delete without a sequence number would lose to the row that it is for.
        let sequence = options.get("sequence.field").into_iter().flat_map(|it| it.split(','));
        let key =
            settings.primary_key.iter().cloned().chain(sequence.map(|it| it.trim().to_owned()));
        let own = || settings.recorded_row_kind.clone().unwrap_or(PASSING_ROW_KIND.to_owned());
        let row_kind = options
            .get("rowkind.field")
            .unwrap_or_else(|| settings.row_kind.get_or_insert_with(own));
        Ok(Some((key.collect(), row_kind.clone())))
    }

    /// Whether it upserts, and the column of row kinds that the table remembers.
    #[doc(hidden)]
    pub fn upserts(&self) -> (bool, Option<&String>) {
        (!self.settings.primary_key.is_empty(), self.settings.recorded_row_kind.as_ref())
    }

    /// Makes the transform of a column that is given none from the recipe that the table records.
    /// `rebuild` gives `None` for a recipe that it does not know, and the job is then refused.
    pub fn rebuild_transforms<T: Transform>(
        mut self,
        rebuild: impl Fn(&str) -> Option<T> + Send + Sync + 'static,
    ) -> Self {
        self.settings.fetch.rebuild_transforms(rebuild);
        self
    }

    /// Creates or checks the table now, for rows with the columns `input`, as the job otherwise does
    /// when it starts. A table in a catalog then [has a folder](blobflow_table::Table::has_folder)
    /// for the job's state.
    pub async fn create_table(&self, input: &Schema) -> Result<(), BoxError> {
        let destination = Destination::new(self.table.clone(), self.settings.clone());
        match destination.plan(input).await {
            Ok(_) => Ok(()),
            Err(TaskError::Failed(cause)) => Err(cause),
            Err(_) => Err(Cancelled.into()),
        }
    }

    /// The table's columns other than BLOBs, or `None` if it does not exist yet.
    ///
    /// Give them to [`Files::fit_to`](blobflow_lists::Files::fit_to), so that a value which the
    /// sink would refuse becomes a bad record.
    pub async fn table_columns(&self) -> Result<Option<SchemaRef>, TableError> {
        let address = &self.table;
        let Some(table) = address.load().await? else { return Ok(None) };
        let mut plain = table.schema().fields().to_vec();
        plain.retain(|field| !holds_blobs(field.data_type()));
        build_target_arrow_schema(&plain).map(Some).map_err(address.fault("read the schema of"))
    }

    /// The columns that the sink takes from its input, or `None` if the table does not exist yet.
    ///
    /// They are the table's columns without those that the sink fills, and with the sources of its
    /// BLOBs and the row kind. A source with no schema of its own can decode to them.
    pub async fn input_columns(&self) -> Result<Option<SchemaRef>, TableError> {
        let (settings, address) = (&self.settings, &self.table);
        let Some(table) = address.load().await? else { return Ok(None) };
        let stored = build_target_arrow_schema(table.schema().fields());
        let stored = stored.map_err(address.fault("read the schema of"))?;
        let record = record_of(table.schema(), true);
        let columns = settings.fetch.columns(&record).map_err(address.fault("write to"))?;
        let (mut filled, mut consumed) = (Vec::new(), Vec::new());
        for mut column in columns {
            let Ok((at, blob)) = column::find(&stored, column.name()) else { continue };
            column.field = blob.clone();
            column.add_details(|detail| is_after(&stored, detail, at));
            filled.extend(column.beside());
            consumed.push(blob.clone().with_name(&column.source).with_nullable(true));
        }
        let kinds = settings.row_kind.as_ref().or(settings.recorded_row_kind.as_ref());
        consumed.extend(kinds.map(|name| Field::new(name, DataType::Utf8, true)));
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
