//! Which columns a retry reads, and which of their NULLs it fetches again.

use std::sync::atomic::AtomicI64;

use arrow_schema::{Field, Schema};
use blobflow_columns::column::{self, ColumnError};
use blobflow_fetch::{FetchedColumn, FetchedColumns, Reason};
use blobflow_operators::sink::{judge_by_table, record_of};
use blobflow_table::{ReadError, TableScan};
use paimon::spec::TableSchema;

use super::Retry;
use crate::jobs::error::Error;

/// Where a BLOB column and those beside it are in the plan's scan.
pub(super) struct TargetColumns {
    pub blob: usize,
    /// `None` only for an error column that the table lacks.
    pub beside: Vec<Option<usize>>,
}

impl TargetColumns {
    pub fn error(&self) -> Option<usize> {
        self.beside[0]
    }
}

pub(super) struct RetryPlan {
    pub table: paimon::Table,
    /// The rewritten columns come first.
    pub scan: TableScan,
    /// How many columns a patch rewrites: the partition columns, and those beside each target. In a
    /// primary-key table it rewrites them all.
    pub rewritten: usize,
    /// The snapshot whose NULLs are retried. The sink sets it for each attempt, before any read.
    pub snapshot: AtomicI64,
    pub fetched: FetchedColumns,
    /// One for each fetched column.
    pub targets: Vec<TargetColumns>,
    reasons: Vec<Reason>,
}

impl RetryPlan {
    pub(super) async fn new(retry: Retry) -> Result<Self, Error> {
        let whole = TableScan::open(&retry.table).await?;
        let (definition, schema) = (whole.definition(), whole.schema());
        if whole.has_primary_key() {
            check_keyed_table(definition)?;
        }
        blobflow_table::options::check_writable(definition).map_err(ReadError::Invalid)?;
        let fetched = fetched_columns(&retry, &whole).await?;
        let takedowns = retry.table.takedowns().await?;

        let mut names = definition.partition_keys().to_vec();
        if whole.has_primary_key() {
            names = schema.fields().iter().map(|field| field.name().clone()).collect();
        }
        let mut place = |name: &str| -> Result<usize, ColumnError> {
            let name = stored(schema, name)?.name();
            Ok(names.iter().position(|known| known == name).unwrap_or_else(|| {
                names.push(name.clone());
                names.len() - 1
            }))
        };
        let mut all_beside = Vec::new();
        for column in &fetched.columns {
            let is_absent = |field: &Field| *field == column.error_field() && !has(schema, field);
            let place =
                |field: Field| (!is_absent(&field)).then(|| place(field.name())).transpose();
            all_beside.push(column.beside().into_iter().map(place).collect::<Result<Vec<_>, _>>()?);
        }
        let rewritten = match whole.has_primary_key() {
            true => schema.fields().len(),
            false => {
                definition.partition_keys().len() + all_beside.iter().flatten().flatten().count()
            }
        };
        let mut targets = Vec::new();
        for (column, beside) in fetched.columns.iter().zip(all_beside) {
            targets.push(TargetColumns { blob: place(column.name())?, beside });
            column.reads().iter().try_for_each(|name| place(name).map(drop))?;
        }
        takedowns.columns().for_each(|name| drop(place(name)));
        fetched.guards.obey(takedowns);

        let (scan, snapshot) = (whole.project(&names)?, AtomicI64::new(0));
        let table = retry.table.with_schema(definition.clone())?;
        Ok(Self { table, scan, rewritten, snapshot, fetched, targets, reasons: retry.reasons })
    }

    /// Whether to fetch an element that is NULL for the reason with this code.
    pub(super) fn wants(&self, column: &FetchedColumn, code: Option<&str>) -> bool {
        match &self.reasons[..] {
            [] => column.may_retry(code),
            named => named.iter().any(|reason| Some(reason.as_str()) == code),
        }
    }
}

fn check_keyed_table(schema: &TableSchema) -> Result<(), Error> {
    let engine = schema.options().get("merge-engine");
    if engine.is_some_and(|engine| !engine.eq_ignore_ascii_case("deduplicate")) {
        return Err(Error::Unsupported(
            "under its `merge-engine`, a row that is written again does not replace the old one",
        ));
    }
    if schema.core_options().bucket() < 1 {
        return Err(Error::Unsupported("it has dynamic or postponed buckets"));
    }
    Ok(())
}

/// The columns that the retry names, or else all that the table records.
async fn fetched_columns(retry: &Retry, whole: &TableScan) -> Result<FetchedColumns, Error> {
    let is_public = retry.table.has_public_hosts().await?;
    let (schema, record) =
        (whole.schema(), record_of(whole.definition(), true).with_verdict(is_public));
    let references = whole.definition().core_options().blob_descriptor_fields();
    let stores_blobs = |name: &str| {
        let at = column::position(schema, name).filter(|at| whole.blob_columns().contains(at));
        at.is_some_and(|at| !references.contains(schema.field(at).name()))
    };
    let mut fetched = FetchedColumns::new(&retry.settings, &record)?;
    judge_by_table(&mut fetched, &retry.table);
    let are_named = retry.settings.pairs().next().is_some();
    fetched.columns.retain(|column| are_named || stores_blobs(column.name()));
    if fetched.columns.is_empty() {
        return Err(Error::NoColumns);
    }
    for column in &mut fetched.columns {
        let blob = stored(schema, column.name())?;
        if !stores_blobs(blob.name()) {
            return Err(ColumnError::new(blob.name(), "it stores no BLOBs").into());
        }
        stored(schema, &column.source)?;
        column.check_recipe(&record, false)?;
        column.fit(schema, Some(blob))?;
        column.add_details(|detail| has(schema, detail));
    }
    Ok(fetched)
}

fn stored<'a>(schema: &'a Schema, name: &str) -> Result<&'a Field, ColumnError> {
    let lacking =
        || ColumnError::new(name, format!("the table lacks it, and has {}", column::names(schema)));
    Ok(schema.field(column::position(schema, name).ok_or_else(lacking)?))
}

/// Whether the table has this column, in a type that the sink would fill.
fn has(schema: &Schema, wanted: &Field) -> bool {
    stored(schema, wanted.name()).is_ok_and(|found| match wanted.data_type().is_integer() {
        true => found.data_type().is_integer(),
        false => found.data_type().is_string(),
    })
}
