//! Gives the columns of many files one schema.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use arrow_array::{ArrayRef, RecordBatch, RecordBatchOptions, new_null_array};
use arrow_schema::{ArrowError, DataType, Field, SchemaRef, TimeUnit};
use blobflow_columns::batch::cast_strictly;
use blobflow_columns::secrets::without_secrets;
use blobflow_columns::url_source::UrlSource;
use blobflow_fetch::attachment;

use super::Syntax;
use crate::error::invalid;
use crate::names::{same_name, trim};
use crate::{BATCH_ROWS, ListError};

/// The field called `name`, preferring its exact spelling.
pub(crate) fn find<'a>(
    mut fields: impl Iterator<Item = &'a Field> + Clone,
    name: &str,
) -> Option<usize> {
    let exact = fields.clone().position(|field| field.name() == name);
    exact.or_else(|| fields.position(|field| same_name(field.name(), name)))
}

pub(crate) fn text_field(name: &str) -> Field {
    Field::new(name, DataType::Utf8, true)
}

/// The names for a message. They may be data, if the list has no header or is keyed by URL.
pub(crate) fn shown_names(fields: &[Field]) -> Vec<String> {
    fields.iter().take(50).map(|field| format!("{:.80}", without_secrets(field.name()))).collect()
}

/// A column's name without padding, or one made from its index if it has none.
pub(crate) fn tidy_name(index: usize, name: &str) -> String {
    match trim(name) {
        "" => format!("column_{}", index + 1),
        name => name.to_owned(),
    }
}

/// Whether there is a column of this name, or attachments in its place.
pub(crate) fn has_source(fields: &[Field], name: &str) -> bool {
    [name, attachment::field(name).name()].iter().any(|it| find(fields.iter(), it).is_some())
}

/// Trims a file's column names, spells the required ones as asked, and checks that they are there.
pub(crate) fn tidy(
    file: &str,
    fields: Vec<Field>,
    syntax: &Syntax,
) -> Result<Vec<Field>, ListError> {
    let tidy_one = |(index, field): (usize, Field)| {
        let name = tidy_name(index, field.name());
        field.with_name(name).with_nullable(true)
    };
    let mut fields: Vec<_> = fields.into_iter().enumerate().map(tidy_one).collect();
    for column in syntax.wanted().filter(|_| !syntax.keeps_spelling) {
        if fields.iter().all(|field| field.name() != column) {
            let alike = fields.iter_mut().filter(|field| same_name(field.name(), column));
            alike.for_each(|field| field.set_name(column));
        }
    }
    let mut names = HashSet::new();
    let repeated = fields.iter().find(|field| !names.insert(field.name()));
    let absent =
        |column: &&String| !has_source(&fields, column) && UrlSource::parse(column).is_none();
    if let Some(column) = syntax.required.iter().find(absent).filter(|_| !fields.is_empty()) {
        let (file, column) = (file.to_owned(), column.clone());
        return Err(ListError::MissingColumn { file, column, found: shown_names(&fields) });
    }
    if let Some(field) = repeated {
        let (file, column) = (file.to_owned(), without_secrets(field.name()).into());
        return Err(ListError::DuplicateColumn { file, column });
    }
    Ok(fields)
}

/// For each of a file's fields, the index of the field in `known` with the same name. Each index is
/// used at most once.
fn match_up(fields: &[Field], known: &[Field]) -> Vec<Option<usize>> {
    let by_name: HashMap<_, _> = known.iter().map(Field::name).zip(0..).collect();
    let mut places: Vec<_> = fields.iter().map(|it| by_name.get(it.name()).copied()).collect();
    for (index, field) in fields.iter().enumerate() {
        if places[index].is_none() {
            places[index] =
                find(known.iter(), field.name()).filter(|&at| !places.contains(&Some(at)));
        }
    }
    places
}

/// Adds a file's columns to those of the files before it.
pub(crate) fn merge(known: &mut Vec<Field>, fields: &[Field]) {
    for (field, place) in fields.iter().zip(match_up(fields, known)) {
        match place {
            Some(at) => {
                let wider = widen(known[at].data_type(), field.data_type());
                known[at].set_data_type(wider);
            }
            None => known.push(field.clone()),
        }
    }
}

fn widen(first: &DataType, second: &DataType) -> DataType {
    match (first, second) {
        _ if first == second => first.clone(),
        (DataType::Null, other) | (other, DataType::Null) => other.clone(),
        (DataType::Dictionary(_, values), _) => widen(values, second),
        (_, DataType::Dictionary(_, values)) => widen(first, values),
        (DataType::List(item), DataType::List(other)) => {
            let wider =
                item.as_ref().clone().with_data_type(widen(item.data_type(), other.data_type()));
            DataType::List(Arc::new(wider.with_nullable(item.is_nullable() || other.is_nullable())))
        }
        (DataType::Timestamp(unit, zone), DataType::Timestamp(other, _)) => {
            DataType::Timestamp(*unit.max(other), zone.clone())
        }
        (DataType::Duration(unit), DataType::Duration(other)) => {
            DataType::Duration(*unit.max(other))
        }
        (DataType::Time32(_) | DataType::Time64(TimeUnit::Microsecond), DataType::Time64(_)) => {
            second.clone()
        }
        _ if first.is_integer() && second.is_integer() => DataType::Int64,
        _ if first.is_numeric() && second.is_floating() => DataType::Float64,
        _ if first.is_floating() && second.is_numeric() => DataType::Float64,
        _ if first.is_string() && second.is_nested() => second.clone(),
        _ if second.is_string() && !first.is_nested() => DataType::Utf8,
        _ => first.clone(),
    }
}

/// Reorders and casts one file's columns to match the shared schema.
pub(crate) struct Arrangement {
    file: String,
    schema: SchemaRef,
    /// For each column of the schema, its index in the file.
    sources: Vec<Option<usize>>,
    /// The most rows that one batch may have.
    pub batch_rows: usize,
}

impl Arrangement {
    pub fn new(file: &str, fields: &[Field], schema: &SchemaRef) -> Result<Self, ListError> {
        let known: Vec<_> = schema.fields().iter().map(|field| Field::clone(field)).collect();
        let (mut sources, mut batch_rows) = (vec![None; known.len()], BATCH_ROWS);
        for (index, place) in match_up(fields, &known).into_iter().enumerate() {
            let Some(place) = place else {
                let (file, column) =
                    (file.to_owned(), without_secrets(fields[index].name()).into());
                return Err(ListError::NewColumn { file, column });
            };
            sources[place] = Some(index);
            // The schema's dictionary has 8-bit keys, and this file may have more distinct values.
            // Keep batches small enough for those keys.
            if let wanted @ DataType::Dictionary(keys, _) = known[place].data_type()
                && keys.primitive_width() == Some(1)
                && wanted != fields[index].data_type()
            {
                batch_rows = i8::MAX as usize;
            }
        }
        Ok(Self { file: file.to_owned(), schema: schema.clone(), sources, batch_rows })
    }

    pub fn batch(&self, columns: &[ArrayRef], rows: usize) -> Result<RecordBatch, ListError> {
        let arrange = |(field, source): (&Arc<Field>, &Option<usize>)| {
            let Some(column) = source.and_then(|index| columns.get(index)) else {
                return Ok(new_null_array(field.data_type(), rows));
            };
            convert(column, field.data_type()).map_err(|cause| ListError::ColumnType {
                file: self.file.clone(),
                column: field.name().clone(),
                expected: field.data_type().to_string(),
                problem: without_secrets(&cause.to_string()).into(),
            })
        };
        let columns = self.schema.fields().iter().zip(&self.sources).map(arrange);
        let columns = columns.collect::<Result<_, _>>()?;
        let options = RecordBatchOptions::new().with_row_count(Some(rows));
        RecordBatch::try_new_with_options(self.schema.clone(), columns, &options)
            .map_err(|cause| ListError::unreadable(&self.file)(invalid(cause)))
    }
}

/// Casts, unless that would alter a value.
fn convert(column: &ArrayRef, to: &DataType) -> Result<ArrayRef, ArrowError> {
    if column.data_type() == to {
        return Ok(column.clone());
    }
    if column.logical_null_count() == column.len() {
        return Ok(new_null_array(to, column.len()));
    }
    let cast = cast_strictly(column, to)?;
    let is_lossless = to.is_string()
        || matches!(to, DataType::Dictionary(_, values) if **values == *column.data_type());
    if !is_lossless && &cast_strictly(&cast, column.data_type())? != column {
        let problem = format!("its {} values would change", column.data_type());
        return Err(ArrowError::CastError(problem));
    }
    Ok(cast)
}
