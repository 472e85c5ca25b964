//! One open list, of any format.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use arrow_array::{RecordBatch, StringArray};
use arrow_schema::{Field, SchemaRef};
use tokio_util::sync::CancellationToken;

use super::bad_records::BadRecord;
use super::columns::{Arrangement, find, text_field, tidy};
use super::error::invalid;
use super::folders::FolderColumns;
use super::list_file::{ListFile, pipe_name};
use super::names::same_name;
use super::parquet_list::ParquetList;
use super::pipe::Pipe;
use super::progress::{Cursor, Fingerprint};
use super::settings::Settings;
use super::stretch::Columns;
use super::text::Text;
use super::text_list::TextList;
use super::{Format, ListError};

enum Rows {
    Text(Box<TextList>),
    Parquet(Box<ParquetList>),
}

pub(super) struct List {
    pub name: String,
    /// The columns that are read. Empty if the list has not even a header.
    pub fields: Vec<Field>,
    /// The names of the other columns, by their index in the file.
    pub unread: BTreeMap<usize, String>,
    /// The columns from folder names, except those that the file itself has.
    pub folders: FolderColumns,
    /// The records up to this offset in the text were taken before. `u64::MAX` is all, in any format.
    taken_to: u64,
    rows: Rows,
}

impl List {
    pub fn of_file(
        file: &ListFile,
        settings: &Settings,
        stop: &CancellationToken,
    ) -> Result<Self, ListError> {
        Self::of_first_bytes(file, u64::MAX, settings, stop)
    }

    /// The list as it was at `size` bytes, before any lines were appended.
    pub fn of_first_bytes(
        file: &ListFile,
        size: u64,
        settings: &Settings,
        stop: &CancellationToken,
    ) -> Result<Self, ListError> {
        let open = || {
            Ok(match format_of(file, settings)? {
                Some(Format::Parquet) => {
                    Rows::Parquet(Box::new(ParquetList::open(file, settings, stop)?))
                }
                format => {
                    let text = Text::of_first_bytes(file, size, stop)?;
                    Rows::Text(Box::new(TextList::open(text, format, settings)?))
                }
            })
        };
        let mut list = Self::new(file.name(), open(), settings)?;
        list.folders = file.folders.clone();
        list.folders
            .0
            .retain(|(name, _)| settings.reads(name) && find(list.fields.iter(), name).is_none());
        Ok(list)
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
            Rows::Parquet(list) => list.fields().map_err(ListError::unreadable(&name))?,
        };
        let mut fields = tidy(&name, fields, settings)?;
        let names = fields.iter().map(|field| field.name().clone()).enumerate();
        let unread = names.filter(|(_, name)| !settings.reads(name)).collect();
        fields.retain(|field| settings.reads(field.name()));
        Ok(Self { fields, unread, folders: Default::default(), name, taken_to: 0, rows })
    }

    /// Prepares to read batches of `schema` until `stop`.
    pub fn arrange(
        &mut self,
        schema: &SchemaRef,
        stop: &CancellationToken,
    ) -> Result<Arrangement, ListError> {
        if let Rows::Text(list) = &mut self.rows {
            list.text.stop = stop.clone();
            let mut fields: Vec<_> = schema.fields().iter().map(|it| Field::clone(it)).collect();
            fields.retain(|field| !self.folders.names().any(|name| same_name(name, field.name())));
            if list.adopt(&fields) {
                (self.fields, self.unread) = (fields, BTreeMap::new());
            }
        }
        let fields = self.fields.iter().cloned().chain(self.folders.names().map(text_field));
        Arrangement::new(&self.name, &fields.collect::<Vec<_>>(), schema)
    }

    /// Prepares for the first read. `deal` decides which records of a text belong to this shard.
    pub fn begin(&mut self, deal: u64, taken_to: u64) {
        self.taken_to = taken_to;
        if let Rows::Text(list) = &mut self.rows {
            (list.shard, list.taken_to) = (list.shard.rotated(deal), taken_to);
            list.text.pipe().into_iter().for_each(Pipe::begin);
        }
    }

    pub fn seek(&mut self, file: &ListFile, cursor: Cursor) -> io::Result<()> {
        match &mut self.rows {
            Rows::Text(list) => {
                list.records = cursor.records;
                list.text.jump(file, cursor.place)?;
            }
            Rows::Parquet(list) => list.records = cursor.records,
        }
        Ok(())
    }

    pub fn pipe(&mut self) -> Option<&mut Pipe> {
        if let Rows::Text(list) = &mut self.rows { list.text.pipe() } else { None }
    }

    /// The offset just after the first record of a text, or `u64::MAX` if there is none.
    pub fn first_record_end(&mut self) -> io::Result<u64> {
        if let Rows::Text(list) = &mut self.rows { list.next_record_end() } else { Ok(u64::MAX) }
    }

    /// Of the records read so far, those up to this [`BadRecord::number`] were taken before.
    pub fn taken_records(&self) -> u64 {
        match &self.rows {
            Rows::Text(list) => list.taken_records,
            Rows::Parquet(_) => self.taken_to,
        }
    }

    /// The next batch of up to `most` records, which may be empty, and the bad records among its
    /// rows. `None` at the end.
    pub fn read(
        &mut self,
        arrangement: &Arrangement,
        most: usize,
    ) -> Result<Option<(RecordBatch, Vec<BadRecord>)>, ListError> {
        let most = most.min(arrangement.batch_rows);
        let found = match &mut self.rows {
            Rows::Text(list) => list.read(most),
            Rows::Parquet(list) => list.read(most),
        };
        let Some(Columns { mut arrays, rows, bad }) =
            found.map_err(ListError::unreadable(&self.name))?
        else {
            return Ok(None);
        };
        // Parquet has left the unread columns out already.
        if let Rows::Text(_) = self.rows {
            let mut indexes = 0..;
            arrays.retain(|_| indexes.next().is_some_and(|at| !self.unread.contains_key(&at)));
        }
        for (_, value) in &self.folders.0 {
            arrays.push(Arc::new(StringArray::from(vec![value.as_deref(); rows])));
        }
        Ok(Some((arrangement.batch(&arrays, rows)?, bad)))
    }

    /// A row of `batch`, which is the last one read, as a bad record.
    pub fn bad_record(&self, batch: &RecordBatch, row: usize, problem: String) -> BadRecord {
        match &self.rows {
            Rows::Text(list) => list.bad_record(row, problem),
            Rows::Parquet(list) => list.bad_record(batch, row, problem),
        }
    }

    /// The cursor just after a row of the last batch, and that row's [`BadRecord::number`].
    pub fn cursor_after(&self, row: usize) -> (Cursor, u64) {
        match &self.rows {
            Rows::Text(list) => (list.cursor_after(row), list.cursor_after(row).records),
            Rows::Parquet(list) => {
                let (number, records) = list.numbers_of(row);
                (Cursor { records, ..Cursor::default() }, number)
            }
        }
    }

    pub fn cursor(&self) -> Cursor {
        match &self.rows {
            Rows::Text(list) => list.cursor(),
            Rows::Parquet(list) => Cursor { records: list.records, ..Cursor::default() },
        }
    }

    /// The rows of each of `count` shards, or `None` if they are dealt in turn.
    pub fn runs_of_shards(&self, count: u64) -> Option<Vec<Range<u64>>> {
        let Rows::Parquet(list) = &self.rows else { return None };
        Some(list.runs_of_shards(count))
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
        file.digest(ParquetList::open(file, settings, stop)?.own_bytes(), stop)
    } else {
        file.digest(std::iter::once(0..file.stat.size), stop)
    }
}

/// The cursor just after the last record of the earlier version of a text file, which `known`
/// describes.
///
/// `None` if the file has changed in any other way than by records added at its end.
pub(super) fn end_before_append(
    file: &ListFile,
    known: Fingerprint,
    settings: &Settings,
    stop: &CancellationToken,
) -> io::Result<Option<Cursor>> {
    let format = format_of(file, settings)?;
    if format == Some(Format::Parquet)
        || file.digest(std::iter::once(0..known.size), stop)? != known.digest
    {
        return Ok(None);
    }
    let before = Text::of_first_bytes(file, known.size, stop)?;
    let end = TextList::open(before, format, settings)?.skip_all()?;
    let mut now = TextList::open(Text::of_file(file, stop)?, format, settings)?;
    now.text.jump(file, end.place)?;
    Ok((end.records == 0 || now.is_between_records()?).then_some(end))
}

pub(super) fn format_of(file: &ListFile, settings: &Settings) -> io::Result<Option<Format>> {
    if settings.is_cut_to_nothing(file) {
        return Err(invalid("it has 0 bytes, so it was cut short; replace or remove it"));
    }
    if let Some(format) = settings.format.or(Format::of_path(&file.path)) {
        return Ok(Some(format));
    }
    let mut magic = Vec::new();
    file.open_at(0)?.take(4).read_to_end(&mut magic)?;
    Ok((magic == b"PAR1").then_some(Format::Parquet))
}
