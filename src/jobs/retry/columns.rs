//! Which columns a retry reads, and which of their NULLs it fetches again.

use std::sync::atomic::AtomicI64;

use arrow_array::RecordBatch;
use arrow_schema::{ArrowError, Field, Schema};
use blobflow_blob::arrays;
use blobflow_blob::side_column::{self, COMPUTED_OPTION};
use blobflow_columns::codec::Codec;
use blobflow_columns::column::{self, ColumnError};
use blobflow_fetch::{FetchedColumn, FetchedColumns, Reason};
use blobflow_operators::sink::{judge_by_table, record_of};
use blobflow_table::{ReadError, TableScan};
use xxhash_rust::xxh3::xxh3_64_with_seed;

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
    /// How many columns a patch rewrites: those beside each target, and in a primary-key table the
    /// targets' descriptors.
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
        whole.check_editable(Some(&[]))?;
        blobflow_table::options::check_writable(definition).map_err(ReadError::Invalid)?;
        let fetched = fetched_columns(&retry, &whole).await?;
        let takedowns = retry.table.takedowns().await?;

        let mut names = Vec::new();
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
        let mut targets = Vec::new();
        for (column, beside) in fetched.columns.iter().zip(all_beside) {
            targets.push(TargetColumns { blob: place(column.name())?, beside });
        }
        let all = |it: &TargetColumns| {
            it.beside.iter().flatten().count() + usize::from(whole.has_primary_key())
        };
        let rewritten = targets.iter().map(all).sum();
        let reads = fetched.columns.iter().flat_map(FetchedColumn::reads);
        reads
            .chain(definition.primary_keys().to_vec())
            .try_for_each(|name| place(&name).map(drop))?;
        takedowns.columns().for_each(|name| drop(place(name)));
        fetched.guards.obey(takedowns);
        let (scan, snapshot) = (whole.project(&names)?, AtomicI64::new(0));
        let table = retry.table.with_schema(definition.clone())?;
        Ok(Self { table, scan, rewritten, snapshot, fetched, targets, reasons: retry.reasons })
    }

    /// For each row, a hash of what decides the fetches for a target: its URLs, and which of them
    /// failed how. A compaction leaves it as it is.
    pub(super) fn stamps(&self, target: usize, rows: &RecordBatch) -> Result<Vec<u64>, ArrowError> {
        let (schema, columns) = (self.scan.schema(), &self.targets[target]);
        let urls = schema.index_of(&self.fetched.columns[target].source)?;
        let codec = Codec::new(schema, [urls].into_iter().chain(columns.error()).collect())?;
        let stored = |row| arrays::present(rows.column(columns.blob), row).count() as u64;
        let stamp = |(row, values): (usize, &[u8])| xxh3_64_with_seed(values, stored(row));
        Ok(codec.pick(rows.columns())?.iter().map(|it| it.data()).enumerate().map(stamp).collect())
    }

    /// The version columns of the table's computations, if it fills a collection. Otherwise a row that it
    /// fills had no BLOB to compute from.
    pub(super) async fn versions_of_computations(&self) -> Result<Vec<String>, ReadError> {
        if !self.targets.iter().any(|it| self.scan.schema().field(it.blob).data_type().is_nested())
        {
            return Ok(Vec::new());
        }
        let table = TableScan::open(self.scan.address()).await?;
        let names =
            table.definition().options().keys().filter_map(|it| it.strip_prefix(COMPUTED_OPTION));
        let names = names.map(|name| side_column::name(name, "version"));
        Ok(names.filter(|name| table.schema().index_of(name).is_ok()).collect())
    }

    /// Whether to fetch an element that is NULL for the reason with this code.
    pub(super) fn wants(&self, column: &FetchedColumn, code: Option<&str>) -> bool {
        match &self.reasons[..] {
            [] => column.may_retry(code),
            named => named.iter().any(|reason| Some(reason.as_str()) == code),
        }
    }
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
