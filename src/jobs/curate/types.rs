//! The types of new columns, and fitting values to those of a table.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::Float64Type;
use arrow_array::{Array, ArrayRef, ListArray, StructArray, new_null_array};
use arrow_schema::{ArrowError, DataType, Field};
use arrow_select::concat::concat;
use blobflow_columns::column::{self, ColumnError};
use blobflow_columns::convert::{convert, storable};

/// A list of this many numbers is an embedding, whatever their precision.
const EMBEDDING: usize = 16;
pub(super) const TYPED: &str = "have the function give an array of one type, such as \
    `pyarrow.array(values, pyarrow.list_(pyarrow.float32()))`";

/// The column for values of this type, without loss.
pub(super) fn field_for(name: &str, kind: &DataType) -> Field {
    column::nullable(&Field::new(name, storable(kind), true).into()).as_ref().clone()
}

/// The column for values like these, or `None` if they are all NULL.
///
/// Paimon indexes only `ARRAY<FLOAT>`, and Python and JSON have only doubles. So lists of doubles
/// become that, unless they are short and would lose digits, as coordinates would.
pub(super) fn new_field(name: &str, values: &ArrayRef) -> Option<Field> {
    if values.logical_null_count() == values.len() {
        return None;
    }
    let field = field_for(name, values.data_type());
    let Some(lists) =
        convert(values, &field).ok().filter(|it| holds(it.data_type(), &DataType::Float64))
    else {
        return Some(field);
    };
    let Some(lists) = lists.as_list_opt::<i32>() else { return Some(field) };
    let keeps_digits = |value: f64| {
        f64::from(value as f32) == value
            || (value as f32).to_string().parse() == Ok(value)
            || value.is_nan()
    };
    let is_embedding = lists.offsets().lengths().any(|length| length >= EMBEDDING)
        || lists.values().as_primitive::<Float64Type>().iter().flatten().all(keeps_digits);
    Some(if is_embedding {
        field.with_data_type(DataType::new_list(DataType::Float32, true))
    } else {
        field
    })
}

/// The same for a function's `batches`, each of which Python has typed on its own.
pub(super) fn common_field(name: &str, batches: &[ArrayRef]) -> Result<Option<Field>, ColumnError> {
    if batches.iter().all(|it| it.logical_null_count() == it.len()) {
        return Ok(None);
    }
    let kind = batches.iter().fold(DataType::Null, |kind, it| wider(&kind, it.data_type()));
    if has_unknown_part(&kind) {
        let problem = format!("its first values are {kind}, so a part has no type yet; {TYPED}");
        return Err(ColumnError::new(name, problem));
    }
    let field = field_for(name, &kind);
    let all = batches.iter().map(|it| fitted(it, &field)).collect::<Result<Vec<_>, _>>()?;
    let all = concat(&Vec::from_iter(all.iter().map(AsRef::as_ref)));
    Ok(new_field(name, &all.map_err(ColumnError::at(name))?))
}

fn item_of(kind: &DataType) -> Option<&DataType> {
    use DataType::*;
    match kind {
        List(item) | LargeList(item) | FixedSizeList(item, _) => Some(item.data_type()),
        _ => None,
    }
}

/// A type for the values of both. If there is none it is `one`, which the others then do not fit.
fn wider(one: &DataType, other: &DataType) -> DataType {
    use DataType::*;
    match (one, other, item_of(one).zip(item_of(other))) {
        (Null, kind, _) | (kind, Null, _) => kind.clone(),
        (_, _, Some((one, other))) => DataType::new_list(wider(one, other), true),
        (Struct(one), Struct(other), _) => {
            let new = other.iter().filter(|it| one.find(it.name()).is_none());
            let fields = one.iter().chain(new).map(|it| {
                let other = other.find(it.name()).map_or(&Null, |it| it.1.data_type());
                Field::new(it.name(), wider(it.data_type(), other), true)
            });
            Struct(fields.collect())
        }
        _ if one.is_integer() && other.is_floating() => Float64,
        _ => one.clone(),
    }
}

fn has_unknown_part(kind: &DataType) -> bool {
    match kind {
        DataType::Struct(fields) => {
            fields.is_empty() || fields.iter().any(|it| has_unknown_part(it.data_type()))
        }
        _ => kind.is_null() || item_of(kind).is_some_and(has_unknown_part),
    }
}

/// Gives structs the fields of `to` that they lack, as NULL.
fn padded(values: &ArrayRef, to: &DataType) -> Result<ArrayRef, ArrowError> {
    let nulls = values.nulls().cloned();
    Ok(match (values.as_struct_opt(), values.as_list_opt::<i32>(), to) {
        (Some(own), _, DataType::Struct(wanted))
            if own.fields().iter().all(|it| wanted.find(it.name()).is_some()) =>
        {
            let (mut fields, mut children) = (Vec::new(), Vec::new());
            for field in wanted {
                let child = match own.column_by_name(field.name()) {
                    Some(child) => padded(child, field.data_type())?,
                    None => new_null_array(field.data_type(), own.len()),
                };
                fields.push(Field::new(field.name(), child.data_type().clone(), true));
                children.push(child);
            }
            Arc::new(StructArray::try_new(fields.into(), children, nulls)?)
        }
        (_, Some(lists), DataType::List(item)) => {
            let items = padded(lists.values(), item.data_type())?;
            let item = Field::new_list_field(items.data_type().clone(), true);
            Arc::new(ListArray::try_new(item.into(), lists.offsets().clone(), items, nulls)?)
        }
        _ if values.data_type().is_null() => new_null_array(to, values.len()),
        _ => values.clone(),
    })
}

/// Whether `kind` is `number` or a list of that.
fn holds(kind: &DataType, number: &DataType) -> bool {
    match storable(kind) {
        DataType::List(item) => item.data_type() == number,
        other => other == *number,
    }
}

/// Converts `values` to a table's column. Only a FLOAT may round them.
pub(super) fn fitted(values: &ArrayRef, field: &Field) -> Result<ArrayRef, ColumnError> {
    let values = &padded(values, field.data_type()).map_err(ColumnError::at(field.name()))?;
    let (from, to) = (values.data_type(), field.data_type());
    let is_number = holds(from, &DataType::Float64) || holds(from, &DataType::Int64);
    if values.logical_null_count() == values.len() {
        convert(&new_null_array(to, values.len()), field)
    } else if is_number && holds(to, &DataType::Float32) && from.is_nested() == to.is_nested() {
        let values = convert(values, &field_for(field.name(), from))?;
        convert(&arrow_cast::cast(&values, to).map_err(ColumnError::at(field.name()))?, field)
    } else {
        convert(values, field)
    }
}
