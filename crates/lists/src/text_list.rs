//! Reads batches from a list in any text format.

use std::io;
use std::ops::Range;

use arrow_schema::Field;

use super::bad_records::BadRecord;
use super::delimited::Delimited;
use super::json::Json;
use super::names::same_name;
use super::progress::Cursor;
use super::settings::Settings;
use super::shard::Shard;
use super::stretch::Columns;
use super::text::{Place, Record, Text, is_line_end};
use super::{BATCH_BYTES, Format};

enum Parser {
    Delimited(Delimited),
    Json(Json),
}

impl Parser {
    fn read(&mut self, text: &mut Text, record: &mut Record) -> io::Result<bool> {
        match self {
            Self::Delimited(parser) => parser.read(text, record),
            Self::Json(parser) => parser.read(text, record),
        }
    }
}

pub(super) struct TextList {
    pub text: Text,
    pub shard: Shard,
    /// How many records have been read, including bad ones and those of other shards.
    pub records: u64,
    /// The records up to this offset were taken before.
    pub taken_to: u64,
    /// How many of those have been read.
    pub taken_records: u64,
    parser: Parser,
    /// Where each row of the last batch came from, in case it turns out to be a bad record.
    origins: Vec<Origin>,
    origin_bytes: Vec<u8>,
}

struct Origin {
    number: u64,
    line: u64,
    /// Just after the record.
    end: Place,
    /// In `origin_bytes`.
    bytes: Range<usize>,
}

impl TextList {
    pub fn open(mut text: Text, format: Option<Format>, settings: &Settings) -> io::Result<Self> {
        let format = match format {
            Some(Format::Txt) if settings.format.is_none() => {
                format_of_txt(&text.first_line()?, settings)
            }
            Some(format) => format,
            None => Format::of_first_line(&text.first_line()?, settings.columns.len() > 1),
        };
        let parser = match format {
            Format::Json | Format::JsonLines => {
                Parser::Json(Json::open(&mut text, format, settings)?)
            }
            _ => Parser::Delimited(Delimited::open(&mut text, format, settings)?),
        };
        let (records, taken_to, taken_records, origins, origin_bytes) = Default::default();
        let shard = settings.file_shard();
        Ok(Self { text, shard, records, taken_to, taken_records, parser, origins, origin_bytes })
    }

    pub fn fields(&self) -> Vec<Field> {
        match &self.parser {
            Parser::Delimited(parser) => parser.fields(),
            Parser::Json(parser) => parser.fields(),
        }
    }

    /// JSON has no fixed columns, so it takes `fields` as its own. Returns whether it did.
    pub fn adopt(&mut self, fields: &[Field]) -> bool {
        let Parser::Json(parser) = &mut self.parser else { return false };
        parser.adopt(fields);
        true
    }

    pub fn cursor(&self) -> Cursor {
        Cursor { records: self.records, place: self.text.place }
    }

    /// The cursor just after a row of the last batch.
    pub fn cursor_after(&self, row: usize) -> Cursor {
        Cursor { records: self.origins[row].number, place: self.origins[row].end }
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
        Ok(matches!(self.parser, Parser::Json(_)) || next.is_none_or(is_line_end))
    }

    /// Returns up to `most` rows, which may be none, or `None` at the end.
    pub fn read(&mut self, most: usize) -> io::Result<Option<Columns>> {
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
                    self.origins.push(Origin {
                        number,
                        line,
                        end: self.text.place,
                        bytes: start..self.origin_bytes.len(),
                    });
                }
                Err(problem) => {
                    let bytes = std::mem::take(&mut record.bytes);
                    bad.push(BadRecord { number, line: Some(line), bytes, problem });
                }
            }
        }
        let arrays = match &mut self.parser {
            Parser::Delimited(parser) => parser.finish(),
            Parser::Json(parser) => parser.finish(),
        };
        Ok((self.records > first).then_some(Columns { arrays, rows: self.origins.len(), bad }))
    }

    /// A row of the last batch as a bad record.
    pub fn bad_record(&self, row: usize, problem: String) -> BadRecord {
        let Origin { number, line, bytes, .. } = &self.origins[row];
        let bytes = self.origin_bytes[bytes.clone()].to_vec();
        BadRecord { number: *number, line: Some(*line), bytes, problem }
    }

    fn append(&mut self, record: &mut Record) -> Result<(), String> {
        if let Some(fault) = record.fault.take() {
            return Err(fault);
        }
        let text = str::from_utf8(&record.bytes)
            .map_err(|_| "the text is not UTF-8; save the file as UTF-8".to_owned())?;
        match &mut self.parser {
            Parser::Delimited(parser) => parser.append(text),
            Parser::Json(parser) => parser.append(text),
        }
    }
}

/// Detects a table saved as `.txt`, as spreadsheets do, by its header or by the named columns.
fn format_of_txt(first_line: &[u8], settings: &Settings) -> Format {
    let line = String::from_utf8_lossy(first_line);
    let cells: Vec<_> = line.split(['\t', ',', ';', '|']).collect();
    let has = |name| cells.iter().any(|cell| same_name(cell.trim_matches('"'), name));
    let is_header = cells.len() > 1 && !line.contains("://") && settings.wanted().all(has);
    match (is_header || settings.columns.len() > 1, line.contains('\t')) {
        (false, _) => Format::Txt,
        (true, true) => Format::Tsv,
        (true, false) => Format::Csv,
    }
}
