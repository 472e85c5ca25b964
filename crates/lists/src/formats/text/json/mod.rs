//! Turns JSON records into columns of text, lists of text and maps of text.

mod column;
mod document;
mod frames;
mod shapes;
pub(crate) mod values;

use std::io;

use arrow_array::ArrayRef;
use arrow_schema::Field;
use serde_json::value::RawValue;

use self::column::{Column, Value};
use self::frames::Layout;
pub(crate) use self::shapes::Shapes;
use self::shapes::column_name;
use self::values::{Key, Members, members, parse, standardised};
use super::Parser;
use super::buffer::{Record, Text};
use crate::error::invalid;
use crate::finding::ListFile;
use crate::formats::columns::{find, text_field};
use crate::formats::shard::Part;
use crate::formats::{Format, Syntax};
use crate::setting::{ADD_COLUMNS, COLUMNS, TOPIC_COLUMNS};

const SAMPLE_RECORDS: usize = 10_000;
/// Smaller, because nothing starts until a pipe's writer has produced the sample.
const PIPE_SAMPLE_RECORDS: usize = 1000;
const DATA_FRAME: &str = "it is one object of objects, as `DataFrame.to_json()` writes a whole \
    table; write it with orient=\"records\". If it is meant as one row, put it between [ and ]";

#[derive(Default)]
pub(crate) struct Json {
    layout: Layout,
    fields: Vec<Field>,
    columns: Vec<Column>,
    /// Whether columns are selected, so that a key without a column is not wanted.
    ignores_other_keys: bool,
    /// The settings that add a column, for errors.
    columns_setting: String,
    /// Whether numbers and booleans are read as such, where the fields ask for it.
    is_typed: bool,
    examples: Vec<String>,
}

impl Json {
    /// Learns the keys from a sample, and consumes no record.
    pub fn open(
        text: &mut Text,
        file: Option<(&ListFile, u64)>,
        format: Format,
        syntax: &Syntax,
        part: &Part,
    ) -> io::Result<Self> {
        let wanted = syntax.wanted().next().filter(|_| format == Format::Json);
        let inner = wanted.map(|wanted| document::enter(text, file, wanted)).transpose()?.flatten();
        let mut layout = inner.map_or_else(|| Layout::of(text, format), Ok)?;
        let shapes = text.look_ahead(|text| sample(text, &mut layout, format))?;
        let mut json = Self { layout, ..Self::of_shapes(shapes, syntax, part) };
        json.skip(0).map(|()| json)
    }

    /// For records like those that gave `shapes`.
    pub fn of_shapes(mut shapes: Shapes, syntax: &Syntax, part: &Part) -> Self {
        let (examples, mut fields) = (std::mem::take(&mut shapes.examples), shapes.into_fields());
        for name in &syntax.columns {
            match find(fields.iter(), name).map(|at| &mut fields[at]) {
                Some(field) if !field.data_type().is_nested() => *field = text_field(field.name()),
                Some(_) => {}
                None => fields.push(text_field(name)),
            }
        }
        let (ignores_other_keys, columns_setting) = (!part.columns.is_empty(), COLUMNS.to_string());
        Self { fields, ignores_other_keys, columns_setting, examples, ..Self::default() }
    }

    pub fn typed(self) -> Self {
        Self { is_typed: true, ..self }
    }

    /// For records that come one by one, and not from a file.
    pub fn for_messages(fields: &[Field], ignores_other_keys: bool, is_typed: bool) -> Self {
        let columns_setting = format!("{TOPIC_COLUMNS}, with {ADD_COLUMNS} if the table exists,");
        let mut json = Self { ignores_other_keys, is_typed, columns_setting, ..Self::default() };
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
        self.columns = fields.iter().map(|it| Column::new(it.data_type(), self.is_typed)).collect();
        true
    }

    fn examples(&self) -> (&[String], Option<&str>) {
        (&self.examples, if let Layout::Under(key) = &self.layout { Some(key) } else { None })
    }

    fn skip(&mut self, records: u64) -> io::Result<()> {
        match &mut self.layout {
            Layout::Columns(columns) => columns.restart_after(records),
            _ => Ok(()),
        }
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

/// Bad records are passed over here, and reported when they are read.
fn sample(text: &mut Text, layout: &mut Layout, format: Format) -> io::Result<Shapes> {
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
    Ok(shapes)
}
