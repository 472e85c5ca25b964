//! Which tables and columns can be edited, and adding columns for an edit.

use std::collections::BTreeSet;

use arrow_schema::Field;
use blobflow_columns::column;
use paimon::arrow::arrow_to_paimon_type;
use paimon::spec::{SchemaChange, TableSchema};

use crate::base::blob_cells::has_blob_files;
use crate::read::key_merge;
use crate::upkeep::rewrite::check_rewritable;
use crate::{DERIVED_OPTION, ReadError, Table, TableScan, derived_columns};

/// Gives table options for the schema as it is when they are set.
pub type NewOptions<'a> = &'a (dyn Fn(&TableSchema) -> Vec<(String, String)> + Send + Sync);

/// What an edit needs of a table's schema.
pub struct Addition<'a> {
    /// The columns to add, unless the table has them.
    pub fields: &'a [Field],
    /// The names of the columns that an erasure is to clear from now on.
    pub erasable: &'a [String],
    /// The options to set with them.
    pub options: NewOptions<'a>,
}

/// The columns that decide where a row lies, and which of its versions wins.
pub(super) fn fixed_columns(table: &TableSchema) -> Vec<String> {
    let options = table.core_options();
    let order = options.sequence_fields().into_iter().map(str::to_owned);
    let keys = table.primary_keys().iter().chain(table.partition_keys()).cloned();
    keys.chain(order).chain(options.bucket_key().into_iter().flatten()).collect()
}

impl TableScan {
    /// Fails unless the columns `sets` can be changed, or with `None` unless rows can be deleted.
    pub fn check_editable(&self, sets: Option<&[String]>) -> Result<(), ReadError> {
        check_rewritable(self)?;
        let (table, options) = (self.definition(), self.definition().core_options());
        let fixed = fixed_columns(table);
        let problem = if let Some(name) = sets.into_iter().flatten().find(|it| fixed.contains(it)) {
            format!("`{name}` decides where a row lies, so it cannot change; leave that column out")
        } else if !self.has_primary_key() && !options.data_evolution_enabled() {
            "it has neither row ids nor a primary key; use Paimon's Flink or Spark for it"
                .to_owned()
        } else if !self.has_primary_key() {
            return Ok(());
        } else if !key_merge::newest_wins(self) {
            "under its `merge-engine`, no one stored version is the row; use Flink or Spark"
                .to_owned()
        } else if options.bucket() == -2 {
            "it has postponed buckets; use Paimon's Flink or Spark for it".to_owned()
        } else if sets.is_none() && options.ignore_delete() {
            "it has `ignore-delete`; unset that option".to_owned()
        } else {
            return Ok(());
        };
        Err(ReadError::Invalid(format!("cannot change the rows of this table: {problem}")))
    }
}

impl Table {
    /// Changes the schema in one step, so that no value is stored before an erasure knows of it.
    #[doc(hidden)]
    pub async fn add_to_schema(&self, addition: Addition<'_>) -> Result<TableScan, ReadError> {
        let missing = |table: &TableSchema| {
            let mut changes = Vec::new();
            for field in addition.fields {
                if !table.fields().iter().any(|it| column::is_same(it.name(), field.name())) {
                    let kind = arrow_to_paimon_type(field.data_type(), true).map_err(|error| {
                        ReadError::Invalid(format!(
                            "cannot add the column `{}`: {error}",
                            field.name()
                        ))
                    })?;
                    changes.push(SchemaChange::add_column(field.name().clone(), kind));
                }
            }
            let mut options = (addition.options)(table);
            let blob = table.fields().iter().find(|field| has_blob_files(table, field));
            if let Some(blob) = blob.filter(|_| !addition.erasable.is_empty()) {
                let mut names = BTreeSet::from_iter(derived_columns(table, blob.name()));
                names.extend(addition.erasable.iter().cloned());
                let names = Vec::from_iter(names).join("\n");
                options.push((format!("{DERIVED_OPTION}{}", blob.name()), names));
            }
            options.retain(|(key, value)| table.options().get(key) != Some(value));
            changes.extend(
                options.into_iter().map(|(key, value)| SchemaChange::set_option(key, value)),
            );
            Ok::<_, ReadError>(changes)
        };
        TableScan::of(self, self.alter(self.open().await?, missing).await?)
    }
}
