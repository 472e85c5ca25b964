//! Arithmetic and functions in a condition.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, Float64Array, Int64Array, StringArray, StructArray};
use arrow_cast::cast;
use arrow_schema::{ArrowError, DataType, Field};

use super::condition::{Arithmetic, Function};
use super::values::Value;

/// The one field of a column that stands for BLOBs.
const BLOB_LENGTH: &str = "BLOB";
/// Up to here, a 64-bit float holds every whole number.
const EXACT_IN_A_FLOAT: u128 = 1 << 53;

impl Arithmetic {
    /// Whole numbers stay exact unless they overflow. Division by zero gives NULL.
    pub fn apply(self, left: Value, right: Value) -> Option<Value<'static>> {
        if let (Value::Integer(left), Value::Integer(right)) = (left, right) {
            let exact = match self {
                Self::Add => left.checked_add(right),
                Self::Subtract => left.checked_sub(right),
                Self::Multiply => left.checked_mul(right),
                Self::Divide => left.checked_div(right).filter(|it| it * right == left),
                Self::Remainder => left.checked_rem(right),
            };
            if let Some(exact) = exact {
                return Some(Value::Integer(exact));
            }
        }
        let (left, right) = (as_float(left), as_float(right));
        Value::of_float(match self {
            Self::Add => left + right,
            Self::Subtract => left - right,
            Self::Multiply => left * right,
            Self::Divide | Self::Remainder if right == 0.0 => return None,
            Self::Divide => left / right,
            Self::Remainder => left % right,
        })
    }
}

fn as_float(value: Value) -> f64 {
    match value {
        Value::Integer(number) => number as f64,
        Value::Float(number) => number,
        Value::Text(_) => f64::NAN,
    }
}

/// An array that holds these numbers exactly: floats if that can be, and else text.
pub(super) fn array_of(numbers: &[Option<Value>]) -> ArrayRef {
    let is_large =
        |it: &Value| matches!(it, Value::Integer(n) if n.unsigned_abs() > EXACT_IN_A_FLOAT);
    if !numbers.iter().flatten().any(is_large) {
        return Arc::new(numbers.iter().map(|it| it.map(as_float)).collect::<Float64Array>());
    }
    let text = |value| match value {
        Value::Integer(number) => number.to_string(),
        other => as_float(other).to_string(),
    };
    Arc::new(numbers.iter().map(|it| it.map(text)).collect::<StringArray>())
}

/// Stands for BLOBs of these lengths, in a condition that must not read their bytes.
pub fn blob_stand_in(lengths: ArrayRef) -> Result<ArrayRef, ArrowError> {
    let (field, nulls) = (Field::new(BLOB_LENGTH, DataType::Int64, true), lengths.nulls().cloned());
    Ok(Arc::new(StructArray::try_new(vec![field].into(), vec![lengths], nulls)?))
}

pub(super) fn stands_for_blobs(kind: &DataType) -> bool {
    matches!(kind, DataType::Struct(fields) if fields.find(BLOB_LENGTH).is_some())
}

impl Function {
    /// `None` if it does not take that type.
    pub fn apply(self, cells: &ArrayRef) -> Option<ArrayRef> {
        let lengths = |length: &dyn Fn(usize) -> usize| {
            let cell = |row| cells.is_valid(row).then(|| length(row) as i64);
            Arc::new((0..cells.len()).map(cell).collect::<Int64Array>()) as ArrayRef
        };
        match (self, cells.data_type()) {
            (_, DataType::Dictionary(_, values)) => self.apply(&cast(cells, values).ok()?),
            (_, kind) if kind.is_string() || kind.is_null() => {
                let texts = cast(cells, &DataType::Utf8).ok()?;
                let texts = texts.as_string::<i32>().iter();
                let changed: fn(&str) -> String = match self {
                    Self::Lower => str::to_lowercase,
                    Self::Upper => str::to_uppercase,
                    Self::Length => {
                        let count = |text: Option<&str>| Some(text?.chars().count() as i64);
                        return Some(Arc::new(texts.map(count).collect::<Int64Array>()));
                    }
                };
                Some(Arc::new(texts.map(|text| text.map(changed)).collect::<StringArray>()))
            }
            (Self::Lower | Self::Upper, _) => None,
            (_, DataType::Struct(_)) => cells.as_struct().column_by_name(BLOB_LENGTH).cloned(),
            (_, DataType::Map(..)) => {
                Some(lengths(&|row| cells.as_map().value_length(row) as usize))
            }
            (
                _,
                DataType::List(item) | DataType::LargeList(item) | DataType::FixedSizeList(item, _),
            ) => {
                let lists = cast(cells, &DataType::LargeList(item.clone())).ok()?;
                Some(lengths(&|row| lists.as_list::<i64>().value_length(row) as usize))
            }
            (
                _,
                DataType::Binary
                | DataType::LargeBinary
                | DataType::BinaryView
                | DataType::FixedSizeBinary(_),
            ) => {
                let bytes = cast(cells, &DataType::LargeBinary).ok()?;
                Some(lengths(&|row| bytes.as_binary::<i64>().value(row).len()))
            }
            _ => None,
        }
    }
}
