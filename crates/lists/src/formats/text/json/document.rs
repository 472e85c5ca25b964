//! A JSON file that is one object, and has its rows in arrays inside it.
//!
//! COCO and RedCaps keep an array of records under a key. SBU has an array for each column.

use std::io;

use super::frames::{Layout, next_token, read_item, read_one};
use super::values::{Key, Members, parse, standardised};
use crate::RECORD_LIMIT;
use crate::error::invalid;
use crate::finding::ListFile;
use crate::formats::text::buffer::{Place, Record, Text};
use crate::names::same_name;
use crate::setting::FETCH;

/// An array of fitting records that has this many bytes is the one, whatever follows.
const SURELY_ROWS: u64 = 1 << 20;
/// Each has the file open.
const MOST_COLUMNS: usize = 128;

/// One of the object's arrays.
struct Array {
    key: String,
    /// Just inside its bracket.
    start: Place,
    items: u64,
    bytes: u64,
    /// The keys of its first item, if that is an object, each with whether it holds a URL.
    first: Option<Vec<(String, bool)>>,
}

impl Array {
    /// Whether its items are records in which `path` leads somewhere.
    fn has(&self, path: &str) -> bool {
        let inner = path.strip_prefix(&self.key).and_then(|rest| rest.strip_prefix('.'));
        let has = |path| self.first.iter().flatten().any(|(key, _)| starts_with_key(path, key));
        has(path) || inner.is_some_and(has)
    }

    fn url_key(&self) -> Option<&str> {
        self.first.iter().flatten().find(|(_, is_url)| *is_url).map(|(key, _)| &**key)
    }
}

fn starts_with_key(path: &str, key: &str) -> bool {
    same_name(path, key) || path.split_once('.').is_some_and(|(first, _)| same_name(first, key))
}

#[derive(Default)]
struct Survey {
    arrays: Vec<Array>,
    has_other_members: bool,
}

/// If the text is such an object with the column `wanted`, moves it to the first row.
pub(super) fn enter(
    text: &mut Text,
    file: Option<(&ListFile, u64)>,
    wanted: &str,
) -> io::Result<Option<Layout>> {
    if !text.first_line()?.starts_with(b"{") {
        return Ok(None);
    }
    let surveyed = match file {
        Some((file, size)) => survey(&mut Text::of_file(file, size, &text.stop)?, wanted),
        None => text.look_ahead(|text| survey(text, wanted)),
    };
    let Survey { arrays, has_other_members } = match surveyed {
        Ok(Some(survey)) => survey,
        Err(cause) if cause.kind() == io::ErrorKind::FileTooLarge => return Err(needs_a_file()),
        // Reading it as records shows what is wrong.
        Err(cause) if cause.kind() != io::ErrorKind::InvalidData => return Err(cause),
        _ => return Ok(None),
    };
    let column = arrays.iter().position(|it| same_name(&it.key, wanted) && it.first.is_none());
    let (layout, start) = match (
        column,
        arrays.iter().filter(|it| it.has(wanted)).max_by_key(|it| it.bytes),
    ) {
        (Some(at), _) => {
            let odd = arrays.iter().find(|it| it.items != arrays[at].items);
            let may_be_one_row =
                arrays.iter().map(|it| it.bytes).sum::<u64>() <= RECORD_LIMIT as u64;
            if may_be_one_row && (has_other_members || odd.is_some()) {
                return Ok(None);
            }
            if let Some(Array { key, items, .. }) = odd {
                return Err(invalid(format!(
                    "its array {key:?} has {items} items and {wanted:?} has {}; columns must be equally long",
                    arrays[at].items
                )));
            }
            let columns = Columns::new(file.ok_or_else(needs_a_file)?, &arrays, at, text)?;
            (Layout::Columns(columns.into()), arrays[at].start)
        }
        (None, Some(rows)) => {
            // COCO's few `licenses` have a `url`, and its `images` a `coco_url`.
            let is_named = wanted.starts_with(&format!("{}.", rows.key));
            let larger = arrays.iter().filter(|it| it.bytes > rows.bytes && !is_named);
            if let Some((key, url)) = larger.filter_map(|it| Some((&it.key, it.url_key()?))).next()
            {
                return Err(invalid(format!(
                    "{wanted:?} is only under {:?}, and it has more URLs under {key:?}; set {FETCH} to {url}, or to {}.{wanted}",
                    rows.key, rows.key
                )));
            }
            (Layout::Under(rows.key.clone()), rows.start)
        }
        // The columns of the likeliest rows make the better message.
        (None, None) => {
            match arrays.iter().filter(|it| it.url_key().is_some()).max_by_key(|it| it.bytes) {
                Some(rows) => (Layout::Under(rows.key.clone()), rows.start),
                None => return Ok(None),
            }
        }
    };
    text.advance_to(start)?;
    Ok(Some(layout))
}

fn needs_a_file() -> io::Error {
    invalid("it is one JSON object that must be read more than once; save it to a file")
}

/// `None` if the object is an ordinary record.
fn survey(text: &mut Text, wanted: &str) -> io::Result<Option<Survey>> {
    let (mut survey, mut record) = (Survey::default(), Record::default());
    next_token(text)?;
    text.consume(1);
    while let Some(key) = read_key(text, &mut record)? {
        if next_token(text)? != Some(b'[') {
            if starts_with_key(wanted, &key) {
                return Ok(None);
            }
            survey.has_other_members = true;
            read_item(text, &mut record)?;
            continue;
        }
        text.consume(1);
        let mut start = text.place;
        start.in_array = true;
        let array = survey.arrays.push_mut(Array { key, start, items: 0, bytes: 0, first: None });
        let mut is_wanted = false;
        while read_item(text, &mut record)? {
            if array.items == 0 {
                array.first = keys_of(&record);
                is_wanted = array.has(wanted);
            }
            (array.items, array.bytes) = (array.items + 1, text.place.offset - start.offset);
            if is_wanted && array.bytes >= SURELY_ROWS {
                array.bytes = u64::MAX >> 16;
                return Ok(Some(survey));
            }
        }
        text.consume(1);
    }
    Ok(next_token(text)?.is_none().then_some(survey))
}

/// Reads up to a member's value. At the object's end it reads past the brace, and gives `None`.
fn read_key(text: &mut Text, record: &mut Record) -> io::Result<Option<String>> {
    let next = next_token(text)?;
    text.begin(record);
    let broken = |line| {
        invalid(format!("line {line}: the object is broken or cut short; fix the JSON there"))
    };
    let key = match next {
        Some(b'}') => None,
        Some(b'"') => {
            read_one(text, record)?;
            let key = serde_json::from_slice(&record.bytes).map_err(|_| broken(record.line))?;
            next_token(text)?.filter(|next| *next == b':').ok_or_else(|| broken(record.line))?;
            Some(key)
        }
        _ => return Err(broken(record.line)),
    };
    text.consume(1);
    Ok(key)
}

fn keys_of(record: &Record) -> Option<Vec<(String, bool)>> {
    let json = standardised(str::from_utf8(&record.bytes).ok()?);
    let Members(all) = parse(&json).ok()?;
    let is_url = |value: &str| value.starts_with("\"http");
    Some(all.into_iter().map(|(Key(key), value)| (key.into(), is_url(value.get()))).collect())
}

/// Reads on from the end of the rows, which shows a file that is cut or has several objects.
pub(super) fn end_document(text: &mut Text) -> io::Result<()> {
    let mut record = Record::default();
    text.consume(1);
    while read_key(text, &mut record)?.is_some() {
        read_item(text, &mut record)?;
    }
    if next_token(text)?.is_some() {
        return Err(invalid(
            "more follows its first object; if each is a row, name the file .jsonl",
        ));
    }
    text.place.in_array = false;
    Ok(())
}

/// Reads an object's arrays side by side.
pub(crate) struct Columns {
    file: (ListFile, u64),
    /// Each array's key as JSON, its start, and its text unless that is the list's own.
    arrays: Vec<(String, Place, Option<Text>)>,
    item: Record,
}

impl Columns {
    fn new(
        (file, size): (&ListFile, u64),
        arrays: &[Array],
        own: usize,
        text: &Text,
    ) -> io::Result<Self> {
        if arrays.len() > MOST_COLUMNS {
            return Err(invalid(format!(
                "it has over {MOST_COLUMNS} arrays; give each row its own object"
            )));
        }
        let mut all = Vec::new();
        for (at, Array { key, start, .. }) in arrays.iter().enumerate() {
            let text = (at != own).then(|| Text::of_file(file, size, &text.stop)).transpose()?;
            all.push((serde_json::to_string(key)?, *start, text));
        }
        let mut columns = Self { file: (file.clone(), size), arrays: all, item: Record::default() };
        columns.restart_after(0).map(|()| columns)
    }

    /// Puts the other arrays at the row after this many.
    pub fn restart_after(&mut self, rows: u64) -> io::Result<()> {
        let (file, size) = &self.file;
        for (_, start, text) in &mut self.arrays {
            let Some(text) = text else { continue };
            *text = Text::of_file(file, *size, &text.stop)?;
            text.jump(file, *start)?;
            (0..rows).try_for_each(|_| read_item(text, &mut self.item).map(drop))?;
        }
        Ok(())
    }

    pub fn read(&mut self, own: &mut Text, record: &mut Record) -> io::Result<bool> {
        next_token(own)?;
        own.begin(record);
        for (at, (key, _, text)) in self.arrays.iter_mut().enumerate() {
            if !read_item(text.as_mut().unwrap_or(own), &mut self.item)? {
                return Ok(false);
            }
            for part in [if at == 0 { b"{" } else { b"," }, key.as_bytes(), b":", &self.item.bytes]
            {
                record.extend(part);
            }
            record.fault = record.fault.take().or(self.item.fault.take());
        }
        record.extend(b"}");
        Ok(true)
    }
}
