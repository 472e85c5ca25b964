//! Columns of URLs that are made from others: by a path into them, by a template, or by splitting.

use std::borrow::Cow;
use std::sync::Arc;

use arrow_array::builder::{ListBuilder, StringBuilder};
use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, RecordBatch};
use arrow_cast::display::array_value_to_string;
use arrow_schema::{DataType, Field};
use blobflow_columns::secrets::without_secrets;
use blobflow_columns::url_source::{Recipe, UrlSource};
use blobflow_fetch::split_urls;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;

use super::columns::{find, shown_names};
use super::rows::Rows;
use crate::ListError;
use crate::names::same_name;
use crate::setting::FETCH;

/// A slash stays, for cells such as `2020/01/a.jpg`. It cannot change the host, which ends before.
const ESCAPED: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~').remove(b'/');

/// A column, and the keys that lead into it.
struct Path {
    column: String,
    keys: Vec<String>,
}

enum Maker {
    Path(Path),
    Split(Path),
    /// Each cell with the text before it, and then the rest.
    Template {
        cells: Vec<(String, Path)>,
        end: String,
        is_url: bool,
    },
}

pub(crate) struct Derived {
    pub field: Field,
    maker: Maker,
}

impl Derived {
    /// `fields` are those of the list `file`, with its folders' columns.
    pub fn new(
        source: &UrlSource,
        file: &str,
        fields: &[Field],
        rows: &dyn Rows,
    ) -> Result<Self, ListError> {
        let (examples, container) = rows.examples();
        let path = |text: &str| {
            let inner = container.and_then(|key| text.strip_prefix(key)?.strip_prefix('.'));
            let found =
                [text].into_iter().chain(inner).find_map(|it| Path::among(it, fields, examples));
            found.ok_or_else(|| {
                let (file, column) = (file.to_owned(), without_secrets(text).into());
                ListError::MissingColumn { file, column, found: shown_names(fields) }
            })
        };
        let (maker, is_list) = match source.recipe {
            Recipe::Path(text) => path(text).map(|(path, is_list)| (Maker::Path(path), is_list))?,
            Recipe::Split(text) => (Maker::Split(path(text)?.0), true),
            Recipe::Template(text) => (template(text, |it| Ok(path(it)?.0))?, false),
        };
        if find(fields.iter(), &source.name).is_some() {
            let problem = format!(
                "{file} has a column {:?} already; give the one that {FETCH} makes another name, \
                 with NAME= in front",
                source.name
            );
            return Err(ListError::Setting { problem });
        }
        let data_type =
            if is_list { DataType::new_list(DataType::Utf8, true) } else { DataType::Utf8 };
        Ok(Self { field: Field::new(&*source.name, data_type, true), maker })
    }

    /// Fills its column in `batch`.
    pub fn fill(&self, batch: RecordBatch) -> Result<RecordBatch, String> {
        let place = |name: &str| find(batch.schema_ref().fields().iter().map(|it| &**it), name);
        let Some(at) = place(self.field.name()) else { return Ok(batch) };
        let values = |path: &Path, row| {
            let mut found = Found::default();
            place(&path.column).inspect(|at| found.in_array(batch.column(*at), row, &path.keys));
            found
        };
        let is_list = batch.column(at).data_type().is_nested();
        let mut urls = ListBuilder::new(StringBuilder::new());
        for row in 0..batch.num_rows() {
            let found = match &self.maker {
                Maker::Path(path) => values(path, row),
                Maker::Split(path) => {
                    let cells = values(path, row).texts.into_iter().flatten().collect::<Vec<_>>();
                    let texts =
                        cells.iter().flat_map(|it| split_urls(it)).map(|it| Some(it.into()));
                    Found { texts: texts.collect(), is_list: !cells.is_empty() }
                }
                Maker::Template { cells, end, is_url } => {
                    let piece = |(before, path): &(String, Path)| {
                        let cell = values(path, row).texts.into_iter().next()??;
                        Some(format!(
                            "{before}{}",
                            escaped(Some(cell.trim()).filter(|it| !it.is_empty())?, *is_url)
                        ))
                    };
                    let start: Option<String> = cells.iter().map(piece).collect();
                    Found { texts: vec![start.map(|start| start + end)], is_list: false }
                }
            };
            match &found.texts[..] {
                [] | [None] if is_list && !found.is_list => urls.append_null(),
                all if is_list => urls.append_value(all.iter().map(Option::as_deref)),
                [] => urls.values().append_null(),
                [one] => urls.values().append_option(one.as_deref()),
                _ => {
                    return Err(format!(
                        "{:?} has several URLs in a row, and one in the first rows; put [] after it in {FETCH}",
                        self.field.name()
                    ));
                }
            }
        }
        let urls: ArrayRef =
            if is_list { Arc::new(urls.finish()) } else { Arc::new(urls.values().finish()) };
        let (schema, mut columns, _) = batch.into_parts();
        columns[at] = urls;
        RecordBatch::try_new(schema, columns).map_err(|cause| cause.to_string())
    }
}

fn template(
    text: &str,
    path: impl Fn(&str) -> Result<Path, ListError>,
) -> Result<Maker, ListError> {
    let refuse =
        |why| Err(ListError::Setting { problem: format!("the template in {FETCH} {why}") });
    let (mut cells, mut rest) = (Vec::new(), text);
    let start = text.split('{').next().unwrap_or_default();
    if start.split_once("://").map_or(text.contains("://"), |(_, host)| !host.contains('/'))
        || !start.contains('/')
    {
        return refuse(
            "must have its host or folder and a / before the first {, so that no cell can change them",
        );
    }
    while let Some((before, inner)) = rest.split_once('{') {
        let Some((name, after)) = inner.split_once('}') else {
            return refuse("has a { without its }");
        };
        cells.push((before.to_owned(), path(name.trim())?));
        rest = after;
    }
    // The keys in a bucket are taken as they are, and so are paths.
    let is_url =
        start.split_once("://").is_some_and(|it| !blobflow_storage::SCHEMES.contains(&it.0));
    Ok(Maker::Template { cells, end: rest.to_owned(), is_url })
}

fn escaped(cell: &str, is_url: bool) -> Cow<'_, str> {
    let text = if is_url { utf8_percent_encode(cell, ESCAPED).into() } else { Cow::Borrowed(cell) };
    match text.split('/').any(|part| matches!(part, "." | "..")) {
        // Such a cell would leave the template's folder, even with its dots escaped once.
        true => text.replace('.', "%252E").into(),
        false => text,
    }
}

impl Path {
    /// Also says whether it leads to lists. A column's own name may have dots.
    fn among(text: &str, fields: &[Field], examples: &[String]) -> Option<(Self, bool)> {
        let ends = [text.len()].into_iter().chain(text.rmatch_indices('.').map(|it| it.0));
        let (field, rest) = ends
            .into_iter()
            .find_map(|end| Some((&fields[find(fields.iter(), &text[..end])?], &text[end..])))?;
        let keys: Vec<_> = rest.split('.').skip(1).map(str::to_owned).collect();
        let mut is_list = leads_to_lists(field.data_type(), &keys)?;
        // JSON has no types for what is nested, so its first records must show that.
        let (mut found, whole) =
            (Found::default(), [std::slice::from_ref(field.name()), &keys].concat());
        for record in examples.iter().filter_map(|it| serde_json::from_str(it).ok()) {
            found.in_json(&record, &whole);
        }
        is_list |= found.is_list;
        let is_quoted_in = |record: &String| {
            keys.last().is_none_or(|key| {
                record.to_lowercase().contains(&format!("\"{}", key.to_lowercase()))
            })
        };
        // Records that have the column and never the key are the sign of a typing mistake.
        let mut filled = examples.iter().filter(|_| !field.data_type().is_null()).peekable();
        let is_there = filled.peek().is_none() || filled.any(is_quoted_in);
        is_there.then(|| (Self { column: field.name().clone(), keys }, is_list))
    }
}

/// `None` if the type lacks a key.
fn leads_to_lists(data_type: &DataType, keys: &[String]) -> Option<bool> {
    use DataType::*;
    match (data_type, keys) {
        (List(item) | LargeList(item) | FixedSizeList(item, _), _) => {
            leads_to_lists(item.data_type(), keys).map(|_| true)
        }
        (Struct(fields), [key, rest @ ..]) => {
            leads_to_lists(fields[find(fields.iter().map(|it| &**it), key)?].data_type(), rest)
        }
        (Map(entries, _), [_, rest @ ..]) if let Struct(pair) = entries.data_type() => {
            leads_to_lists(pair.last()?.data_type(), rest)
        }
        (Struct(_) | Map(..), _) => None,
        // Text may hold JSON.
        (other, _) => (keys.is_empty() || other.is_string() || other.is_null()).then_some(false),
    }
}

/// The values at the end of a path.
#[derive(Default)]
struct Found {
    texts: Vec<Option<String>>,
    /// Whether a list was on the way.
    is_list: bool,
}

impl Found {
    fn in_array(&mut self, values: &dyn Array, row: usize, keys: &[String]) {
        let items = match values.data_type() {
            _ if values.is_null(row) => return self.texts.push(None),
            DataType::List(_) => values.as_list::<i32>().value(row),
            DataType::LargeList(_) => values.as_list::<i64>().value(row),
            DataType::FixedSizeList(..) => values.as_fixed_size_list().value(row),
            _ => return self.in_value(values, row, keys),
        };
        self.is_list = true;
        (0..items.len()).for_each(|item| self.in_array(&items, item, keys));
    }

    fn in_value(&mut self, values: &dyn Array, row: usize, keys: &[String]) {
        let text = |values: &dyn Array, row| array_value_to_string(values, row).unwrap_or_default();
        match (values.data_type(), keys) {
            (DataType::Struct(fields), [key, rest @ ..])
                if let Some(at) = find(fields.iter().map(|it| &**it), key) =>
            {
                self.in_array(values.as_struct().column(at), row, rest)
            }
            (DataType::Map(..), [key, rest @ ..]) => {
                let pairs = values.as_map().value(row);
                match (0..pairs.len()).find(|at| same_name(&text(pairs.column(0), *at), key)) {
                    Some(at) => self.in_array(pairs.column(1), at, rest),
                    None => self.texts.push(None),
                }
            }
            // pandas stores a column of ids as floats once one is missing.
            (kind, []) if kind.is_floating() => {
                let number = text(values, row).parse::<f64>().ok().filter(|it| it.is_finite());
                self.texts.push(number.map(|it| it.to_string()))
            }
            (_, []) => self.texts.push(Some(text(values, row))),
            _ => self.in_json(&serde_json::from_str(&text(values, row)).unwrap_or_default(), keys),
        }
    }

    fn in_json(&mut self, value: &Value, keys: &[String]) {
        match (value, keys) {
            (Value::Array(items), _) => {
                self.is_list = true;
                items.iter().for_each(|item| self.in_json(item, keys));
            }
            (Value::Object(members), [key, rest @ ..]) => {
                let alike = || members.iter().find(|it| same_name(it.0, key)).map(|it| it.1);
                self.in_json(members.get(key).or_else(alike).unwrap_or(&Value::Null), rest)
            }
            (Value::String(text), []) => self.texts.push(Some(text.clone())),
            (Value::Null, _) | (_, [_, ..]) => self.texts.push(None),
            (other, []) => self.texts.push(Some(other.to_string())),
        }
    }
}
