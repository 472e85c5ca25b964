//! Finds where each record of a JSON file ends, without holding more than one.

use std::io;

use serde::de::IgnoredAny;

use super::document::{Columns, end_document};
use crate::error::invalid;
use crate::formats::Format;
use crate::formats::text::buffer::{Record, Text, is_line_end};

const DEPTH_LIMIT: usize = 128;

#[derive(Default)]
pub(crate) enum Layout {
    /// A record ends with its line, so a broken one harms no other.
    #[default]
    Lines,
    /// A record ends where its brackets close. Arrays around records are unwrapped.
    Values,
    /// The records are the items of the array under this key, in which the text starts.
    Under(String),
    /// Each record has an item from each of several arrays. The text starts in one of them.
    Columns(Box<Columns>),
}

impl Layout {
    /// Detects the layout from the first line, because `.json` and `.jsonl` files come in both.
    pub fn of(text: &mut Text, format: Format) -> io::Result<Self> {
        let first = text.first_line()?;
        let spans_lines = match first.trim_ascii() {
            [b'[', ..] | [b'{'] => true,
            line => format == Format::Json && serde_json::from_slice::<IgnoredAny>(line).is_err(),
        };
        Ok(if spans_lines { Self::Values } else { Self::Lines })
    }

    /// Reads the next record. Returns false at the end.
    pub fn read(&mut self, text: &mut Text, record: &mut Record) -> io::Result<bool> {
        match self {
            Self::Lines => text.read_line(record),
            Self::Values => read_value(text, record),
            Self::Under(_) if !text.place.in_array => Ok(false),
            Self::Under(_) => Ok(read_item(text, record)? || end_document(text).map(|()| false)?),
            Self::Columns(columns) => columns.read(text, record),
        }
    }
}

/// Moves past white space and commas, and returns the byte after them.
pub(super) fn next_token(text: &mut Text) -> io::Result<Option<u8>> {
    text.skip_while(|byte| byte.is_ascii_whitespace() || byte == b',')
}

/// Reads the next item of the array that the text is in. Returns false at its closing bracket.
pub(super) fn read_item(text: &mut Text, record: &mut Record) -> io::Result<bool> {
    let next = next_token(text)?;
    text.begin(record);
    match next {
        None => Err(broken(record, "the file ends before its closing ]")),
        Some(b']') => Ok(false),
        Some(_) => read_one(text, record).map(|()| true),
    }
}

fn read_value(text: &mut Text, record: &mut Record) -> io::Result<bool> {
    loop {
        let next = next_token(text)?;
        text.begin(record);
        match (next, text.place.in_array) {
            (None, false) => return Ok(false),
            (None, true) => return Err(broken(record, "the file ends before its closing ]")),
            (Some(b'['), false) | (Some(b']'), true) => {
                text.place.in_array ^= true;
                text.consume(1);
            }
            _ => return read_one(text, record).map(|()| true),
        }
    }
}

/// Reads the value that starts here into a record that has been begun.
pub(super) fn read_one(text: &mut Text, record: &mut Record) -> io::Result<()> {
    let mut scan = TableScan::default();
    loop {
        let end = scan.advance(text.pending()).map_err(|problem| broken(record, problem))?;
        let length = end.unwrap_or(text.pending().len());
        record.extend(&text.pending()[..length]);
        text.consume(length);
        if end.is_some() {
            return Ok(());
        }
        if !text.fill()? {
            return Err(broken(record, "the file ends inside this record"));
        }
    }
}

/// With quotes or brackets out of balance there is no telling where the next record starts.
fn broken(record: &Record, problem: &str) -> io::Error {
    invalid(format!("line {}: {problem}; fix the JSON there", record.line))
}

#[derive(Default)]
struct TableScan {
    closers: Vec<u8>,
    in_string: bool,
    escaped: bool,
    started: bool,
}

impl TableScan {
    /// Returns the length within `bytes` at which the value ends, if it does.
    fn advance(&mut self, bytes: &[u8]) -> Result<Option<usize>, &'static str> {
        for (at, &byte) in bytes.iter().enumerate() {
            let started = std::mem::replace(&mut self.started, true);
            if self.in_string {
                match byte {
                    _ if self.escaped => self.escaped = false,
                    b'\\' => self.escaped = true,
                    b'"' if self.closers.is_empty() => return Ok(Some(at + 1)),
                    b'"' => self.in_string = false,
                    _ if is_line_end(byte) => return Err("a string in this record is not closed"),
                    _ => {}
                }
                continue;
            }
            match byte {
                b',' | b']' | b'}' | b'\n' | b'\r' if started && self.closers.is_empty() => {
                    return Ok(Some(at));
                }
                b'"' => self.in_string = true,
                b'{' | b'[' if self.closers.len() == DEPTH_LIMIT => {
                    return Err("this record is nested more than 128 deep");
                }
                b'{' => self.closers.push(b'}'),
                b'[' => self.closers.push(b']'),
                b'}' | b']' => {
                    if self.closers.pop() != Some(byte) {
                        return Err("the brackets of this record do not match");
                    }
                    if self.closers.is_empty() {
                        return Ok(Some(at + 1));
                    }
                }
                _ => {}
            }
        }
        Ok(None)
    }
}
