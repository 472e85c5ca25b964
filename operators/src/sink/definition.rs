//! Creates the sink's table, or brings an existing one's columns and options in line with the job.

use arrow_schema::Schema;
use blobflow_blob::SOURCE_OPTION;
use blobflow_columns::column::{self, ColumnError};
use blobflow_fetch::{FetchedColumns, Guards, Record};
use blobflow_runtime::TaskError;
use blobflow_table::{ReadError, Table, TableError, holds_blobs};
use paimon::spec::{SchemaChange, TableSchema};

use super::plan::Plan;
use super::settings::Settings;
use super::{SinkError, schema};

/// What the table remembers.
pub(crate) fn record_of(schema: &TableSchema, has_rows: bool) -> Record {
    Record { options: schema.options().clone().into_iter().collect(), has_rows }
}

/// Has `guards` obey the table's takedowns as they are now.
pub(crate) async fn follow_takedowns(address: &Table, guards: &Guards) -> Result<(), ReadError> {
    if let Some(takedowns) = address.newer_takedowns(&guards.known_takedowns()).await? {
        guards.obey(takedowns);
    }
    Ok(())
}

/// The plan for writing `input`. A job that the sink refuses leaves the table as it was.
pub(super) async fn prepare(settings: &Settings, input: &Schema) -> Result<Plan, TaskError> {
    let address = &settings.table;
    let table = match address.load().await? {
        Some(table) => table,
        None => {
            let mut fetched = FetchedColumns::new(&settings.fetch, &Record::default())?;
            let schema = schema::for_new_table(settings, &mut fetched, input)?;
            Plan::new(settings, address.draft(&schema)?, fetched, input)?;
            address.create(&schema).await?
        }
    };
    let has_rows = address.has_rows(&table).await?;
    let is_redefinable = !has_rows && is_made_by_blobflow(address, &table).await?;
    let is_public = address.has_public_hosts().await?;
    let record_in = |schema: &TableSchema| record_of(schema, has_rows).with_verdict(is_public);
    let follow = |schema: &TableSchema| {
        FetchedColumns::new(&settings.fetch, &record_in(schema)).map(|it| it.within(input))
    };
    let (before, fetched) = (table.schema().clone(), follow(table.schema())?);
    let missing = |schema: &TableSchema| {
        let record = record_in(schema);
        check_record(&fetched, schema, &record, settings.add_columns)?;
        let mut changes = given_options(settings, schema)?;
        if settings.add_columns || is_redefinable {
            let wanted = schema::columns_of(settings, &mut fetched.clone(), input)?;
            changes.extend(new_columns(schema, &wanted, has_rows)?);
            if is_redefinable {
                changes.extend(unused_columns(schema, &record, &wanted));
            }
        }
        let changed = match changes.is_empty() {
            true => schema.clone(),
            false => schema.apply_changes(changes.clone()).map_err(address.fault("alter"))?,
        };
        let plan = Plan::new(settings, address.with_schema(changed)?, fetched.clone(), input)?;
        let mut options = plan.to_record(settings, &record)?;
        let stale = record.options.keys().filter(|key| !options.contains_key(*key));
        changes.extend(stale.cloned().map(SchemaChange::remove_option));
        options.retain(|key, value| {
            record.options.get(key) != Some(value)
                && !settings.options.iter().any(|it| it.0 == *key)
        });
        changes
            .extend(options.into_iter().map(|(key, value)| SchemaChange::set_option(key, value)));
        Ok::<_, TaskError>(changes)
    };
    let table = address.alter(table, missing).await?;
    for field in
        table.schema().fields().iter().filter(|field| field.id() > before.highest_field_id())
    {
        tracing::info!("added the column {:?} to {}", field.name(), address.name());
    }
    // The job's own options may have changed a guard.
    let fetched =
        match settings.options.iter().any(|(key, it)| before.options().get(key) != Some(it)) {
            true => follow(table.schema())?,
            false => fetched,
        };
    follow_takedowns(address, &fetched.guards).await?;
    Plan::new(settings, table, fetched, input)
}

async fn is_made_by_blobflow(address: &Table, table: &paimon::Table) -> Result<bool, TableError> {
    let first = address.first_schema(table).await?;
    Ok(first.options().keys().any(|key| key.starts_with(SOURCE_OPTION)))
}

/// Refuses to fill a column in another way than its rows were filled.
fn check_record(
    fetched: &FetchedColumns,
    schema: &TableSchema,
    record: &Record,
    may_extend: bool,
) -> Result<(), ColumnError> {
    for column in fetched.columns.iter().filter(|column| has_column(schema, column.name())) {
        column.check_source(record)?;
        column.check_recipe(record, may_extend)?;
    }
    Ok(())
}

/// Fails if another job has given the table other settings, which it may until the table has rows.
pub(super) async fn confirm(address: &Table, plan: &Plan) -> Result<(), TaskError> {
    let table = address.open().await?;
    let (schema, planned) = (table.schema(), plan.table.schema().fields());
    match planned.iter().find(|field| !schema.fields().iter().any(|it| it.id() == field.id())) {
        Some(gone) => {
            Err(ColumnError::new(gone.name(), "another job has dropped it; run this one again")
                .into())
        }
        None => Ok(check_record(&plan.fetched, schema, &record_of(schema, true), false)?),
    }
}

/// The changes that give an existing table the job's options.
pub(super) fn given_options(
    settings: &Settings,
    schema: &TableSchema,
) -> Result<Vec<SchemaChange>, SinkError> {
    blobflow_table::options::changes(schema, &settings.options).map_err(SinkError::refused)
}

fn has_column(schema: &TableSchema, name: &str) -> bool {
    schema.fields().iter().any(|field| column::is_same(field.name(), name))
}

fn new_columns(
    table: &TableSchema,
    wanted: &[schema::Column],
    has_rows: bool,
) -> Result<Vec<SchemaChange>, ColumnError> {
    let add = |(name, data_type): &schema::Column| {
        if has_rows && holds_blobs(data_type) && table.primary_keys().is_empty() {
            let problem = "the table lacks it, and a new BLOB column would have no files over the \
                           old rows, which other engines need; name a BLOB column that it has, or \
                           use a new table";
            return Err(ColumnError::new(name, problem));
        }
        Ok(SchemaChange::add_column(name.clone(), data_type.clone()))
    };
    wanted.iter().filter(|(name, _)| !has_column(table, name)).map(add).collect()
}

/// Drops what only the earlier settings of an empty table would have filled.
fn unused_columns(
    table: &TableSchema,
    record: &Record,
    wanted: &[schema::Column],
) -> Vec<SchemaChange> {
    let names: Vec<_> = table.fields().iter().map(|field| field.name()).collect();
    let was_filled = |at: usize| {
        let is_fetched = |name: &&str| record.sources().any(|(blob, _)| blob == *name);
        let mut blobs = names[..=at].iter().copied().filter(is_fetched);
        blobs.any(|blob| names[at] == blob || names[at].starts_with(&format!("{blob}_")))
    };
    let is_wanted = |at: usize| wanted.iter().any(|(name, _)| column::is_same(name, names[at]));
    let unused = (0..names.len()).filter(|at| was_filled(*at) && !is_wanted(*at));
    unused.map(|at| SchemaChange::drop_column(names[at].to_owned())).collect()
}
