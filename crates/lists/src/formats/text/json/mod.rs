//! Turns JSON records into columns of text, lists of text and maps of text.

mod frames;
pub(crate) mod values;

use std::borrow::Cow;
use std::collections::HashMap;
use std::io;

use arrow_array::ArrayRef;
use arrow_array::builder::{ArrayBuilder, ListBuilder, MapBuilder, StringBuilder};
use arrow_schema::{DataType, Field};
use serde_json::value::RawValue;

use self::frames::Layout;
use self::values::{Key, Members, is_nested, members, parse, standardised, text_of};
use super::Parser;
use super::buffer::{Record, Text};
use crate::COLUMN_LIMIT;
use crate::error::invalid;
use crate::formats::columns::{find, text_field};
use crate::formats::shard::Part;
use crate::formats::{Format, Syntax};
use crate::names::{same_name, trim};
use crate::setting::{ADD_COLUMNS, COLUMNS, TOPIC_COLUMNS};

const SAMPLE_RECORDS: usize = 10_000;
/// Smaller, because nothing starts until a pipe's writer has produced the sample.
const PIPE_SAMPLE_RECORDS: usize = 1000;
const DATA_FRAME: &str = "it is one object of objects, as `DataFrame.to_json()` writes a whole \
    table; write it with orient=\"records\". If it is meant as one row, put it between [ and ]";

/// The kind of value that the sampled records have under one key.
#[derive(Clone, Copy, PartialEq)]
enum Shape {
    Null,
    Scalar,
    List,
    Map,
    /// Deeper or mixed, and so kept as JSON.
    Other,
}

impl Shape {
    fn of(value: &RawValue) -> Self {
        let json = value.get();
        let is_flat_list =
            || parse::<Vec<&RawValue>>(json).is_ok_and(|all| !all.into_iter().any(is_nested));
        let is_flat_map =
            || parse::<Members>(json).is_ok_and(|all| !all.0.iter().any(|it| is_nested(it.1)));
        match json {
            "null" => Self::Null,
            _ if !is_nested(value) => Self::Scalar,
            _ if json.starts_with('[') && is_flat_list() => Self::List,
            _ if json.starts_with('{') && is_flat_map() => Self::Map,
            _ => Self::Other,
        }
    }

    fn and(self, other: Self) -> Self {
        match (self, other) {
            (Self::Null, shape) | (shape, Self::Null) => shape,
            (Self::Scalar, Self::List) | (Self::List, Self::Scalar) => Self::List,
            _ if self == other => self,
            _ => Self::Other,
        }
    }

    fn data_type(self) -> DataType {
        match self {
            Self::Null => DataType::Null,
            _ => Column::new(self).finish().data_type().clone(),
        }
    }
}

enum Value<'a> {
    Null,
    Text(Cow<'a, str>),
    List(Vec<Option<Cow<'a, str>>>),
    Map(Vec<(Cow<'a, str>, Option<Cow<'a, str>>)>),
}

enum Column {
    Text(StringBuilder),
    List(ListBuilder<StringBuilder>),
    Map(Box<MapBuilder<StringBuilder, StringBuilder>>),
}

impl Column {
    fn new(shape: Shape) -> Self {
        let text = StringBuilder::new;
        match shape {
            Shape::List => Self::List(ListBuilder::new(text())),
            Shape::Map => Self::Map(Box::new(MapBuilder::new(None, text(), text()))),
            _ => Self::Text(text()),
        }
    }

    fn convert<'a>(&self, key: &str, value: &'a RawValue) -> Result<Value<'a>, String> {
        let json = value.get();
        Ok(match self {
            _ if json == "null" => Value::Null,
            Self::Text(_) => text_of(value)?.map_or(Value::Null, Value::Text),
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

    fn append(&mut self, value: Value<'_>) -> Result<(), arrow_schema::ArrowError> {
        match (self, value) {
            (Self::Text(column), Value::Text(text)) => column.append_value(text),
            (Self::Text(column), _) => column.append_null(),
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

    fn finish(&mut self) -> ArrayRef {
        match self {
            Self::Text(column) => ArrayBuilder::finish(column),
            Self::List(column) => ArrayBuilder::finish(column),
            Self::Map(column) => ArrayBuilder::finish(&mut **column),
        }
    }
}

#[derive(Default)]
pub(crate) struct Json {
    layout: Layout,
    fields: Vec<Field>,
    columns: Vec<Column>,
    /// Whether columns are selected, so that a key without a column is not wanted.
    ignores_other_keys: bool,
    /// The settings that add a column, for errors.
    columns_setting: String,
}

impl Json {
    /// Learns the keys from a sample, and consumes nothing.
    pub fn open(text: &mut Text, format: Format, syntax: &Syntax, part: &Part) -> io::Result<Self> {
        let layout = Layout::of(text, format)?;
        let mut fields = text.look_ahead(|text| sample(text, layout, format))?;
        for name in &syntax.columns {
            if find(fields.iter(), name).is_none() {
                fields.push(text_field(name));
            }
        }
        let ignores_other_keys = !part.columns.is_empty();
        let columns_setting = COLUMNS.to_string();
        Ok(Self { layout, fields, columns: Vec::new(), ignores_other_keys, columns_setting })
    }

    /// For records that come one by one, and not from a file.
    pub fn for_messages(fields: &[Field], ignores_other_keys: bool) -> Self {
        let columns_setting = format!("{TOPIC_COLUMNS}, with {ADD_COLUMNS} if the table exists,");
        let mut json = Self { ignores_other_keys, columns_setting, ..Self::default() };
        json.adopt(fields);
        json
    }
}

impl Parser for Json {
    fn fields(&self) -> Vec<Field> {
        self.fields.clone()
    }

    fn adopt(&mut self, fields: &[Field]) -> bool {
        self.fields = fields.to_vec();
        let column = |field: &Field| match field.data_type() {
            DataType::List(_) | DataType::LargeList(_) => Column::new(Shape::List),
            DataType::Map(..) => Column::new(Shape::Map),
            _ => Column::new(Shape::Scalar),
        };
        self.columns = self.fields.iter().map(column).collect();
        true
    }

    fn needs_line_end(&self) -> bool {
        false
    }

    fn read(&mut self, text: &mut Text, record: &mut Record) -> io::Result<bool> {
        self.layout.read(text, record)
    }

    fn append(&mut self, record: &str) -> Result<(), String> {
        let record = &standardised(record);
        let mut row: Vec<Option<Value>> = self.columns.iter().map(|_| None).collect();
        for (usual, (Key(key), value)) in members(record)?.0.into_iter().enumerate() {
            let key = column_name(&key);
            let in_order = self.fields.get(usual).is_some_and(|field| field.name() == key);
            let Some(index) = in_order.then_some(usual).or_else(|| find(self.fields.iter(), key))
            else {
                if self.ignores_other_keys || value.get() == "null" {
                    continue;
                }
                return Err(format!(
                    "the key {key:?} is in none of the records that gave the columns; \
                     name it in {} to keep it",
                    self.columns_setting
                ));
            };
            if row[index].replace(self.columns[index].convert(key, value)?).is_some() {
                return Err(format!("the key {key:?} occurs twice"));
            }
        }
        for (column, value) in self.columns.iter_mut().zip(row) {
            column.append(value.unwrap_or(Value::Null)).map_err(|cause| cause.to_string())?;
        }
        Ok(())
    }

    fn finish(&mut self) -> Vec<ArrayRef> {
        self.columns.iter_mut().map(Column::finish).collect()
    }
}

fn column_name(key: &str) -> &str {
    Some(trim(key)).filter(|name| !name.is_empty()).unwrap_or("unnamed")
}

/// Whether a record has the shape `{COLUMN: {INDEX: VALUE}}`, or that with the two swapped.
///
/// Such a record could also be an ordinary row whose cells are maps. In JSON Lines that is
/// likelier, so there it counts only if it has pandas' default index, which starts at "0".
fn looks_like_data_frame(record: &Record, format: Format) -> bool {
    let json = String::from_utf8_lossy(&record.bytes);
    let start: String = json.chars().filter(|c| !c.is_whitespace()).take(1000).collect();
    let first_value = start.strip_prefix("{\"").and_then(|rest| rest.split_once("\":"));
    let opening = if format == Format::JsonLines { "{\"0\":" } else { "{\"" };
    if !first_value.is_some_and(|(_, value)| value.starts_with(opening)) {
        return false;
    }
    // Of a record over the limit, only the start is known.
    if record.fault.is_some() {
        return true;
    }
    let keys = |value: &RawValue| -> Option<Vec<String>> {
        let Members(inner) = parse(value.get()).ok()?;
        Some(inner.into_iter().map(|(Key(key), _)| key.into_owned()).collect())
    };
    members(&standardised(&json)).is_ok_and(|Members(all)| {
        let mut each = all.iter().map(|(_, value)| keys(value));
        each.next().flatten().is_some_and(|first| each.all(|other| other.as_ref() == Some(&first)))
    })
}

/// The error for a file whose keys must be data, as in an object keyed by id, and not column names.
fn too_many_keys() -> io::Error {
    invalid(format!(
        "its keys are over the limit of {COLUMN_LIMIT} columns; give each row its own object, as \
         pandas does with orient=\"records\""
    ))
}

/// Bad records are passed over here, and reported when they are read.
fn sample(text: &mut Text, layout: Layout, format: Format) -> io::Result<Vec<Field>> {
    let mut shapes = Shapes::default();
    let mut record = Record::default();
    let mut is_one_data_frame = false;
    for index in 0..if text.is_pipe() { PIPE_SAMPLE_RECORDS } else { SAMPLE_RECORDS } {
        let found = layout.read(text, &mut record);
        if !matches!(found, Ok(false)) {
            is_one_data_frame =
                index == 0 && !text.place.in_array && looks_like_data_frame(&record, format);
        }
        match found {
            Ok(true) => {}
            Err(cause) if cause.kind() != io::ErrorKind::FileTooLarge => return Err(cause),
            _ => break,
        }
        let Ok(json) = str::from_utf8(&record.bytes).map(standardised) else { continue };
        shapes.add(&json)?;
    }
    if is_one_data_frame {
        return Err(invalid(DATA_FRAME));
    }
    Ok(shapes.into_fields())
}

/// The keys of the records in a sample, in order, each with the kind of value that it has.
#[derive(Default)]
pub(crate) struct Shapes {
    shapes: Vec<(String, Shape)>,
    places: HashMap<String, usize>,
}

impl Shapes {
    /// Passes over a record that is no JSON object.
    pub fn add(&mut self, json: &str) -> io::Result<()> {
        let Self { shapes, places } = self;
        let Ok(Members(all)) = members(json) else { return Ok(()) };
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
            shapes[place].1 = shapes[place].1.and(Shape::of(value));
            if shapes.len() > COLUMN_LIMIT {
                return Err(too_many_keys());
            }
        }
        Ok(())
    }

    pub fn into_fields(self) -> Vec<Field> {
        let field = |(name, shape): (String, Shape)| Field::new(name, shape.data_type(), true);
        self.shapes.into_iter().map(field).collect()
    }
}
