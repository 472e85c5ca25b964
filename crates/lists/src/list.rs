//! One open list, of any format.

use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;

use arrow_array::{BooleanArray, RecordBatch, StringArray};
use arrow_schema::{Field, SchemaRef};
use arrow_select::filter::filter_record_batch;
use tokio_util::sync::CancellationToken;

use super::bad_records::BadRecord;
use super::columns::{Arrangement, find, text_field, tidy};
use super::error::invalid;
use super::fit::Fit;
use super::folders::FolderColumns;
use super::list_file::{ListFile, pipe_name};
use super::names::same_name;
use super::parquet_list::ParquetList;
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
    /// Empty if the list has not even a header.
    pub fields: Vec<Field>,
    /// The columns from folder names, except those that the file itself has.
    pub folders: FolderColumns,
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
        let mut list = Self::new(file.name(), open(), settings)?;
        list.folders = file.folders.clone();
        list.folders.0.retain(|(name, _)| find(list.fields.iter(), name).is_none());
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
        Ok(Self { fields: tidy(&name, fields, settings)?, folders: Default::default(), name, rows })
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
                self.fields = fields;
            }
        }
        let fields = self.fields.iter().cloned().chain(self.folders.names().map(text_field));
        Arrangement::new(&self.name, &fields.collect::<Vec<_>>(), schema)
    }

    /// Moves to `cursor`, if any. The file's digest decides which records belong to this shard.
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

    /// The next batch, which may be empty, and the bad records among its rows. `None` at the end.
    pub fn read(
        &mut self,
        arrangement: &Arrangement,
        fit: &Fit,
    ) -> Result<Option<(RecordBatch, Vec<BadRecord>)>, ListError> {
        let unreadable = ListError::unreadable(&self.name);
        let found = match &mut self.rows {
            Rows::Text(list) => list.read(arrangement.batch_rows),
            Rows::Parquet(list) => list.read(arrangement.batch_rows),
        };
        let Some(Columns { mut arrays, rows, mut bad }) = found.map_err(&unreadable)? else {
            return Ok(None);
        };
        for (_, value) in &self.folders.0 {
            arrays.push(Arc::new(StringArray::from(vec![value.as_deref(); rows])));
        }
        let batch = arrangement.batch(&arrays, rows)?;
        let misfits = fit.misfits(&batch);
        if misfits.is_empty() {
            return Ok(Some((batch, bad)));
        }
        let kept: BooleanArray = (0..rows).map(|row| Some(!misfits.contains_key(&row))).collect();
        bad.extend(misfits.into_iter().map(|(row, problem)| match &self.rows {
            Rows::Text(list) => list.bad_record(row, problem),
            Rows::Parquet(list) => list.bad_record(&batch, row, problem),
        }));
        bad.sort_by_key(|record| record.number);
        let batch = filter_record_batch(&batch, &kept).map_err(|it| unreadable(invalid(it)))?;
        Ok(Some((batch, bad)))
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

fn format_of(file: &ListFile, settings: &Settings) -> io::Result<Option<Format>> {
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
