//! One open list, of any format.

use std::io::{self, Read};
use std::path::Path;

use arrow_array::RecordBatch;
use arrow_schema::{Field, SchemaRef};
use tokio_util::sync::CancellationToken;

use super::bad_records::BadRecords;
use super::columns::{Arrangement, tidy};
use super::error::invalid;
use super::files::Settings;
use super::ledger::Cursor;
use super::parquet_list::ParquetList;
use super::storage::{ListFile, pipe_name};
use super::text::Text;
use super::text_list::TextList;
use super::{Format, ListError};

enum Rows {
    Text(Box<TextList>),
    Parquet(Box<ParquetList>),
}

pub(super) struct List {
    pub name: String,
    /// Empty if the list has not even a header.
    pub fields: Vec<Field>,
    rows: Rows,
}

impl List {
    pub fn of_file(
        file: &ListFile,
        settings: &Settings,
        stop: &CancellationToken,
    ) -> Result<Self, ListError> {
        let open = || {
            Ok(match format_of(file, settings)? {
                Some(Format::Parquet) => {
                    Rows::Parquet(Box::new(ParquetList::open(file, settings.shard, stop)?))
                }
                format => {
                    let text = Text::of_file(file, stop)?;
                    Rows::Text(Box::new(TextList::open(text, format, settings)?))
                }
            })
        };
        Self::new(file.name(), open(), settings)
    }

    pub fn of_pipe(
        path: &Path,
        settings: &Settings,
        stop: &CancellationToken,
    ) -> Result<Self, ListError> {
        let open = || match settings.format.or(Format::of_path(path)) {
            Some(Format::Parquet) => {
                Err(invalid("Parquet is read from its end; save it to a file"))
            }
            format => {
                let text = Text::of_pipe(path.to_owned(), stop)?;
                Ok(Rows::Text(Box::new(TextList::open(text, format, settings)?)))
            }
        };
        Self::new(pipe_name(path), open(), settings)
    }

    fn new(name: String, rows: io::Result<Rows>, settings: &Settings) -> Result<Self, ListError> {
        let rows = rows.map_err(ListError::unreadable(&name))?;
        let fields = match &rows {
            Rows::Text(list) => list.fields(),
            Rows::Parquet(list) => list.fields(),
        };
        Ok(Self { fields: tidy(&name, fields, settings)?, name, rows })
    }

    /// Prepares to read batches of `schema` until `stop`.
    pub fn arrange(
        &mut self,
        schema: &SchemaRef,
        stop: &CancellationToken,
    ) -> Result<Arrangement, ListError> {
        if let Rows::Text(list) = &mut self.rows {
            list.text.stop = stop.clone();
            if let Some(fields) = list.adopt(schema) {
                self.fields = fields;
            }
        }
        Arrangement::new(&self.name, &self.fields, schema)
    }

    /// Takes this shard's rows of a file with the given digest, from `cursor` on.
    pub fn seek(&mut self, file: &ListFile, digest: u64, cursor: Option<Cursor>) -> io::Result<()> {
        match &mut self.rows {
            Rows::Text(list) => {
                list.shard = list.shard.rotated(digest);
                if let Some(cursor) = cursor {
                    list.records = cursor.records;
                    list.text.jump(file, cursor.place)?;
                }
            }
            Rows::Parquet(list) => list.records = cursor.map_or(0, |cursor| cursor.records),
        }
        Ok(())
    }

    /// The next batch, which may be empty, or `None` at the end.
    pub fn read(
        &mut self,
        arrangement: &Arrangement,
        bad_records: &mut BadRecords,
    ) -> Result<Option<RecordBatch>, ListError> {
        let found = match &mut self.rows {
            Rows::Text(list) => list.read(&self.name, bad_records)?,
            Rows::Parquet(list) => list.read().map_err(ListError::unreadable(&self.name))?,
        };
        found.map(|(columns, rows)| arrangement.batch(&columns, rows)).transpose()
    }

    pub fn cursor(&self) -> Cursor {
        match &self.rows {
            Rows::Text(list) => list.cursor(),
            Rows::Parquet(list) => Cursor { records: list.records, ..Cursor::default() },
        }
    }

    pub fn stored_bytes_read(&self) -> u64 {
        match &self.rows {
            Rows::Text(list) => list.text.stored_bytes_read(),
            Rows::Parquet(list) => list.stored_bytes_read(),
        }
    }
}

/// Hashes all of a file that this shard's rows depend on.
pub(super) fn digest(
    file: &ListFile,
    settings: &Settings,
    stop: &CancellationToken,
) -> io::Result<u64> {
    if format_of(file, settings)? == Some(Format::Parquet) {
        file.digest(ParquetList::open(file, settings.shard, stop)?.own_bytes(), stop)
    } else {
        file.digest(std::iter::once(0..u64::MAX), stop)
    }
}

fn format_of(file: &ListFile, settings: &Settings) -> io::Result<Option<Format>> {
    if let Some(format) = settings.format.or(Format::of_path(&file.path)) {
        return Ok(Some(format));
    }
    let mut magic = Vec::new();
    file.open_at(0)?.take(4).read_to_end(&mut magic)?;
    Ok((magic == b"PAR1").then_some(Format::Parquet))
}
