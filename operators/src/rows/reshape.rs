//! Converts between the shapes in which serde shows bytes and times, and Arrow's own types for them.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::{Int64Type, UInt32Type, UInt64Type};
use arrow_array::{
    Array, ArrayRef, ListArray, StructArray, TimestampMicrosecondArray, UInt8Array, UInt32Array,
    UInt64Array, make_array,
};
use arrow_schema::{ArrowError, DataType, Field, FieldRef, Fields, TimeUnit};
use blobflow_columns::batch::cast_strictly;

/// The fields of a `SystemTime` in serde.
pub(crate) const SECONDS: &str = "secs_since_epoch";
pub(crate) const NANOS: &str = "nanos_since_epoch";

fn is_system_time(kind: &DataType) -> bool {
    let DataType::Struct(fields) = kind else { return false };
    matches!(&fields[..], [seconds, nanos] if seconds.name() == SECONDS && nanos.name() == NANOS)
}

fn system_time() -> Fields {
    vec![Field::new(SECONDS, DataType::UInt64, false), Field::new(NANOS, DataType::UInt32, false)]
        .into()
}

/// The fields inside a struct, a list or a map.
fn children(kind: &DataType) -> &[FieldRef] {
    use DataType::*;
    match kind {
        Struct(fields) => fields,
        List(item) | LargeList(item) | FixedSizeList(item, _) | Map(item, _) => {
            std::slice::from_ref(item)
        }
        _ => &[],
    }
}

/// `kind` with other types for its [`children`].
fn with_children(kind: &DataType, types: impl IntoIterator<Item = DataType>) -> DataType {
    use DataType::*;
    let retyped = |(field, kind): (&FieldRef, _)| Field::clone(field).with_data_type(kind).into();
    let fields: Vec<FieldRef> = children(kind).iter().zip(types).map(retyped).collect();
    match (kind, &fields[..]) {
        (Struct(_), _) => Struct(fields.into()),
        (List(_), [item]) => List(item.clone()),
        (LargeList(_), [item]) => LargeList(item.clone()),
        (FixedSizeList(_, size), [item]) => FixedSizeList(item.clone(), *size),
        (Map(_, is_sorted), [entries]) => Map(entries.clone(), *is_sorted),
        _ => kind.clone(),
    }
}

/// Makes bytes of each list of `u8`, at any depth.
pub(super) fn with_bytes(kind: &DataType) -> DataType {
    match kind {
        DataType::List(item) if item.data_type() == &DataType::UInt8 && !item.is_nullable() => {
            DataType::Binary
        }
        _ => with_children(kind, children(kind).iter().map(|it| with_bytes(it.data_type()))),
    }
}

/// Makes a timestamp of each `SystemTime`, at any depth. Many readers of Parquet take no unit
/// below microseconds.
pub(super) fn with_timestamps(kind: &DataType) -> DataType {
    match kind {
        DataType::Struct(fields) if *fields == system_time() => {
            DataType::Timestamp(TimeUnit::Microsecond, Some("UTC".into()))
        }
        _ => with_children(kind, children(kind).iter().map(|it| with_timestamps(it.data_type()))),
    }
}

/// Gives the bytes and times in `values` the shape that they have in `like`, at any depth.
/// Everything else stays as it is.
pub(crate) fn reshape(values: &ArrayRef, like: &DataType) -> Result<ArrayRef, ArrowError> {
    let kind = values.data_type();
    match (kind, like) {
        _ if kind == like => Ok(values.clone()),
        (DataType::Struct(fields), DataType::Timestamp(..)) if *fields == system_time() => {
            to_timestamps(values.as_struct())
        }
        (DataType::Timestamp(unit, _), _) if is_system_time(like) => to_system_times(values, *unit),
        (DataType::Binary, DataType::List(item)) if item.data_type() == &DataType::Int16 => {
            let (offsets, bytes, nulls) = values.as_binary::<i32>().clone().into_parts();
            let item = Field::new_list_field(DataType::UInt8, false).into();
            let bytes = Arc::new(UInt8Array::new(bytes.into(), None));
            Ok(Arc::new(ListArray::try_new(item, offsets, bytes, nulls)?))
        }
        // As a table from an earlier release has it, with wider numbers.
        (_, DataType::Struct(fields)) if is_system_time(kind) && *fields == system_time() => {
            cast_strictly(values, like)
        }
        _ if children(kind).is_empty() => Ok(values.clone()),
        _ => reshape_children(values, like, matches!(kind, DataType::Struct(_))),
    }
}

/// Only a struct's fields pair up by name. Writers name a list's item and a map's parts as they like.
fn reshape_children(
    values: &ArrayRef,
    like: &DataType,
    by_name: bool,
) -> Result<ArrayRef, ArrowError> {
    let (kind, data) = (values.data_type(), values.to_data());
    let mut reshaped = Vec::new();
    for (nth, (field, child)) in children(kind).iter().zip(data.child_data()).enumerate() {
        let namesake = children(like).iter().find(|it| it.name() == field.name());
        let child = make_array(child.clone());
        reshaped.push(match if by_name { namesake } else { children(like).get(nth) } {
            Some(like) if matches!(kind, DataType::Map(..)) => {
                reshape_children(&child, like.data_type(), false)?
            }
            Some(like) => reshape(&child, like.data_type())?,
            None => child,
        });
    }
    let new_kind = with_children(kind, reshaped.iter().map(|it| it.data_type().clone()));
    if new_kind == *kind {
        return Ok(values.clone());
    }
    let reshaped = reshaped.iter().map(|it| it.to_data()).collect();
    Ok(make_array(data.into_builder().data_type(new_kind).child_data(reshaped).build()?))
}

fn to_timestamps(times: &StructArray) -> Result<ArrayRef, ArrowError> {
    let seconds = times.column(0).as_primitive::<UInt64Type>().values();
    let nanos = times.column(1).as_primitive::<UInt32Type>().values();
    let micros = |(seconds, nanos): (&u64, &u32)| {
        i64::try_from(i128::from(*seconds) * 1_000_000 + i128::from(nanos / 1000)).map_err(|_| {
            ArrowError::CastError(format!("{seconds} s after 1970 is too late for a timestamp"))
        })
    };
    let micros = seconds.iter().zip(nanos).map(micros).collect::<Result<Vec<_>, _>>()?;
    let micros = TimestampMicrosecondArray::try_new(micros.into(), times.nulls().cloned())?;
    Ok(Arc::new(micros.with_timezone("UTC")))
}

/// A timestamp without a zone is taken to be in UTC.
fn to_system_times(times: &ArrayRef, unit: TimeUnit) -> Result<ArrayRef, ArrowError> {
    let per_second: u64 = match unit {
        TimeUnit::Second => 1,
        TimeUnit::Millisecond => 1_000,
        TimeUnit::Microsecond => 1_000_000,
        TimeUnit::Nanosecond => 1_000_000_000,
    };
    let (mut seconds, mut nanos) = (Vec::new(), Vec::new());
    for count in cast_strictly(times, &DataType::Int64)?.as_primitive::<Int64Type>() {
        let count = u64::try_from(count.unwrap_or(0)).map_err(|_| {
            ArrowError::CastError("serde has no `SystemTime` for a time before 1970".into())
        })?;
        seconds.push(count / per_second);
        nanos.push((count % per_second * (1_000_000_000 / per_second)) as u32);
    }
    let parts: Vec<ArrayRef> =
        vec![Arc::new(UInt64Array::from(seconds)), Arc::new(UInt32Array::from(nanos))];
    Ok(Arc::new(StructArray::try_new(system_time(), parts, times.nulls().cloned())?))
}
