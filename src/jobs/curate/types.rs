//! The types of new columns, and fitting values to those of a table.

use arrow_array::cast::AsArray;
use arrow_array::types::Float64Type;
use arrow_array::{Array, ArrayRef, new_null_array};
use arrow_schema::{DataType, Field};
use blobflow_columns::column::{self, ColumnError};
use blobflow_columns::convert::{convert, storable};

/// A list of this many numbers is an embedding, whatever their precision.
const EMBEDDING: usize = 16;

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

/// Whether `kind` is `number` or a list of that.
fn holds(kind: &DataType, number: &DataType) -> bool {
    match storable(kind) {
        DataType::List(item) => item.data_type() == number,
        other => other == *number,
    }
}

/// Converts `values` to a table's column. Only a FLOAT may round them.
pub(super) fn fitted(values: &ArrayRef, field: &Field) -> Result<ArrayRef, ColumnError> {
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
