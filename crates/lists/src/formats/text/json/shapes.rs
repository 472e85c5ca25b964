//! Learns the columns from a sample of JSON records.

use std::collections::HashMap;
use std::io;

use arrow_schema::{DataType, Field, Schema};
use serde_json::value::RawValue;

use super::column::Column;
use super::values::{Key, Members, is_nested, members, parse};
use crate::error::invalid;
use crate::names::{same_name, trim};
use crate::{BATCH_BYTES, COLUMN_LIMIT};

/// The kind of value that the sampled records have under one key.
#[derive(Clone, Copy, PartialEq)]
enum Shape {
    Null,
    Integer,
    Float,
    Boolean,
    Scalar,
    List,
    Map,
    /// Deeper or mixed, and so kept as JSON.
    Other,
}

impl Shape {
    fn of(value: &RawValue, is_typed: bool) -> Self {
        let json = value.get();
        let is_flat_list =
            || parse::<Vec<&RawValue>>(json).is_ok_and(|all| !all.into_iter().any(is_nested));
        let is_flat_map =
            || parse::<Members>(json).is_ok_and(|all| !all.0.iter().any(|it| is_nested(it.1)));
        match json {
            "null" => Self::Null,
            "true" | "false" if is_typed => Self::Boolean,
            _ if is_typed && Column::holds(&DataType::Int64, json) => Self::Integer,
            _ if is_typed && Column::holds(&DataType::Float64, json) => Self::Float,
            _ if !is_nested(value) => Self::Scalar,
            _ if json.starts_with('[') && is_flat_list() => Self::List,
            _ if json.starts_with('{') && is_flat_map() => Self::Map,
            _ => Self::Other,
        }
    }

    fn and(self, other: Self) -> Self {
        match (self, other) {
            (Self::Null, shape) | (shape, Self::Null) => shape,
            _ if self == other => self,
            (Self::Integer, Self::Float) | (Self::Float, Self::Integer) => Self::Float,
            (Self::Map | Self::Other, _) | (_, Self::Map | Self::Other) => Self::Other,
            (Self::List, _) | (_, Self::List) => Self::List,
            _ => Self::Scalar,
        }
    }

    fn data_type(self) -> DataType {
        match self {
            Self::Null => DataType::Null,
            Self::Integer => DataType::Int64,
            Self::Float => DataType::Float64,
            Self::Boolean => DataType::Boolean,
            Self::Scalar | Self::Other => DataType::Utf8,
            Self::List => Column::list().finish().data_type().clone(),
            Self::Map => Column::map().finish().data_type().clone(),
        }
    }
}

pub(super) fn column_name(key: &str) -> &str {
    Some(trim(key)).filter(|name| !name.is_empty()).unwrap_or("unnamed")
}

/// The error for a file whose keys must be data, as in an object keyed by id, and not column names.
fn too_many_keys() -> io::Error {
    invalid(format!(
        "its keys are over the limit of {COLUMN_LIMIT} columns; give each row its own object, as \
         pandas does with orient=\"records\""
    ))
}

/// The keys of the records in a sample, in order, each with the kind of value that it has.
#[derive(Default)]
pub(crate) struct Shapes {
    shapes: Vec<(String, Shape)>,
    places: HashMap<String, usize>,
    is_typed: bool,
    /// The first records.
    pub examples: Vec<String>,
    example_bytes: usize,
}

impl Shapes {
    /// Numbers and booleans then keep their types. Otherwise they are text.
    pub fn typed(is_typed: bool) -> Self {
        Self { is_typed, ..Self::default() }
    }

    /// Passes over a record that is no JSON object.
    pub fn add(&mut self, json: &str) -> io::Result<()> {
        let Self { shapes, places, is_typed, examples, example_bytes } = self;
        let Ok(Members(all)) = members(json) else { return Ok(()) };
        if *example_bytes < BATCH_BYTES {
            *example_bytes += examples.push_mut(trim(json).trim_end_matches(',').to_owned()).len();
        }
        if all.len() > COLUMN_LIMIT {
            return Err(too_many_keys());
        }
        for (Key(key), value) in &all {
            let key = column_name(key);
            let place = places.get(key).copied().unwrap_or_else(|| {
                // Keys that differ only in case or padding are one column, unless a record has
                // both.
                let is_respelled = |(name, _): &(String, Shape)| {
                    same_name(name, key) && all.iter().all(|(other, _)| trim(&other.0) != name)
                };
                let place = shapes.iter().position(is_respelled).unwrap_or(shapes.len());
                if place == shapes.len() {
                    shapes.push((key.to_owned(), Shape::Null));
                }
                places.insert(key.to_owned(), place);
                place
            });
            shapes[place].1 = shapes[place].1.and(Shape::of(value, *is_typed));
            if shapes.len() > COLUMN_LIMIT {
                return Err(too_many_keys());
            }
        }
        Ok(())
    }

    /// Makes a column a number or a boolean where `types` has it so.
    pub fn retype(&mut self, types: &Schema) {
        for (name, shape) in &mut self.shapes {
            let wanted = types.fields().iter().find(|it| same_name(it.name(), name));
            let is_wanted =
                |it: &Shape| wanted.is_some_and(|field| *field.data_type() == it.data_type());
            *shape = [Shape::Integer, Shape::Float, Shape::Boolean]
                .into_iter()
                .find(is_wanted)
                .unwrap_or(*shape);
        }
    }

    pub fn into_fields(self) -> Vec<Field> {
        let field = |(name, shape): (String, Shape)| Field::new(name, shape.data_type(), true);
        self.shapes.into_iter().map(field).collect()
    }
}
