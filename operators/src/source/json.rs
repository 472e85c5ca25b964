//! Turns JSON records into columns of text, lists of text and maps of text.

use std::borrow::Cow;
use std::collections::HashMap;
use std::io;

use arrow_array::ArrayRef;
use arrow_array::builder::{ArrayBuilder, ListBuilder, MapBuilder, StringBuilder};
use arrow_schema::{DataType, Field, SchemaRef};
use serde_json::value::RawValue;

use super::Format;
use super::columns::{find, same_name, text_field, trim};
use super::files::Settings;
use super::json_frames::Layout;
use super::json_values::{Key, Members, is_nested, members, parse, standardised, text_of};
use super::text::{Record, Text};

const SAMPLE_RECORDS: usize = 10_000;
/// Smaller, because nothing starts until a pipe's writer has produced the sample.
const PIPE_SAMPLE_RECORDS: usize = 1000;
/// More keys than this are data, as in an object keyed by id, and not columns.
const COLUMN_LIMIT: usize = 4096;

/// What the sample holds under one key.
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
        let flat = |shape, is_flat: Result<bool, String>| match is_flat {
            Ok(true) => shape,
            _ => Self::Other,
        };
        match value.get() {
            "null" => Self::Null,
            json if json.starts_with('[') => {
                let items = parse::<Vec<&RawValue>>(json);
                flat(Self::List, items.map(|items| !items.into_iter().any(is_nested)))
            }
            json if json.starts_with('{') => {
                let members = parse::<Members>(json);
                flat(Self::Map, members.map(|all| !all.0.iter().any(|(_, item)| is_nested(item))))
            }
            _ => Self::Scalar,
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

pub(super) struct Json {
    layout: Layout,
    fields: Vec<Field>,
    columns: Vec<Column>,
}

impl Json {
    /// Learns the keys from a sample, and consumes nothing.
    pub fn open(text: &mut Text, format: Format, settings: &Settings) -> io::Result<Self> {
        let layout = Layout::of(text, format)?;
        let mut fields = text.look_ahead(|text| sample(text, layout))?;
        for name in &settings.columns {
            if find(fields.iter(), name).is_none() {
                fields.push(text_field(name));
            }
        }
        Ok(Self { layout, fields, columns: Vec::new() })
    }

    pub fn fields(&self) -> Vec<Field> {
        self.fields.clone()
    }

    /// From here on, reads into the columns of `schema`.
    pub fn adopt(&mut self, schema: &SchemaRef) {
        self.fields = schema.fields().iter().map(|field| Field::clone(field)).collect();
        let column = |field: &Field| match field.data_type() {
            DataType::List(_) | DataType::LargeList(_) => Column::new(Shape::List),
            DataType::Map(..) => Column::new(Shape::Map),
            _ => Column::new(Shape::Scalar),
        };
        self.columns = self.fields.iter().map(column).collect();
    }

    pub fn read(&mut self, text: &mut Text, record: &mut Record) -> io::Result<bool> {
        self.layout.read(text, record)
    }

    /// Adds the whole record, or nothing and says what is wrong with it.
    pub fn append(&mut self, record: &str) -> Result<(), String> {
        let record = &standardised(record);
        let mut row: Vec<Option<Value>> = self.columns.iter().map(|_| None).collect();
        for (usual, (Key(key), value)) in members(record)?.0.into_iter().enumerate() {
            let key = column_name(&key);
            let in_order = self.fields.get(usual).is_some_and(|field| field.name() == key);
            let Some(index) = in_order.then_some(usual).or_else(|| find(self.fields.iter(), key))
            else {
                if value.get() == "null" {
                    continue;
                }
                return Err(format!(
                    "the key {key:?} is in none of the records that gave the columns; \
                     name it in --columns to keep it"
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

    pub fn finish(&mut self) -> Vec<ArrayRef> {
        self.columns.iter_mut().map(Column::finish).collect()
    }
}

fn column_name(key: &str) -> &str {
    Some(trim(key)).filter(|name| !name.is_empty()).unwrap_or("unnamed")
}

/// Bad records are passed over here, and reported when they are read.
fn sample(text: &mut Text, layout: Layout) -> io::Result<Vec<Field>> {
    let mut shapes: Vec<(String, Shape)> = Vec::new();
    let mut places: HashMap<String, usize> = HashMap::new();
    let mut record = Record::default();
    for _ in 0..if text.is_pipe() { PIPE_SAMPLE_RECORDS } else { SAMPLE_RECORDS } {
        match layout.read(text, &mut record) {
            Ok(true) => {}
            Err(cause) if cause.kind() != io::ErrorKind::FileTooLarge => return Err(cause),
            _ => break,
        }
        let Ok(json) = str::from_utf8(&record.bytes).map(standardised) else { continue };
        let Ok(Members(all)) = members(&json) else { continue };
        for (Key(key), value) in &all {
            let key = column_name(key);
            let place = places.get(key).copied().unwrap_or_else(|| {
                // Two spellings are one column, unless a record has both.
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
                let problem =
                    format!("it has over {COLUMN_LIMIT} keys; give each row its own object");
                return Err(super::error::invalid(problem));
            }
        }
    }
    Ok(shapes.into_iter().map(|(name, shape)| Field::new(name, shape.data_type(), true)).collect())
}
