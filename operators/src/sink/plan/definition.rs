//! Creates the sink's table, or brings an existing one's columns and options in line with the job.

use arrow_array::RecordBatch;
use arrow_schema::Schema;
use blobflow_blob::SOURCE_OPTION;
use blobflow_columns::column::{self, ColumnError};
use blobflow_fetch::{FetchedColumns, Record};
use blobflow_runtime::{BoxError, TaskError};
use blobflow_table::{Table, TableError, TableScan, holds_blobs};
use futures::TryStreamExt;
use paimon::spec::{SchemaChange, TableSchema};

use super::{WritePlan, schema};
use crate::sink::base::error::SinkError;
use crate::sink::base::settings::SinkSettings;

/// What the table remembers.
pub fn record_of(schema: &TableSchema, has_rows: bool) -> Record {
    Record { options: schema.options().clone().into_iter().collect(), has_rows }
}

/// Has the table's first rows decide whether its lists are public, if that is not recorded.
pub fn judge_by_table(fetched: &mut FetchedColumns, address: &Table) {
    async fn first_rows(table: Table, mut urls: Vec<String>) -> Result<Vec<RecordBatch>, BoxError> {
        let scan = TableScan::open(&table).await?;
        let is_plain = |at| !scan.blob_columns().contains(&at);
        urls.retain(|name| column::position(scan.schema(), name).is_some_and(is_plain));
        let parts = scan.plan_whole(scan.latest().await?.id).await?;
        let Some(part) = parts.first().filter(|_| !urls.is_empty()) else { return Ok(Vec::new()) };
        let mut chunks = std::pin::pin!(scan.project(&urls)?.read(part)?);
        Ok(chunks.try_next().await?.into_iter().map(|(rows, _)| rows).collect())
    }
    let urls: Vec<_> = fetched.columns.iter().map(|column| column.source.clone()).collect();
    let table = address.clone();
    fetched.judge_by_stored(move || first_rows(table.clone(), urls.clone()));
}

/// The plan for writing `input`. A job that the sink refuses leaves the table as it was.
pub(crate) async fn prepare(
    address: &Table,
    settings: &SinkSettings,
    input: &Schema,
) -> Result<WritePlan, TaskError> {
    // The job's own options hold for it at once, and one that cannot be read is never stored.
    let with_given = |mut record: Record| {
        record.options.extend(settings.options.iter().cloned());
        record
    };
    let table = match address.load().await? {
        Some(table) => table,
        None => {
            let mut fetched = FetchedColumns::new(&settings.fetch, &with_given(Record::default()))?;
            let schema = schema::for_new_table(address, settings, &mut fetched, input)?;
            WritePlan::new(settings, address.draft(&schema)?, fetched, input)?;
            address.create(&schema).await?
        }
    };
    let has_rows = address.has_rows(&table).await?;
    let is_redefinable = !has_rows && is_made_by_blobflow(address, &table).await?;
    let is_public = address.has_public_hosts().await?;
    let record_in =
        |schema: &TableSchema| with_given(record_of(schema, has_rows).with_verdict(is_public));
    let mut fetched =
        FetchedColumns::new(&settings.fetch, &record_in(table.schema()))?.within(input);
    if has_rows {
        judge_by_table(&mut fetched, address);
    }
    let known = table.schema().highest_field_id();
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
        let plan = WritePlan::new(settings, address.with_schema(changed)?, fetched.clone(), input)?;
        let mut options = plan.to_record(settings, &record)?;
        options.extend(schema::derived_options(&plan.fetched, has_rows.then_some(schema)));
        let is_own = |key: &String| !settings.options.iter().any(|(given, _)| given == key);
        let stale = record.options.keys().filter(|key| is_own(key) && !options.contains_key(*key));
        changes.extend(stale.cloned().map(SchemaChange::remove_option));
        options.retain(|key, value| is_own(key) && record.options.get(key) != Some(value));
        changes
            .extend(options.into_iter().map(|(key, value)| SchemaChange::set_option(key, value)));
        Ok::<_, TaskError>(changes)
    };
    let table = address.alter(table, missing).await?;
    for field in table.schema().fields().iter().filter(|field| field.id() > known) {
        tracing::info!("added the column {:?} to {}", field.name(), address.name());
    }
    fetched.guards.obey(address.takedowns().await?);
    WritePlan::new(settings, table, fetched, input)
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
pub(crate) async fn confirm(address: &Table, plan: &WritePlan) -> Result<(), TaskError> {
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
pub(crate) fn given_options(
    settings: &SinkSettings,
    schema: &TableSchema,
) -> Result<Vec<SchemaChange>, SinkError> {
    blobflow_table::options::changes(schema, &settings.options).map_err(SinkError::new)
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
