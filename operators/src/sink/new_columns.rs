//! Adds the columns that an existing table lacks.

use arrow_schema::Schema;
use blobflow_blob::{HASH_OPTION, SOURCE_OPTION, TRANSFORM_OPTION};
use blobflow_columns::column::{self, ColumnError};
use blobflow_runtime::TaskError;
use blobflow_table::holds_blobs;
use paimon::spec::{self, SchemaChange, TableSchema};

use super::plan::Plan;
use super::schema;
use super::settings::Settings;

/// Gives `table` every column that a new table would get from these settings.
pub(super) async fn add(
    settings: &Settings,
    table: paimon::Table,
    input: &Schema,
) -> Result<paimon::Table, TaskError> {
    // The table keeps its own keys and options.
    let (options, partition_by, primary_key) = Default::default();
    let columns_only = Settings { options, partition_by, primary_key, ..settings.clone() };
    let wanted = schema::for_new_table(&columns_only, input)?;
    let address = &settings.table;
    let missing = |schema: &TableSchema| {
        let changes = changes(settings, schema, &wanted)?;
        if !changes.is_empty() {
            // A job that the sink then refuses must not leave its columns behind.
            let grown = schema.apply_changes(changes.clone()).map_err(address.fault("alter"))?;
            Plan::new(settings, address.with_schema(grown)?, input)?;
        }
        Ok::<_, TaskError>(changes)
    };
    let known = table.schema().fields().len();
    let table = address.alter(table, missing).await?;
    for field in table.schema().fields().iter().skip(known) {
        tracing::info!("added the column {:?} to {}", field.name(), address.name());
    }
    Ok(table)
}

fn changes(
    settings: &Settings,
    table: &TableSchema,
    wanted: &spec::Schema,
) -> Result<Vec<SchemaChange>, ColumnError> {
    let spelled = |name: &str| {
        let mut names = table.fields().iter().map(|field| field.name());
        names.clone().find(|it| *it == name).or_else(|| names.find(|it| column::is_same(it, name)))
    };
    let mut changes = Vec::new();
    for field in wanted.fields().iter().filter(|field| spelled(field.name()).is_none()) {
        if holds_blobs(field.data_type()) && table.primary_keys().is_empty() {
            let problem = "the table lacks it, and a new BLOB column would have no files over the \
                           old rows, which other engines need; name a BLOB column that it has, or \
                           use a new table";
            return Err(ColumnError::new(field.name(), problem));
        }
        changes.push(SchemaChange::add_column(field.name().to_owned(), field.data_type().clone()));
    }
    for setting in &settings.columns {
        let blob = spelled(&setting.target);
        let key = |prefix| format!("{prefix}{}", blob.unwrap_or(&setting.target));
        // `retry` finds the columns of URLs and hashes through these options.
        for prefix in [SOURCE_OPTION, HASH_OPTION] {
            if let Some(name) = wanted.options().get(&format!("{prefix}{}", setting.target))
                && !table.options().contains_key(&key(prefix))
                && (blob.is_none() || spelled(name).is_none())
            {
                changes.push(SchemaChange::set_option(key(prefix), name.clone()));
            }
        }
        let recorded = table.options().get(&key(TRANSFORM_OPTION)).map(String::as_str);
        if let Some(transform) = settings.transform_of(setting)
            && recorded != Some(transform.recipe().as_str())
            && (blob.is_none() || transform.extends(recorded))
        {
            changes.push(SchemaChange::set_option(key(TRANSFORM_OPTION), transform.recipe()));
        }
    }
    Ok(changes)
}
