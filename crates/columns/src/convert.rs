//! Converts a column to a table's type, and refuses a conversion that would change a value.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::{Decimal128Type, Int64Type};
use arrow_array::{Array, ArrayRef, ListArray, make_array};
use arrow_buffer::OffsetBuffer;
use arrow_cast::can_cast_types;
use arrow_schema::{ArrowError, DataType, Field, FieldRef, Fields, TimeUnit};

use crate::batch::{cast_strictly, row_keys};
use crate::column::{ColumnError, is_same};

/// A duration is stored as seconds. This holds any 64-bit count of seconds or of nanoseconds.
const SECONDS: DataType = DataType::Decimal128(28, 9);

/// Converts `values` to the type of `field`. A value that would change is an error.
pub fn convert(values: &ArrayRef, field: &Field) -> Result<ArrayRef, ColumnError> {
    let (from, to) = (values.data_type(), field.data_type());
    if from != to && !fits(from, to) {
        return Err(ColumnError::new(
            field.name(),
            format!("the input has {from}, the table {to}"),
        ));
    }
    let values = cast_exactly(values, to).map_err(|cause| {
        let remedy = "fix that value, or write to a table in which the column is text";
        ColumnError::new(field.name(), format!("{cause}; {remedy}"))
    })?;
    if !field.is_nullable() && values.null_count() > 0 {
        return Err(not_null(field));
    }
    Ok(values)
}

/// The error for a NOT NULL column that would get a NULL.
pub fn not_null(field: &Field) -> ColumnError {
    ColumnError::new(field.name(), "it is NOT NULL in the table, and the input gives it no value")
}

/// The nearest type that Paimon has and that loses nothing.
pub fn storable(data_type: &DataType) -> DataType {
    use DataType::*;
    let inner = |field: &Arc<Field>| {
        Arc::new(field.as_ref().clone().with_data_type(storable(field.data_type())))
    };
    match data_type {
        Null | LargeUtf8 | Utf8View => Utf8,
        UInt8 => Int16,
        UInt16 => Int32,
        UInt32 => Int64,
        UInt64 => Decimal128(20, 0),
        Float16 => Float32,
        Date64 => Date32,
        LargeBinary | BinaryView | FixedSizeBinary(_) => Binary,
        Decimal32(precision, scale) | Decimal64(precision, scale) => Decimal128(*precision, *scale),
        Timestamp(TimeUnit::Second, zone) => Timestamp(TimeUnit::Millisecond, zone.clone()),
        // Paimon's TIME holds milliseconds, whatever precision it declares.
        Time64(_) => Utf8,
        Duration(_) => SECONDS,
        Dictionary(_, values) => storable(values),
        List(item) | LargeList(item) => List(inner(item)),
        // A NULL list still has item slots. They often hold NULL even if the item field forbids it.
        FixedSizeList(item, _) => List(Arc::new(inner(item).as_ref().clone().with_nullable(true))),
        Map(entries, sorted) => Map(inner(entries), *sorted),
        Struct(fields) => Struct(fields.iter().map(inner).collect()),
        other => other.clone(),
    }
}

/// Whether `from` can be converted to `to` safely: each value keeps its meaning or fails the cast.
pub fn fits(from: &DataType, to: &DataType) -> bool {
    use DataType::*;
    let field_fits = |(from, to): (&FieldRef, &FieldRef)| fits(from.data_type(), to.data_type());
    let same_meaning = match (&storable(from), &storable(to)) {
        (from, to) if from == to => true,
        (Utf8, _) => true,
        (List(from), List(to)) => fits(from.data_type(), to.data_type()),
        (Map(from, _), Map(to, _)) => match (from.data_type(), to.data_type()) {
            (Struct(from), Struct(to)) => from.iter().zip(to).all(field_fits),
            _ => false,
        },
        // Arrow pairs the fields by name if it finds every name, and otherwise by position.
        (Struct(from), Struct(to)) if from.len() == to.len() => {
            let namesakes = to.iter().map(|it| Some((from.find(it.name())?.1, it)));
            match namesakes.collect::<Option<Vec<_>>>() {
                Some(pairs) => pairs.into_iter().all(field_fits),
                None => from
                    .iter()
                    .zip(to)
                    .all(|it| is_same(it.0.name(), it.1.name()) && field_fits(it)),
            }
        }
        (Decimal128(_, from), Decimal128(_, to)) => from <= to,
        (Timestamp(_, from), Timestamp(_, to)) => from.is_some() == to.is_some(),
        (Time32(_), Time32(_)) | (Float32, Float64) => true,
        (_, to) => {
            from.is_integer() && (to.is_integer() || matches!(to, Utf8 | Float64 | Decimal128(..)))
        }
    };
    same_meaning && (can_cast_types(from, to) || can_cast_types(&storable(from), to))
}

/// Converts the types that Arrow's cast gets wrong to their [`storable`] types, also when nested.
///
/// Arrow would turn a duration into a number without its unit, and would keep the item name of a
/// fixed-size list.
fn prepare(values: &ArrayRef) -> Result<ArrayRef, ArrowError> {
    use DataType::*;
    Ok(match values.data_type() {
        Time64(_) => cast_strictly(values, &Utf8)?,
        Duration(unit) => {
            let nanos = match unit {
                TimeUnit::Second => 1_000_000_000,
                TimeUnit::Millisecond => 1_000_000,
                TimeUnit::Microsecond => 1_000,
                TimeUnit::Nanosecond => 1,
            };
            let counts = cast_strictly(values, &Int64)?;
            let counts = counts.as_primitive::<Int64Type>();
            let seconds = counts.unary::<_, Decimal128Type>(|count| i128::from(count) * nanos);
            Arc::new(seconds.with_data_type(SECONDS))
        }
        Dictionary(_, plain) => prepare(&cast_strictly(values, plain)?)?,
        FixedSizeList(_, size) => {
            let items = prepare(values.as_fixed_size_list().values())?;
            let item = Arc::new(Field::new_list_field(items.data_type().clone(), true));
            let offsets = OffsetBuffer::from_repeated_length(*size as usize, values.len());
            Arc::new(ListArray::try_new(item, offsets, items, values.nulls().cloned())?)
        }
        List(item) => prepare_children(values, [item], |it| List(it[0].clone()))?,
        LargeList(item) => prepare_children(values, [item], |it| LargeList(it[0].clone()))?,
        Map(pairs, sorted) => prepare_children(values, [pairs], |it| Map(it[0].clone(), *sorted))?,
        Struct(fields) => prepare_children(values, fields, Struct)?,
        _ => values.clone(),
    })
}

/// Applies [`prepare`] to each child array. `nest` builds the parent's type from the new child
/// fields.
fn prepare_children<'a>(
    values: &ArrayRef,
    fields: impl IntoIterator<Item = &'a FieldRef>,
    nest: impl FnOnce(Fields) -> DataType,
) -> Result<ArrayRef, ArrowError> {
    let (data, mut children, mut new_fields) = (values.to_data(), Vec::new(), Vec::new());
    for (child, field) in data.child_data().iter().zip(fields) {
        let child = prepare(&make_array(child.clone()))?;
        new_fields.push(field.as_ref().clone().with_data_type(child.data_type().clone()));
        children.push(child.to_data());
    }
    let data_type = nest(new_fields.into());
    if data_type == *values.data_type() {
        return Ok(values.clone());
    }
    Ok(make_array(data.into_builder().data_type(data_type).child_data(children).build()?))
}

/// Casts, and fails if a value was rounded. Arrow silently rounds times, decimals and large
/// integers.
fn cast_exactly(values: &ArrayRef, to: &DataType) -> Result<ArrayRef, ArrowError> {
    use DataType::*;
    if values.data_type() == to {
        return Ok(values.clone());
    }
    let values = &prepare(values)?;
    let (cast, from) = (cast_strictly(values, to)?, storable(values.data_type()));
    let finest = match to {
        _ if from == *to => return Ok(cast),
        Timestamp(_, zone) => Timestamp(TimeUnit::Nanosecond, zone.clone()),
        Time32(_) => Time64(TimeUnit::Nanosecond),
        Decimal128(..) if from == Utf8 => Decimal256(76, 38),
        Float64 if from.is_integer() => from,
        _ => return Ok(cast),
    };
    let [before, after] = [values, &cast].map(|side| row_keys(&[arrow_cast::cast(side, &finest)?]));
    match before?.iter().zip(&after?).position(|(before, after)| before != after) {
        None => Ok(cast),
        Some(row) => {
            let value = arrow_cast::display::array_value_to_string(values, row)?;
            Err(ArrowError::CastError(format!("{value} would be rounded to fit {to}")))
        }
    }
}
