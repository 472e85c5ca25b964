//! One open list, of any format.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::sync::Arc;

use arrow_array::{RecordBatch, StringArray};
use arrow_schema::{Field, SchemaRef};
use tokio_util::sync::CancellationToken;

use super::columns::{Arrangement, find, text_field, tidy};
use super::parquet::ParquetList;
use super::rows::{BadRecord, Cursor, Rows, Stretch};
use super::shard::Part;
use super::text::TextList;
use super::text::buffer::Text;
use super::text::pipe::Pipe;
use super::{Format, Syntax};
use crate::ListError;
use crate::error::invalid;
use crate::finding::{Fingerprint, FolderColumns, ListFile, pipe_name};
use crate::names::same_name;
use crate::setting::FORMAT;

pub(crate) struct List {
    pub name: String,
    /// The columns that are read. Empty if the list has not even a header.
    pub fields: Vec<Field>,
    /// The names of the other columns, by their index in the file.
    pub unread: BTreeMap<usize, String>,
    /// The columns from folder names, except those that the file itself has.
    pub folders: FolderColumns,
    pub rows: Box<dyn Rows>,
}

/// Opens lists, to read one part of each.
pub(crate) struct Opener<'a> {
    pub syntax: &'a Syntax,
    pub part: Part,
    pub stop: &'a CancellationToken,
}

impl Opener<'_> {
    pub fn file(&self, file: &ListFile) -> Result<List, ListError> {
        self.first_bytes(file, u64::MAX)
    }

    /// The list as it was at `size` bytes, before any lines were appended.
    pub fn first_bytes(&self, file: &ListFile, size: u64) -> Result<List, ListError> {
        let is_named_text = Format::of_path(&file.path).is_some_and(|it| it != Format::Parquet);
        let open = || -> io::Result<Box<dyn Rows>> {
            Ok(match self.syntax.is_parquet(file)? {
                true => match ParquetList::open(file, &self.part, self.stop) {
                    Ok(rows) => Box::new(rows),
                    Err(cause) if is_named_text && !self.stop.is_cancelled() => {
                        return Err(io::Error::new(
                            cause.kind(),
                            format!(
                                "{cause}. Its name says that it is text, and {FORMAT} describes the list, not the output"
                            ),
                        ));
                    }
                    Err(cause) => return Err(cause),
                },
                false => Box::new(self.text(file, size)?),
            })
        };
        let (mut list, mut folders) = (self.list(file.name(), open())?, file.folders.clone());
        folders
            .0
            .retain(|(name, _)| self.part.reads(name) && find(list.fields.iter(), name).is_none());
        list.folders = folders;
        Ok(list)
    }

    pub fn pipe(&self, path: &Path) -> Result<List, ListError> {
        let open = || -> io::Result<Box<dyn Rows>> {
            if self.syntax.named_format(path) == Some(Format::Parquet) {
                return Err(invalid("Parquet is read from its end; save it to a file"));
            }
            let text = Text::of_pipe(path.to_owned(), self.stop)?;
            Ok(Box::new(TextList::open(text, path, self.syntax, &self.part)?))
        };
        self.list(pipe_name(path), open())
    }

    fn text(&self, file: &ListFile, size: u64) -> io::Result<TextList> {
        TextList::open(Text::of_file(file, size, self.stop)?, &file.path, self.syntax, &self.part)
    }

    fn list(&self, name: String, rows: io::Result<Box<dyn Rows>>) -> Result<List, ListError> {
        let rows = rows.map_err(ListError::unreadable(&name))?;
        let fields = rows.fields().map_err(ListError::unreadable(&name))?;
        let mut fields = tidy(&name, fields, self.syntax)?;
        let names = fields.iter().map(|field| field.name().clone()).enumerate();
        let unread = names.filter(|(_, name)| !self.part.reads(name)).collect();
        fields.retain(|field| self.part.reads(field.name()));
        Ok(List { fields, unread, folders: Default::default(), name, rows })
    }

    /// Hashes all of a file that the part depends on.
    pub fn digest(&self, file: &ListFile) -> io::Result<u64> {
        match self.syntax.is_parquet(file)? {
            true => {
                file.digest(ParquetList::open(file, &self.part, self.stop)?.own_bytes(), self.stop)
            }
            false => file.digest(std::iter::once(0..file.stat.size), self.stop),
        }
    }

    /// The cursor just after the last record of the earlier version of a text file, which `known`
    /// describes.
    ///
    /// `None` if the file has changed in any other way than by records added at its end.
    pub fn end_before_append(
        &self,
        file: &ListFile,
        known: Fingerprint,
    ) -> io::Result<Option<Cursor>> {
        if self.syntax.is_parquet(file)?
            || file.digest(std::iter::once(0..known.size), self.stop)? != known.digest
        {
            return Ok(None);
        }
        let end = self.text(file, known.size)?.skip_all()?;
        let mut now = self.text(file, u64::MAX)?;
        now.seek(file, end)?;
        Ok((end.records == 0 || now.is_between_records()?).then_some(end))
    }
}

impl List {
    /// Prepares to read batches of `schema` until `stop`.
    pub fn arrange(
        &mut self,
        schema: &SchemaRef,
        stop: &CancellationToken,
    ) -> Result<Arrangement, ListError> {
        if let Some(list) = self.rows.as_text() {
            list.text.stop = stop.clone();
            let mut fields: Vec<_> = schema.fields().iter().map(|it| Field::clone(it)).collect();
            fields.retain(|field| !self.folders.names().any(|name| same_name(name, field.name())));
            if list.parser.adopt(&fields) {
                (self.fields, self.unread) = (fields, BTreeMap::new());
            }
        }
        let fields = self.fields.iter().cloned().chain(self.folders.names().map(text_field));
        Arrangement::new(&self.name, &fields.collect::<Vec<_>>(), schema)
    }

    pub fn pipe(&mut self) -> Option<&mut Pipe> {
        self.rows.as_text()?.text.pipe()
    }

    /// The offset just after the first record of a text, or `u64::MAX` if there is none.
    pub fn first_record_end(&mut self) -> io::Result<u64> {
        self.rows.as_text().map_or(Ok(u64::MAX), TextList::next_record_end)
    }

    /// The next batch of up to `most` records, which may be empty, and the bad records among its
    /// rows. `None` at the end.
    pub fn read(
        &mut self,
        arrangement: &Arrangement,
        most: usize,
    ) -> Result<Option<(RecordBatch, Vec<BadRecord>)>, ListError> {
        let found = self.rows.read(most.min(arrangement.batch_rows));
        let Some(Stretch { mut arrays, rows, bad }) =
            found.map_err(ListError::unreadable(&self.name))?
        else {
            return Ok(None);
        };
        // Parquet has left the unread columns out already.
        if self.rows.as_text().is_some() {
            let mut indexes = 0..;
            arrays.retain(|_| indexes.next().is_some_and(|at| !self.unread.contains_key(&at)));
        }
        for (_, value) in &self.folders.0 {
            arrays.push(Arc::new(StringArray::from(vec![value.as_deref(); rows])));
        }
        Ok(Some((arrangement.batch(&arrays, rows)?, bad)))
    }
}
