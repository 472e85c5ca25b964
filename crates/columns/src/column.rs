//! Finding columns by name, and saying what is wrong with one.

use std::fmt::Display;

use arrow_array::RecordBatch;
use arrow_schema::{DataType, Field, FieldRef, Schema, SchemaRef};

use crate::secrets::without_secrets;

/// A column that is absent, or does not fit where it should go.
#[derive(Debug, thiserror::Error)]
#[error("column `{column}` does not fit: {problem}")]
pub struct ColumnError {
    column: String,
    problem: String,
}

impl ColumnError {
    #[doc(hidden)]
    pub fn new(column: &str, problem: impl Display) -> Self {
        // It may quote a cell.
        Self {
            column: column.to_owned(),
            problem: without_secrets(&problem.to_string()).into_owned(),
        }
    }

    #[doc(hidden)]
    pub fn at<E: Display>(column: &str) -> impl Fn(E) -> Self {
        move |problem| Self::new(column, problem)
    }

    /// The column's name.
    pub fn column(&self) -> &str {
        &self.column
    }
}

/// A field with this key in its metadata may be dropped by a table that lacks it.
pub const OPTIONAL: &str = "blobflow.optional";

/// Whether two spellings name the same column.
pub fn is_same(name: &str, other: &str) -> bool {
    name.chars().flat_map(char::to_lowercase).eq(other.chars().flat_map(char::to_lowercase))
}

/// The column of exactly this name, or else the only one that differs in letter case.
pub fn position(schema: &Schema, name: &str) -> Option<usize> {
    schema.index_of(name).ok().or_else(|| {
        let mut alike =
            schema.fields().iter().enumerate().filter(|(_, it)| is_same(it.name(), name));
        alike.next().filter(|_| alike.next().is_none()).map(|(index, _)| index)
    })
}

/// The position and field of the column `name`, or an error that lists the columns.
pub fn find<'a>(schema: &'a Schema, name: &str) -> Result<(usize, &'a Field), ColumnError> {
    let index = position(schema, name).ok_or_else(|| lacking(schema, name))?;
    Ok((index, schema.field(index)))
}

/// The error for a column that `input` does not have.
pub fn lacking(input: &Schema, name: &str) -> ColumnError {
    ColumnError::new(name, format!("the input lacks it, and has {}", names(input)))
}

/// The column names, quoted for a message.
pub fn names(schema: &Schema) -> String {
    let names: Vec<_> = schema.fields().iter().map(|it| format!("`{}`", it.name())).collect();
    names.join(", ")
}

/// Casts a batch to the schema `first`. The two may differ only in which fields allow NULL.
pub fn as_schema(first: &SchemaRef, batch: RecordBatch) -> Result<RecordBatch, ColumnError> {
    let differs = |field: &Field| ColumnError::new(field.name(), "it differs between batches");
    let (wanted, given) = (first.fields(), batch.schema_ref().fields());
    if let Some(extra) = wanted.get(given.len()).or(given.get(wanted.len())) {
        return Err(differs(extra));
    }
    let columns = wanted.iter().zip(given).zip(batch.columns()).map(|((wanted, given), values)| {
        let is_same =
            wanted.name() == given.name() && *wanted.data_type() == *nullable(given).data_type();
        let cast = is_same.then(|| arrow_cast::cast(values, wanted.data_type()).ok());
        cast.flatten().ok_or_else(|| differs(given))
    });
    RecordBatch::try_new(first.clone(), columns.collect::<Result<_, _>>()?)
        .map_err(ColumnError::at(""))
}

/// The same field with NULL allowed at every level of nesting, except in a map's keys.
pub fn nullable(field: &FieldRef) -> FieldRef {
    use DataType::*;
    let data_type = match field.data_type() {
        List(item) => List(nullable(item)),
        LargeList(item) => LargeList(nullable(item)),
        FixedSizeList(item, size) => FixedSizeList(nullable(item), *size),
        Struct(fields) => Struct(fields.iter().map(nullable).collect()),
        Map(entries, sorted)
            if let Struct(pair) = entries.data_type()
                && pair.len() == 2 =>
        {
            let pair = Struct([pair[0].clone(), nullable(&pair[1])].into());
            Map(entries.as_ref().clone().with_data_type(pair).into(), *sorted)
        }
        other => other.clone(),
    };
    field.as_ref().clone().with_data_type(data_type).with_nullable(true).into()
}
