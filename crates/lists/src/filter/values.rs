//! Reads two operands of any Arrow types as values that can be compared.

use std::cmp::Ordering;

use arrow_array::cast::AsArray;
use arrow_array::types::{Float64Type, Int64Type};
use arrow_array::{Array, ArrayRef};
use arrow_cast::cast;
use arrow_schema::{ArrowError, DataType, TimeUnit};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Value<'a> {
    /// Any whole number, so that 64-bit ids compare exactly. Also times and booleans.
    Integer(i128),
    /// Never NaN.
    Float(f64),
    Text(&'a str),
}

impl Value<'_> {
    pub fn compare(&self, other: &Self) -> Ordering {
        match (*self, *other) {
            (Self::Integer(left), Self::Integer(right)) => left.cmp(&right),
            (Self::Float(left), Self::Float(right)) => left.total_cmp(&right),
            (Self::Integer(left), Self::Float(right)) => (left as f64).total_cmp(&right),
            (Self::Float(left), Self::Integer(right)) => left.total_cmp(&(right as f64)),
            (Self::Text(left), Self::Text(right)) => left.cmp(right),
            (Self::Text(_), _) => Ordering::Greater,
            (_, Self::Text(_)) => Ordering::Less,
        }
    }

    pub fn parse_number(text: &str) -> Option<Self> {
        let text = text.trim();
        let fraction = || text.parse().ok().or_else(|| with_decimal_comma(text));
        text.parse().ok().map(Self::Integer).or_else(|| Self::of_float(fraction()?))
    }

    pub fn of_float(number: f64) -> Option<Self> {
        let is_whole = number.fract() == 0.0 && number.abs() < i128::MAX as f64;
        let value = if is_whole { Self::Integer(number as i128) } else { Self::Float(number) };
        (!number.is_nan()).then_some(value)
    }
}

/// Reads `0,9`, but not `1,234`, whose comma may set off thousands.
fn with_decimal_comma(text: &str) -> Option<f64> {
    let (whole, fraction) = text.split_once(',')?;
    let digits = whole.trim_start_matches(['+', '-']);
    let may_be_thousands = (1..=3).contains(&digits.len()) && digits != "0" && fraction.len() == 3;
    format!("{whole}.{fraction}").parse().ok().filter(|_| !may_be_thousands)
}

/// What both operands of a comparison are read as.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Domain {
    Text,
    Number,
    /// One operand has 32-bit floats. The other is rounded to match, so that its 0.7 equals 0.7.
    SinglePrecision,
    Boolean,
    /// Dates, timestamps or times of day, which are cast to this type.
    Time(DataType),
}

impl Domain {
    /// `None` if values of these types cannot be compared.
    pub fn of(left: &DataType, right: &DataType) -> Option<Self> {
        Some(match (Self::of_one(left)?, Self::of_one(right)?) {
            (left, right) if left == right => left,
            (Self::Text, other) | (other, Self::Text) => other,
            (Self::Number, Self::SinglePrecision) | (Self::SinglePrecision, Self::Number) => {
                Self::SinglePrecision
            }
            (Self::Time(DataType::Timestamp(..)), Self::Time(DataType::Timestamp(..))) => {
                Self::Time(DataType::Timestamp(TimeUnit::Nanosecond, None))
            }
            _ => return None,
        })
    }

    fn of_one(data_type: &DataType) -> Option<Self> {
        use DataType::*;
        Some(match data_type {
            Dictionary(_, values) => return Self::of_one(values),
            Null | Utf8 | LargeUtf8 | Utf8View => Self::Text,
            Float16 | Float32 => Self::SinglePrecision,
            Boolean => Self::Boolean,
            Timestamp(TimeUnit::Nanosecond, _) => Self::Time(Timestamp(TimeUnit::Nanosecond, None)),
            Date32 | Date64 | Timestamp(..) => Self::Time(Timestamp(TimeUnit::Microsecond, None)),
            Time32(_) | Time64(_) => Self::Time(Time64(TimeUnit::Nanosecond)),
            other if other.is_numeric() => Self::Number,
            _ => return None,
        })
    }

    /// What a value of this domain is called in a message.
    pub fn noun(&self) -> &'static str {
        match self {
            Self::Text => "text",
            Self::Number | Self::SinglePrecision => "a number such as 0.5",
            Self::Boolean => "true or false",
            Self::Time(DataType::Timestamp(..)) => "a date such as 2024-12-31",
            Self::Time(_) => "a time such as 23:59:00",
        }
    }

    /// Casts an array to one of the types that [`Domain::values`] reads. Text that does not parse
    /// becomes NULL, here or there.
    pub fn prepare(&self, array: &ArrayRef) -> Result<ArrayRef, ArrowError> {
        let from = array.data_type();
        match (self, from) {
            (_, DataType::Dictionary(_, values)) => self.prepare(&cast(array, values)?),
            (Self::Boolean, _) => cast(&cast(array, &DataType::Boolean)?, &DataType::Int64),
            (Self::Time(to), _) => cast(&cast(array, to)?, &DataType::Int64),
            _ if from.is_floating() => cast(array, &DataType::Float64),
            _ if from.is_integer() && *from != DataType::UInt64 => cast(array, &DataType::Int64),
            _ => cast(array, &DataType::Utf8),
        }
    }

    /// The values of a [prepared](Domain::prepare) array.
    pub fn values<'a>(&self, array: &'a ArrayRef) -> Vec<Option<Value<'a>>> {
        let mut values: Vec<_> = if let Some(integers) = array.as_primitive_opt::<Int64Type>() {
            integers.iter().map(|cell| Some(Value::Integer(cell?.into()))).collect()
        } else if let Some(floats) = array.as_primitive_opt::<Float64Type>() {
            floats.iter().map(|cell| Value::of_float(cell?)).collect()
        } else if *self == Self::Text {
            array.as_string::<i32>().iter().map(|cell| cell.map(Value::Text)).collect()
        } else {
            array.as_string::<i32>().iter().map(|cell| Value::parse_number(cell?)).collect()
        };
        if *self == Self::SinglePrecision {
            for value in &mut values {
                if let Some(Value::Float(number)) = *value {
                    *value = Value::of_float(f64::from(number as f32));
                }
            }
        }
        values
    }
}
