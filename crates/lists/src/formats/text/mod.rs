//! Reads batches from a list in any text format.

pub(super) mod buffer;
pub(super) mod decode;
pub(super) mod delimited;
pub(super) mod json;
pub(super) mod outline;
pub(super) mod pipe;

use std::io;
use std::ops::Range;
use std::path::Path;

use arrow_array::{ArrayRef, RecordBatch};
use arrow_schema::Field;

use self::buffer::{Record, Text, is_line_end};
use self::delimited::Delimited;
use self::json::Json;
use self::pipe::Pipe;
use super::rows::{BadRecord, Cursor, Rows, Stretch};
use super::shard::{Part, Shard};
use super::{Format, Syntax};
use crate::BATCH_BYTES;
use crate::finding::ListFile;

/// Splits a text into records, and builds columns of them.
pub(crate) trait Parser: Send {
    fn fields(&self) -> Vec<Field>;

    /// Reads the next record. Returns false at the end.
    fn read(&mut self, text: &mut Text, record: &mut Record) -> io::Result<bool>;

    /// Adds all of the record just read, or nothing and says what is wrong with it.
    fn append(&mut self, record: &str) -> Result<(), String>;

    /// The columns of the records that were added since the last call.
    fn finish(&mut self) -> Vec<ArrayRef>;

    /// A format without fixed columns reads into `fields` from here on, and returns true.
    fn adopt(&mut self, _fields: &[Field]) -> bool {
        false
    }

    /// See [`Rows::examples`].
    fn examples(&self) -> (&[String], Option<&str>) {
        (&[], None)
    }

    /// The text has been moved on by this many records from its first.
    fn skip(&mut self, _records: u64) -> io::Result<()> {
        Ok(())
    }

    /// Whether only a line's end shows that a record is over.
    fn needs_line_end(&self) -> bool {
        true
    }
}

pub(crate) struct TextList {
    pub text: Text,
    shard: Shard,
    /// How many records have been read, including bad ones and those of other shards.
    records: u64,
    /// The records up to this offset were taken before.
    taken_to: u64,
    /// How many of those have been read.
    taken_records: u64,
    parser: Box<dyn Parser>,
    /// Where each row of the last batch came from, in case it turns out to be a bad record.
    origins: Vec<Origin>,
    origin_bytes: Vec<u8>,
}

struct Origin {
    line: u64,
    /// Just after the record.
    end: Cursor,
    /// In `origin_bytes`.
    bytes: Range<usize>,
}

impl TextList {
    /// `file` has the text in its first bytes, unless that comes from a pipe.
    pub fn open(
        mut text: Text,
        path: &Path,
        file: Option<(&ListFile, u64)>,
        syntax: &Syntax,
        part: &Part,
    ) -> io::Result<Self> {
        let parser: Box<dyn Parser> = match syntax.text_format(path, &mut text)? {
            format @ (Format::Json | Format::JsonLines) => {
                Box::new(Json::open(&mut text, file, format, syntax, part)?)
            }
            format => Box::new(Delimited::open(&mut text, format, syntax)?),
        };
        let (records, taken_to, taken_records, origins, origin_bytes) = Default::default();
        let shard = part.shard;
        Ok(Self { text, shard, records, taken_to, taken_records, parser, origins, origin_bytes })
    }

    /// Moves past the next record. Returns false at the end.
    fn next_record(&mut self, record: &mut Record) -> io::Result<bool> {
        let found = self.parser.read(&mut self.text, record)?;
        self.records += u64::from(found);
        if self.text.place.offset <= self.taken_to {
            self.taken_records = self.records;
        }
        Ok(found)
    }

    /// The offset just after the next record, or `u64::MAX` if there is none. Consumes nothing.
    pub fn next_record_end(&mut self) -> io::Result<u64> {
        self.text.look_ahead(|text| {
            let found = self.parser.read(text, &mut Record::default())?;
            Ok(if found { text.place.offset } else { u64::MAX })
        })
    }

    /// Skips all records, and returns the cursor right behind the last.
    pub fn skip_all(&mut self) -> io::Result<Cursor> {
        let (mut end, mut record) = (self.cursor(), Record::default());
        while self.next_record(&mut record)? {
            end = self.cursor();
        }
        Ok(end)
    }

    /// Whether a new record starts here. If not, appended text has extended the previous record.
    pub fn is_between_records(&mut self) -> io::Result<bool> {
        let next = self.text.skip_while(|_| false)?;
        Ok(!self.parser.needs_line_end() || next.is_none_or(is_line_end))
    }

    fn append(&mut self, record: &mut Record) -> Result<(), String> {
        if let Some(fault) = record.fault.take() {
            return Err(fault);
        }
        let text = str::from_utf8(&record.bytes)
            .map_err(|_| "the text is not UTF-8; save the file as UTF-8".to_owned())?;
        self.parser.append(text)
    }
}

impl Rows for TextList {
    fn fields(&self) -> io::Result<Vec<Field>> {
        Ok(self.parser.fields())
    }

    fn begin(&mut self, deal: u64, taken_to: u64) {
        (self.shard, self.taken_to) = (self.shard.rotated(deal), taken_to);
        self.text.pipe().into_iter().for_each(Pipe::begin);
    }

    fn seek(&mut self, file: &ListFile, cursor: Cursor) -> io::Result<()> {
        self.records = cursor.records;
        self.parser.skip(cursor.records)?;
        self.text.jump(file, cursor.place)
    }

    fn adopt(&mut self, fields: &[Field]) -> bool {
        self.parser.adopt(fields)
    }

    fn examples(&self) -> (&[String], Option<&str>) {
        self.parser.examples()
    }

    fn read(&mut self, most: usize) -> io::Result<Option<Stretch>> {
        let (first, mut record) = (self.records, Record::default());
        let (mut bad, mut bytes) = (Vec::new(), 0);
        self.origins.clear();
        self.origin_bytes.clear();
        loop {
            let taken = self.origins.len() + bad.len();
            let is_full = taken == most || bytes >= BATCH_BYTES;
            if is_full || (taken > 0 && self.text.would_wait()) || !self.next_record(&mut record)? {
                break;
            }
            if !self.shard.owns(self.records - 1) {
                continue;
            }
            bytes += record.bytes.len();
            let (number, line) = (self.records, record.line);
            match self.append(&mut record) {
                Ok(()) => {
                    let start = self.origin_bytes.len();
                    self.origin_bytes.extend_from_slice(&record.bytes);
                    let bytes = start..self.origin_bytes.len();
                    self.origins.push(Origin { line, end: self.cursor(), bytes });
                }
                Err(problem) => {
                    let bytes = std::mem::take(&mut record.bytes);
                    bad.push(BadRecord { number, line: Some(line), bytes, problem });
                }
            }
        }
        let arrays = self.parser.finish();
        Ok((self.records > first).then_some(Stretch { arrays, rows: self.origins.len(), bad }))
    }

    fn cursor(&self) -> Cursor {
        Cursor { records: self.records, place: self.text.place }
    }

    fn cursor_after(&self, row: usize) -> (Cursor, u64) {
        (self.origins[row].end, self.origins[row].end.records)
    }

    fn bad_record(&self, _: &RecordBatch, row: usize, problem: String) -> BadRecord {
        let Origin { line, end, bytes } = &self.origins[row];
        let bytes = self.origin_bytes[bytes.clone()].to_vec();
        BadRecord { number: end.records, line: Some(*line), bytes, problem }
    }

    fn taken_records(&self) -> u64 {
        self.taken_records
    }

    fn stored_bytes_read(&self) -> u64 {
        self.text.stored_bytes_read()
    }

    fn as_text(&mut self) -> Option<&mut TextList> {
        Some(self)
    }
}
