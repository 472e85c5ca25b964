//! Finds what to fetch for rows in the working schema, and builds the table's columns afterwards.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{ArrayRef, RecordBatch, StringArray, new_null_array};
use arrow_schema::{DataType, Field, Schema};
use blobflow_blob::{BlobValue, Descriptor, arrays};
use blobflow_columns::batch::cast_strictly;
use blobflow_columns::column::ColumnError;
use blobflow_columns::convert::not_null;
use blobflow_fetch::{Element, Location, parse_column};
use blobflow_runtime::TaskError;
use paimon::spec::{RowKind, VALUE_KIND_FIELD_NAME};

use super::appender::WrittenRow;
use super::segment::Written;
use crate::sink::plan::{BlobColumn, Fill, Plan};

/// Each row's values, by BLOB column. A row that cannot be stored is refused here, before its fetch.
pub(super) fn to_fetch(
    plan: &Plan,
    rows: &RecordBatch,
) -> Result<Vec<Vec<BlobValue<Element>>>, ColumnError> {
    let deletes = deletes(plan, rows)?;
    let mut all: Vec<_> = deletes.iter().map(|_| Vec::with_capacity(plan.blobs.len())).collect();
    for column in &plan.blobs {
        let mut values = read(plan, column, rows)?;
        if let Some(at) = column.hashes {
            let name = plan.working.field(at).name();
            let hashes =
                cast_strictly(rows.column(at), &DataType::Utf8).map_err(ColumnError::at(name))?;
            for (value, hash) in values.iter_mut().zip(hashes.as_string::<i32>()) {
                if let BlobValue::Scalar(element) = value {
                    element.expect_digest(hash);
                }
            }
        }
        if let Some(transform) = &column.transform {
            let call = transform.calls(rows)?;
            for (row, value) in values.iter_mut().enumerate() {
                value.positions_mut().for_each(|(at, element)| element.transform(call(row, at)));
            }
        }
        for ((row, value), is_delete) in all.iter_mut().zip(values).zip(&deletes) {
            if !is_delete && !is_allowed(&column.field, &value) {
                return Err(not_null(&column.field));
            }
            row.push(if *is_delete { BlobValue::Null } else { value });
        }
    }
    plan.references.iter().try_for_each(|column| references(plan, column, rows).map(drop))?;
    Ok(all)
}

pub(crate) fn deletes(plan: &Plan, rows: &RecordBatch) -> Result<Vec<bool>, ColumnError> {
    let is_delete = |code: &i8| RowKind::from_value(*code).is_ok_and(|kind| kind.is_retract());
    Ok(match plan.row_kinds(rows)? {
        Some(kinds) => kinds.values().iter().map(is_delete).collect(),
        None => vec![false; rows.num_rows()],
    })
}

fn read(
    plan: &Plan,
    column: &BlobColumn,
    rows: &RecordBatch,
) -> Result<Vec<BlobValue<Element>>, ColumnError> {
    let name = plan.working.field(column.source).name();
    column.reader.read(rows.column(column.source)).map_err(ColumnError::at(name))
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

fn references(
    plan: &Plan,
    column: &BlobColumn,
    rows: &RecordBatch,
) -> Result<ArrayRef, ColumnError> {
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
        read(plan, column, rows)?.into_iter().map(|it| it.map(&mut describe)).collect();
    problem.map_or(Ok(()), Err)?;
    arrays::build(&values, column.field.data_type()).map_err(ColumnError::at(column.field.name()))
}

/// The table's columns for `written`, whose working rows are `rows`. BLOB columns are descriptors
/// in a primary-key table, and are left out of an append table, which keeps them in its own files.
pub(super) fn to_store(
    plan: &Plan,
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
            Fill::Reference(at) => references(plan, &plan.references[at], rows)?,
            Fill::Side(blob, side) => {
                let texts = StringArray::from_iter(values_of(blob).map(|value| value.side(side)));
                cast_strictly(&(Arc::new(texts) as _), field.data_type())?
            }
            Fill::Transformed(blob, nth) => {
                let transform = plan.blobs[blob].transform.iter();
                let texts = transform
                    .flat_map(|it| it.texts(nth, values_of(blob).map(Written::transformed)));
                parse_column(&texts.collect::<Vec<_>>(), field)?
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
    plan: &Plan,
    rows: &RecordBatch,
    stored: RecordBatch,
) -> Result<RecordBatch, TaskError> {
    let has_own = plan.table.schema().options().contains_key("rowkind.field");
    let Some(kinds) = plan.row_kinds(rows)?.filter(|_| !has_own) else { return Ok(stored) };
    let (mut fields, mut columns) = (stored.schema().fields().to_vec(), stored.columns().to_vec());
    fields.push(Field::new(VALUE_KIND_FIELD_NAME, DataType::Int8, false).into());
    columns.push(Arc::new(kinds));
    Ok(RecordBatch::try_new(Arc::new(Schema::new(fields)), columns)?)
}
