//! BLOB values in Arrow columns, where they are `T`, `List<T>` or `Map<K, T>`.

use std::sync::Arc;

use arrow_array::builder::LargeBinaryBuilder;
use arrow_array::cast::AsArray;
use arrow_array::types::Decimal128Type;
use arrow_array::{
    Array, ArrayRef, BinaryArray, BooleanArray, Decimal128Array, FixedSizeBinaryArray, ListArray,
    MapArray, StructArray, make_array,
};
use arrow_buffer::{Buffer, NullBuffer, OffsetBuffer};
use arrow_schema::{ArrowError, DataType, Field};
use bytes::Bytes;

use super::{BlobValue, Layout};

/// Splits a column's type into its layout, its key type (for a MAP) and the field of its elements.
pub fn shape(column: &Field) -> (Layout, Option<&DataType>, &Field) {
    match column.data_type() {
        DataType::List(item) | DataType::LargeList(item) | DataType::FixedSizeList(item, _) => {
            (Layout::Array, None, item)
        }
        DataType::Map(entries, _) => match entries.data_type() {
            DataType::Struct(pair) if pair.len() == 2 => {
                (Layout::Map, Some(pair[0].data_type()), &pair[1])
            }
            _ => (Layout::Scalar, None, column),
        },
        _ => (Layout::Scalar, None, column),
    }
}

/// Returns a type with the same layout and keys as `like`, but with nullable `element`s.
pub fn with_elements(like: &Field, element: DataType) -> DataType {
    match shape(like) {
        (Layout::Array, ..) => DataType::new_list(element, true),
        (_, Some(key), _) => {
            let (key, value) =
                (Field::new("key", key.clone(), false), Field::new("value", element, true));
            Field::new_map("", "entries", key, value, false, true).data_type().clone()
        }
        _ => element,
    }
}

/// The array that holds a column's elements.
pub fn elements(column: &ArrayRef) -> &ArrayRef {
    let list = column.as_list_opt::<i32>().map(ListArray::values);
    list.or(column.as_map_opt().map(MapArray::values)).unwrap_or(column)
}

/// Returns a row's value with each element replaced by its index in the [`elements`] array.
pub fn positions(column: &ArrayRef, row: usize) -> Result<BlobValue<usize>, ArrowError> {
    let span = |offsets: &[i32]| offsets[row] as usize..offsets[row + 1] as usize;
    let present = |position| elements(column).is_valid(position).then_some(position);
    Ok(if column.is_null(row) {
        BlobValue::Null
    } else if let Some(list) = column.as_list_opt::<i32>() {
        BlobValue::Array(span(list.value_offsets()).map(present).collect())
    } else if let Some(map) = column.as_map_opt() {
        let entry = |at| Ok((Some(encode_key(map.keys(), at)?), present(at)));
        BlobValue::Map(span(map.value_offsets()).map(entry).collect::<Result<_, ArrowError>>()?)
    } else {
        BlobValue::Scalar(row)
    })
}

/// The indexes in the [`elements`] array of a row's elements that are not NULL.
pub fn present(column: &ArrayRef, row: usize) -> impl Iterator<Item = usize> {
    let between = |offsets: &[i32]| offsets[row] as usize..offsets[row + 1] as usize;
    let (span, nulls) = match column.data_type() {
        _ if column.is_null(row) => (0..0, None),
        DataType::List(_) => {
            (between(column.as_list::<i32>().value_offsets()), elements(column).nulls())
        }
        DataType::Map(..) => (between(column.as_map().value_offsets()), elements(column).nulls()),
        _ => (row..row + 1, None),
    };
    span.filter(move |at| nulls.is_none_or(|nulls| nulls.is_valid(*at)))
}

/// A column with the same shape, whose [`elements`] array is `values`. They may be NULL.
pub fn replace_elements(column: &ArrayRef, values: ArrayRef) -> Result<ArrayRef, ArrowError> {
    let holding = |field: &Field| {
        Arc::new(field.clone().with_data_type(values.data_type().clone()).with_nullable(true))
    };
    let nulls = column.nulls().cloned();
    Ok(match column.data_type() {
        DataType::List(item) => {
            let offsets = column.as_list::<i32>().offsets().clone();
            Arc::new(ListArray::try_new(holding(item), offsets, values, nulls)?)
        }
        DataType::Map(entry, sorted) if let DataType::Struct(pair) = entry.data_type() => {
            let (map, pair) = (column.as_map(), vec![pair[0].clone(), holding(&pair[1])]);
            let pairs = StructArray::try_new(pair.into(), vec![map.keys().clone(), values], None)?;
            let entry = entry.as_ref().clone().with_data_type(pairs.data_type().clone());
            Arc::new(MapArray::try_new(entry.into(), map.offsets().clone(), pairs, nulls, *sorted)?)
        }
        _ => values,
    })
}

/// Builds an Arrow column from BLOB values. The elements of `data_type` must be binary.
pub fn build<'a, T: AsRef<[u8]> + 'a>(
    values: impl IntoIterator<Item = &'a BlobValue<T>>,
    data_type: &DataType,
) -> Result<ArrayRef, ArrowError> {
    let field = Field::new("", data_type.clone(), true);
    let (layout, key_type, element) = shape(&field);
    let values: Vec<_> = values.into_iter().collect();
    let size = values.iter().flat_map(|it| it.elements()).map(|it| it.as_ref().len()).sum();
    let (mut bytes, mut keys) = (LargeBinaryBuilder::with_capacity(values.len(), size), Vec::new());
    let (mut counts, mut valid) = (Vec::new(), Vec::new());
    for value in values {
        let before = arrow_array::builder::ArrayBuilder::len(&bytes);
        match value {
            BlobValue::Scalar(one) => bytes.append_value(one),
            BlobValue::Array(all) => all.iter().for_each(|one| bytes.append_option(one.as_ref())),
            BlobValue::Map(entries) => {
                for (key, one) in entries {
                    keys.push(key.as_deref().ok_or_else(|| invalid("Arrow has no NULL MAP key"))?);
                    bytes.append_option(one.as_ref());
                }
            }
            _ if layout == Layout::Scalar => bytes.append_null(),
            _ => {}
        }
        counts.push(arrow_array::builder::ArrayBuilder::len(&bytes) - before);
        valid.push(!matches!(value, BlobValue::Null | BlobValue::Placeholder));
    }
    let bytes = arrow_cast::cast(&bytes.finish(), element.data_type())?;
    let (offsets, valid) = (OffsetBuffer::from_lengths(counts), Some(NullBuffer::from(valid)));
    Ok(match (data_type, key_type) {
        (DataType::List(item), _) => {
            Arc::new(ListArray::try_new(item.clone(), offsets, bytes, valid)?)
        }
        (DataType::Map(entries, sorted), Some(key_type)) => {
            let DataType::Struct(pair) = entries.data_type() else { return Err(invalid("no MAP")) };
            let pairs = vec![decode_keys(&keys, key_type)?, bytes];
            let pairs = StructArray::try_new(pair.clone(), pairs, None)?;
            Arc::new(MapArray::try_new(entries.clone(), offsets, pairs, valid, *sorted)?)
        }
        _ => bytes,
    })
}

/// Whether Paimon has an encoding for MAP keys of this type.
pub fn is_key_type(key: &DataType) -> bool {
    use DataType::*;
    key.is_signed_integer()
        || matches!(key, Utf8 | Binary | Boolean | Date32 | Time32(_) | Decimal128(..))
}

fn encode_key(keys: &ArrayRef, at: usize) -> Result<Bytes, ArrowError> {
    let copy = Bytes::copy_from_slice;
    Ok(match keys.data_type() {
        DataType::Utf8 => copy(keys.as_string::<i32>().value(at).as_bytes()),
        DataType::Binary => copy(keys.as_binary::<i32>().value(at)),
        DataType::Boolean => copy(&[keys.as_boolean().value(at).into()]),
        DataType::Decimal128(precision, _) => {
            let unscaled = keys.as_primitive::<Decimal128Type>().value(at);
            let sign_bits = unscaled.leading_zeros().max(unscaled.leading_ones()) as usize;
            match precision {
                ..=18 => copy(&(unscaled as i64).to_le_bytes()),
                _ => copy(&unscaled.to_be_bytes()[(sign_bits - 1) / 8..]),
            }
        }
        other => {
            let (width, key) = (key_width(other)?, keys.slice(at, 1).into_data());
            copy(&key.buffers()[0][..width])
        }
    })
}

/// Turns the stored keys of a MAP into an array of `key_type`.
pub fn decode_keys(keys: &[&[u8]], key_type: &DataType) -> Result<ArrayRef, ArrowError> {
    let strict = arrow_cast::CastOptions { safe: false, ..Default::default() };
    Ok(match key_type {
        DataType::Utf8 | DataType::Binary => {
            arrow_cast::cast_with_options(&BinaryArray::from_iter_values(keys), key_type, &strict)?
        }
        DataType::Boolean => Arc::new(BooleanArray::from_iter(keys.iter().map(|key| *key == [1]))),
        DataType::Decimal128(precision, _) => {
            let unscaled = keys.iter().map(|key| {
                let mut key = key.to_vec();
                if *precision <= 18 {
                    key.reverse();
                }
                let sign = -i128::from(key.first() >= Some(&0x80));
                key.into_iter().fold(sign, |sum, byte| sum << 8 | i128::from(byte))
            });
            Arc::new(Decimal128Array::from_iter_values(unscaled).with_data_type(key_type.clone()))
        }
        other => {
            let width = key_width(other)?;
            if keys.iter().any(|key| key.len() != width) {
                return Err(invalid("a MAP key has the wrong size"));
            }
            let aligned = Buffer::from_slice_ref(keys.concat());
            let data = FixedSizeBinaryArray::try_new(width as i32, aligned, None)?.into_data();
            make_array(data.into_builder().data_type(other.clone()).build()?)
        }
    })
}

fn key_width(key: &DataType) -> Result<usize, ArrowError> {
    let width = key.primitive_width().filter(|_| is_key_type(key));
    width.ok_or_else(|| invalid(&format!("a MAP of BLOBs cannot have {key} keys")))
}

fn invalid(message: &str) -> ArrowError {
    ArrowError::InvalidArgumentError(message.to_owned())
}

#[cfg(test)]
mod tests {
    use arrow_array::StringArray;

    use super::*;

    #[test]
    fn keys_have_paimons_encoding() {
        let cases: [(&str, DataType, &[u8]); 9] = [
            ("é", DataType::Utf8, "é".as_bytes()),
            ("true", DataType::Boolean, &[1]),
            ("-2", DataType::Int16, &[0xfe, 0xff]),
            ("1970-01-03", DataType::Date32, &[2, 0, 0, 0]),
            (
                "-0.02",
                DataType::Decimal128(18, 2),
                &[0xfe, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff],
            ),
            ("0", DataType::Decimal128(20, 0), &[0]),
            ("128", DataType::Decimal128(20, 0), &[0, 0x80]),
            ("-128", DataType::Decimal128(20, 0), &[0x80]),
            ("-129", DataType::Decimal128(20, 0), &[0xff, 0x7f]),
        ];
        for (text, key_type, bytes) in cases {
            let keys =
                arrow_cast::cast(&StringArray::from(vec![None, Some(text)]), &key_type).unwrap();
            assert_eq!(encode_key(&keys, 1).unwrap(), bytes, "{text}");
            assert_eq!(&decode_keys(&[bytes], &key_type).unwrap(), &keys.slice(1, 1), "{text}");
        }
    }
}
