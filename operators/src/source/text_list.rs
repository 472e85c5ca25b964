//! Reads batches from a list in any text format.

use std::io;

use arrow_array::ArrayRef;
use arrow_schema::{Field, SchemaRef};

use super::bad_records::BadRecords;
use super::delimited::Delimited;
use super::files::Settings;
use super::json::Json;
use super::ledger::Cursor;
use super::shard::Shard;
use super::text::{Record, Text};
use super::{BATCH_BYTES, BATCH_ROWS, Format, ListError};

enum Parser {
    Delimited(Delimited),
    Json(Json),
}

pub(super) struct TextList {
    pub text: Text,
    pub shard: Shard,
    /// How many records lie behind, including bad ones and those of other shards.
    pub records: u64,
    parser: Parser,
}

impl TextList {
    pub fn open(mut text: Text, format: Option<Format>, settings: &Settings) -> io::Result<Self> {
        let format = match format {
            Some(Format::Txt) if settings.format.is_none() => {
                Format::of_txt_file(&text.first_line()?, settings)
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
        Ok(Self { text, shard: settings.shard, records: 0, parser })
    }

    pub fn fields(&self) -> Vec<Field> {
        match &self.parser {
            Parser::Delimited(parser) => parser.fields(),
            Parser::Json(parser) => parser.fields(),
        }
    }

    /// JSON has no fixed columns, so it takes those of `schema` and returns them.
    pub fn adopt(&mut self, schema: &SchemaRef) -> Option<Vec<Field>> {
        let Parser::Json(parser) = &mut self.parser else { return None };
        parser.adopt(schema);
        Some(parser.fields())
    }

    pub fn cursor(&self) -> Cursor {
        Cursor { records: self.records, place: self.text.place }
    }

    /// Returns columns and their number of rows, which may be 0, or `None` at the end.
    pub fn read(
        &mut self,
        file: &str,
        bad_records: &mut BadRecords,
    ) -> Result<Option<(Vec<ArrayRef>, usize)>, ListError> {
        let (first, mut record) = (self.records, Record::default());
        let (mut rows, mut bad, mut bytes) = (0, 0, 0);
        while rows + bad < BATCH_ROWS && bytes < BATCH_BYTES {
            if rows + bad > 0 && self.text.would_wait() {
                break;
            }
            let found = match &mut self.parser {
                Parser::Delimited(parser) => parser.read(&mut self.text, &mut record),
                Parser::Json(parser) => parser.read(&mut self.text, &mut record),
            };
            if !found.map_err(ListError::unreadable(file))? {
                break;
            }
            self.records += 1;
            if !self.shard.owns(self.records - 1) {
                continue;
            }
            bytes += record.bytes.len();
            match self.append(&mut record) {
                Ok(()) => rows += 1,
                Err(problem) => {
                    bad_records.add(file, self.records, &record, problem)?;
                    bad += 1;
                }
            }
        }
        bad_records.sync()?;
        let columns = match &mut self.parser {
            Parser::Delimited(parser) => parser.finish(),
            Parser::Json(parser) => parser.finish(),
        };
        Ok((self.records > first).then_some((columns, rows)))
    }

    fn append(&mut self, record: &mut Record) -> Result<(), String> {
        if let Some(fault) = record.fault.take() {
            return Err(fault);
        }
        let text = str::from_utf8(&record.bytes)
            .map_err(|_| "the text is not UTF-8; save the file as UTF-8".to_owned())?;
        match &mut self.parser {
            Parser::Delimited(parser) => parser.append(),
            Parser::Json(parser) => parser.append(text),
        }
    }
}
