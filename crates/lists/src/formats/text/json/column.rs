//! Builds one column of JSON values.

use std::borrow::Cow;

use arrow_array::ArrayRef;
use arrow_array::builder::{ArrayBuilder, ListBuilder, MapBuilder, StringBuilder};
use arrow_schema::DataType;
use serde_json::value::RawValue;

use super::values::{Key, Members, parse, text_of};
use crate::setting::COLUMNS;

/// A float holds every integer with this many digits.
const EXACT_DIGITS: usize = 15;

pub(super) enum Value<'a> {
    Null,
    Text(Cow<'a, str>),
    List(Vec<Option<Cow<'a, str>>>),
    Map(Vec<(Cow<'a, str>, Option<Cow<'a, str>>)>),
}

pub(super) enum Column {
    Text(StringBuilder),
    /// Numbers or booleans, which are parsed at the end.
    Typed(StringBuilder, DataType),
    List(ListBuilder<StringBuilder>),
    Map(Box<MapBuilder<StringBuilder, StringBuilder>>),
}

impl Column {
    pub fn new(data_type: &DataType, is_typed: bool) -> Self {
        match data_type {
            DataType::List(_) | DataType::LargeList(_) => Self::list(),
            DataType::Map(..) => Self::map(),
            DataType::Int64 | DataType::Float64 | DataType::Boolean if is_typed => {
                Self::Typed(StringBuilder::new(), data_type.clone())
            }
            _ => Self::Text(StringBuilder::new()),
        }
    }

    pub fn list() -> Self {
        Self::List(ListBuilder::new(StringBuilder::new()))
    }

    pub fn map() -> Self {
        Self::Map(Box::new(MapBuilder::new(None, StringBuilder::new(), StringBuilder::new())))
    }

    /// Whether a typed column holds this value exactly.
    pub fn holds(data_type: &DataType, json: &str) -> bool {
        match data_type {
            DataType::Int64 => json.parse::<i64>().is_ok(),
            DataType::Float64 => {
                let is_exact = json.len() <= EXACT_DIGITS || json.contains(['.', 'e', 'E']);
                is_exact && json.parse::<f64>().is_ok()
            }
            _ => matches!(json, "true" | "false"),
        }
    }

    pub fn convert<'a>(&self, key: &str, value: &'a RawValue) -> Result<Value<'a>, String> {
        let json = value.get();
        Ok(match self {
            _ if json == "null" => Value::Null,
            Self::Text(_) => text_of(value)?.map_or(Value::Null, Value::Text),
            Self::Typed(_, data_type) => match text_of(value)? {
                Some(text) if Self::holds(data_type, &text) => Value::Text(text),
                _ => {
                    return Err(format!(
                        "{key:?} is {data_type} in the first records but not here; name it in {COLUMNS} to make it text"
                    ));
                }
            },
            Self::List(_) if json.starts_with('[') => {
                let items = parse::<Vec<&RawValue>>(json)?.into_iter().map(text_of);
                Value::List(items.collect::<Result<_, _>>()?)
            }
            Self::List(_) => Value::List(vec![text_of(value)?]),
            Self::Map(_) if json.starts_with('{') => {
                let entry = |(Key(key), item)| Ok::<_, String>((key, text_of(item)?));
                Value::Map(
                    parse::<Members>(json)?.0.into_iter().map(entry).collect::<Result<_, _>>()?,
                )
            }
            Self::Map(_) if json == "[]" => Value::Map(Vec::new()),
            Self::Map(_) => {
                return Err(format!("{key:?} is an object in other records but not here"));
            }
        })
    }

    pub fn append(&mut self, value: Value<'_>) -> Result<(), arrow_schema::ArrowError> {
        match (self, value) {
            (Self::Text(column) | Self::Typed(column, _), Value::Text(text)) => {
                column.append_value(text)
            }
            (Self::Text(column) | Self::Typed(column, _), _) => column.append_null(),
            (Self::List(column), Value::List(items)) => column.append_value(items),
            (Self::List(column), _) => column.append_null(),
            (Self::Map(column), Value::Map(entries)) => {
                for (key, item) in entries {
                    column.keys().append_value(key);
                    column.values().append_option(item);
                }
                column.append(true)?;
            }
            (Self::Map(column), _) => column.append(false)?,
        }
        Ok(())
    }

    pub fn finish(&mut self) -> ArrayRef {
        match self {
            Self::Text(column) => ArrayBuilder::finish(column),
            Self::Typed(column, data_type) => {
                let text = ArrayBuilder::finish(column);
                arrow_cast::cast(&text, data_type).unwrap_or(text)
            }
            Self::List(column) => ArrayBuilder::finish(column),
            Self::Map(column) => ArrayBuilder::finish(&mut **column),
        }
    }
}
