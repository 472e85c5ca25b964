//! One open list, of any format.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::sync::Arc;

use arrow_array::{RecordBatch, StringArray};
use arrow_schema::{Field, SchemaRef};
use blobflow_columns::url_source::UrlSource;
use tokio_util::sync::CancellationToken;

use super::columns::{Arrangement, find, has_source, text_field, tidy};
use super::derived::Derived;
use super::parquet::ParquetList;
use super::rows::{BadRecord, Cursor, Rows, Stretch};
use super::samples::{SampleList, identifying_ranges};
use super::shard::Part;
use super::text::TextList;
use super::text::buffer::Text;
use super::text::pipe::Pipe;
use super::{Format, Kind, Syntax};
use crate::ListError;
use crate::error::invalid;
use crate::finding::{Fingerprint, FolderColumns, ListFile, pipe_name};
use crate::names::same_name;
use crate::setting::FORMAT;

pub(crate) struct List {
    pub name: String,
    /// What a bad record is said to come from.
    pub shown: String,
    /// The columns that are read. Empty if the list has not even a header.
    pub fields: Vec<Field>,
    /// The names of the other columns, by their index in the file.
    pub unread: BTreeMap<usize, String>,
    /// The columns from folder names, except those that the file itself has.
    pub folders: FolderColumns,
    /// The columns of URLs that are made from the others.
    pub derived: Vec<Derived>,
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
            Ok(match self.syntax.kind(file)? {
                Kind::Parquet => match self.parquet(file) {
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
                Kind::Text => Box::new(self.text(file, size)?),
                kind => Box::new(SampleList::open(kind, file, self.syntax, &self.part, self.stop)?),
            })
        };
        let list = self.list(file.name(), open(), file.folders.clone())?;
        let root = file.root.as_ref().map(|root| root.path.display().to_string());
        Ok(List { shown: root.unwrap_or(list.shown), ..list })
    }

    pub fn pipe(&self, path: &Path) -> Result<List, ListError> {
        let open = || -> io::Result<Box<dyn Rows>> {
            match self.syntax.named_format(path) {
                Some(Format::Parquet) => {
                    return Err(invalid("Parquet is read from its end; save it to a file"));
                }
                Some(Format::WebDataset) => {
                    return Err(invalid("a tar is read twice; save it to a file"));
                }
                _ => {}
            }
            let text = Text::of_pipe(path.to_owned(), self.stop)?;
            Ok(Box::new(TextList::open(text, path, None, self.syntax, &self.part)?))
        };
        self.list(pipe_name(path), open(), FolderColumns::default())
    }

    fn text(&self, file: &ListFile, size: u64) -> io::Result<TextList> {
        let text = Text::of_file(file, size, self.stop)?;
        TextList::open(text, &file.path, Some((file, size)), self.syntax, &self.part)
    }

    fn parquet(&self, file: &ListFile) -> io::Result<ParquetList> {
        ParquetList::open(file, &self.syntax.fetched, &self.part, self.stop)
    }

    fn list(
        &self,
        name: String,
        rows: io::Result<Box<dyn Rows>>,
        mut folders: FolderColumns,
    ) -> Result<List, ListError> {
        let rows = rows.map_err(ListError::unreadable(&name))?;
        let fields = rows.fields().map_err(ListError::unreadable(&name))?;
        let mut fields = tidy(&name, fields, self.syntax)?;
        folders.0.retain(|(name, _)| self.part.reads(name) && find(fields.iter(), name).is_none());
        let all: Vec<_> = fields.iter().cloned().chain(folders.names().map(text_field)).collect();
        let is_made = |source: &&String| !fields.is_empty() && !has_source(&fields, source);
        let sources =
            self.syntax.required.iter().filter(is_made).filter_map(|it| UrlSource::parse(it));
        let derived = sources.map(|it| Derived::new(&it, &name, &all, &*rows));
        let derived = derived.collect::<Result<_, _>>()?;
        let names = fields.iter().map(|field| field.name().clone()).enumerate();
        let unread = names.filter(|(_, name)| !self.part.reads(name)).collect();
        fields.retain(|field| self.part.reads(field.name()));
        Ok(List { fields, unread, folders, derived, shown: name.clone(), name, rows })
    }

    /// Hashes all of a file that the part depends on.
    pub fn digest(&self, file: &ListFile) -> io::Result<u64> {
        let ranges = match self.syntax.kind(file)? {
            Kind::Parquet => self.parquet(file)?.own_bytes(),
            Kind::Tar => identifying_ranges(file.stat.size),
            _ => std::iter::once(0..file.stat.size).collect(),
        };
        file.digest(ranges, self.stop)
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
        if self.syntax.kind(file)? != Kind::Text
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
    /// Those that are read, and those that are made of them.
    pub fn all_fields(&self) -> Vec<Field> {
        self.fields.iter().chain(self.derived.iter().map(|it| &it.field)).cloned().collect()
    }

    /// Prepares to read batches of `schema` until `stop`.
    pub fn arrange(
        &mut self,
        schema: &SchemaRef,
        stop: &CancellationToken,
    ) -> Result<Arrangement, ListError> {
        self.rows.as_text().into_iter().for_each(|list| list.text.stop = stop.clone());
        let mut fields: Vec<_> = schema.fields().iter().map(|it| Field::clone(it)).collect();
        fields.retain(|field| !self.folders.names().any(|name| same_name(name, field.name())));
        if self.rows.adopt(&fields) {
            (self.fields, self.unread) = (fields, BTreeMap::new());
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
        if !self.rows.leaves_out_unread() {
            let mut indexes = 0..;
            arrays.retain(|_| indexes.next().is_some_and(|at| !self.unread.contains_key(&at)));
        }
        for (_, value) in &self.folders.0 {
            arrays.push(Arc::new(StringArray::from(vec![value.as_deref(); rows])));
        }
        let fill = |batch, column: &Derived| column.fill(batch).map_err(invalid);
        let batch = self.derived.iter().try_fold(arrangement.batch(&arrays, rows)?, fill);
        Ok(Some((batch.map_err(ListError::unreadable(&self.name))?, bad)))
    }
}
