//! Finds what to fetch for rows in the working schema, and builds the table's columns afterwards.

use std::sync::Arc;

use arrow_array::{ArrayRef, RecordBatch, new_null_array};
use arrow_schema::{Field, Schema};
use blobflow_blob::{BlobValue, Descriptor, arrays};
use blobflow_columns::column::ColumnError;
use blobflow_columns::convert::not_null;
use blobflow_fetch::{Element, FetchedColumn, Location, parse_column};
use blobflow_runtime::TaskError;
use paimon::spec::VALUE_KIND_FIELD_NAME;

use crate::rows::with_column;
use crate::sink::files::segment::{Written, WrittenRow};
use crate::sink::plan::{Fill, WritePlan, is_retract};

/// Each row's values, by BLOB column. A row that cannot be stored is refused here, before its fetch.
pub(super) fn to_fetch(
    plan: &WritePlan,
    rows: &RecordBatch,
) -> Result<Vec<Vec<BlobValue<Element>>>, ColumnError> {
    let deletes = deletes(plan, rows)?;
    let mut all = plan.fetched.elements(rows)?;
    for (row, is_delete) in all.iter_mut().zip(deletes) {
        for (value, column) in row.iter_mut().zip(&plan.fetched.columns) {
            if is_delete {
                *value = BlobValue::Null;
            } else if !is_allowed(&column.field, value) {
                return Err(not_null(&column.field));
            }
        }
    }
    plan.references.iter().try_for_each(|column| references(column, rows).map(drop))?;
    Ok(all)
}

pub(crate) fn deletes(plan: &WritePlan, rows: &RecordBatch) -> Result<Vec<bool>, ColumnError> {
    Ok(match plan.row_kinds(rows)? {
        Some(kinds) => kinds.values().iter().copied().map(is_retract).collect(),
        None => vec![false; rows.num_rows()],
    })
}

fn is_allowed(field: &Field, value: &BlobValue<Element>) -> bool {
    let slots = match value {
        BlobValue::Array(elements) => elements.len(),
        BlobValue::Map(entries) => entries.len(),
        BlobValue::Null => return field.is_nullable(),
        _ => return true,
    };
    arrays::shape(field).2.is_nullable() || value.elements().count() == slots
}

fn references(column: &FetchedColumn, rows: &RecordBatch) -> Result<ArrayRef, ColumnError> {
    let mut problem = None;
    let mut describe = |element: Element| match element.location {
        Location::Url(url) => Descriptor::new(url, 0, None).to_bytes(),
        Location::Descriptor(descriptor) => descriptor.to_bytes(),
        _ => {
            problem =
                Some(ColumnError::new(column.field.name(), "a value for it is no descriptor"));
            Vec::new()
        }
    };
    let values: Vec<_> =
        column.locations(rows)?.into_iter().map(|it| it.map(&mut describe)).collect();
    problem.map_or(Ok(()), Err)?;
    arrays::build(&values, column.field.data_type()).map_err(ColumnError::at(column.field.name()))
}

/// The table's columns for `written`, whose working rows are `rows`. BLOB columns are descriptors
/// in a primary-key table, and are left out of an append table, which keeps them in its own files.
pub(super) fn to_store(
    plan: &WritePlan,
    rows: &RecordBatch,
    written: &[WrittenRow],
) -> Result<RecordBatch, TaskError> {
    let values_of = |blob: usize| written.iter().map(move |row| &row.values[blob]);
    let (mut fields, mut columns) = (Vec::new(), Vec::new());
    for (field, fill) in &plan.columns {
        columns.push(match *fill {
            Fill::Blob(_) | Fill::Null if !plan.has_key() => continue,
            Fill::Working(at) => rows.column(at).clone(),
            Fill::Null => new_null_array(field.data_type(), rows.num_rows()),
            Fill::Reference(at) => references(&plan.references[at], rows)?,
            Fill::Beside(blob, nth) => {
                let facts = values_of(blob).map(|value| &value.facts);
                parse_column(&plan.fetched.columns[blob].texts(nth, facts), field)?
            }
            Fill::Blob(blob) => {
                let encode = |value: &Written| {
                    let descriptors =
                        value.descriptors.as_deref().cloned().unwrap_or(BlobValue::Null);
                    descriptors.map(|descriptor| descriptor.to_bytes())
                };
                arrays::build(&values_of(blob).map(encode).collect::<Vec<_>>(), field.data_type())?
            }
        });
        fields.push(field.clone().with_nullable(true));
    }
    Ok(RecordBatch::try_new(Arc::new(Schema::new(fields)), columns)?)
}

/// Adds the column from which the `paimon` crate reads row kinds, unless the table names its own.
pub(super) fn with_kinds(
    plan: &WritePlan,
    rows: &RecordBatch,
    stored: RecordBatch,
) -> Result<RecordBatch, TaskError> {
    let has_own = plan.table.schema().options().contains_key("rowkind.field");
    let Some(kinds) = plan.row_kinds(rows)?.filter(|_| !has_own) else { return Ok(stored) };
    Ok(with_column(stored, VALUE_KIND_FIELD_NAME, kinds)?)
}
